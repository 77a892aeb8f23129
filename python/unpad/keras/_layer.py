"""Turns the call of a recurrent layer into a `Loop`, and its results into what Keras's own loop gives.

Keras still does all that is around the loop: initial and stateful states, dropout masks, casts, merging directions.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import keras
from keras import layers, ops
from keras.src.backend import common

from . import _backend
from ._activations import ACTIVATIONS
from ._backend import Backend
from ._cells import Activation, Cell, Kind, Value
from ._convert import Layer
from ._loop import Loop

Results: TypeAlias = tuple[Value, Value, list[Value]]
"""The last output, all outputs, and the final states."""

_BACKEND = _backend.load()
_KINDS: dict[type, Kind] = {layers.LSTMCell: "lstm", layers.GRUCell: "gru", layers.SimpleRNNCell: "simple"}
_STOCK_LOOPS = {stock.inner_loop for stock in (layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN)}
_COMPUTED_IN = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "float64": "float64"}


def is_recurrent(layer: Layer) -> bool:
    return isinstance(layer, layers.RNN)


def is_accelerated(layer: Layer) -> bool:
    return getattr(vars(layer).get("inner_loop"), "__func__", None) is inner_loop


def refusal(layer: Layer, reason: str) -> str:
    return f"the {type(layer).__name__} {layer.name!r} runs without unpad: {reason}."


def is_compiled_without_engine(model: Layer) -> bool:
    return bool(_BACKEND and _BACKEND.refuses_jit and getattr(model, "compiled", False) and model.jit_compile)


@cache
def _activation_names() -> dict[int, str]:
    """By identity, since a user's own activation need not be hashable."""
    known = {function: name for name, function in vars(keras.activations).items() if name in ACTIVATIONS}
    known |= {ops.relu: "relu", ops.sigmoid: "sigmoid", ops.tanh: "tanh", **(_BACKEND.activations if _BACKEND else {})}
    return {id(function): name for function, name in known.items()}


def _activations(cell: Layer) -> list[Activation]:
    return [cell.activation] if type(cell) is layers.SimpleRNNCell else [cell.activation, cell.recurrent_activation]


def obstacle(layer: Layer, x: Value | None = None) -> str | None:
    """Why the engine takes no call of `layer`, or none on `x`. None if it does."""
    cell = layer.cell
    if _BACKEND is None:
        return _backend.obstacle()
    if type(layer).inner_loop not in _STOCK_LOOPS or ("inner_loop" in vars(layer) and not is_accelerated(layer)):
        return "it overrides inner_loop, which unpad would replace"
    if type(cell) not in _KINDS:
        return f"its cell is a {type(cell).__name__}"
    if "call" in vars(cell) or cell.activity_regularizer is not None:
        return "its cell has a call or an activity regularizer of its own"
    for function in _activations(cell):
        if id(function) not in _activation_names():
            return f"its activation {getattr(function, '__name__', type(function).__name__)} is not built in"
    if getattr(layer, "use_cudnn", None) is True:
        return "it has use_cudnn=True"
    if 1 in (cell.dropout, cell.recurrent_dropout):
        return "it has a dropout rate of 1"
    return _BACKEND.obstacle(x)


def _fits(shape: Sequence[object], wanted: Sequence[object]) -> bool:
    """A size that is only known at run time is checked then."""
    return len(shape) == len(wanted) and all(None in (a, b) or a == b for a, b in zip(shape, wanted, strict=True))


def _misfit(cell: Layer, x: Value, states: list[Value], mask: Value | None) -> str | None:
    """Keras broadcasts some of these, and has errors of its own for the rest."""
    if not _fits(x.shape, (None, None, cell.kernel.shape[0])):
        return f"its input has shape {tuple(x.shape)}"
    if keras.backend.standardize_dtype(x.dtype) not in _COMPUTED_IN:
        return f"its input has dtype {x.dtype}"
    count = 2 if type(cell) is layers.LSTMCell else 1
    if len(states) != count or not all(_fits(state.shape, (x.shape[0], cell.units)) for state in states):
        return f"its initial states have shapes {[tuple(state.shape) for state in states]}"
    if mask is not None and not _fits(mask.shape, x.shape[:2]):
        return f"its mask has shape {tuple(mask.shape)}"
    return None


