"""With the provider, a model gives what it gives without."""

import numpy as np
import onnx
import pytest
import torch
import unpad.ort
from files import graphs
from onnx import helper
from published import packaged
from sessions import (
    OPS,
    QUANTISED,
    RELEASE,
    assert_same,
    both,
    claims,
    dequantised,
    onnxruntime,
    options,
    plain_model,
    random_model,
)

# Both round activations to 8 bits, but the runtime has one scale for a batch, and unpad one for each token.
QUANTISED_ERROR = 0.02


@pytest.mark.parametrize("op", graphs.GATES)
def test_seeded_nodes_with_every_attribute_and_optional_input(op):
    if op == "RNN" and RELEASE < (1, 32):
        pytest.skip("an older runtime's own RNN aborts or returns stale memory on some of these")
    for seed in range(150):
        model, feeds = random_model(op, seed)
        sessions = both(model)
        assert claims(sessions[0]) == [True], (seed, sessions[0].recurrent_nodes)
        assert_same(sessions, feeds, note=f"seed {seed}")


def test_seeded_quantised_nodes():
    for seed in range(150):
        model, feeds = random_model(QUANTISED, seed)
        ours, theirs = both(model)
        assert claims(ours) == [True], (seed, ours.recurrent_nodes)
        exact = onnxruntime.InferenceSession(dequantised(model).SerializeToString(), options())
        assert_same([ours, exact], feeds, QUANTISED_ERROR / 2, f"seed {seed}")
        # With lengths, the runtime's own error varies from run to run. An older one refuses unlike grids of W and R.
        if "sequence_lens" not in model.graph.node[0].input and RELEASE >= (1, 32):
            assert_same([ours, theirs], feeds, QUANTISED_ERROR, f"seed {seed}")


@pytest.mark.parametrize("op", OPS)
def test_threads_change_no_bit(op):
    model, feeds = plain_model(op, inputs=48, hidden=96, steps=40, batch=24)
    outputs = [unpad.ort.InferenceSession(model.SerializeToString(), options(n)).run(None, feeds) for n in (1, 0, 3)]
    for alone, *shared in zip(*outputs, strict=True):
        assert all(np.array_equal(alone, each) for each in shared)


def test_a_quantised_node_has_the_bits_of_int8():
    model, _, _ = graphs.quantised(np.uint8, inputs=20, hidden=24)
    x = np.random.default_rng(0).standard_normal((6, 3, 20), np.float32)
    (y,) = both(model)[0].run(None, {"X": x})
    rnn = unpad.Rnn.from_bytes(model.SerializeToString())
    np.testing.assert_array_equal(graphs.side_by_side(y), rnn.with_precision("int8")(x)[0])
    assert not np.array_equal(graphs.side_by_side(y), rnn(x)[0])


