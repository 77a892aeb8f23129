"""An initial state that an ONNX file stores is the default on every path, or is asked for on every path."""

import pickle

import graphs
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import torch
import unpad
import unpad.arrow
from onnx.helper import make_graph, make_node, make_tensor_value_info
from torch import nn

X = np.random.default_rng(0).standard_normal((5, 3, 3), np.float32)


class Learned(nn.Module):
    def __init__(self, spread, bidirectional=False):
        super().__init__()
        self.rnn, self.spread = nn.LSTM(3, 4, 2, bidirectional=bidirectional), spread
        self.h, self.c = (nn.Parameter(torch.randn(2 * (1 + bidirectional), 1, 4)) for _ in range(2))

    def forward(self, x):
        x = x.relu() - (-x).relu()  # The exporter declares no shape for this.
        return self.rnn(x, (self.spread(self.h, x), self.spread(self.c, x)))[0]


SPREADS = {
    "expand": lambda state, x: state.expand(-1, x.size(1), -1).contiguous(),
    "repeat": lambda state, x: state.repeat(1, x.size(1), 1),
    "add": lambda state, x: state + x.new_zeros(state.size(0), x.size(1), 4),
}
UNDETERMINED = {
    "through a function": lambda state, x: state.tanh().repeat(1, x.size(1), 1),
    "scrambled by the batch": lambda state, x: state.repeat(x.size(1), 1, 1).view(2, -1, 4),
    "scaled by the batch": lambda state, x: state.repeat(1, x.size(1), 1) / x.size(1),
    "added to the input": lambda state, x: state + x[:2, :, :1],
    "scaled by the input": lambda state, x: state * x[:2, :, :1],
}
TRACED = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
EXPORTERS = [
    TRACED,
    TRACED | {"do_constant_folding": False},
    {"dynamo": False},
    pytest.param({"dynamo": True, "dynamic_shapes": ({1: "batch"},)}, marks=pytest.mark.slow),
]


def loaded(model, path, options=TRACED):
    return unpad.Rnn.load(graphs.export(model, (torch.from_numpy(X[:, :2]),), path, **options))


@pytest.mark.parametrize("options", EXPORTERS)
@pytest.mark.parametrize("spread", SPREADS)
def test_a_learned_state_is_the_default(path, spread, options):
    model = Learned(SPREADS[spread], bidirectional=True)
    np.testing.assert_allclose(loaded(model, path, options)(X)[0], model(torch.from_numpy(X)).detach(), atol=1e-5)


def test_it_is_the_default_on_every_path(path):
    model = Learned(SPREADS["expand"])
    original = loaded(model, path)
    stored = tuple(part.detach().numpy() for part in (model.h, model.c))
    expected = original(X, state=tuple(part.repeat(3, 1) for part in stored))[0]
    original.save(path)
    for rnn in [original, unpad.Rnn.load(path), pickle.loads(pickle.dumps(original)), original.with_precision("full")]:
        np.testing.assert_array_equal(rnn(X)[0], expected)
        np.testing.assert_array_equal(rnn(X[:, 1])[0], expected[:, 1])
        np.testing.assert_allclose(rnn(X.astype(np.float64))[0], expected, atol=1e-5)
        np.testing.assert_array_equal(rnn.with_embedding(X.reshape(15, 3))(np.arange(15).reshape(5, 3))[0], expected)
        column = pa.array([X[:, 0].tolist()], pa.list_(pa.list_(pa.float32(), 3)))
        np.testing.assert_array_equal(rnn(unpad.arrow.to_ragged(column))[0].values, expected[:, 0])
        np.testing.assert_array_equal(rnn(X[:, :1], [0])[1], stored)

        streams = unpad.Streams(rnn)
        stream = streams.open()
        np.testing.assert_array_equal(streams.advance(stream, X[:, 0]), expected[:, 0])
        streams.reset(stream)
        np.testing.assert_array_equal(streams.advance(stream, X[:, 1]), expected[:, 1])
        streams.close(stream)
        np.testing.assert_array_equal(streams.advance(streams.open(), X[:, 2]), expected[:, 2])
    with pytest.raises(ValueError, match=r"Rnn\.load"):
        unpad.Rnn.from_state_dict(safetensors.numpy.load(original.to_bytes()))


