"""`unpad bench`"""

import json

import numpy as np
import pytest
from files import graphs
from onnx import helper
from sessions import plain_model
from unpad._cli import main
from unpad._cli.bench import _recurrent_share


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command on a GRU whose input has named axes, with a Softmax behind it."""
    feeds = {"X": np.zeros(0, np.float32), "sequence_lens": np.zeros(0, np.int32)}
    nodes = [graphs.recurrent("GRU", ["W", "R", *feeds], ["Z"], hidden_size=4), helper.make_node("Softmax", "Z", "Y")]
    model = graphs.model(nodes, graphs.weights("GRU"), feeds)
    for declared, shape in zip(model.graph.input, [["time", "batch", 3], ["batch"]], strict=True):
        declared.CopyFrom(helper.make_tensor_value_info(declared.name, declared.type.tensor_type.elem_type, shape))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def run(arguments, model="model.onnx"):
        status = main(["bench", model, "--seconds", "0.002", "--threads", "1", *arguments.split()])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize("shapes", ["--shape X=70,2,3", "--size time=70 --size batch=2"])
def test_random_inputs(bench, shapes):
    status, printed = bench(f"{shapes} --json")
    report = json.loads(printed)
    assert status == 0
    assert report["inputs"]["X"]["shape"] == [70, 2, 3]
    assert report["inputs"]["sequence_lens"] == {"dtype": "int32", "shape": [2], "values": "all 70"}
    assert report["nodes"] == [{"name": "Z", "op_type": "GRU", "claimed": True, "reason": None}]
    assert 0 < report["recurrent_share"] < 1
    assert report["gain"] == pytest.approx(report["onnxruntime_ms"] / report["unpad_ms"])
    assert 0 < report["largest_difference"] < 1e-5


def test_one_slow_node_in_one_run_does_not_decide_the_share(tmp_path):
    events = []
    for other in (9000, 10, 10):
        nodes = [("GRU", 15), ("GRU", 15), ("Loop", 35), ("Add", other)]
        events += [{"name": "node_kernel_time", "dur": time, "args": {"op_name": op}} for op, time in nodes]
        events.append({"name": "model_run"})
    (tmp_path / "profile").write_text(json.dumps(events))
    assert _recurrent_share(tmp_path / "profile") == 0.75


def test_the_user_s_inputs_in_any_type_and_order(bench):
    np.savez("inputs.npz", X=np.asfortranarray(plain_model("GRU")[1]["X"], ">f8"))
    status, printed = bench("--inputs inputs.npz --values sequence_lens=1:5")
    assert status == 0
    for part in ["1 of 1 recurrent", "float32 [5, 2, 3], from inputs.npz", "random, 1 to 5", "Largest difference"]:
        assert part in printed


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        ("", "model.onnx", "'X' has shape ['time', 'batch', 3]. Give its sizes"),
        ("--shape Q=1", "model.onnx", "--shape names 'Q'"),
        ("--size steps=1", "model.onnx", "the named axes are ['batch', 'time']"),
        ("--shape X=5,2,4", "model.onnx", "Got: 4 Expected: 3"),
        ("--shape X=5,2,3 --values sequence_lens=9", "model.onnx", "sequence_lens"),
        ("--inputs model.onnx", "model.onnx", "model.onnx is not a .npz"),
        ("", "absent.onnx", "absent.onnx"),
        ("", __file__, "INVALID_PROTOBUF"),
    ],
)
def test_a_mistake_gets_a_message(bench, arguments, model, message):
    status, printed = bench(arguments, model)
    assert status == 1
    assert message in printed
