"""Cut, corrupt, foreign and absurd files."""

import gzip
import io
import json
import os
import pickle
import struct
import zipfile

import graphs
import numpy as np
import pytest
import safetensors.numpy
import torch
import unpad
from onnx import helper

WEIGHTS = {"weight_ih_l0": np.ones((6, 3), np.float32), "weight_hh_l0": np.ones((6, 2), np.float32)}
TENSORS = {key: torch.from_numpy(value) for key, value in WEIGHTS.items()}


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(entries, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def graph_last():
    """What follows an ONNX graph is optional, so only cuts inside it show."""
    model = graphs.quantised()[0]
    model.ClearField("opset_import")
    return model.SerializeToString()


FILES = {
    "safetensors": lambda: safetensors.numpy.save(WEIGHTS),
    "saved": lambda: unpad.Rnn.from_state_dict(WEIGHTS).to_bytes(),
    "npz": lambda: written(lambda file: np.savez_compressed(file, **WEIGHTS)),
    "zip": lambda: written(lambda file: torch.save(TENSORS, file)),
    "legacy": lambda: written(lambda file: torch.save(TENSORS, file, _use_new_zipfile_serialization=False)),
    "numpy in a checkpoint": lambda: written(lambda file: torch.save(WEIGHTS, file)),
    "onnx": graph_last,
}


@pytest.mark.parametrize("kind", FILES)
def test_every_cut_is_refused(kind):
    whole = FILES[kind]()
    unpad.Rnn.from_bytes(whole)
    for end in range(len(whole)):
        with pytest.raises(ValueError, match=r"cut|empty|corrupt|it is "):
            unpad.Rnn.from_bytes(whole[:end])


@pytest.mark.parametrize("kind", FILES)
def test_a_changed_byte_gives_a_layer_or_an_error(kind):
    whole, refused = FILES[kind](), 0
    for at in range(len(whole)):
        for byte in [0, 0x7F, 0xFF]:
            try:
                unpad.Rnn.from_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            except ValueError:
                refused += 1
    assert refused > 100


def test_a_checksum_catches_changed_weights():
    with pytest.raises(ValueError, match=r"weight_ih_l0: .*checksum"):
        unpad.Rnn.from_bytes(FILES["zip"]().replace(WEIGHTS["weight_ih_l0"].tobytes(), bytes(72)))


def safetensors_claiming(shape, size):
    header = json.dumps({"weight_ih_l0": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header


def npy_claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header))


def zip_claiming(size):
    data = bytearray(zipped({"weight_ih_l0.npy": npy_claiming((2, 2))}))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, size)
    return bytes(data)


def onnx_claiming(dims):
    model = graphs.model([graphs.recurrent("GRU", "WRB")], graphs.weights("GRU"))
    model.graph.initializer[0].dims[:] = dims
    return model.SerializeToString()


def onnx_that_doubles():
    nodes = [helper.make_node("Concat", [f"a{n}", f"a{n}"], [f"a{n + 1}"], axis=0) for n in range(40)]
    nodes.append(helper.make_node("Identity", ["a40"], ["W"]))
    return graphs.with_computed_weights(nodes, {"a0": np.ones((1, 4, 3), "f")}).SerializeToString()


def onnx_that_calls(callees):
    """Function n calls the functions callees(n)."""

    def calls(numbers):
        return [helper.make_node(f"F{number}", [], [], domain="own") for number in numbers]

    functions = [helper.make_function("own", f"F{n}", [], [], calls(callees(n)), []) for n in range(50)]
    return graphs.model(calls([0]), {}, functions=functions).SerializeToString()


