"""Files that Keras 2 and 3 wrote, against what Keras computed from them. No Keras is needed here."""

import io
import json
import pathlib
import sys
import zipfile

import h5py
import numpy as np
import pytest
import unpad
from unpad._files import contents


def written(version, name):
    return zipfile.ZipFile(pathlib.Path(__file__).with_name("keras_written") / f"keras-{version}.zip").read(name)


def expected(version):
    return np.load(io.BytesIO(written(version, "expected.npz")))


def assert_computes(rnn, version, name):
    np.testing.assert_allclose(rnn(expected(version)["x"])[0], expected(version)[name], atol=1e-5)


MODELS = [(version, name) for version in [2, 3] for name in ["model.keras", "model.h5"]]
PLAIN = ["lstm_1", "lstm", "gru", "reset_before", "no_bias", "relu", "linear", "of_a_cell", "both", "unlike"]


@pytest.fixture(params=MODELS, ids=str)
def version(request, path):
    """Of the Keras whose whole model is now at `path`."""
    path.write_bytes(written(*request.param))
    return request.param[0]


def test_layers_compute_what_keras_does(path, version):
    listed = {layer.name.rpartition("/")[2]: layer for layer in unpad.list_layers(path)}
    assert listed["second"] == unpad.LayerInfo("inner/second", "lstm", 3, 2, 4, 1, True)
    for name in [*PLAIN, "first", "second"]:
        assert_computes(rnn := unpad.Rnn.load(path, name), version, name)
        assert (rnn.cell, rnn.output_size) == (listed[name].cell, listed[name].output_size)


def test_directions_and_stacked_cells(path, version):
    x, right = expected(version)["x"], expected(version)

    def run(name, x=x):
        return unpad.Rnn.from_bytes(path.read_bytes(), name)(x)[0]

    np.testing.assert_allclose(run("backwards")[:, ::-1], right["backwards"], atol=1e-5)
    np.testing.assert_allclose(run("summed/forward") + run("summed/backward"), right["summed"], atol=1e-5)
    np.testing.assert_allclose(run("stacked/upper", run("stacked/lower")), right["stacked"], atol=1e-5)


def test_what_would_be_wrong_is_refused(path, version):
    for arguments, cause in [
        ([], "Pass the name of one"),
        (["nothing"], 'no recurrent layer named "nothing"'),
        (["summed"], "merge_mode is 'sum'"),
        (["relu", "tanh"], "the file says 'relu'"),
        (["gru", "tanh"], "Only a one-gate RNN"),
    ]:
        with pytest.raises(ValueError, match=f"{path.name}: .*{cause}"):
            unpad.Rnn.load(path, *arguments)
    (subclass,) = (layer.name for layer in unpad.list_layers(path) if layer.name in ("subclass", "doubling"))
    with pytest.raises(ValueError, match="no configuration"):
        unpad.Rnn.load(path, subclass)
    assert [entry.name for entry in contents(path).entries if entry.error] == ["selu", "summed"]


@pytest.mark.parametrize(("version", "file"), [(2, "weights.h5"), (2, "model.weights.h5"), (3, "model.weights.h5")])
def test_weights_alone_are_listed_and_ask_for_the_rest(path, version, file):
    path.write_bytes(written(version, file))
    assert len(unpad.list_layers(path)) == 18
    by_class = (version, file) == (2, "model.weights.h5")
    usual = {"activation": "tanh", "recurrent_activation": "sigmoid", "go_backwards": False}
    with pytest.raises(ValueError, match=r"activation, recurrent_activation, go_backwards\. .*load_keras"):
        unpad.Rnn.load(path, "gru")
    assert_computes(unpad.Rnn.load_keras(path, "gru", **usual), version, "gru")
    assert_computes(unpad.Rnn.load_keras(path, "bidirectional" if by_class else "both", **usual), version, "both")

    name, usual["activation"] = "gru_2" if by_class else "no_bias", "leaky_relu"
    with pytest.raises(ValueError, match="its use_bias, reset_after"):
        unpad.Rnn.load_keras(path, name, **usual)
    assert_computes(unpad.Rnn.load_keras(path, name, use_bias=False, reset_after=True, **usual), version, "no_bias")

    name, usual = "lstm_1" if by_class else "lstm", usual | {"activation": "softsign"}
    usual["recurrent_activation"] = "hard_sigmoid"
    if file != "weights.h5":
        with pytest.raises(ValueError, match="its keras_version"):
            unpad.Rnn.load_keras(path, name, **usual)
    assert_computes(unpad.Rnn.load_keras(path, name, keras_version=version, **usual), version, "lstm")


def edited(path, edit):
    path.write_bytes(written(2, "model.h5"))
    with h5py.File(path, "r+") as file:
        names = []
        file["model_weights/gru"].visit(names.append)
        (bias,) = (f"model_weights/gru/{name}" for name in names if "bias" in name)
        del file[bias]
        edit(file, bias)
    return path


def test_nothing_outside_the_file_is_read(path):
    other, raw = path.with_name("other.h5"), path.with_name("raw")
    raw.write_bytes(bytes(96))
    with h5py.File(other, "w") as file:
        file["bias"] = np.zeros((2, 12), np.float32)

    def virtual(file, bias):
        layout = h5py.VirtualLayout((2, 12), "f")
        layout[:] = h5py.VirtualSource(other, "bias", (2, 12))
        file.create_virtual_dataset(bias, layout)

    for edit in [
        lambda file, bias: file.update({bias: h5py.ExternalLink(other, "bias")}),
        lambda file, bias: file.update({bias: h5py.SoftLink("/elsewhere")}),
        lambda file, bias: file.create_dataset(bias, (2, 12), "f", external=str(raw)),
        virtual,
    ]:
        with pytest.raises(ValueError, match="bias:0 is a link"):
            unpad.Rnn.load(edited(path, edit), "gru")


def test_damaged_files_are_named(path):
    def with_config(text):
        return lambda file, _: file.attrs.update(model_config=text)

    for edit, cause in [
        (lambda *_: None, "bias of .* is missing"),
        (lambda file, bias: file.create_dataset(bias, (2**20, 2**20), "f", chunks=(1, 1)), "has shape"),
        (lambda file, bias: file.update({bias: np.zeros((2, 12), np.int8)}), "dtype int8"),
        (lambda file, bias: file.update({bias: file["model_weights"]}), "cycle"),
        (with_config("{"), "Expecting"),
        (with_config(json.dumps({"config": {"layers": [3]}})), "corrupt"),
    ]:
        with pytest.raises(ValueError, match=f"{path.name}: .*{cause}"):
            unpad.Rnn.load(edited(path, edit), "gru")
    for name in ["model.h5", "model.keras"]:
        with pytest.raises(ValueError, match="cut"):
            unpad.Rnn.from_bytes(written(3, name)[:5000])


def test_without_h5py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"unpad\[h5\]"):
        unpad.Rnn.from_bytes(written(3, "model.keras"))
