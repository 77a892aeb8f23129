"""Whole models: training, converting, saving, and what is left to Keras."""

import copy
import gc
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import unpad.keras
from keras_case import assert_close, engine_calls, keras, layers, on_engine, only_on, random, randomise

WORDS = np.random.default_rng(0).integers(1, 20, (8, 6)) * (np.arange(6) >= np.arange(8)[:, None] % 5)
X, Y = random(1, 8, 6, 3), random(2, 8, 1)


def small(layer=None):
    return randomise(keras.Sequential([keras.Input((None, 3)), layer or layers.GRU(4), layers.Dense(1)]))


class Head(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = {"rnn": layers.SimpleRNN(3), "dense": layers.Dense(1)}

    def call(self, x):
        return self.parts["dense"](self.parts["rnn"](x))


def nested():
    words = keras.Input((None,), dtype="int32")
    both = layers.Bidirectional(layers.LSTM(4, return_sequences=True, recurrent_dropout=0.2, seed=1))
    encoder = keras.Sequential([layers.Embedding(20, 3, mask_zero=True), both])
    frozen = layers.GRU(
        5, return_sequences=True, trainable=False, kernel_initializer="ones", recurrent_initializer="identity"
    )
    return randomise(keras.Model(words, Head()(frozen(encoder(words)))))


@pytest.mark.filterwarnings("ignore:.*mask", "ignore:.*build")
def test_a_nested_model_fits_evaluates_and_predicts_as_before():
    def history(model):
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses = model.fit(WORDS, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
        gc.collect()
        losses += model.fit(WORDS, Y, batch_size=4, shuffle=False, verbose=0).history["loss"]
        return losses, model.get_weights(), model.evaluate(WORDS, Y, verbose=0), model.predict(WORDS, verbose=0)

    expected = history(nested())
    with engine_calls() as spy:
        assert_close(history(unpad.keras.accelerate(nested())), expected)
    assert len({id(call.args[1]) for call in spy.call_args_list}) == 4


def test_a_last_batch_may_be_smaller():
    def weights(model):
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
        return model.get_weights()

    expected = weights(small())
    with on_engine():
        assert_close(weights(unpad.keras.accelerate(small())), expected)


def test_a_stateful_model_fits_as_before():
    def history(convert):
        model = randomise(keras.Sequential([keras.Input(batch_shape=(2, 6, 3)), layers.LSTM(1, stateful=True)]))
        convert(model).compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(X[:6], Y[:6], batch_size=2, shuffle=False, verbose=0)
        return [variable.numpy() for variable in (*model.weights, *model.layers[0].states)]

    expected = history(lambda model: model)
    with on_engine():
        assert_close(history(unpad.keras.accelerate), expected)


def test_a_model_that_has_run_is_converted_and_restored():
    model = small()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    attributes, config = set(vars(model.layers[0])), model.get_config()
    jobs = [lambda: model.train_on_batch(X, Y), lambda: model.predict_on_batch(X)]
    expected = [job() for job in jobs]

    assert unpad.keras.accelerate(unpad.keras.accelerate(model)) is model
    assert (type(model.layers[0]), model.get_config()) == (layers.GRU, config)
    for job, want in zip(jobs, expected, strict=True):
        with on_engine():
            assert_close(job(), want)

    assert unpad.keras.restore(unpad.keras.restore(model)) is model
    assert set(vars(model.layers[0])) == attributes
    np.testing.assert_array_equal(jobs[1](), expected[1])


def test_a_model_whose_layers_were_converted_through_another():
    model = small()
    encoder = keras.Model(model.inputs[0], model.layers[0].output)
    expected = encoder.predict_on_batch(X)
    unpad.keras.accelerate(model)
    with on_engine():
        assert_close(unpad.keras.accelerate(encoder).predict_on_batch(X), expected)

    with_engine = encoder.predict_function
    unpad.keras.restore(model)
    assert unpad.keras.restore(encoder).predict_function is not with_engine
    np.testing.assert_array_equal(encoder.predict_on_batch(X), expected)


def test_saved_models_and_copies_are_ordinary(tmp_path):
    model = unpad.keras.accelerate(small())
    expected = model(X)
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "model.h5")
    pickled = pickle.dumps(model)
    assert not any(b"unpad" in each for each in [pickled, *map(Path.read_bytes, tmp_path.iterdir())])
    with engine_calls() as spy:
        for twin in [*map(keras.saving.load_model, tmp_path.iterdir()), pickle.loads(pickled), copy.deepcopy(model)]:
            assert_close(twin(X), expected)
    assert not spy.called


@only_on("tensorflow", "jax")
def test_an_exported_model_has_only_the_frameworks_operations(tmp_path):
    import tensorflow as tf

    model = unpad.keras.accelerate(small())
    expected = model.predict_on_batch(X)
    with engine_calls() as spy:
        model.export(tmp_path, verbose=False)
    assert not spy.called
    assert not re.search(b"unpad_|PyFunc", (tmp_path / "saved_model.pb").read_bytes())
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(X).numpy(), expected)
    with on_engine():
        model(X)


