"""Every option of the layers gives Keras's outputs, states and gradients."""

import contextlib

import numpy as np
import pytest
import unpad.keras
from keras_case import (
    BACKEND,
    Call,
    assert_close,
    compiled,
    gradients,
    keras,
    layers,
    on_engine,
    only_on,
    ops,
    random,
)

MASK = np.array(
    [
        [1, 1, 1, 1, 1],
        [1, 1, 0, 0, 0],
        [0, 0, 1, 1, 1],
        [0, 1, 0, 1, 0],
        [0, 0, 0, 0, 0],
        [1, 0, 0, 1, 1],
    ],
    bool,
)
BATCH, TIME = MASK.shape
X = random(0, BATCH, TIME, 3)
KINDS = {
    "lstm": layers.LSTM,
    "gru": layers.GRU,
    "gru-reset-before": lambda units, **options: layers.GRU(units, reset_after=False, **options),
    "simple": layers.SimpleRNN,
}
EVERYTHING = {"return_sequences": True, "return_state": True}


def states_for(kind, units, directions=1):
    return [random(1 + index, BATCH, units) for index in range(directions * (2 if kind == "lstm" else 1))]


@pytest.mark.parametrize(("units", "use_bias"), [(7, True), (32, False)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_cell(kind, units, use_bias):
    Call(KINDS[kind](units, use_bias=use_bias, **EVERYTHING), X, states_for(kind, units), scale=0.25).check()


@pytest.mark.parametrize("unroll", [False, True], ids=["rolled", "unrolled"])
@pytest.mark.parametrize("zero_output_for_mask", [False, True], ids=["repeating", "zeroing"])
@pytest.mark.parametrize("go_backwards", [False, True], ids=["forwards", "backwards"])
@pytest.mark.parametrize("return_sequences", [False, True], ids=["last", "all"])
def test_a_mask_with_gaps_anywhere(return_sequences, go_backwards, zero_output_for_mask, unroll):
    if BACKEND == "torch" and unroll and go_backwards:
        pytest.skip("Keras itself fails")
    options = {"go_backwards": go_backwards, "zero_output_for_mask": zero_output_for_mask, "unroll": unroll}
    layer = layers.SimpleRNN(4, return_sequences=return_sequences, return_state=True, **options)
    Call(layer, X, states_for("simple", 4), MASK).check()


@pytest.mark.parametrize("mask", [MASK[..., None], MASK.astype(np.float32)], ids=["three-axes", "floats"])
def test_other_forms_of_mask(mask):
    Call(layers.GRU(4, return_sequences=True), X, mask=mask).check()


def test_what_is_masked_reaches_nothing():
    clean = Call(layers.LSTM(4, return_sequences=True), X, mask=MASK)
    expected = clean.check()
    spoiled = Call(clean.layer, np.where(MASK[..., None], X, np.nan), mask=MASK)
    assert_close(spoiled.derivatives(spoiled.tensors), expected)


@pytest.mark.parametrize(
    ("kind", "merge_mode", "return_sequences", "mask"),
    [
        ("lstm", "concat", True, MASK),
        ("lstm", "mul", False, None),
        ("gru", None, True, None),
        ("gru", "ave", False, MASK),
    ],
)
def test_both_directions(kind, merge_mode, return_sequences, mask):
    layer = layers.Bidirectional(KINDS[kind](5, return_sequences=return_sequences, return_state=True), merge_mode)
    Call(layer, X, states_for(kind, 5, directions=2), mask).check()


def test_directions_of_different_kinds():
    backward_layer = layers.RNN(layers.GRUCell(3), go_backwards=True, return_sequences=True)
    Call(layers.Bidirectional(layers.LSTM(5, return_sequences=True), backward_layer=backward_layer), X).check()


@pytest.mark.parametrize(
    ("kind", "dropout", "recurrent_dropout", "training"),
    [
        *((kind, 0.3, 0.4, True) for kind in KINDS),
        ("lstm", 0.3, 0, True),
        ("gru", 0, 0.4, True),
        ("lstm", 0.3, 0.4, False),
    ],
)
def test_dropout_draws_the_masks_that_keras_draws(kind, dropout, recurrent_dropout, training):
    layer = KINDS[kind](6, dropout=dropout, recurrent_dropout=recurrent_dropout, seed=3, **EVERYTHING)
    Call(layer, X, states_for(kind, 6), MASK, training).check()


BUILT_IN = sorted(
    {function.__name__ for function in vars(keras.activations).values() if callable(function)}
    - {"get", "serialize", "deserialize", "glu", "threshold"}
)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_activation(name):
    """With an identity kernel, one step gives the function and its slope at the input: far out, and at zero too."""
    values = np.concatenate([np.linspace(-7.03, 7.07, 37), [0, -30, 30]]).astype(np.float32)
    x = ops.convert_to_tensor(np.stack([values, values / 8, values / 500]).reshape(3, 1, 40))
    layer = layers.SimpleRNN(40, activation=name, kernel_initializer="identity", recurrent_initializer="zeros")
    layer.build(x.shape)

    def derivatives(function):
        def loss(tensors):
            y = function(tensors[0])
            return ops.sum(ops.multiply(y, random(1, 3, 40))), y

        (slope,), y = compiled(lambda x: gradients(loss, [x]))(x)
        return ops.convert_to_numpy(slope)[:, 0], ops.convert_to_numpy(y)

    expected = derivatives(lambda x: keras.activations.get(name)(x[:, 0]))
    with on_engine():
        np.testing.assert_allclose(derivatives(unpad.keras.accelerate(layer)), expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "activation", "recurrent_activation"),
    [("lstm", "relu", "hard_sigmoid"), ("gru", None, "softmax"), ("gru-reset-before", ops.tanh, "sparsemax")],
)
def test_other_activations_in_gates(kind, activation, recurrent_activation):
    layer = KINDS[kind](5, activation=activation, recurrent_activation=recurrent_activation, **EVERYTHING)
    Call(layer, X, states_for(kind, 5)).check()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("mixed_float16", 1e-2), ("mixed_bfloat16", 6e-2), ("bfloat16", 6e-2)]
)
def test_16_bits_agree_to_their_rounding(dtype, tolerance):
    Call(layers.LSTM(5, dtype=dtype, **EVERYTHING), X, mask=MASK).check(tolerance=tolerance)


