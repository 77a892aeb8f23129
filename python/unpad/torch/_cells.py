"""`LSTMCell`, `GRUCell` and `RNNCell`."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from . import _dispatch
from ._bridge import PUBLIC_MODULE, as_in_pytorch, is_vmapped, obstacle, uncompiled
from ._call import close_cell, open_cell
from ._fallback import as_leaf, step_cell
from ._frozen import Freezable
from ._steps import Structure

_LSTM, _GRU = Structure("LSTM", 1, 1), Structure("GRU", 1, 1)
_SIMPLE = {"tanh": Structure("RNN_TANH", 1, 1), "relu": Structure("RNN_RELU", 1, 1)}


def _laid_out_as(given: Tensor, h: Tensor) -> Tensor:
    """PyTorch's GRU cell keeps the order in memory of the state that it is given. A dropout mask follows that."""
    return h.t().contiguous().t() if 0 < given.stride(0) < given.stride(1) else h


@uncompiled
def _forward(cell: Any, structure: Structure, x: Tensor, hx: object) -> Any:
    reason = obstacle(x)
    if reason is None:
        try:
            call = open_cell(cell, structure, x, hx)
            outputs = _dispatch.run(cell, call)
            if structure is _GRU and hx is not None and not call.state[0].is_contiguous():
                outputs = [_laid_out_as(call.state[0], outputs[0])]
            return close_cell(x, outputs)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            # PyTorch has its own words for arguments that do not fit, and broadcasts a few of them.
            reason = str(error)
    _dispatch.report(cell, reason)
    if is_vmapped():
        return close_cell(x, step_cell(open_cell(cell, structure, x, hx)))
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
