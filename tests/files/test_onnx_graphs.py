"""Finding recurrent nodes and their weights in ONNX graphs."""

import graphs
import numpy as np
import onnx
import pytest
import torch
import unpad
from onnx.helper import make_node
from torch import nn

X = np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)


def load(model, name=None):
    return unpad.Rnn.from_bytes(model.SerializeToString(), name)


def assert_agrees(rnn, model, **feeds):
    (y,) = graphs.run(model, X=X, **feeds)
    np.testing.assert_allclose(rnn(X)[0], graphs.side_by_side(y) if y.ndim == 4 else y, atol=1e-5)


class Chain(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)[0]
        return x


DYNAMIC = {"dynamic_shapes": ({1: "batch"},)}
EXPORTERS = {
    "traced": {"dynamo": False},
    "traced, unfolded": {"dynamo": False, "do_constant_folding": False},
    "traced, opset 9": {"dynamo": False, "do_constant_folding": False, "opset_version": 9},
    "traced, dynamic": {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0, 1]}},
    "dynamo": {"dynamo": True},
    "dynamo, unfolded, dynamic": {"dynamo": True, "optimize": False, **DYNAMIC},
}


@pytest.mark.parametrize(
    "exporter", [pytest.param(name, marks=[pytest.mark.slow] * EXPORTERS[name]["dynamo"]) for name in EXPORTERS]
)
@pytest.mark.parametrize(("kind", "bidirectional"), [(nn.LSTM, True), (nn.GRU, False)])
def test_one_module_is_one_stack_and_two_are_two(tmp_path, exporter, kind, bidirectional):
    width = 4 * (1 + bidirectional)
    model = Chain(lower=kind(3, 4, 3, bidirectional=bidirectional), upper=kind(width, 4, bidirectional=bidirectional))
    path = graphs.export(model, (torch.from_numpy(X),), tmp_path / "model.onnx", **EXPORTERS[exporter])
    lower, upper = unpad.list_layers(path)
    assert (lower.cell, lower.num_layers, lower.input_size, upper.num_layers) == (kind.__name__.lower(), 3, 3, 1)
    output, _ = unpad.Rnn.load(path, upper.name)(unpad.Rnn.load(path, lower.name)(X)[0])
    np.testing.assert_allclose(output, model(torch.from_numpy(X)).detach(), atol=1e-5)


