"""A call on PyTorch's own code: off the CPU, under `torch.func`, and under tracing or export."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from . import _layouts, _private
from ._bridge import ArgumentError, is_exporting, is_transformed
from ._call import Call, Counts, State, as_state, close_layer, open_layer
from ._onnx import run_nodes
from ._steps import run_steps

_STOCK: dict[str, Any] = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN_TANH": nn.RNN, "RNN_RELU": nn.RNN}


def as_leaf(module: nn.Module, proxy: fx.Proxy, *arguments: object, **options: object) -> Any:
    """Records a call for `torch.fx`, which only treats PyTorch's own classes as leaves."""
    tracer: Any = proxy.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (proxy, *arguments), options)


def in_pytorch(
    layer: nn.RNNBase, input: Tensor | PackedSequence, hx: State | None, lengths: Counts | None, reset: object
) -> Any:
    """A layer's `forward`. A call that PyTorch has too goes to it as it came."""
    if isinstance(input, fx.Proxy):
        options = {name: value for name, value in (("lengths", lengths), ("reset", reset)) if value is not None}
        return as_leaf(layer, input, hx, **options)
    if isinstance(input, PackedSequence):
        _check_packed(input, reset is not None)
    if lengths is None and reset is None:
        return _STOCK[layer.mode].forward(layer, input, hx)
    call = open_layer(layer, input, hx, lengths, reset)
    return close_layer(layer, input, call, run(layer, call))


def run(module: Any, call: Call) -> list[Tensor]:
    """A `call` of a layer or a cell."""
    if call.is_cell:
        return _parts(module._in_pytorch(call.x, as_state(call.state) if call.state else None))
    if call.packed is not None:
        _check_packed(call.packed, call.reset is not None)
        y, *state = _stock(module, call.packed, call.state)
        return [y.data, *state]
    if not call.batch_first:
        return _time_first(module, call)
    reset = None if call.reset is None else call.reset.t()
    y, *state = _time_first(module, call._replace(x=call.x.transpose(0, 1), batch_first=False, reset=reset))
    return [y.transpose(0, 1), *state]


def _parts(state: State) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _stock(layer: nn.RNNBase, input: Tensor | PackedSequence, state: list[Tensor]) -> list[Any]:
    y, final = _STOCK[layer.mode].forward(layer, input, as_state(state) if state else None)
    return [y, *_parts(final)]


def _check_packed(sequence: PackedSequence, has_reset: bool) -> None:
    if has_reset or _layouts.has_empty(sequence):
        raise NotImplementedError(
            "PyTorch's own code takes this call, and cannot serve a PackedSequence with a reset or a sequence of "
            "length 0. Pass a padded tensor and lengths."
        )


def _check_lengths(x: Tensor, lengths: Tensor) -> None:
    if not is_transformed():
        _layouts.padded(x, lengths, False)
        return
    # A transform hides their memory, and under `vmap` these are the lengths of all its calls.
    (steps, batch), values = x.shape[:2], torch.func.debug_unwrap(lengths)
    if lengths.shape != (batch,) or ((values < 0) | (values > steps) | (values % 1 != 0)).any():
        raise ArgumentError(f"lengths must be {batch} whole numbers, each from 0 to {steps}.")


def _time_first(layer: nn.RNNBase, call: Call) -> list[Tensor]:
    """`call.x` is `[time, batch, features]`."""
    x, lengths, reset = call.x, call.lengths, call.reset
    if lengths is None and reset is None:
        y, *state = _stock(layer, x.transpose(0, 1) if layer.batch_first else x, call.state)
        return [y.transpose(0, 1) if layer.batch_first else y, *state]

    lengths = lengths if lengths is None or isinstance(lengths, Tensor) else torch.as_tensor(lengths)
    is_tracing = _private.is_jit_tracing()
    is_symbolic = is_tracing or torch.compiler.is_compiling()
    if lengths is not None and not is_symbolic:
        _check_lengths(x, lengths)
    if reset is not None and (is_tracing or is_exporting()):
        raise NotImplementedError("a call with reset cannot be traced or exported: no standard operator takes one.")

    if lengths is not None and reset is None:
        if is_tracing or not (is_symbolic or is_transformed() or lengths.numel() == 0 or lengths.min() == 0):
            y, *state = _stock(layer, pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False), call.state)
            return [pad_packed_sequence(y, total_length=x.size(0))[0], *state]
        if torch.onnx.is_in_onnx_export():
            y, state = run_nodes(call.structure, x, call.state, call.weights, lengths)
            return [y, *state]

    steps = torch.arange(len(x), device=x.device)[:, None]
    live = (steps < (len(x) if lengths is None else lengths.to(x.device))).expand(x.shape[:2])
    reset = None if reset is None else reset.to(x.device, torch.bool)
    y, state = run_steps(call.structure, x, call.state, call.weights, live, reset, call.dropout)
    return [y, *state]