def onnx_nested(depth):
    """Graphs within attributes within nodes, deeper than the protobuf library would write."""
    data = b""
    for tag in [0x32, 0x2A, 0x0A] * depth + [0x3A]:
        size = len(data)
        data = bytes([tag, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data
    return b"\x08\x09" + data


def checkpoint(data):
    return written(lambda file: torch.save(data, file))


BAD = {
    "empty": (lambda: b"", "empty"),
    "text": (lambda: b"These are not the weights.\n" * 9, "unknown format"),
    "zeros": (lambda: bytes(1000), "unknown format"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "html": (lambda: b"<!DOCTYPE html>", "HTML"),
    "keras": (lambda: b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
    "keras zip": (lambda: zipped({"model.weights.h5": ""}), "Keras"),
    "json": (lambda: b'{"hidden_size": 4}', "no index of shards"),
    "gzip": (lambda: gzip.compress(b"weights"), "gzip"),
    "npy": (lambda: npy_claiming((0,)), "single .npy"),
    "pickle": (lambda: pickle.dumps(WEIGHTS), "plain pickle"),
    "other zip": (lambda: zipped({"config.json": "{}"}), "neither data.pkl nor"),
    "no layer": (lambda: checkpoint(torch.nn.Linear(2, 2).state_dict()), "no recurrent layer"),
    "no node": (lambda: graphs.model([helper.make_node("Relu", ["X"], ["Y"])], {}).SerializeToString(), "no recurrent"),
    "integers": (lambda: checkpoint({key: value.char() for key, value in TENSORS.items()}), "its type is I8"),
    "objects in a checkpoint": (lambda: checkpoint({"weight_ih_l0": np.array([None])}), "its type is O8"),
    "meta tensors": (lambda: checkpoint(torch.nn.GRU(2, 2, device="meta").state_dict()), "meta_tensor"),
    "huge header": (lambda: struct.pack("<Q", 2**62) + b'{"a":1}', "header claims"),
    "huge safetensors": (lambda: safetensors_claiming([2**20, 2**20], 2**42), "cut short"),
    "overflowing safetensors": (lambda: safetensors_claiming([2**40, 2**40], 0), "overflow"),
    "huge empty array": (lambda: safetensors_claiming([0, 2**50], 0), "limit"),
    "huge npy": (lambda: zipped({"weight_ih_l0.npy": npy_claiming((2**30, 2**30))}), "claims shape"),
    "huge entry": (lambda: zip_claiming(2**31), "cannot hold"),
    "huge view": (lambda: checkpoint({"weight_ih_l0": torch.ones(1).expand(2**20, 2**20)}), "limit"),
    "huge string": (lambda: zipped({"a/data.pkl": b"\x80\4\x8d" + struct.pack("<Q", 2**60)}), "cut short"),
    "long pickle": (lambda: zipped({"a/data.pkl": b"N" * 2**23}), "limit"),
    "deep pickle": (lambda: zipped({"a/data.pkl": b")" + b"\x85" * 10**5 + b"."}), "no recurrent layer"),
    "doubling pickle": (lambda: zipped({"a/data.pkl": b")" + b"2\x86" * 100 + b"."}), "no recurrent layer"),
    "huge initializer": (lambda: onnx_claiming([1, 2**40, 2**40]), "claims shape"),
    "negative size": (lambda: onnx_claiming([1, -12, -3]), "claims shape"),
    "huge graph": (lambda: b"\x08\x09\x3a\xff\xff\xff\xff\xff\x01", "cut short"),
    "doubling graph": (onnx_that_doubles, "limit"),
    "deep graph": (lambda: onnx_nested(3000), "recursion"),
    "recursive function": (lambda: onnx_that_calls(lambda n: [n]), "nest"),
    "doubling functions": (lambda: onnx_that_calls(lambda n: [n + 1, n + 1]), "limit"),
}


@pytest.mark.parametrize("kind", BAD)
def test_the_error_names_the_file_and_the_cause(tmp_path, kind):
    make, cause = BAD[kind]
    (tmp_path / "model.onnx").write_bytes(make())
    with pytest.raises(ValueError, match=rf"model\.onnx: .*{cause}"):
        unpad.Rnn.load(tmp_path / "model.onnx")


def test_a_file_without_layers_lists_none(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "linear")
    assert unpad.list_layers(tmp_path / "linear") == []


def test_what_is_not_a_file(tmp_path):
    rnn = unpad.Rnn.from_state_dict(WEIGHTS)
    os.mkfifo(tmp_path / "pipe")
    for path, error in [(tmp_path / "no" / "x", FileNotFoundError), (tmp_path, OSError), (tmp_path / "pipe", OSError)]:
        for use in [unpad.Rnn.load, unpad.list_layers, rnn.save]:
            with pytest.raises(error, match=path.name):
                use(path)
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    rnn, path = unpad.Rnn.from_state_dict(WEIGHTS), tmp_path / "model"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="model"):
            rnn.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model"], b"old")


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    rnn, path = unpad.Rnn.from_state_dict(WEIGHTS), tmp_path / "model"
    path.touch(0o640)
    (tmp_path / "link").symlink_to(path)
    rnn.save(tmp_path / "link")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (rnn.to_bytes(), 0o640)