def test_packed_batch_first_relu_stack(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(3, 4, 2, nonlinearity="relu", bias=False, batch_first=True, bidirectional=True)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
            return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    model, example = Packed(), (torch.from_numpy(X), torch.tensor([2, 2, 2, 1, 1]))
    path = graphs.export(model, example, tmp_path / "model.onnx", dynamo=False)
    output, _ = unpad.Rnn.load(path, "rnn")(X, [2, 2, 2, 1, 1], batch_first=True)
    np.testing.assert_allclose(output, model(*example).detach(), atol=1e-5)


def two_nodes(glue, directions=1, outputs=("Y",), **upper):
    """Two GRU nodes, with `glue` from A to B between them."""
    direction = ["forward", "bidirectional"][directions - 1]
    stored = {f"{name}0": array for name, array in graphs.weights("GRU", 3, 4, directions).items()}
    stored |= {f"{name}1": array for name, array in graphs.weights("GRU", 4 * directions, 4, directions, 1).items()}
    stored |= {"one": np.int64([1]), "merge": np.int64([0, 0, -1]), "rows": np.int64([-1, 2, 4 * directions])}
    stored |= {"fine": np.float32(1 / 127), "coarse": np.float32(0.1), "zero": np.int8(0)}
    nodes = [
        make_node("GRU", ["X", "W0", "R0", "B0"], ["A"], "lower", hidden_size=4, direction=direction),
        *glue,
        make_node("GRU", ["B", "W1", "R1", "B1"], ["Y"], "upper", hidden_size=4, direction=direction, **upper),
    ]
    return graphs.model(nodes, stored, outputs=outputs)


SQUEEZE = make_node("Squeeze", ["A", "one"], ["a"])
MERGE = [make_node("Transpose", ["A"], ["a"], perm=[0, 2, 1, 3]), make_node("Reshape", ["a", "merge"], ["B"])]
QUANTISE = make_node("QuantizeLinear", ["a", "fine", "zero"], ["q"])
SWAP = {"perm": [1, 0, 2]}


@pytest.mark.parametrize(
    "model",
    [
        two_nodes(MERGE, 2, clip=0.1, linear_before_reset=1),
        two_nodes([make_node("Reshape", ["A", "rows"], ["B"])]),
        two_nodes([SQUEEZE, make_node("Dropout", ["a"], ["B"])]),
        # Converters from Keras go to batch first and back between layers.
        two_nodes(
            [SQUEEZE, make_node("Transpose", ["a"], ["b"], **SWAP), make_node("Transpose", ["b"], ["B"], **SWAP)]
        ),
    ],
)
def test_nodes_that_stack(model):
    assert_agrees(load(model), model)


@pytest.mark.parametrize(
    "model",
    [
        two_nodes([SQUEEZE, make_node("Relu", ["a"], ["B"])]),
        two_nodes([SQUEEZE, make_node("Transpose", ["a"], ["B"], **SWAP)]),
        two_nodes([make_node("Reshape", ["A", "rows"], ["B"])], 2),
        two_nodes([make_node("Reshape", ["A", "merge"], ["B"])]),
        two_nodes([make_node("Transpose", ["A"], ["a"], perm=[0, 2, 3, 1]), MERGE[1]], 2),
        two_nodes(MERGE, outputs=["Y", "B"]),
        two_nodes(MERGE, layout=1),
        two_nodes([SQUEEZE, QUANTISE, make_node("DequantizeLinear", ["q", "coarse", "zero"], ["B"])]),
        two_nodes([SQUEEZE, make_node("QuantizeLinear", ["a", "fine", "zero"], ["B"])]),
    ],
)
def test_nodes_that_do_not_stack(model):
    with pytest.raises(ValueError, match=r'2 recurrent layers.*\s+"lower": GRU\(3, 4.*\s+"upper"'):
        load(model)


def test_a_stack_quantised_by_onnx_runtime_is_one_stack(tmp_path):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"X": X}])

        def get_next(self):
            return next(self.batches, None)

    model = Chain(rnn=nn.LSTM(3, 4, 3, bidirectional=True))
    plain = graphs.export(model, (torch.from_numpy(X),), tmp_path / "plain.onnx", dynamo=False, input_names=["X"])
    quantization.quantize_static(plain, tmp_path / "qdq.onnx", Calibration(), op_types_to_quantize=["LSTM"])
    assert [layer.num_layers for layer in unpad.list_layers(tmp_path / "qdq.onnx")] == [3]
    (expected,) = graphs.run(onnx.load(tmp_path / "qdq.onnx"), X=X)
    # The runtime also rounds the activations to 8 bits.
    np.testing.assert_allclose(unpad.Rnn.load(tmp_path / "qdq.onnx")(X)[0], expected, atol=0.01)


def test_a_node_inside_a_stack_loads_by_itself():
    model = two_nodes(MERGE, 2)
    whole, lower, upper = (load(model, name) for name in ["lower", "lower[0]", "upper"])
    assert (whole.num_layers, lower.num_layers, upper.num_layers) == (2, 1, 1)
    np.testing.assert_array_equal(upper(lower(X)[0])[0], whole(X)[0])


def test_any_linear_before_reset_above_zero_is_one():
    stored = graphs.weights("GRU")
    model = graphs.model([graphs.recurrent("GRU", stored, hidden_size=4, linear_before_reset=2)], stored)
    assert_agrees(load(model), model)


