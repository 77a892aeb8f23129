"""`LSTM`, `GRU` and `RNN`."""

from contextlib import suppress
from functools import partial
from inspect import signature
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _cuda, _dispatch, _dynamo, _operators, _private
from ._bridge import FLOATS, PUBLIC_MODULE, is_exporting, is_transformed, obstacle, uncompiled
from ._call import Counts, MixedStateError, State, close_layer, open_layer
from ._fallback import in_pytorch
from ._frozen import Freezable
from ._portable import by_lengths
from ._script import ScriptsOne, ScriptsPair


def _is_operator(layer: nn.RNNBase, input: Tensor | PackedSequence, *options: object) -> bool:
    x = input.data if isinstance(input, PackedSequence) else input
    if not _operators.is_recorded(x) or x.dtype not in FLOATS:
        return False
    if not is_exporting() or x is not input or x.is_nested or any(option is not None for option in options):
        return True
    # Where PyTorch's own operator will do, the exported program can do without unpad. It fixes the number of steps.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return x.is_cpu and not has_static_value(x.size(1 if layer.batch_first and x.ndim == 3 else 0))


def _as_operator(
    layer: nn.RNNBase,
    input: Tensor | PackedSequence,
    hx: State | None,
    lengths: Counts | None,
    reset: object,
    mask: object,
) -> Any:
    call = open_layer(layer, input, hx, lengths, reset, mask)
    return close_layer(layer, input, call, _operators.run_layer(call))


@uncompiled
def _forward(
    layer: Any, input: Tensor | PackedSequence, hx: State | None, lengths: Counts | None, reset: object, mask: object
) -> Any:
    x = input.data if isinstance(input, PackedSequence) else input
    reason = obstacle(x)
    if reason is not None and not _cuda.is_open_to(x):
        _dispatch.report(layer, reason)
        if _is_operator(layer, input, lengths, reset, mask):
            return _as_operator(layer, input, hx, lengths, reset, mask)
        return in_pytorch(layer, input, hx, lengths, reset, mask)
    try:
        call = open_layer(layer, input, hx, lengths, reset, mask)
    except MixedStateError as error:
        # Some of PyTorch's kernels promote an LSTM's `c`. The others' errors do not name it.
        with suppress(RuntimeError):
            results = in_pytorch(layer, input, hx, lengths, reset, mask)
            _dispatch.report(layer, str(error).rstrip("."))
            return results
        raise
    if call.offsets is not None and call.lengths is not None:
        return close_layer(layer, input, call, by_lengths(call, partial(_dispatch.run, layer)))
    return close_layer(layer, input, call, _dispatch.run(layer, call))


class Layer(Freezable):
    """What the three layers add to PyTorch's. It has no state: a module is converted by changing its class."""

    # TorchScript picks one of these by the input's type, in place of `forward`.
    __overloads__: ClassVar[dict[str, list[str]]] = {"forward": ["_script_padded", "_script_packed"]}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        script_own_forward(cls)

    @torch.jit.unused
    def forward(self, input: Any, hx: Any = None, lengths: Any = None, reset: Any = None, mask: Any = None) -> Any:
        """As PyTorch's, and returns the output and the final state.

        With `lengths`, `[batch]`, `input` is a padded tensor, and so is the output, which is zero past each length.
        `mask`, in its place, has the shape of `input` without its features, and is true where a step is real.
        `input` may also be a jagged nested tensor, `[batch, time, features]`, and then so is the output.
        `reset` has the shape of `input` without its features, and marks the steps before which the state is zeroed.
        """
        if torch.compiler.is_dynamo_compiling():
            layer = cast(nn.RNNBase, self)
            if _is_operator(layer, input, lengths, reset, mask):
                return _as_operator(layer, input, hx, lengths, reset, mask)
            # Otherwise the graph breaks here, as it does at PyTorch's own layers.
            if is_exporting() or is_transformed() or _private.dynamo_traces_layers():
                return in_pytorch(layer, input, hx, lengths, reset, mask)
        return _forward(self, input, hx, lengths, reset, mask)

    # The tracing ONNX exporter passes every parameter's default by position, so the last two only seem keyword-only.
    vars(forward)["__signature__"] = signature(
        lambda self, input, hx=None, lengths=None, *, reset=None, mask=None: None
    )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[assignment]
        # Scripting leaves the names of private methods in the module.
        state.pop("__overloads__", None)
        return state


_dynamo.admit(Layer)


def script_own_forward(cls: type) -> None:
    """Has TorchScript compile the `forward` of a layer's subclass, if it has one, and not our overloads."""
    if issubclass(cls, Layer) and cls.forward is not Layer.forward:
        cls.__overloads__ = {}


class LSTM(Layer, ScriptsPair, nn.LSTM):
    """`torch.nn.LSTM` on unpad's engine. Its call also takes `lengths`, `mask` and `reset`."""

    __module__ = PUBLIC_MODULE


class GRU(Layer, ScriptsOne, nn.GRU):
    """`torch.nn.GRU` on unpad's engine. Its call also takes `lengths`, `mask` and `reset`."""

    __module__ = PUBLIC_MODULE


class RNN(Layer, ScriptsOne, nn.RNN):
    """`torch.nn.RNN` on unpad's engine. Its call also takes `lengths`, `mask` and `reset`."""

    __module__ = PUBLIC_MODULE
