"""A call on PyTorch's own code: off the CPU, under `torch.func`, and under tracing or export."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from . import _layouts, _private
from ._bridge import ArgumentError, is_traced, is_transformed, is_vmapped
from ._call import Call, Counts, State, as_state, close_layer, open_layer
from ._onnx import run_nodes
from ._portable import by_lengths
from ._steps import run_steps

_STOCK: dict[str, Any] = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN_TANH": nn.RNN, "RNN_RELU": nn.RNN}
_SIMPLE_KERNELS = {"GRU": torch.gru_cell, "RNN_TANH": torch.rnn_tanh_cell, "RNN_RELU": torch.rnn_relu_cell}
"""The cells whose state is one tensor."""


def as_leaf(module: nn.Module, proxy: fx.Proxy, *arguments: object, **options: object) -> Any:
    """Records a call for `torch.fx`, which only treats PyTorch's own classes as leaves."""
    tracer: Any = proxy.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (proxy, *arguments), options)


def in_pytorch(
    layer: nn.RNNBase,
    input: Tensor | PackedSequence,
    hx: State | None,
    lengths: Counts | None,
    reset: object,
    mask: object,
) -> Any:
    """A layer's `forward`. A call that PyTorch has too goes to it as it came."""
    given = {"lengths": lengths, "reset": reset, "mask": mask}
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(input, fx.Proxy):
        return as_leaf(layer, input, hx, **options)
    if not options and _suits_stock(input):
        return _STOCK[layer.mode].forward(layer, input, hx)
    call = open_layer(layer, input, hx, lengths, reset, mask)
    return close_layer(layer, input, call, run(layer, call))


def run(module: Any, call: Call) -> list[Tensor]:
    """A `call` of a layer or a cell. A layer's can do without its `module`, but then runs step by step."""
    if call.is_cell:
        return _cell(module, call)
    if call.packed is not None and module is not None and call.reset is None and _suits_stock(call.packed):
        y, *state = _stock(module, call.packed, call.state)
        return [y.data, *state]
    if call.packed is not None or call.offsets is not None:
        return by_lengths(call, partial(_time_first, module))
    if not call.batch_first:
        return _time_first(module, call)
    reset, mask = [None if marks is None else marks.t() for marks in (call.reset, call.mask)]
    y, *state = _time_first(module, call._replace(x=call.x.transpose(0, 1), batch_first=False, reset=reset, mask=mask))
    return [y.transpose(0, 1), *state]


def _cell(cell: nn.RNNCellBase, call: Call) -> list[Tensor]:
    """PyTorch's kernel. Its `forward` would compute a parametrised weight a second time."""
    (mode, _, _), weights, x, state = call[:4]
    if x.ndim != 2 or (state and not state[0].ndim == state[-1].ndim == 2):
        raise ValueError("its input or its state has too few or too many axes")
    if not state:
        zeros = torch.zeros(x.shape[0], cell.hidden_size, dtype=x.dtype, device=x.device)
        state = [zeros, zeros]
    if mode == "LSTM":
        return [*torch.lstm_cell(x, state, *weights)]
    return [_SIMPLE_KERNELS[mode](x, state[0], *weights)]


def step_cell(call: Call) -> list[Tensor]:
    """A cell's `call` without PyTorch's kernel, which writes in place where `vmap` cannot."""
    state = [part[None] for part in call.state]
    live = torch.ones(1, len(call.x), dtype=torch.bool, device=call.x.device)
    return [part[0] for part in run_steps(call.structure, call.x[None], state, call.weights, live, None)[1]]


def _suits_stock(input: object) -> bool:
    """Whether PyTorch's own layer takes it, or has its own words for why not."""
    if is_vmapped():
        return False
    if isinstance(input, PackedSequence):
        return not _layouts.has_empty(input)
    return not (isinstance(input, Tensor) and input.is_nested)


def _parts(state: State) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _stock(layer: nn.RNNBase, input: Tensor | PackedSequence, state: list[Tensor]) -> list[Any]:
    y, final = _STOCK[layer.mode].forward(layer, input, as_state(state) if state else None)
    return [y, *_parts(final)]


def _check_lengths(x: Tensor, lengths: Tensor) -> None:
    if not is_transformed():
        _layouts.padded(x, lengths, False)
        return
    # A transform hides their memory, and under `vmap` these are the lengths of all its calls.
    (steps, batch), values = x.shape[:2], torch.func.debug_unwrap(lengths)
    if lengths.shape != (batch,) or ((values < 0) | (values > steps) | (values % 1 != 0)).any():
        raise ArgumentError(f"lengths must be {batch} whole numbers, each from 0 to {steps}.")


def _check_mask(mask: Tensor) -> None:
    """One that is added to attention scores has 0 where a step is real, and would be read inside out."""
    values = torch.func.debug_unwrap(mask)
    if mask.dtype.is_signed and not (values >= 0).all():
        least = values.min().item()
        raise ArgumentError(f"mask holds {least}, but must be true or 1 where a step is real, and 0 elsewhere.")


def _time_first(layer: nn.RNNBase | None, call: Call) -> list[Tensor]:
    """`call.x` is `[time, batch, features]`."""
    x, reset, mask = call.x, call.reset, call.mask
    lengths = (
        call.lengths if call.lengths is None or isinstance(call.lengths, Tensor) else torch.as_tensor(call.lengths)
    )
    if lengths is None and reset is None and mask is None and layer is not None and _suits_stock(x):
        y, *state = _stock(layer, x.transpose(0, 1) if layer.batch_first else x, call.state)
        return [y.transpose(0, 1) if layer.batch_first else y, *state]

    is_tracing = not torch.compiler.is_dynamo_compiling() and _private.is_jit_tracing()
    is_symbolic = torch.compiler.is_compiling() or is_traced()
    is_onnx = not is_tracing and is_symbolic and torch.onnx.is_in_onnx_export()
    if lengths is not None and not is_symbolic:
        _check_lengths(x, lengths)
    if mask is not None and not is_symbolic:
        _check_mask(mask)
    if reset is not None and (is_tracing or is_onnx):
        raise NotImplementedError("a call with reset cannot be traced, or exported to ONNX: no operator takes one.")

    can_pack = is_tracing or not (layer is None or reset is not None or is_symbolic or is_transformed())
    if mask is not None and (can_pack or is_onnx):
        return by_lengths(call, partial(_time_first, layer))
    if is_onnx:
        y, state = run_nodes(call.structure, x, call.state, call.weights, lengths)
        return [y, *state]
    if can_pack and layer is not None and lengths is not None and (is_tracing or (len(lengths) and lengths.min() > 0)):
        y, *state = _stock(layer, pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False), call.state)
        return [pad_packed_sequence(y, total_length=x.size(0))[0], *state]

    steps = torch.arange(len(x), device=x.device)[:, None]
    live = (steps < (len(x) if lengths is None else lengths.to(x.device))).expand(x.shape[:2])
    live = live if mask is None else mask.to(x.device, torch.bool)
    reset = None if reset is None else reset.to(x.device, torch.bool)
    y, state = run_steps(call.structure, x, call.state, call.weights, live, reset, call.dropout)
    return [y, *state]
