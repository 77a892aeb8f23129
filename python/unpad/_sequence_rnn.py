"""Android's sequence RNN operations, as NNAPI and TFLite define them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from ._arrays import F32, Array, DType, compute_type, empty, float_type, floats, optional_vector
from ._batch import padded_layout

_ACTIVATIONS = {"none": 0, "relu": 1, "relu1": 2, "relu6": 3, "tanh": 4, "sigmoid": 6}
_FIELDS = ("weights", "recurrent_weights", "bias")
_Direction: TypeAlias = tuple[list[Array], Array | None]
"""The arrays of `_FIELDS`, and the aux weights."""


class SequenceRnnResult(NamedTuple):
    """The results of a sequence RNN, in the input's type and order of axes."""

    fw_output: Array
    """Rows of the forward units, followed by the backward units if the outputs are merged."""
    bw_output: Array | None
    """Rows of the backward units. None if merged, or if there is no backward direction."""
    fw_state: Array
    """`[batch, forward units]`"""
    bw_state: Array | None
    """`[batch, backward units]`. None if there is no backward direction."""


def _activation_code(activation: str | int | None) -> int:
    code = _ACTIVATIONS.get(str(activation).lower(), activation)
    if isinstance(code, bool) or not isinstance(code, int | np.integer) or code not in _ACTIVATIONS.values():
        raise ValueError(f"activation is {activation!r}, but must be a name or a code from {_ACTIVATIONS}.")
    return int(code)


def _optional(name: str, value: Any, dtype: DType) -> Array | None:
    return None if value is None else floats(name, value, dtype)


def _kept(name: str, value: Any) -> Array:
    """A copy in its own float type, since only an input says which type the arithmetic has."""
    return floats(name, value, float_type(value, F32)).copy()


def _direction(side: str, arrays: tuple[Any, ...], aux: Any) -> _Direction:
    for field, array in zip(_FIELDS, arrays, strict=True):
        if array is None:
            raise ValueError(f"{side}_{field} is None, but a direction needs all of its {', '.join(_FIELDS)}.")
    required = [_kept(f"{side}_{field}", array) for field, array in zip(_FIELDS, arrays, strict=True)]
    return required, None if aux is None else _kept(f"{side}_aux_weights", aux)


def _cast(direction: _Direction, dtype: DType) -> _Direction:
    required, aux = direction
    return [floats("a weight", array, dtype) for array in required], _optional("a weight", aux, dtype)


class SequenceRnn:
    """`bidirectional_sequence_rnn` with its weights packed once. Without `bw_` weights it runs forward only."""

    def __init__(
        self,
        fw_weights: Any,
        fw_recurrent_weights: Any,
        fw_bias: Any,
        bw_weights: Any = None,
        bw_recurrent_weights: Any = None,
        bw_bias: Any = None,
        fw_aux_weights: Any = None,
        bw_aux_weights: Any = None,
        activation: str | int | None = "tanh",
        parallel_linking: bool = False,
    ) -> None:
        dtype, backward = compute_type(float_type(fw_weights, F32)), (bw_weights, bw_recurrent_weights, bw_bias)
        has_backward = any(array is not None for array in (*backward, bw_aux_weights))
        self._fw = _direction("fw", (fw_weights, fw_recurrent_weights, fw_bias), fw_aux_weights)
        self._bw = _direction("bw", backward, bw_aux_weights) if has_backward else None
        self._options = (_activation_code(activation), bool(parallel_linking))
        self._dtype = dtype
        self._natives: dict[DType, _native.SequenceRnn] = {}
        self._computing_in(dtype)

    def _computing_in(self, dtype: DType) -> _native.SequenceRnn:
        if dtype not in self._natives:
            fw, bw = _cast(self._fw, dtype), self._bw and _cast(self._bw, dtype)
            self._natives[dtype] = _native.SequenceRnn(fw, bw, *self._options)
        return self._natives[dtype]

    def __call__(
        self,
        input: Any,
        fw_hidden_state: Any = None,
        bw_hidden_state: Any = None,
        aux_input: Any = None,
        time_major: bool = False,
        merge_outputs: bool = False,
        lengths: Any = None,
        *,
        mask: Any = None,
    ) -> SequenceRnnResult:
        """Run `input`, `[batch, time, features]` unless `time_major`. A state of None is zeros."""
        dtype = float_type(input, self._dtype)
        values = floats("input", input, dtype)
        if values.ndim != 3:
            raise ValueError(f"input has shape {list(values.shape)}, but must have rank 3.")
        if mask is None:
            first, second, _ = values.shape
            layout = _native.Layout.of_sequence_rnn(
                first, second, bool(time_major), optional_vector("lengths", lengths)
            )
        else:
            layout = padded_layout(values.shape, lengths, not time_major, mask)
        native = self._computing_in(compute_type(dtype))
        outputs = [empty((*values.shape[:2], size), dtype) for size in native.output_sizes(bool(merge_outputs))]
        states = [
            _optional("fw_hidden_state", fw_hidden_state, dtype),
            _optional("bw_hidden_state", bw_hidden_state, dtype),
        ]
        fw_state, bw_state = native.run(values, _optional("aux_input", aux_input, dtype), layout, states, outputs)
        return SequenceRnnResult(outputs[0], outputs[1] if len(outputs) == 2 else None, fw_state, bw_state)

    def __reduce__(self) -> tuple[Any, ...]:
        bw, bw_aux = self._bw or ((None,) * 3, None)
        return SequenceRnn, (*self._fw[0], *bw, self._fw[1], bw_aux, *self._options)


def bidirectional_sequence_rnn(
    input: Any,
    fw_weights: Any,
    fw_recurrent_weights: Any,
    fw_bias: Any,
    fw_hidden_state: Any,
    bw_weights: Any,
    bw_recurrent_weights: Any,
    bw_bias: Any,
    bw_hidden_state: Any,
    aux_input: Any = None,
    fw_aux_weights: Any = None,
    bw_aux_weights: Any = None,
    activation: str | int | None = "tanh",
    time_major: bool = False,
    merge_outputs: bool = False,
    parallel_linking: bool = False,
    lengths: Any = None,
    *,
    mask: Any = None,
) -> SequenceRnnResult:
    """Each direction computes `h = activation(x·Wᵀ + aux·Wauxᵀ + h·Rᵀ + bias)`.

    `input` and `aux_input` are `[batch, time, features]`, or `[time, batch, features]` if `time_major`.
    For each direction, weights are `[units, features]`, recurrent weights `[units, units]`, the bias `[units]`
    and the hidden state `[batch, units]`. With `parallel_linking` the backward direction reads `aux_input` in
    place of `input`. `activation` is "none", "relu", "relu1", "relu6", "tanh" or "sigmoid", or its NNAPI code.
    `lengths`, `[batch]`, or a `mask` of the input's shape without its features, says which steps are real.
    """
    if bw_weights is None:
        raise ValueError("bw_weights is None. To run one direction alone, use unpad.SequenceRnn.")
    fw, bw = (fw_weights, fw_recurrent_weights, fw_bias), (bw_weights, bw_recurrent_weights, bw_bias)
    rnn = SequenceRnn(*fw, *bw, fw_aux_weights, bw_aux_weights, activation, parallel_linking)
    return rnn(input, fw_hidden_state, bw_hidden_state, aux_input, time_major, merge_outputs, lengths, mask=mask)
