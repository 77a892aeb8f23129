"""What each back end can do with a model, beyond what Keras asks of it."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import unpad.keras
from keras_case import Call, assert_close, engine_calls, keras, layers, on_engine, only_on, ops, random, randomise

X = random(1, 4, 5, 3)


@pytest.fixture
def model():
    return randomise(keras.Sequential([keras.Input((None, 3)), layers.GRU(2)]))


def same_on_engine(model, function):
    expected = function()
    with on_engine():
        unpad.keras.accelerate(model)
        assert_close(function(), expected)


def same_with_a_warning(model, function, reason):
    expected = function()
    unpad.keras.accelerate(model)
    with pytest.warns(UserWarning, match=f"runs without unpad: {reason}"):
        assert_close(function(), expected)


@only_on("tensorflow")
class TestTensorFlow:
    @pytest.fixture
    def tf(self):
        import tensorflow

        return tensorflow

    def test_eager_gradients(self):
        call = Call(layers.LSTM(3, return_sequences=True), X, mask=X[..., 0] > 0)
        same_on_engine(call.layer, lambda: call.derivatives(call.tensors))

    def test_a_graph_has_no_loop_and_takes_any_size(self, tf, model):
        expected = [model(X), model(X[:1, :2])]
        function = tf.function(unpad.keras.accelerate(model), input_signature=[tf.TensorSpec([None, None, 3])])
        operations = {operation.type for operation in function.get_concrete_function().graph.get_operations()}
        assert "PyFuncStateless" in operations and not any("While" in each for each in operations)
        gc.collect()
        assert_close([function(X), function(X[:1, :2])], expected)

    @pytest.mark.parametrize("persistent", [False, True])
    def test_a_tape_outside_the_function(self, tf, model, persistent):
        def gradients():
            x = tf.constant(X)
            with tf.GradientTape(persistent) as tape:
                tape.watch(x)
                y = tf.function(lambda x: model(x))(x)
            return tape.gradient(y, [x, *model.trainable_weights])

        same_on_engine(model, gradients)

    def test_a_jacobian(self, tf, model):
        def jacobian():
            x = tf.constant(X[:1, :2])
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            return tape.jacobian(y, x)

        same_on_engine(model, jacobian)

    def test_a_gradient_of_a_jacobian(self, tf):
        layer = randomise(keras.Sequential([keras.Input((2, 3)), layers.SimpleRNN(2, go_backwards=True)]))

        def gradients():
            x = tf.constant(X[:, :2])
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = layer(x)
                penalty = tf.reduce_sum(inner.batch_jacobian(y, x) ** 2)
            return outer.gradient(penalty, layer.trainable_weights)

        same_on_engine(layer, gradients)

    def test_two_tapes_outside_the_function(self, tf):
        layer = randomise(keras.Sequential([keras.Input((2, 3)), layers.SimpleRNN(2, unroll=True)]))

        def gradients():
            x = tf.constant(X[:, :2])
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = tf.function(lambda x: layer(x))(x)
                penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
            return outer.gradient(penalty, layer.trainable_weights)

        same_on_engine(layer, gradients)

    def test_a_vectorized_map_does_not_lose_the_gradient(self, tf):
        layer = randomise(keras.Sequential([keras.Input((2, 3)), layers.SimpleRNN(2, unroll=True)]))
        rows = tf.constant(X[:, None, :2])

        def gradients(function=layer):
            with tf.GradientTape() as tape:
                y = tf.vectorized_map(lambda row: function(row), rows)
            return tape.gradient(y, layer.trainable_weights)

        same_with_a_warning(layer, gradients, "it is inside tf.vectorized_map")
        traced = tf.function(lambda row: layer(row)).get_concrete_function(rows[0])
        with pytest.raises(LookupError, match=r"unpad\.keras\.restore"):
            gradients(traced)

    def test_checking_numerics_is_left_to_keras(self, tf, model):
        tf.debugging.enable_check_numerics()
        try:
            same_with_a_warning(model, lambda: model(X), "tf.debugging is watching")
        finally:
            tf.debugging.disable_check_numerics()

    def test_forward_mode(self, tf, model):
        def tangent():
            x = tf.constant(X)
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                y = model(x)
            return accumulator.jvp(y)

        same_on_engine(model, tangent)

    def test_xla_is_left_to_keras(self, model):
        model.compile(jit_compile=True)
        expected = model.predict_on_batch(X)
        with pytest.warns(UserWarning, match="runs without unpad: it has jit_compile=True"):
            unpad.keras.accelerate(model)
        with pytest.warns(UserWarning, match="runs without unpad: it is being compiled by XLA"):
            assert_close(model.predict_on_batch(X), expected)

    def test_a_gpu_is_left_to_keras(self, tf, model, monkeypatch):
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda: [SimpleNamespace(device_type="GPU")])
        with pytest.warns(UserWarning, match="TensorFlow runs on a GPU"):
            unpad.keras.accelerate(model)

    def test_a_function_that_has_run_is_traced_again_to_be_saved(self, tf, model, tmp_path):
        module = tf.Module()
        module.variables_ = [weight.value for weight in unpad.keras.accelerate(model).weights]
        module.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec(X.shape)])
        expected = module.serve(X)
        tf.saved_model.save(module, tmp_path)
        assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
        loaded = tf.saved_model.load(tmp_path)
        assert_close(loaded.serve(X), expected)

    def test_a_graph_with_the_engine_in_it_is_not_saved(self, tf, model, tmp_path):
        module = tf.Module()
        module.variables_ = [weight.value for weight in unpad.keras.accelerate(model).weights]
        graph = tf.function(lambda x: model(x)).get_concrete_function(X)
        with pytest.raises(ValueError, match=r"unpad\.keras\.restore"):
            tf.saved_model.save(module, tmp_path, graph)


@only_on("jax")
class TestJax:
    @pytest.fixture
    def jax(self):
        import jax

        return jax

    def test_eager_gradients(self):
        call = Call(layers.LSTM(3, return_sequences=True), X, mask=X[..., 0] > 0)
        same_on_engine(call.layer, lambda: call.derivatives(call.tensors))

    def test_compiled_code_has_no_loop_and_no_callback(self, jax, model):
        unpad.keras.accelerate(model)
        text = jax.jit(jax.grad(lambda x: model(x).sum())).lower(X).as_text()
        assert "unpad_forward" in text and "unpad_backward" in text
        assert "while" not in text and "callback" not in text

    def test_gradients_for_each_example_and_rematerialised(self, jax, model):
        def gradients():
            return jax.jit(jax.vmap(jax.grad(jax.checkpoint(lambda x: model(x[None]).sum()))))(X)

        same_on_engine(model, gradients)

    def test_forward_mode_is_left_to_keras(self, jax, model):
        same_with_a_warning(model, lambda: jax.jacfwd(lambda x: model(x))(X), "it is being differentiated in forward")

    def test_looking_for_nan_is_left_to_keras(self, jax, model):
        with jax.debug_nans(True):
            same_with_a_warning(model, lambda: model(X), "jax_debug_nans")

    def test_a_gpu_is_left_to_keras(self, jax, model, monkeypatch):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        with pytest.warns(UserWarning, match="JAX runs on a gpu"):
            unpad.keras.accelerate(model)

    def test_jax_export(self, jax, model):
        unpad.keras.accelerate(model)
        with engine_calls() as spy:
            exported = jax.export.export(jax.jit(lambda x: model(x)))(X)
        assert not spy.called
        assert_close(exported.call(X), model(X))

    def test_the_handler_refuses_buffers_that_do_not_fit(self, jax):
        from unpad.keras import _cells, _jax, _loop

        loop = _loop.Loop(_cells.Cell("simple", 3, 2, use_bias=False), False, False, False, frozenset())
        state, kernel, recurrent_kernel = np.zeros((4, 2), "f"), np.zeros((3, 2), "f"), np.zeros((2, 2), "f")
        for operands, message in [
            ([X, state, kernel], "arrays"),
            ([X, state, kernel.T, recurrent_kernel], "kernel"),
            ([X, state.astype(np.int32), kernel, recurrent_kernel], "element type"),
        ]:
            with pytest.raises(Exception, match=f"unpad: .*{message}"):
                jax.block_until_ready(_jax._results(loop, None, operands))


@only_on("torch")
class TestPyTorch:
    @pytest.fixture
    def torch(self):
        import torch

        return torch

    def test_an_output_may_be_changed_in_place(self):
        call = Call(layers.LSTM(3, return_sequences=True), X)

        def gradient():
            x = ops.convert_to_tensor(X).requires_grad_()
            call.layer(x).mul_(2).square().sum().backward()
            return x.grad

        same_on_engine(call.layer, gradient)

    def test_a_batch_of_gradients(self, torch, model):
        same_on_engine(model, lambda: torch.autograd.functional.jacobian(model, torch.tensor(X), vectorize=True))

    def test_a_transform_is_left_to_keras(self, torch, model):
        same_with_a_warning(model, lambda: torch.func.grad(lambda x: model(x).sum())(torch.tensor(X)), "a torch.func")

    def test_torch_compile(self, torch, model):
        layer = model.layers[0]
        expected = layer(X)
        y = torch.compile(unpad.keras.accelerate(layer).call, backend="eager")(torch.tensor(X))
        assert "Recorded" in y.grad_fn.name()
        assert_close(y, expected)