@only_on("torch")
def test_torch_export_records_pytorchs_operations():
    import torch

    model = unpad.keras.accelerate(small())
    x = torch.from_numpy(X)
    with engine_calls() as spy:
        exported = torch.export.export(model, (x,)).module()
    assert not spy.called
    assert_close(exported(-x), model(-x))


class OwnLoop(layers.GRU):
    def inner_loop(self, sequences, *arguments, **options):
        return super().inner_loop(2 * sequences, *arguments, **options)


class OwnCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.GRU(4, activation=lambda x: x / 2), "its activation <lambda> is not built in"),
        (lambda: OwnLoop(4), "it overrides inner_loop"),
        (lambda: layers.RNN(OwnCell(4)), "its cell is a OwnCell"),
        (lambda: layers.RNN([layers.GRUCell(4), layers.GRUCell(2)]), "its cell is a StackedRNNCells"),
        (lambda: layers.LSTM(4, use_cudnn=True), "it has use_cudnn=True"),
    ],
)
def test_a_layer_that_cannot_be_served_is_left_with_a_warning(make, reason):
    left, served = make(), layers.SimpleRNN(2, return_sequences=True)
    with pytest.warns(UserWarning, match=f"'{left.name}' runs without unpad: {reason}") as caught:
        unpad.keras.accelerate(keras.Sequential([served, left]))
    assert caught[0].filename == __file__
    assert ["inner_loop" in vars(layer) for layer in (served, left)] == [True, False]


@pytest.mark.parametrize(
    ("package", "version"), [("keras", "3.9.2"), pytest.param("jaxlib", "0.4.38", marks=only_on("jax"))]
)
def test_an_old_library_is_left_with_a_warning(monkeypatch, package, version):
    from unpad.keras import _backend, _layer

    monkeypatch.setattr(f"{package}.__version__", version)
    monkeypatch.setattr(_layer, "_BACKEND", _backend.load())
    with pytest.warns(UserWarning, match=f"runs without unpad: {package} {version} is older than"):
        assert "inner_loop" not in vars(unpad.keras.accelerate(layers.GRU(4)))


def test_a_subclass_with_a_call_of_its_own_is_served():
    class Doubling(layers.GRU):
        def call(self, sequences, initial_state=None):
            return 2 * super().call(sequences, initial_state)

    layer = Doubling(4)
    expected = layer(X)
    with on_engine():
        assert_close(unpad.keras.accelerate(layer)(X), expected)


def test_a_change_after_accelerating_is_seen():
    layer = unpad.keras.accelerate(layers.SimpleRNN(4))
    layer.cell.activation = keras.activations.relu
    with on_engine():
        first = layer(X)
    layer.cell.activation = lambda x: keras.ops.maximum(x, 0)
    with pytest.warns(UserWarning, match="is not built in"):
        assert_close(layer(X), first)


def test_a_wrong_shape_gets_kerass_own_error():
    layer = layers.LSTM(4)
    layer.build(X.shape)
    with pytest.raises(Exception) as before:
        layer(X[..., :2])
    with pytest.warns(UserWarning, match="its input has shape"), pytest.raises(before.type):
        unpad.keras.accelerate(layer)(X[..., :2])


def test_nothing_to_convert():
    with pytest.warns(UserWarning, match="found no recurrent layer.*build it first"):
        unpad.keras.accelerate(layers.Dense(1))
    for convert in (unpad.keras.accelerate, unpad.keras.restore):
        with pytest.raises(TypeError, match=r"builtins\.list, but must be a model or a layer of Keras 3"):
            convert([])


@only_on("torch")
def test_the_manuals_page_runs(tmp_path, monkeypatch):
    from test_docs import ROOT, program

    monkeypatch.chdir(tmp_path)
    with on_engine():
        exec(program((ROOT / "docs" / "keras.md").read_text("utf-8")), {})
