"""The engine as a callback in TensorFlow's graph, which lends it tensors and takes its arrays without a copy."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import control_flow_util

from .._arrays import Array
from . import _reference
from ._backend import Backend, callers
from ._cells import Value
from ._loop import ABSENT, NO_MASK, Loop

_EXPORTERS = (
    "keras.src.export.",
    "tensorflow.lite.",
    "tensorflow.python.saved_model.save.",
    "tf2onnx.",
    "openvino.",
    "coremltools.",
    "tensorflowjs.",
)
_UNSAVEABLE = (
    "This function was traced with unpad's engine in it. "
    "Call unpad.keras.restore(model) and trace it again, or use model.export."
)
_GRADIENT_LOST = (
    "This function was traced with unpad's engine in it and then vectorized, which loses the engine's gradient. "
    "Call unpad.keras.restore(model) and trace it again."
)


def _is_exporting() -> bool:
    return not tf.executing_eagerly() and any(caller.startswith(_EXPORTERS) for caller in callers())


def _is_vectorizing() -> bool:
    """`tf.vectorized_map` and a tape's `jacobian` rewrite what they trace, and drop its custom gradients."""
    package = "tensorflow.python.ops.parallel_for."
    return not tf.executing_eagerly() and any(caller.startswith(package) for caller in callers())


def _obstacle(x: Value | None) -> str | None:
    if other := {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}:
        return f"TensorFlow runs on a {other.pop()}"
    if x is None:
        return None
    if not isinstance(x, tf.Tensor):
        return f"its input is a {type(x).__name__}"
    if not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return "it is being compiled by XLA, as jit_compile=True asks"
    if tf.distribute.has_strategy():
        return "it runs under a tf.distribute strategy"
    if _is_vectorizing():
        return "it is inside tf.vectorized_map"
    if op_callbacks.should_invoke_op_callbacks():  # The unused parts of a tape may hold NaN.
        return "tf.debugging is watching every operation"
    return None


def _threads() -> int | None:
    return tf.config.threading.get_intra_op_parallelism_threads() or None


def _on_arrays(function: Callable[..., list[Array]], tensors: Sequence[Value], count: int) -> list[Value]:
    """The `count` arrays that `function` makes of `tensors`, of the last one's dtype. Run eagerly, they stay arrays."""
    if tf.executing_eagerly():
        return function(*(each if isinstance(each, np.ndarray) else np.asarray(memoryview(each)) for each in tensors))
    if tf.inside_function():
        tf.compat.v1.get_default_graph().mark_as_unsaveable(_UNSAVEABLE)
    return list(tf.numpy_function(function, tensors, [tensors[-1].dtype] * count, stateful=False, name="unpad"))


def _as_result(value: Value, shape: Sequence[int | None]) -> Value:
    """Should a graph lose the custom gradient around it, differentiating it is an error, and does not give zeros."""
    tensor = tf.convert_to_tensor(value)
    tensor.set_shape(shape)
    return tensor if tf.executing_eagerly() else tf.raw_ops.PreventGradient(input=tensor, message=_GRADIENT_LOST)