def test_an_input_that_is_read_twice_and_a_bound_output():
    _, feeds = plain_model("LSTM", hidden=4)
    del feeds["initial_c"]
    inputs = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_h"]
    node = helper.make_node("LSTM", inputs, ["Y"], hidden_size=4, direction="bidirectional")
    ours, theirs = both(graphs.model([node], graphs.weights("LSTM", directions=2), feeds))
    binding, y = ours.io_binding(), np.full((5, 2, 2, 4), np.nan, np.float32)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("Y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    ours.run_with_iobinding(binding)
    assert claims(ours) == [True]
    np.testing.assert_allclose(y, theirs.run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("op", OPS)
def test_inputs_that_are_not_aligned(op):
    model, feeds = plain_model(op)
    session = both(model)[0]
    cut = {name: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape) for name, x in feeds.items()}
    assert claims(session) == [True] and not cut["X"].flags.aligned
    np.testing.assert_equal(session.run(None, cut), session.run(None, feeds))


X = np.random.default_rng(0).standard_normal((6, 2, 3), np.float32)


def test_nodes_in_branches():
    sessions = both(graphs.in_branches())
    first, second = sessions[0].recurrent_nodes
    assert {first.name, second.name} == {"else", "then"} and first.claimed
    assert second.claimed if RELEASE >= (1, 24, 4) else "only one graph" in second.reason
    for flag in (True, False):
        assert_same(sessions, {"X": X, "flag": np.array(flag)})


def test_a_branch_may_read_what_a_transpose_reads():
    branch = graphs.graph([helper.make_node("Neg", ["Y"], ["N"])], {}, {}, ["N"])
    nodes = [graphs.recurrent("GRU", "WRB", hidden_size=4), helper.make_node("Transpose", "Y", "T", perm=[0, 2, 1, 3])]
    nodes += [helper.make_node("If", ["flag"], ["Z"], then_branch=branch, else_branch=branch)]
    feeds = {"X": X, "flag": np.array(True)}
    sessions = both(graphs.model(nodes, graphs.weights("GRU"), feeds, outputs="TZ"))
    assert claims(sessions[0]) == [True]
    assert_same(sessions, feeds)


def test_a_node_in_a_loop_with_constants_from_outside():
    stored = graphs.weights("GRU") | {"count": np.int64(3), "sequence_lens": np.int32([6, 2])}
    feeds = {"X": X, "first": np.full((1, 2, 4), 0.3, np.float32)}
    step = graphs.recurrent("GRU", [*stored, "initial_h"], ["", "next"], hidden_size=4)
    carried = {"turn": np.int64(0), "go": np.bool_(True), "initial_h": feeds["first"]}
    body = graphs.graph([step, helper.make_node("Identity", ["go"], ["on"])], {}, carried, ["on", "next"])
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    sessions = both(graphs.model([helper.make_node("Loop", ["count", "", "first"], ["Y"], body=body)], stored, feeds))
    assert claims(sessions[0]) == [True]
    assert_same(sessions, feeds)


def test_a_node_in_a_function():
    sessions = both(graphs.in_function())
    assert claims(sessions[0]) == [True]
    assert_same(sessions, {"X": X})


def test_weights_that_are_folded_shared_and_outside_the_file(tmp_path):
    stored = graphs.weights("GRU")
    stored["V"] = stored.pop("W")
    nodes = [helper.make_node("Neg", ["V"], ["W"]), helper.make_node("Abs", ["R"], ["A"])]
    nodes += [
        graphs.recurrent("GRU", "WRB", [name], hidden_size=4, clip=clip) for name, clip in [("Y", 1.0), ("Z", 0.2)]
    ]
    model = graphs.model(nodes, stored, outputs=["Y", "Z", "A"])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    sessions = both(tmp_path / "model.onnx")
    assert claims(sessions[0]) == [True, True]
    assert_same(sessions, {"X": X})


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_stack_from_pytorch(kind, tmp_path):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(3, 100, 2, bidirectional=True, batch_first=True)
    sessions = both(graphs.export(module, (torch.from_numpy(X),), tmp_path / "stack.onnx", dynamo=False))
    assert claims(sessions[0]) == [True, True]
    assert_same(sessions, {sessions[0].get_inputs()[0].name: X})


def test_dksplit():
    ours, theirs = both(packaged("dksplit", "models/dksplit-int8.onnx"))
    assert claims(ours) == [True] * 3
    for name in ["chatgptlogin", "kubernetescluster", "a"]:
        feeds = {"chars": np.int64([[ord(letter) - ord("a") + 2 for letter in name]])}
        (actual,), (expected,) = ours.run(None, feeds), theirs.run(None, feeds)
        np.testing.assert_array_equal(actual.argmax(-1), expected.argmax(-1))
        np.testing.assert_allclose(actual, expected, atol=QUANTISED_ERROR * np.abs(expected).max())


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_16k_sequence"])
def test_silero(name):
    sessions, rng = both(packaged("silero_vad", f"data/{name}.onnx")), np.random.default_rng(0)
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    if "sequence" in name:
        shapes = {"input": (9, 576), "h": (1, 1, 128), "c": (1, 1, 128)}
    feeds = {name: rng.uniform(-0.3, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    assert claims(sessions[0]) == [True] * ("sequence" in name)
    assert_same(sessions, feeds if "sequence" in name else feeds | {"sr": np.array(16000)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_kokoro(name):
    """Its waveform has random phases, so the comparison is of what the recurrent nodes give on one input."""
    path = pytest.importorskip("huggingface_hub").hf_hub_download(
        "onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"
    )
    model, rng = onnx.load(path), np.random.default_rng(0)
    outputs = [node.output[0] for node in model.graph.node if "LSTM" in node.op_type]
    model.graph.output.extend(helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None) for y in outputs)
    feeds = {"input_ids": rng.integers(1, 100, (1, 8)), "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32)}
    ours, theirs = both(model, threads=2)
    assert claims(ours) == [True] * 6
    results = [session.run(outputs, feeds | {"speed": np.float32([1])}) for session in (ours, theirs)]
    for actual, expected in zip(*results, strict=True):
        assert np.abs(actual - expected).mean() < (QUANTISED_ERROR if "quantized" in name else 1e-5)
