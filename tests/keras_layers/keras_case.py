"""Keras's own loop as the oracle, on the back end in `KERAS_BACKEND`. `make test-keras` runs each of the three."""

import contextlib
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import unpad.keras

# Each function is run once, so compiling it is nearly all the time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

keras = pytest.importorskip("keras", reason="Keras is not installed: see `make test-keras`")
layers, ops = keras.layers, keras.ops
BACKEND = keras.backend.backend()


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"it is for {' and '.join(backends)}")


@contextlib.contextmanager
def engine_calls():
    """Counts the calls, or the traces, that take the engine. A warning of unpad's is an error."""
    from unpad.keras import _layer

    with mock.patch.object(_layer, "_run", wraps=_layer._run) as spy, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unpad")
        yield spy


@contextlib.contextmanager
def on_engine():
    with engine_calls() as spy:
        yield
    assert spy.called


def random(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@contextlib.contextmanager
def blank_weights():
    """For weights that are about to be replaced. Keras's own are slow to draw under JAX, and fail in bfloat16."""

    def zeros(_, shape, dtype=None):
        return ops.convert_to_tensor(np.zeros(shape, "float32"), dtype)

    with (
        mock.patch.object(keras.initializers.Orthogonal, "__call__", zeros),
        mock.patch.object(keras.initializers.VarianceScaling, "__call__", zeros),
    ):
        yield


def randomise(model, scale=0.4):
    """Keras's zero biases would hide a misplaced one."""
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(scale * random(100 + index, *weight.shape, dtype=weight.dtype))
    return model


def assert_close(actual, expected, tolerance=2e-5):
    """Nested tensors have the same shapes and types, and the same values to a share of each one's largest."""
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert getattr(got, "dtype", float) == getattr(want, "dtype", float)
        got, want = (ops.convert_to_numpy(each).astype(np.float64) for each in (got, want))
        assert np.isfinite(want).all()
        bound = tolerance * max(np.abs(want).max(initial=0), 0.1)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, strict=True, err_msg=f"tensor {index}")


def gradients(loss, tensors):
    """The gradients of `loss(tensors)[0]`, which can be differentiated in turn, and `loss(tensors)[1]`."""
    if BACKEND == "jax":
        import jax

        return jax.grad(loss, has_aux=True)(tensors)
    if BACKEND == "torch":
        import torch

        is_inner = any(tensor.requires_grad for tensor in tensors)
        tensors = [tensor.view_as(tensor).requires_grad_() for tensor in tensors]
        value, extra = loss(tensors)
        return torch.autograd.grad(value, tensors, create_graph=is_inner, materialize_grads=True), extra
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value, extra = loss(tensors)
    return tape.gradient(value, tensors, unconnected_gradients="zero"), extra


def compiled(function):
    """As the back end's `fit` compiles by default."""
    if BACKEND == "jax":
        import jax

        return jax.jit(lambda *arguments: function(*arguments))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, autograph=False)
    return function


def weighted_sum(outputs):
    """A loss to which every element matters in its own way."""
    terms = (ops.multiply(ops.cast(y, "float32"), random(50 + index, *y.shape)) for index, y in enumerate(outputs))
    return sum(map(ops.sum, terms))


class Call:
    """A layer's call as a function of one list of tensors: the input, the initial states and the weights."""

    def __init__(self, layer, x, states=(), mask=None, training=False, scale=0.4):
        if not layer.built:
            with blank_weights():
                layer.build(x.shape)
            randomise(layer, scale)
        self.layer, self.mask, self.training, self.states = layer, mask, training, len(states)
        arrays = [x, *states, *(weight.numpy() for weight in layer.trainable_weights)]
        self.tensors = [ops.convert_to_tensor(array, array.dtype) for array in arrays]

    def loss(self, tensors):
        x, states, weights = tensors[0], tensors[1 : 1 + self.states], tensors[1 + self.states :]
        options = {"initial_state": list(states) or None, "training": self.training}
        if self.mask is not None:
            options["mask"] = ops.convert_to_tensor(self.mask)
        fixed = [variable.value for variable in self.layer.non_trainable_variables]
        outputs = keras.tree.flatten(self.layer.stateless_call(weights, fixed, x, **options)[0])
        return weighted_sum(outputs), outputs

    def derivatives(self, tensors):
        return gradients(self.loss, tensors)

    def check(self, function=None, tolerance=2e-5):
        """`function` of the tensors, by default the gradients and the outputs, is what it is without unpad."""
        function = function or self.derivatives
        # Each is the quickest way to run that back end's own loop once.
        expected = (compiled(function) if BACKEND == "jax" else function)(self.tensors)
        with on_engine():
            unpad.keras.accelerate(self.layer)
            assert_close(compiled(function)(self.tensors), expected, tolerance)
        return expected
