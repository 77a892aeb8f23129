"""Safetensors, .npz and PyTorch's checkpoints, as their own writers make them."""

import argparse
import copy
import gzip
import io
import os
import pickle
import sys
import types
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import unpad
from torch import nn
from writers import PICKLES, WRITERS, assert_holds, write_npz


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 3), nn.BatchNorm1d(3)
        self.encoder = nn.LSTM(3, 4, 2, bidirectional=True)

    def forward(self, x):
        return self.encoder(self.embed(x))[0]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, 11, bias=False).double(),
        lambda: nn.LSTMCell(3, 4).half(),
        lambda: nn.GRUCell(3, 4),
    ],
)
def test_a_single_layer_needs_no_name(path, writer, make):
    module = make()
    WRITERS[writer](module.state_dict(), path)
    assert_holds(unpad.Rnn.load(path), module)
    assert_holds(unpad.Rnn.from_bytes(path.read_bytes()), module)


def test_a_loaded_layer_computes_what_pytorch_does(path):
    module, x = nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    torch.save(module.state_dict(), path)
    output, _ = unpad.Rnn.load(str(path))(x.numpy())
    np.testing.assert_allclose(output, module.double()(x.double())[0].detach(), atol=1e-5)


@pytest.mark.parametrize("writer", ["safetensors", *PICKLES])
def test_bf16(path, writer):
    module = nn.GRU(3, 4).bfloat16()
    WRITERS[writer](module.state_dict(), path)
    assert_holds(unpad.Rnn.load(path), module)


def as_numpy(module):
    return {
        key: value.float().numpy().astype(ml_dtypes.bfloat16) if value.dtype == torch.bfloat16 else value.numpy()
        for key, value in module.state_dict().items()
    }