@only_on("tensorflow")
def test_float64_gradients():
    call = Call(layers.GRU(5, dtype="float64", return_sequences=True), X.astype(np.float64), mask=MASK)
    assert call.check(tolerance=1e-12)[1][0].dtype == "float64"


def test_float64_keeps_all_its_bits():
    """NumPy is the oracle, since some of Keras's operations round to float32 on JAX and PyTorch."""
    with pytest.importorskip("jax").enable_x64() if BACKEND == "jax" else contextlib.nullcontext():
        x = random(0, BATCH, TIME, 3, dtype="float64")
        layer = Call(layers.SimpleRNN(5, dtype="float64"), x).layer
        kernel, recurrent_kernel, bias = layer.get_weights()
        h = np.zeros((BATCH, 5))
        for step in range(TIME):
            h = np.tanh(x[:, step] @ kernel + h @ recurrent_kernel + bias)
        with on_engine():
            y = unpad.keras.accelerate(layer)(ops.convert_to_tensor(x, "float64"))
        assert_close(ops.convert_to_numpy(y), h, tolerance=1e-12)


def test_a_stateful_layer_carries_on_and_resets():
    layer = layers.LSTM(4, stateful=True, return_sequences=True)

    def history():
        first, second = layer(X), layer(X[:, ::-1].copy(), mask=ops.convert_to_tensor(MASK))
        kept = [state.numpy() for state in layer.states]
        layer.reset_state()
        return first, second, kept

    expected = history()
    with on_engine():
        unpad.keras.accelerate(layer)
        assert_close([history(), history()], [expected, expected])


@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_gradient_penalty_is_differentiated(go_backwards):
    layer = layers.LSTM(3, go_backwards=go_backwards, return_sequences=not go_backwards)
    call = Call(layer, X, states_for("lstm", 3), None if go_backwards else MASK)

    def penalty(tensors):
        firsts, outputs = call.derivatives(tensors)
        return ops.sum(firsts[0] ** 2) + ops.sum(firsts[-2] ** 2) + ops.sum(outputs[0]), firsts

    call.check(lambda tensors: gradients(penalty, tensors), tolerance=1e-4)


def test_one_tensor_as_both_states():
    call = Call(layers.LSTM(3), X, states_for("lstm", 3))
    call.check(lambda tensors: gradients(lambda own: call.loss([tensors[0], *own, *own, *tensors[3:]]), tensors[1:2]))


@only_on("tensorflow", "jax")
def test_a_batch_of_no_sequences():
    layer = layers.LSTM(4, **EVERYTHING)
    with on_engine():
        y, h, c = unpad.keras.accelerate(layer)(X[:0])
    assert [tuple(each.shape) for each in (y, h, c)] == [(0, TIME, 4), (0, 4), (0, 4)]
