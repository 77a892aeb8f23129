"""What the provider leaves, what it refuses, and the life of its sessions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import unpad.ort
from files import graphs
from isolation import megabytes
from onnx import TensorProto, helper
from sessions import OPS, RELEASE, assert_same, both, claims, onnxruntime, options, plain_model
from support import run_python

errors = onnxruntime.capi.onnxruntime_pybind11_state
X = np.random.default_rng(0).standard_normal((6, 2, 3), np.float32)
TAKES_PLUG_INS_BY_NAME = unpad.ort.register() or unpad.ort.PROVIDER in onnxruntime.get_available_providers()
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="written for Linux")


def outcome(action):
    try:
        return action()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("fed", ["W", "R", "B"])
@pytest.mark.parametrize("has_default", [False, True])
def test_weights_that_can_change_are_left_with_the_reason(fed, has_default):
    stored = graphs.weights("GRU")
    feeds = {"X": X, fed: 2 * (stored[fed] if has_default else stored.pop(fed))}
    sessions = both(graphs.model([graphs.recurrent("GRU", "WRB", hidden_size=4)], stored, feeds))
    ((name, op_type, claimed, reason),) = sessions[0].recurrent_nodes
    assert (name, op_type, claimed) == ("Y", "GRU", False)
    assert f'its {fed}, "{fed}", is not a constant' in reason
    assert_same(sessions, feeds)


def test_half_precision_is_left_beside_a_node_that_is_claimed():
    stored = graphs.weights("GRU")
    stored |= {f"{name}16": array.astype(np.float16) for name, array in stored.items()}
    nodes = [graphs.recurrent("GRU", "WRB", hidden_size=4), helper.make_node("Cast", ["X"], ["X16"], to=10)]
    nodes += [helper.make_node("GRU", ["X16", "W16", "R16"], ["Z16"], hidden_size=4)]
    sessions = both(graphs.model([*nodes, helper.make_node("Cast", ["Z16"], ["Z"], to=1)], stored, outputs="YZ"))
    assert [node.reason for node in sessions[0].recurrent_nodes] == [None, "W is not of type float32."]
    assert_same(sessions, {"X": X})


@pytest.mark.parametrize(
    ("op", "hidden", "shape", "is_claimed"),
    [
        ("RNN", 2, ["time", "batch", 3], True),
        ("GRU", 16, ["time", "batch", 256], False),
        ("GRU", 17, ["time", "batch", 256], True),
        ("GRU", 16, ["time", "batch", 255], True),
        ("RNN", 32, [1, 2, 3], False),
        ("RNN", 32, [8, 2, 3], False),
        ("RNN", 32, [9, 2, 3], True),
        ("RNN", 32, [1, "batch", 3], True),
        ("RNN", 32, ["time", 2, 3], True),
        ("RNN", 200, [1, 2, 3], True),
        ("LSTM", 31, [1, 2, 3], False),
        ("LSTM", 31, [2, 2, 3], True),
        ("LSTM", 32, [1, 2, 3], True),
    ],
)
def test_a_node_that_would_be_no_faster_is_left(op, hidden, shape, is_claimed):
    model, feeds = plain_model(op, inputs=shape[2], hidden=hidden, steps=1 if shape[0] == "time" else shape[0])
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", TensorProto.FLOAT, shape))
    sessions = both(model)
    (node,) = sessions[0].recurrent_nodes
    assert node.claimed if is_claimed else "would be no faster" in node.reason
    assert_same(sessions, feeds)


BAD_NODES = [{"layout": 1}, {"hidden_size": 5}, {"clip": -1.0}, {"direction": "up"}, {"activations": ["Swish"] * 6}]


@pytest.mark.parametrize("attributes", BAD_NODES, ids=str)
def test_a_bad_node_fails_as_it_does_without_the_provider(attributes):
    model, feeds = plain_model("LSTM", **attributes)
    kinds = [unpad.ort.InferenceSession, onnxruntime.InferenceSession]
    ours, theirs = (
        outcome(lambda kind=kind: kind(model.SerializeToString(), options()).run(None, feeds)) for kind in kinds
    )
    assert isinstance(theirs, type) and ours is theirs


BAD_INPUTS = {
    "too long": {"sequence_lens": np.int32([6, 1])},
    "negative": {"sequence_lens": np.int32([2, -1])},
    "too few lengths": {"sequence_lens": np.int32([2])},
    "lengths of two axes": {"sequence_lens": np.int32([[2], [2]])},
    "other features": {"X": np.zeros((5, 2, 4), np.float32)},
    "four axes": {"X": np.zeros((5, 2, 3, 1), np.float32)},
    "a state of another batch": {"initial_h": np.zeros((2, 3, 8), np.float32)},
    "a state of two axes": {"initial_h": np.zeros((2, 16), np.float32)},
}


@pytest.mark.parametrize("op", OPS)
def test_bad_inputs_get_the_runtime_s_kind_of_error_and_harm_nothing(op):
    model, feeds = plain_model(op)
    ours, theirs = both(model)
    assert claims(ours) == [True]
    expected = ours.run(None, feeds)
    for case, bad in BAD_INPUTS.items():
        (name,) = bad
        kind = errors.Fail if name == "initial_h" else errors.InvalidArgument
        with pytest.raises(kind, match=f'{op} "layer": {name}'):
            ours.run(None, feeds | bad)
        # Older runtimes miss some of these, and read out of bounds.
        if RELEASE >= (1, 32):
            assert outcome(lambda bad=bad: theirs.run(None, feeds | bad)) is kind, case
    np.testing.assert_equal(ours.run(None, feeds), expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_an_empty_input_gives_empty_or_zero_outputs(steps, batch):
    model, feeds = plain_model("LSTM", steps=steps, batch=batch)
    outputs = both(model)[0].run(None, feeds)
    assert [output.shape for output in outputs] == [(steps, 2, batch, 8), (2, batch, 8), (2, batch, 8)]
    assert not any(output.any() for output in outputs)


def test_outputs_may_be_bound_to_the_memory_of_inputs():
    model, feeds = plain_model("GRU", inputs=16, hidden=8, steps=40)
    ours, theirs = both(model)
    expected, binding = theirs.run(None, feeds), ours.io_binding()
    for name, array in feeds.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    targets = [feeds["X"].reshape(expected[0].shape), feeds["initial_h"]]
    for name, array in zip(["Y", "Y_h"], targets, strict=True):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    ours.run_with_iobinding(binding)
    for actual, wanted in zip(targets, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_many_threads_run_one_session_and_make_their_own():
    model, feeds = plain_model("LSTM", inputs=32, hidden=64, steps=20, batch=8)
    session = unpad.ort.InferenceSession(model.SerializeToString(), options(2))
    inputs = [feeds | {"X": feeds["X"] * np.float32(k)} for k in range(8)]
    expected = [session.run(None, each) for each in inputs]

    def work(turn):
        np.testing.assert_equal(session.run(None, inputs[turn % 8]), expected[turn % 8])
        own = plain_model("GRU", name=f"node {turn}")[0].SerializeToString()
        assert unpad.ort.InferenceSession(own, options()).recurrent_nodes == [(f"node {turn}", "GRU", True, None)]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))


@on_linux
def test_a_thousand_sessions_leak_nothing_and_start_no_thread():
    model, feeds = plain_model("LSTM", inputs=32, hidden=32, batch=16)
    source = model.SerializeToString()

    def churn(count):
        for _ in range(count):
            unpad.ort.InferenceSession(source, options()).run(None, feeds)
        return megabytes("VmRSS"), len(os.listdir("/proc/self/task"))

    (before, threads_before), (after, threads_after) = churn(50), churn(1000)
    # Each session holds 130 kB of weights, and as much scratch.
    assert after - before < 3
    assert threads_after <= threads_before


@on_linux
def test_the_runtime_s_threads_share_the_work():
    if unpad.get_num_threads() < 2:
        pytest.skip("needs two cores")
    model, feeds = plain_model("LSTM", inputs=64, hidden=256, steps=200, batch=16)
    before, own = set(os.listdir("/proc/self/task")), options(2)
    own.add_session_config_entry("session.intra_op.allow_spinning", "0")
    unpad.ort.register(own)
    session = onnxruntime.InferenceSession(model.SerializeToString(), own)

    def helper_ticks():
        session.run(None, feeds)
        (thread,) = set(os.listdir("/proc/self/task")) - before
        return int(Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[11])

    assert any(helper_ticks() >= 5 for _ in range(500))


def test_one_call_serves_code_that_makes_its_own_sessions():
    (model, feeds), own = plain_model("GRU"), options()
    for _ in range(2):
        unpad.ort.register(own)
        for kind in (onnxruntime.InferenceSession, unpad.ort.InferenceSession):
            session = kind(model.SerializeToString(), own)
            assert session.get_providers() == [unpad.ort.PROVIDER, "CPUExecutionProvider"]
            np.testing.assert_equal(session.run(None, feeds), both(model)[0].run(None, feeds))


@pytest.mark.filterwarnings("ignore:Specified 'providers'")
def test_providers_may_be_named_and_changed():
    source, cpu = plain_model("GRU")[0].SerializeToString(), "CPUExecutionProvider"
    last = [cpu, unpad.ort.PROVIDER]
    for named in [(), ([cpu],), ([(cpu, {})],), ([cpu], [{}]), (last,), (last, [{}, {"threads": "1"}])]:
        session = unpad.ort.InferenceSession(source, None, *named)
        assert isinstance(session, onnxruntime.InferenceSession)
        assert (session.get_providers(), claims(session)) == ([unpad.ort.PROVIDER, cpu], [True])
    session.set_providers([cpu])
    assert (session.get_providers(), claims(session)) == ([cpu], [])
    with pytest.raises(TypeError, match="sess_options is a dict"):
        unpad.ort.InferenceSession(source, {})


@pytest.mark.parametrize(
    ("given", "cause"), [({"thread": 2}, "no option 'thread'"), ({"threads": -1}, "threads is '-1'")], ids=str
)
def test_a_bad_option_of_the_provider_is_refused(given, cause):
    source, name = plain_model("GRU")[0].SerializeToString(), unpad.ort.PROVIDER
    session = unpad.ort.InferenceSession(source, options())
    for named in [([(name, given)],), ([name], [given])]:
        with pytest.raises(ValueError, match=cause):
            unpad.ort.InferenceSession(source, None, *named)
        with pytest.raises(ValueError, match=cause):
            session.set_providers(*named)
    assert claims(session) == [True]


def test_the_library_itself_refuses_an_unknown_option():
    own = options()
    own.add_provider_for_devices(unpad.ort._devices(), {"thread": "2"})
    with pytest.raises(Exception, match='no option "thread"'):
        onnxruntime.InferenceSession(plain_model("GRU")[0].SerializeToString(), own, enable_fallback=False)


@pytest.mark.skipif(not TAKES_PLUG_INS_BY_NAME, reason="this runtime only takes a plug-in from the options")
def test_the_caller_s_options_are_left_as_they_were():
    source, own = plain_model("GRU")[0].SerializeToString(), options()
    assert claims(unpad.ort.InferenceSession(source, own)) == [True]
    assert onnxruntime.InferenceSession(source, own).get_providers() == ["CPUExecutionProvider"]


def test_without_vector_code_every_node_is_left(tmp_path):
    (tmp_path / "model.onnx").write_bytes(plain_model("GRU")[0].SerializeToString())
    code = "import unpad.ort; print(unpad.ort.InferenceSession('model.onnx').recurrent_nodes[0].reason)"
    assert "would be slower" in run_python(code, cwd=tmp_path, env=os.environ | {"UNPAD_SIMD": "portable"})


@on_linux
@pytest.mark.skipif("ORT_INCLUDE" not in os.environ, reason="needs ONNX Runtime's C header: make test-provider")
def test_the_c_example_runs_with_no_python(tmp_path):
    model = graphs.model([graphs.recurrent("LSTM", "WRB", hidden_size=20)], graphs.weights("LSTM", hidden=20))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    # An older runtime looks for this beside itself whenever a library is registered.
    (tmp_path / "libonnxruntime_providers_shared.so").symlink_to(
        runtime.with_name("libonnxruntime_providers_shared.so")
    )
    source = Path(__file__).parents[2] / "examples" / "run_onnx.c"
    build = ["cc", "-Wall", "-Werror", "-I", os.environ["ORT_INCLUDE"], source, runtime, f"-Wl,-rpath,{tmp_path}"]
    subprocess.run([*build, "-o", "run_onnx"], cwd=tmp_path, check=True)
    command = ["./run_onnx", unpad.ort.library_path(), "model.onnx", "7", "2", "3"]
    printed = np.float32(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout.split())
    ours, theirs = (session.run(None, {"X": np.ones((7, 2, 3), np.float32)})[0].ravel() for session in both(model))
    # The last bits tell whose kernel ran.
    np.testing.assert_array_equal(printed, ours)
    assert not np.array_equal(printed, theirs)
