"""The command `unpad inspect`."""

import json
import subprocess
import sys

import graphs
import pytest
import torch
import unpad
from onnx.helper import make_node
from published import packaged
from torch import nn
from unpad._cli import main


@pytest.fixture
def inspect(capsys):
    """The report on a file, as text and as parsed JSON."""

    def run(path):
        assert main(["inspect", str(path)]) == 0
        text = capsys.readouterr().out
        assert main(["inspect", str(path), "--json"]) == 0
        return " ".join(text.split()), json.loads(capsys.readouterr().out)

    return run


def test_keys_and_refused_layers(path, inspect):
    state = nn.ModuleDict({"bad": nn.GRUCell(3, 4), "good": nn.LSTM(3, 4, 2, bidirectional=True)}).state_dict()
    del state["bad.bias_hh"]
    torch.save(state, path)
    text, report = inspect(path)
    bad, good = report["layers"]
    assert (report["format"], report["reason"]) == ("PyTorch checkpoint", None)
    assert good == {**unpad.list_layers(path)[0]._asdict(), "keys": sorted(list(state)[3:]), "error": None}
    assert "bad.bias_hh is missing" in bad["error"] and bad["error"] in text
    assert '"good": LSTM(3, 4, 2 layers, bidirectional) keys: good.bias_hh_l0,' in text


def test_each_node_of_a_stack_can_be_loaded(inspect):
    path = packaged("dksplit", "models/dksplit-int8.onnx")
    text, report = inspect(path)
    ((stack, *inner),) = (layer["nodes"] for layer in report["layers"])
    assert [unpad.Rnn.load(path, name).num_layers for name in [stack, *inner]] == [3, 1, 1]
    assert f"nodes: {stack}, {inner[0]}" in text


def test_the_reason_where_there_is_no_layer(path, inspect):
    def onnx_of(node):
        path.write_bytes(graphs.model([node], {}).SerializeToString())

    for write, cause in [
        (lambda: path.write_bytes(packaged("silero_vad", "data/silero_vad.onnx").read_bytes()), "unrolled"),
        (lambda: onnx_of(make_node("AttnLSTM", ["X"], ["Y"], domain="com.microsoft")), "AttnLSTM"),
        (lambda: torch.save({"rnn._all_weight_values.0.param": torch.ones(1)}, path), "quantised"),
        (lambda: torch.save({"rnn_weight_ih_l0": torch.ones(1)}, path), "rnn_weight_ih_l0"),
    ]:
        write()
        text, report = inspect(path)
        assert report["layers"] == unpad.list_layers(path) == []
        assert cause in report["reason"] and cause in text
        with pytest.raises(ValueError, match=cause):
            unpad.Rnn.load(path)


def test_the_command_line(path):
    def run(*arguments):
        return subprocess.run([sys.executable, "-m", "unpad", *arguments], capture_output=True, text=True)

    assert "inspect" in run("--help").stdout
    failed = run("inspect", path)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1) and path.name in failed.stderr
    unpad.Rnn.from_state_dict(nn.GRU(3, 4).state_dict()).save(path)
    assert json.loads(run("--json", "inspect", path).stdout)["layers"][0]["cell"] == "gru"
