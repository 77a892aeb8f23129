"""`LSTMCell`, `GRUCell` and `RNNCell`."""

from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from .._native import Layout
from . import _private
from ._bridge import PUBLIC_MODULE, as_in_pytorch, is_served, uncompiled
from ._engine import Call, run
from ._fallback import as_leaf
from ._frozen import Freezable, packed_weights
from ._steps import Structure

_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_NAMES = tuple(f"{field}_l0" for field in _FIELDS)
_MODES = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}


def _forward(cell: Any, mode: str | None, x: Any, hx: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not is_served(x):
        return as_leaf(cell, x, hx) if isinstance(x, fx.Proxy) else cell._in_pytorch(x, hx)
    return _on_engine(cell, mode, x, hx)


def _weights(cell: Any) -> list[Tensor]:
    """Both matrices, and both biases or none. As in PyTorch, these count, and not `bias` or the sizes of the cell."""
    w_ih, w_hh, b_ih, b_hh = _private.cell_weights(cell)
    if b_ih is None and b_hh is None:
        return [w_ih, w_hh]
    return [
        w_ih,
        w_hh,
        torch.zeros_like(b_hh) if b_ih is None else b_ih,
        torch.zeros_like(b_ih) if b_hh is None else b_hh,
    ]


@uncompiled
def _on_engine(cell: Any, mode: str | None, x: Tensor, hx: Any) -> Any:
    weights = _weights(cell)
    width = weights[1].shape[-1]
    state = [] if hx is None else list(hx) if mode == "LSTM" else [hx]
    shape, dtype, is_mixed = x.shape, x.dtype, torch.is_autocast_enabled("cpu")
    fits = len(shape) in (1, 2) and shape[-1] == weights[0].shape[-1]
    fits = fits and (hx is None or len(state) == 1 + (mode == "LSTM"))
    for part in state:
        fits = fits and part.shape == (*shape[:-1], width) and part.is_cpu
        fits = fits and (part.dtype is dtype or is_mixed)
    if mode is None or not (fits and weights[0].is_cpu and (weights[0].dtype is dtype or is_mixed)):
        # PyTorch has its own words for most of these.
        cell._in_pytorch(x, hx)
        raise RuntimeError(
            f"the state does not have the shape and dtype that go with a {dtype} input of {list(shape)}."
        )

    if len(shape) == 1:
        x, state = x.unsqueeze(0), [part.unsqueeze(0) for part in state]
    structure = Structure(mode, _NAMES[: len(weights)], 1, 1, width)
    layout = Layout.padded(1, x.shape[0], False, None)
    h, c = [*state, None, None][:2]
    _, h, c = run(Call(structure, layout, None, True, packed_weights(cell, structure, weights)), x, h, c, weights)
    if len(shape) == 1:
        h, c = h.squeeze(0), None if c is None else c.squeeze(0)
    return h if c is None else (h, c)


class LSTMCell(Freezable, nn.LSTMCell):
    """`torch.nn.LSTMCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.LSTMCell.forward)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """One step, from `[batch, features]` or `[features]`, to the next `(h, c)`."""
        if not torch.jit.is_scripting():
            return cast(tuple[Tensor, Tensor], _forward(self, "LSTM", input, hx))
        return self._in_pytorch(input, hx)


class GRUCell(Freezable, nn.GRUCell):
    """`torch.nn.GRUCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.GRUCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """One step, from `[batch, features]` or `[features]`, to the next `h`."""
        if not torch.jit.is_scripting():
            return cast(Tensor, _forward(self, "GRU", input, hx))
        return self._in_pytorch(input, hx)


class RNNCell(Freezable, nn.RNNCell):
    """`torch.nn.RNNCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.RNNCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """One step, from `[batch, features]` or `[features]`, to the next `h`."""
        if not torch.jit.is_scripting():
            return cast(Tensor, _forward(self, _MODES.get(self.nonlinearity), input, hx))
        return self._in_pytorch(input, hx)
