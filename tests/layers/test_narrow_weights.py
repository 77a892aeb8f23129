"""8-bit and bf16 products from Python, and what narrow or foreign weights are refused for."""

import os
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import unpad
from support import oracle, prepared, random_batch, random_module, run_python


def to_eight_bits(rows):
    """Each row on the symmetric 8-bit grid that covers it."""
    scale = np.abs(rows).max(-1, keepdims=True) / 127
    return np.round(rows / np.where(scale, scale, 1)) * scale


def to_bf16(rows):
    return rows.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def direction_with(rounded, module, suffix, rows):
    weights = {k.removesuffix(suffix): v.double().numpy() for k, v in module.state_dict().items() if k.endswith(suffix)}

    def linear(name, row):
        return rounded(weights[f"weight_{name}"]) @ rounded(row) + weights.get(f"bias_{name}", 0)

    h, c = np.zeros(module.proj_size or module.hidden_size), 0
    for row in rows:
        a, b = linear("ih", row), linear("hh", h)
        if module.mode == "LSTM":
            i, f, g, o = np.split(a + b, 4)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            h = linear("hr", h) if module.proj_size else h
        elif module.mode == "GRU":
            r, z, _ = np.split(sigmoid(a + b), 3)
            h = z * h + (1 - z) * np.tanh(np.split(a, 3)[2] + r * np.split(b, 3)[2])
        else:
            h = np.tanh(a + b) if module.mode == "RNN_TANH" else np.maximum(a + b, 0)
        yield h


def sequence_with(rounded, module, rows):
    """One sequence in f64, with both operands of every product rounded."""
    for layer in range(module.num_layers):
        halves = [list(direction_with(rounded, module, f"_l{layer}", rows))]
        if module.bidirectional:
            halves.append(list(direction_with(rounded, module, f"_l{layer}_reverse", rows[::-1]))[::-1])
        rows = np.hstack(halves)
    return rows


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("precision", "rounded"), [("int8", to_eight_bits), ("fast-bf16", to_bf16)])
def test_narrow_products_lose_only_their_rounding_and_survive_a_pickle(precision, rounded, seed):
    module = random_module(seed)
    x, lengths = random_batch(np.random.default_rng(seed), module.input_size)
    rnn, exact = prepared(module).with_precision(precision), oracle(module, x, lengths)[0]
    output, expected = rnn(x, lengths)[0], np.zeros_like(exact)
    for index in np.flatnonzero(lengths):
        expected[: lengths[index], index] = sequence_with(
            rounded, module, x[: lengths[index], index].astype(np.float64)
        )
    # A value next to a tie may round the other way in f32, and the rest of its sequence then differs.
    live = np.arange(len(x))[:, None] < lengths
    assert np.median(np.abs(output - expected)[live]) <= 1e-6
    error, rounding = np.abs(output - exact).max(), np.abs(expected - exact).max()
    assert error <= 1.5 * rounding
    # It passes 3% only where the rounding itself does, as in a layer of one unit with large weights.
    assert error <= max(0.03 * max(1, np.abs(exact).max()), rounding + 1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rnn))(x, lengths)[0], output)
    assert unpad.Rnn.from_bytes(rnn.to_bytes()).precision == precision


@pytest.mark.skipif(unpad.simd_level() != "avx512", reason="needs two levels with fused multiply-add")
def test_bf16_products_have_the_same_bits_from_ordinary_instructions():
    code = """
        import hashlib, numpy as np, unpad
        rng = np.random.default_rng(0)
        weights = {"weight_ih": rng.normal(0, 0.1, (400, 301)), "weight_hh": rng.normal(0, 0.1, (400, 100))}
        rnn = unpad.Rnn.from_state_dict(weights).with_precision("fast-bf16")
        print(unpad.bf16_level(), hashlib.sha1(rnn(rng.normal(size=(9, 7, 301)).astype(np.float32))[0]).hexdigest())
    """
    wide, narrow = (run_python(code, env=os.environ | {"UNPAD_SIMD": level}).split() for level in ("avx512", "avx2"))
    assert narrow == ["ordinary", wide[1]]


@pytest.mark.parametrize("precision", ["int8", "fast-bf16"])
def test_narrow_products_run_on_a_small_stack(precision):
    module, outputs = random_module(0), []
    rnn, x = prepared(module).with_precision(precision), np.ones((3, 2, module.input_size), np.float32)
    before = threading.stack_size(128 << 10)
    thread = threading.Thread(target=lambda: outputs.append(rnn(x)[0]))
    thread.start()
    threading.stack_size(before)
    thread.join()
    np.testing.assert_array_equal(outputs[0], rnn(x)[0])


def test_f16_refuses_a_weight_beyond_its_range():
    rnn = unpad.Rnn.from_state_dict({"weight_ih": [[1.0]], "weight_hh": [[1e5]]}, nonlinearity="tanh")
    with pytest.raises(ValueError, match="beyond the range of f16"):
        rnn.with_precision("f16")


def test_a_saved_variant_is_not_read_as_pytorchs_cell():
    ones = np.ones((1, 3, 1), np.float32)
    variant = unpad.Rnn.from_onnx_arrays("GRU", ones, ones, linear_before_reset=0)
    with pytest.raises(ValueError, match="PyTorch cannot express"):
        unpad.Rnn.from_state_dict(safetensors.numpy.load(variant.to_bytes()))
    plain = unpad.Rnn.from_onnx_arrays("GRU", ones, ones, linear_before_reset=1)
    nested = {"epoch": 3, "state_dict": safetensors.numpy.load(plain.to_bytes())}
    np.testing.assert_array_equal(unpad.Rnn.from_state_dict(nested)(ones)[0], plain(ones)[0])