@pytest.mark.parametrize("way", graphs.folded())
def test_computed_weights_are_folded(way):
    model = graphs.with_computed_weights(*graphs.folded()[way])
    assert_agrees(load(model), model)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("RandomNormal", [], ["W"], "noise", shape=[1, 4, 3])], 'its W, "W": .*RandomNormal node "noise"'),
        ([make_node("Identity", ["X"], ["W"])], 'its W, "W": it depends on "X"'),
        ([make_node("Identity", ["a"], ["W"], domain="own")], "Identity node .* does not fold"),
        ([make_node("Neg", ["b"], ["W"]), make_node("Neg", ["W"], ["b"])], "cycle"),
        ([make_node("Reshape", ["a", "huge"], ["W"], "bend")], 'Reshape node "bend"'),
        ([make_node("ConstantOfShape", ["huge"], ["W"])], "more memory than the limit"),
    ],
)
def test_other_computed_weights_are_refused_by_name(nodes, cause):
    stored = {"a": np.ones((1, 4, 3), "f"), "huge": np.int64([1, 2**20, 2**20])}
    with pytest.raises(ValueError, match=cause):
        load(graphs.with_computed_weights(nodes, stored))


def test_subgraphs():
    model = graphs.in_branches()
    for name, flag in [("then", True), ("else", False)]:
        assert_agrees(load(model, name), model, flag=np.array(flag))


def test_functions():
    model = graphs.in_function()
    assert_agrees(load(model, "encoder"), model)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types(dtype):
    stored = {name: (array / np.float64(3)).astype(dtype) for name, array in graphs.weights("LSTM").items()}
    rnn = load(graphs.model([graphs.recurrent("LSTM", stored)], stored))
    assert rnn.to_bytes() == unpad.Rnn.from_onnx_arrays("LSTM", **stored).to_bytes()
    assert (b"F64" in rnn.to_bytes()) == (dtype == np.float64)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in data/weights beside it, and the same model with them inside."""
    (tmp_path / "model" / "data").mkdir(parents=True)
    path, stored = tmp_path / "model" / "model.onnx", graphs.weights("LSTM")
    outside, inside = (graphs.model([graphs.recurrent("LSTM", stored, hidden_size=4)], stored) for _ in range(2))
    onnx.save(outside, path, save_as_external_data=True, location="data/weights", size_threshold=0)
    return path, inside


def edit_external(path, **changes):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = str(changes.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


def test_external_data(external, monkeypatch):
    path, inside = external
    assert_agrees(unpad.Rnn.load(path), inside)
    monkeypatch.chdir(path.parent)
    assert_agrees(unpad.Rnn.load("model.onnx"), inside)
    with pytest.raises(ValueError, match="Load it by its path"):
        unpad.Rnn.from_bytes(path.read_bytes())


def test_external_data_in_a_hub_cache(external, tmp_path):
    path, inside = external
    (tmp_path / "blobs").mkdir()
    for file in [path, path.parent / "data" / "weights"]:
        file.symlink_to(file.rename(tmp_path / "blobs" / f"hash of {file.name}"))
    assert_agrees(unpad.Rnn.load(path), inside)


@pytest.mark.parametrize("location", ["../secret", "data/../../secret", "{root}/secret", "link", "up/secret"])
def test_external_data_stays_in_the_folder(external, tmp_path, location):
    path, _ = external
    (path.parent / "link").symlink_to((path.parent / "data" / "weights").rename(tmp_path / "secret"))
    (path.parent / "up").symlink_to(tmp_path)
    edit_external(path, location=location.format(root=tmp_path))
    with pytest.raises(ValueError, match="outside the model's folder"):
        unpad.Rnn.load(path)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"location": "gone"}, FileNotFoundError, 'external data "gone"'),
        ({"location": "data"}, OSError, "not a regular file"),
        ({"offset": 2**64 - 1}, ValueError, "cut short"),
        ({"offset": -1}, ValueError, "offset"),
        ({"length": 2**50}, ValueError, "claims shape"),
    ],
)
def test_broken_external_data(external, change, error, cause):
    path, _ = external
    edit_external(path, **change)
    with pytest.raises(error, match=cause):
        unpad.Rnn.load(path)