@pytest.mark.parametrize("spread", UNDETERMINED)
def test_a_state_that_the_file_does_not_determine_is_asked_for_on_every_path(path, spread):
    original = loaded(Learned(UNDETERMINED[spread]), path)
    assert b'version\\":1' in original.to_bytes()
    state = (np.ones((2, 4), np.float32),) * 2
    for rnn in [original, pickle.loads(pickle.dumps(original))]:
        streams = unpad.Streams(rnn)
        stream = streams.open()
        streams.set_state(stream, state)
        np.testing.assert_array_equal(streams.advance(stream, X[:, 0]), rnn(X[:, 0], state=state)[0])
        streams.reset(stream)
        for call, arguments in [
            (rnn, [X]),
            (rnn.with_embedding(X[0]), [[[0, 1]]]),
            (streams.advance, [stream, X[:, 0]]),
            (streams.advance, [streams.open(), X[:, 0]]),
            (streams.state, [stream]),
        ]:
            with pytest.raises(ValueError, match="initial state"):
                call(*arguments)


def gru(nodes=(), inputs=None, **more):
    stored = graphs.weights("GRU") | {name: value for name, value in more.items() if name != "layout"}
    node = graphs.recurrent("GRU", ["W", "R", "B", "initial_h"], hidden_size=4, layout=more.get("layout"))
    return graphs.model([*nodes, node], stored, inputs)


@pytest.mark.parametrize("layout", [0, 1])
def test_a_state_for_each_sequence_serves_that_batch_alone(layout):
    h = np.random.default_rng(1).standard_normal((1, 3, 4), np.float32)
    expected = graphs.side_by_side(*graphs.run(gru(initial_h=h), X=X))
    model = gru(initial_h=h.swapaxes(0, layout), layout=layout)
    rnn = pickle.loads(pickle.dumps(unpad.Rnn.from_bytes(model.SerializeToString())))
    np.testing.assert_allclose(rnn(X, batch_first=False)[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match="initial state for 3 sequences, not for 2"):
        rnn(X[:, :2], batch_first=False)
    streams = unpad.Streams(rnn)
    with pytest.raises(ValueError, match="initial state"):
        streams.advance(streams.open(), X[:, 0])


def either(first, second):
    def branch(name):
        output = make_tensor_value_info(f"chosen {name}", 1, None)
        return make_graph([make_node("Identity", [name], [output.name])], name, [], [output])

    return make_node("If", ["flag"], ["initial_h"], then_branch=branch(first), else_branch=branch(second))


CHOICES = {"flag": np.array(False), "zeros": np.zeros((1, 3, 4), "f"), "ones": np.ones((1, 3, 4), "f")}


@pytest.mark.parametrize(
    "node",
    [
        make_node("Sigmoid", ["zeros"], ["initial_h"]),
        make_node("RandomNormal", [], ["initial_h"], shape=[1, 3, 4]),
        either("zeros", "ones"),
    ],
)
def test_a_state_that_only_seems_zero_is_asked_for(node):
    with pytest.raises(ValueError, match="initial state"):
        unpad.Rnn.from_bytes(gru([node], **CHOICES).SerializeToString())(X)


def test_a_state_that_the_caller_or_an_encoder_gives_is_zero_by_default():
    example = {"X": X, "given": X}
    linear = [make_node("MatMul", ["given", "bridge"], ["product"]), make_node("Add", ["product", "b"], ["initial_h"])]
    plain = unpad.Rnn.from_onnx_arrays("GRU", **graphs.weights("GRU"))
    for model in [
        gru([make_node("Identity", ["given"], ["initial_h"])], example),
        gru([either("given", "zeros")], example, **CHOICES),
        gru(linear, example, bridge=np.ones((3, 4), "f"), b=np.ones(4, "f")),
        gru([make_node("Tanh", ["zeros"], ["initial_h"])], zeros=np.zeros((1, 3, 4), "f")),
    ]:
        assert unpad.Rnn.from_bytes(model.SerializeToString()).to_bytes() == plain.to_bytes()