def test_bf16_in_npz(path):
    module = nn.GRU(3, 4).bfloat16()
    write_npz(np.savez, as_numpy(module), path)
    assert_holds(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("writer", PICKLES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_numpy_arrays_in_a_checkpoint(path, writer, dtype):
    module = nn.LSTM(3, 20, dtype=dtype)
    arrays = as_numpy(module)
    arrays["weight_ih_l0"] = np.asfortranarray(arrays["weight_ih_l0"])
    arrays["bias_ih_l0"] = arrays["bias_ih_l0"].repeat(2)[::2]
    if dtype != torch.bfloat16:
        arrays["bias_hh_l0"] = arrays["bias_hh_l0"].astype(arrays["bias_hh_l0"].dtype.newbyteorder())
    WRITERS[writer]({"step": np.int64(3), "model": arrays}, path)
    assert_holds(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("writer", PICKLES)
@pytest.mark.parametrize("source", ["cpu_tensor", "numpy"])
def test_saved_from_xla(path, writer, source):
    class OnXla:
        def __init__(self, tensor):
            self.tensor = tensor

        def __reduce__(self):
            data = self.tensor if source == "cpu_tensor" else self.tensor.numpy()
            return getattr(torch._utils, f"_rebuild_device_tensor_from_{source}"), (data, torch.float32, "xla:0", False)

    module = nn.GRU(3, 4)
    WRITERS[writer]({key: OnXla(value) for key, value in module.state_dict().items()}, path)
    assert_holds(unpad.Rnn.load(path), module)


def test_open_files(path):
    module = nn.GRU(3, 4)
    torch.save(module.state_dict(), path)
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
    after_header = io.BytesIO(b"header" + path.read_bytes())
    after_header.seek(6)
    with path.open("rb") as plain, gzip.open(path.with_suffix(".gz")) as unzipped:
        assert [layer.cell for layer in unpad.list_layers(io.BytesIO(path.read_bytes()))] == ["gru"]
        for file in [plain, unzipped, after_header]:
            assert_holds(rnn := unpad.Rnn.load(file), module)
    with path.open("w+b") as file:
        rnn.save(file)
        file.seek(0)
        assert unpad.Rnn.load(file).to_bytes() == rnn.to_bytes()
    with path.open() as text, pytest.raises(TypeError, match="open as text"):
        unpad.Rnn.load(text)
    with pytest.raises(TypeError, match="path is a int"):
        unpad.Rnn.load(3)


@pytest.mark.parametrize("writer", PICKLES)
@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
def test_a_whole_module_knows_its_nonlinearity(path, writer, kind):
    model = nn.ModuleDict({name: kind(3, 4, nonlinearity=name) for name in ["relu", "tanh"]})
    for name, other in [("relu", "tanh"), ("tanh", "relu")]:
        expected = unpad.Rnn.from_state_dict(model[name].state_dict(), nonlinearity=name).to_bytes()
        for saved, key in [(model, name), (model[name], None), ({"model": [model]}, name)]:
            WRITERS[writer](saved, path)
            assert unpad.Rnn.load(path, key).to_bytes() == unpad.Rnn.load(path, key, name).to_bytes() == expected
            with pytest.raises(ValueError, match=f"the file says {name.title()}"):
                unpad.Rnn.load(path, key, other)


@pytest.mark.parametrize("change", [np.asfortranarray, lambda a: a.astype(">f4"), lambda a: a.astype(">f4", order="F")])
def test_npz_in_any_order(path, change):
    module = nn.LSTM(3, 4)
    arrays = {key: change(value.numpy()) for key, value in module.state_dict().items()}
    write_npz(np.savez, arrays | {"config": np.array({"pickled": True}), "words": np.array(["a"])}, path)
    assert_holds(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("writer", PICKLES)
@pytest.mark.parametrize(("outer", "prefix"), [("state_dict", "module."), ("model", "_orig_mod."), (7, "")])
def test_a_training_checkpoint(path, writer, outer, prefix):
    model = Tagger()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.tensor([[1, 2]])).sum().backward()
    optimiser.step()
    loop = [2**80, -1.5, "x" * 5000, b"bytes", {1, 2}, frozenset([3]), np.arange(4), range(3), torch.float16]
    loop.append(loop)
    checkpoint = {
        "arguments": argparse.Namespace(rate=0.1, weight_ih=0.5, folder=path.parent),
        "optimiser": optimiser.state_dict(),
        "random": torch.get_rng_state(),
        "odd tensors": [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex64), torch.ones(0)],
        "loop": loop,
        outer: {prefix + key: value for key, value in model.state_dict().items()},
    }
    WRITERS[writer](checkpoint, path)
    assert [layer.name for layer in unpad.list_layers(path)] == [f"{outer}.{prefix}encoder"]
    for name in [None, "encoder", "encoder.", f"{prefix}encoder", f"{outer}.encoder"]:
        assert_holds(unpad.Rnn.load(path, name), model.encoder)


@pytest.mark.parametrize("writer", PICKLES)
def test_a_whole_model(path, writer):
    model = nn.ModuleDict({"tagger": Tagger(), "cell": nn.GRUCell(3, 4, bias=False)})
    WRITERS[writer](model, path)
    assert_holds(unpad.Rnn.load(path, "tagger.encoder"), model.tagger.encoder)
    assert_holds(unpad.Rnn.load(path, "cell"), model.cell)


@pytest.mark.parametrize("writer", PICKLES)
def test_views_into_one_storage(path, writer):
    flat = torch.randn(400)
    views = {
        "weight_ih_l0": flat[7:55].view(3, 16).t(),
        "weight_hh_l0": flat[100:292].view(16, 12)[:, ::3],
        "bias_ih_l0": nn.Parameter(flat[384:]),
        "bias_hh_l0": flat[3:4].expand(16),
    }
    module = nn.LSTM(3, 4)
    module.load_state_dict(views)
    WRITERS[writer](views, path)
    assert_holds(unpad.Rnn.load(path), module)


def rezip(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_saved_from_a_gpu_and_compressed(path):
    module = nn.GRU(3, 4)
    torch.save(module.state_dict(), path)
    rezip(path, lambda _, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"), zipfile.ZIP_DEFLATED)
    assert b"cuda:1" in zipfile.ZipFile(path).read("model/data.pkl")
    assert_holds(unpad.Rnn.load(path), module)


def test_saved_on_a_big_endian_machine(path):
    def change(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    module = nn.GRU(3, 4)
    torch.save(module.state_dict(), path)
    rezip(path, change)
    assert_holds(unpad.Rnn.load(path), module)


def test_saved_without_checksums(path):
    module = nn.GRU(3, 4)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(module.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("writer", PICKLES)
def test_pickled_code_never_runs(path, writer):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    absent = sys.modules["absent"] = types.ModuleType("absent")
    absent.Config = type("Config", (), {"__module__": "absent"})
    module = nn.GRU(3, 4)
    WRITERS[writer]({"trap": Trap(), "config": absent.Config(), "model": module.state_dict()}, path)
    del sys.modules["absent"]
    assert_holds(unpad.Rnn.load(path), module)
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize("writer", WRITERS)
def test_several_layers_are_listed(path, writer):
    model = nn.ModuleDict(
        {
            "a": nn.ModuleDict({"rnn": nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)}),
            "b": nn.ModuleDict({"rnn": nn.GRUCell(6, 7)}),
            "plain": nn.RNN(2, 3),
        }
    )
    WRITERS[writer](model.state_dict(), path)
    assert unpad.list_layers(path) == [
        unpad.LayerInfo("a.rnn", "lstm", 3, 5, output_size=4, num_layers=2, bidirectional=True),
        unpad.LayerInfo("b.rnn", "gru", 6, 7, output_size=7, num_layers=1, bidirectional=False),
        unpad.LayerInfo("plain", "rnn", 2, 3, output_size=3, num_layers=1, bidirectional=False),
    ]
    menu = r'"a.rnn": LSTM\(3, 5, projected to 2, 2 layers, bidirectional\)\s+"b.rnn": GRU\(6, 7\)'
    for name, cause in [(None, "3 recurrent layers"), ("rnn", "fits several"), ("nn", 'named "nn"')]:
        with pytest.raises(ValueError, match=rf"model.bin: .*{cause}.*\s+{menu}"):
            unpad.Rnn.load(path, name)
    assert_holds(unpad.Rnn.load(path, "b.rnn"), model.b.rnn)


def test_a_broken_layer_spoils_no_other(path):
    model = nn.ModuleDict({"good": nn.GRU(3, 4), "bad": nn.GRU(3, 4)})
    torch.save({key: value for key, value in model.state_dict().items() if key != "bad.weight_hh_l0"}, path)
    assert [layer.name for layer in unpad.list_layers(path)] == ["good"]
    assert_holds(unpad.Rnn.load(path, "good"), model.good)
    for name in [None, "bad"]:
        with pytest.raises(ValueError, match=r"bad\.weight_hh_l0 is missing"):
            unpad.Rnn.load(path, name)


def test_a_plain_cell_needs_its_nonlinearity_once(path):
    module, x = nn.RNN(3, 4, nonlinearity="relu"), torch.randn(5, 2, 3)
    torch.save(module.state_dict(), path)
    with pytest.raises(ValueError, match="nonlinearity"):
        unpad.Rnn.load(path)
    unpad.Rnn.load(path, nonlinearity="relu").save(path)
    np.testing.assert_allclose(unpad.Rnn.load(path)(x.numpy())[0], module(x)[0].detach(), atol=1e-5)
    with pytest.raises(ValueError, match="the file says Relu"):
        unpad.Rnn.load(path, nonlinearity="tanh")


def test_pytorch_opens_a_saved_layer(path):
    module, fresh = (nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2) for _ in range(2))
    rnn = unpad.Rnn.from_state_dict({key: value.numpy() for key, value in module.state_dict().items()})
    rnn.save(path)
    fresh.load_state_dict(safetensors.torch.load_file(path))
    assert_holds(rnn, fresh)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pickles_and_copies(dtype):
    module, x = nn.RNN(3, 4, 2, dtype=dtype), torch.randn(5, 2, 3, dtype=dtype).numpy()
    rnn = unpad.Rnn.from_state_dict({k: v.numpy() for k, v in module.state_dict().items()}, nonlinearity="relu")
    for twin in [pickle.loads(pickle.dumps(rnn)), copy.deepcopy(rnn)]:
        assert_holds(twin, module)
        np.testing.assert_array_equal(twin(x)[0], rnn(x)[0], strict=True)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_saved_layer_keeps_its_precision(precision):
    rnn, x = unpad.Rnn.from_state_dict(nn.GRU(3, 4).state_dict()).with_precision(precision), torch.randn(5, 2, 3)
    twin = unpad.Rnn.from_bytes(bytearray(rnn.to_bytes()))
    assert twin.precision == precision
    np.testing.assert_array_equal(twin(x)[0], rnn(x)[0])