def _run(loop: Loop, mask: Value | None, operands: Sequence[Value]) -> list[Value]:
    if forwardprop_util.pack_tangents(list(operands))[1]:
        # The engine has no forward mode, and a `ForwardAccumulator` would lose its tangents.
        return _reference.results(loop, mask, operands)
    threads, is_masked = _threads(), mask is not None
    is_watched = [record.should_record_backprop([operand]) for operand in operands]
    shapes = loop.result_shapes(*operands[0].shape[:2])

    def forward(mask: Array, *operands: Array) -> list[Array]:
        return loop.forward(mask, operands, any(is_watched), threads)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def run(mask: Value, *operands: Value) -> tuple[list[Value], Callable[..., list[Value | None]]]:
        tape, *results = _on_arrays(forward, [mask, *operands], 1 + len(shapes))

        def gradient(*gradients: Value | None) -> list[Value | None]:
            is_dropout = [0 < index < loop.cell.states.start for index in range(len(operands))]
            wanted = [not each for each in is_dropout]
            # What no tape watched may yet be asked for, through the function that is being traced. An operation of
            # its own gives that, and TensorFlow drops it if nobody does.
            likely = wanted if tf.executing_eagerly() else [a and b for a, b in zip(wanted, is_watched, strict=True)]
            unlikely = [a and not b for a, b in zip(wanted, likely, strict=True)]
            found: dict[int, Value] = {}
            for chosen in filter(any, (likely, unlikely)):
                found |= _backward(loop, mask, is_masked, operands, tape, gradients, chosen)
            return [None, *map(found.get, range(len(operands)))]

        return [_as_result(result, shape) for result, shape in zip(results, shapes, strict=True)], gradient

    return list(run(mask if is_masked else tf.constant(NO_MASK), *operands))


def _backward(
    loop: Loop,
    mask: Value,
    is_masked: bool,
    operands: Sequence[Value],
    tape: Value,
    gradients: Sequence[Value | None],
    wanted: list[bool],
) -> dict[int, Value]:
    """The gradients of the `wanted` operands, by index."""
    threads, count = _threads(), len(operands)
    chosen = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    reached = [index for index, gradient in enumerate(gradients) if gradient is not None]

    def backward(mask: Array, tape: Array, *arrays: Array) -> list[Array]:
        given = dict(zip(reached, arrays[count:], strict=True))
        whole = [given.get(index, np.empty(ABSENT, tape.dtype)) for index in range(len(gradients))]
        targets = loop.backward(mask, arrays[:count], tape, whole, wanted, threads)
        return [targets[index] for index in chosen]

    def is_unrolled() -> bool:
        """TensorFlow cannot vectorize the gradient of the reference's loop."""
        return operands[0].shape[1] is not None and _is_vectorizing()

    def by_reference(mask: Value, tensors: Sequence[Value]) -> list[Value | None]:
        # One tensor may be two operands, and each needs a gradient of its own.
        distinct = [tf.identity(operand) for operand in tensors[:count]]
        with tf.GradientTape() as inner:
            inner.watch(distinct)
            results = _reference.results(loop, mask if is_masked else None, distinct, is_unrolled())
        return list(inner.gradient([results[i] for i in reached], [distinct[i] for i in chosen], tensors[count:]))

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def run(mask: Value, *tensors: Value) -> tuple[list[Value], Callable[..., list[Value | None]]]:
        def second(*seeds: Value | None) -> list[Value | None]:
            distinct = [tf.identity(tensor) for tensor in tensors]
            with tf.GradientTape() as outer:
                outer.watch(distinct)
                firsts = by_reference(mask, distinct)
            seeded = [(a, b) for a, b in zip(firsts, seeds, strict=True) if a is not None and b is not None]
            return [None, *outer.gradient([first for first, _ in seeded], distinct, [seed for _, seed in seeded])]

        targets = _on_arrays(backward, [mask, tape, *tensors], len(chosen))
        return [_as_result(target, tensors[i].shape) for target, i in zip(targets, chosen, strict=True)], second

    tensors = [*operands, *(tf.convert_to_tensor(gradients[index]) for index in reached)]
    if not tf.executing_eagerly():
        # The forward pass may be another function, whose tensors the second gradient cannot reach.
        mask, *tensors = map(tf.identity, [mask, *tensors])
    return dict(zip(chosen, by_reference(mask, tensors) if is_unrolled() else run(mask, *tensors), strict=True))


BACKEND = Backend(
    run=_run,
    is_exporting=_is_exporting,
    obstacle=_obstacle,
    activations={tf.nn.relu: "relu", tf.sigmoid: "sigmoid", tf.tanh: "tanh"},
    other_slopes=frozenset({"celu", "selu"}),
    refuses_jit=True,
)
