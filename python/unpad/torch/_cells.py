"""`LSTMCell`, `GRUCell` and `RNNCell`."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from . import _dispatch
from ._bridge import PUBLIC_MODULE, as_in_pytorch, obstacle, uncompiled
from ._call import close_cell, open_cell
from ._fallback import as_leaf
from ._frozen import Freezable
from ._steps import Structure

_LSTM, _GRU = Structure("LSTM", 1, 1), Structure("GRU", 1, 1)
_SIMPLE = {"tanh": Structure("RNN_TANH", 1, 1), "relu": Structure("RNN_RELU", 1, 1)}


@uncompiled
def _forward(cell: Any, structure: Structure, x: Tensor, hx: object) -> Any:
    reason = obstacle(x)
    if reason is None:
        try:
            return close_cell(x, _dispatch.run(cell, open_cell(cell, structure, x, hx)))
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            # PyTorch has its own words for arguments that do not fit, and broadcasts a few of them.
            reason = str(error)
    _dispatch.report(cell, reason)
    return as_leaf(cell, x, hx) if isinstance(x, fx.Proxy) else cell._in_pytorch(x, hx)


class LSTMCell(Freezable, nn.LSTMCell):
    """`torch.nn.LSTMCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.LSTMCell.forward)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """One step, from `[batch, features]` or `[features]`, to the next `(h, c)`."""
        if not torch.jit.is_scripting():  # noqa: SIM102 TorchScript only skips a block with this very test.
            if not torch.compiler.is_dynamo_compiling():
                return _forward(self, _LSTM, input, hx)  # type: ignore[no-any-return]
        return self._in_pytorch(input, hx)


class GRUCell(Freezable, nn.GRUCell):
    """`torch.nn.GRUCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.GRUCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """One step, from `[batch, features]` or `[features]`, to the next `h`."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not torch.compiler.is_dynamo_compiling():
                return _forward(self, _GRU, input, hx)  # type: ignore[no-any-return]
        return self._in_pytorch(input, hx)


class RNNCell(Freezable, nn.RNNCell):
    """`torch.nn.RNNCell` on unpad's engine."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.RNNCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """One step, from `[batch, features]` or `[features]`, to the next `h`."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not torch.compiler.is_dynamo_compiling() and self.nonlinearity in _SIMPLE:
                return _forward(self, _SIMPLE[self.nonlinearity], input, hx)  # type: ignore[no-any-return]
        return self._in_pytorch(input, hx)