def _serve(backend: Backend, layer: Layer, x: Value, states: Value, mask: Value, training: bool) -> Results | None:
    """The engine's results. None, with a warning, if it does not take the call."""
    states, mask = keras.tree.flatten(states), keras.tree.flatten(mask)[0]
    if mask is not None and len(mask.shape) == 3 and mask.shape[2] == 1:
        mask = mask[..., 0]
    if reason := obstacle(layer, x) or _misfit(layer.cell, x, states, mask):
        warnings.warn(refusal(layer, reason), stacklevel=1)
        return None
    return _run(backend, layer, x, states, None if mask is None else ops.cast(mask, "bool"), training)


_serve_unseen = _BACKEND.hide(_serve) if _BACKEND else _serve


def inner_loop(layer: Layer, sequences: Value, initial_state: Value, mask: Value, training: bool = False) -> Results:
    """As `keras.layers.RNN.inner_loop`."""
    results: Results | None = None
    if _BACKEND is not None and not (common.symbolic_scope.in_symbolic_scope() or _BACKEND.is_exporting()):
        results = _serve_unseen(_BACKEND, layer, sequences, initial_state, mask, training)
    if results is None:
        results = type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    return results


def _call(cell: Layer, x: Value, states: list[Value], training: bool) -> tuple[Cell, list[Value]]:
    """What `cell` computes at this call, and its operands."""
    # The layer has drawn these already, so they are the ones that Keras would use.
    input_masks = keras.tree.flatten(cell.get_dropout_mask(None)) if training and cell.dropout else []
    recurrent = training and cell.recurrent_dropout
    state_masks = keras.tree.flatten(cell.get_recurrent_dropout_mask(None)) if recurrent else []
    weights = [ops.convert_to_tensor(cell.kernel), ops.convert_to_tensor(cell.recurrent_kernel)]
    if cell.use_bias:
        weights.append(ops.reshape(cell.bias, (-1,)))
    names = [_activation_names()[id(function)] for function in _activations(cell)]
    described = Cell(
        kind=_KINDS[type(cell)],
        inputs=cell.kernel.shape[0],
        units=cell.units,
        activation=names[0],
        recurrent_activation=names[-1],
        use_bias=bool(cell.use_bias),
        reset_after=bool(getattr(cell, "reset_after", False)),
        input_masks=len(input_masks),
        state_masks=len(state_masks),
    )
    dtype = _COMPUTED_IN[keras.backend.standardize_dtype(x.dtype)]
    operands = [x, *input_masks, *state_masks, *states, *weights]
    return described, [ops.cast(operand, dtype) for operand in operands]


def _run(backend: Backend, layer: Layer, x: Value, states: list[Value], mask: Value | None, training: bool) -> Results:
    if layer.stateful:
        # Keras writes the final states over these, and PyTorch's backward pass reads them after that.
        states = list(map(ops.copy, states))
    cell, operands = _call(layer.cell, x, states, training)
    # Before any real step, a repeated output is zero, or in JAX's rolled loop the initial state.
    starts_from_state = backend.masked_output_is_state and not layer.unroll
    zeroes = layer.zero_output_for_mask and not (backend.masked_output_is_state and layer.unroll)
    repeats = mask is not None and (layer.unroll or not zeroes)
    loop = Loop(cell, bool(layer.return_sequences), bool(layer.go_backwards), bool(repeats), backend.other_slopes)
    results = backend.run(loop, mask, operands)

    if not loop.sequences:
        last = results[0]
        if mask is not None and zeroes:
            last = _where(mask[:, 0 if loop.reverse else -1], last)
        elif mask is not None and not starts_from_state:
            last = _where(ops.any(mask, axis=1), last)
        return last, last, results

    outputs, *final = results
    outputs = ops.flip(outputs, axis=1) if loop.reverse else outputs
    if mask is not None and zeroes and layer.unroll:
        # Keras's unrolled loop zeroes by the mask as it was given, even where the outputs are reversed.
        outputs = _where(mask, outputs)
    elif repeats and starts_from_state:
        has_begun = ops.cumsum(ops.flip(mask, axis=1) if loop.reverse else mask, axis=1, dtype="int32") > 0
        outputs = ops.where(has_begun[..., None], outputs, operands[cell.states.start][:, None])
    return final[0], outputs, final


def _where(is_kept: Value, rows: Value) -> Value:
    """`rows`, with zeros for those that are not kept."""
    return ops.where(ops.expand_dims(is_kept, -1), rows, ops.zeros_like(rows))
