"""The calls that PyTorch's own code takes."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import unpad.torch
from support import KINDS, make_module, map_state, parts, random_state
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import rnn
from torch.testing import assert_close
from twins import LENGTHS, Doubled, Tagger, flat, tagger_inputs, through_packing, twin, with_gradients

pytestmark = [pytest.mark.without_engine, pytest.mark.filterwarnings("ignore")]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
RESET = torch.arange(20).view(5, 4) % 3 == 0


def layer_and_input(kind, **options):
    stock = make_module(kind, 3, 4, **{"num_layers": 2, "bidirectional": True} | options).double()
    state = map_state(torch.from_numpy, random_state(np.random.default_rng(0), stock, 4, np.float64))
    return stock, torch.randn(5, 4, 3, dtype=torch.float64, requires_grad=True), state


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_are_pytorchs(kind):
    stock, x, state = layer_and_input(kind)
    stock.weight_hh_l1 = stock.weight_hh_l0
    results = []
    for layer in (twin(stock), stock):
        leaves = [x, *layer.parameters()]
        outputs = flat(through_packing(layer, x, LENGTHS, layer(x, state)[1]))
        first = torch.autograd.grad(sum(y.square().sum() for y in outputs), leaves, create_graph=True)
        results.append(with_gradients(first, leaves))
    assert_close(*results)


def test_second_derivatives_of_a_model_with_a_cell_and_an_embedding():
    stock, results = Tagger().double(), []
    for model in (twin(stock), stock):
        leaves = list(model.parameters())
        first = torch.autograd.grad(model(*tagger_inputs()).square().sum(), leaves, create_graph=True)
        results.append(with_gradients(first, leaves))
    assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_transforms_agree_with_the_engine_on_resets_and_empty_sequences(kind):
    stock, x, state = layer_and_input(kind)
    layer = twin(stock)

    def call(x):
        return torch.cat([y.ravel() for y in flat(layer(x, state, [5, 0, 2, 4], reset=RESET))]).sin().sum()

    (expected,) = torch.autograd.grad(call(x), x)
    assert_close(torch.autograd.grad(call(x), x, create_graph=True)[0], expected)
    assert_close(torch.func.grad(call)(x), expected)
    assert_close(torch.func.vmap(call)(torch.stack([x, -x])), torch.stack([call(x), call(-x)]))
    assert_close(torch.autograd.functional.jacobian(call, x, vectorize=True), expected)
    with torch.no_grad(), forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).tangent, (expected * x).sum())


def test_transforms_of_plain_calls_are_pytorchs():
    stock, x, _ = layer_and_input("gru", batch_first=True)
    for call in (lambda m, x: m(x)[0].sum(), lambda m, x: m(x[0])[1].sum()):
        assert_close(*[torch.func.grad(call, 1)(m, x) for m in (twin(stock), stock)])
    ours, lengths = twin(stock), [4, 0, 2, 1, 3]
    for call in (lambda x: ours(x, lengths=lengths, reset=RESET)[0].sum(), lambda x: ours(x[0], lengths=2)[0].sum()):
        assert_close(torch.func.grad(call)(x), torch.autograd.grad(call(x), x)[0])


def test_a_transform_takes_a_packed_batch_with_an_empty_sequence():
    layer, packed = unpad.torch.GRU(3, 4), unpad.torch.pack_padded_sequence(torch.randn(5, 4, 3), [2, 2, 1, 0])

    def call(data):
        return layer(packed._replace(data=data))[1].sum()

    assert_close(torch.func.grad(call)(packed.data), torch.autograd.functional.jacobian(call, packed.data))


def test_what_pytorch_cannot_serve_is_named():
    layer, x = unpad.torch.GRU(3, 4), torch.randn(5, 4, 3)
    torch.onnx.export(layer, (x,), io.BytesIO(), dynamo=False)
    with pytest.raises(NotImplementedError, match="reset"):
        torch.onnx.export(layer, (x,), io.BytesIO(), kwargs={"reset": RESET}, dynamo=False)
    with pytest.raises(RuntimeError, match="greater than 0"):
        torch.onnx.export(ByLengths(layer), (x, torch.tensor([2, 2, 1, 0])), io.BytesIO(), dynamo=False)


def test_other_devices_are_pytorchs():
    layer, x = unpad.torch.LSTM(3, 4, device="meta"), torch.empty(5, 4, 3, device="meta")
    for options in ({}, {"lengths": [0, 1, 2, 3]}, {"reset": RESET}):
        y = layer(x, **options)[0]
        assert y.is_meta and y.shape == (5, 4, 4)
    with pytest.raises(ValueError, match=r"lengths\[0\] is 6"):
        layer(x, lengths=[6, 1, 1, 1])
    with pytest.raises(RuntimeError, match="meta"):
        layer(torch.zeros(5, 4, 3))


class ByLengths(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        return self.layer(x, lengths=lengths)


class ByOurPacking(ByLengths):
    def forward(self, x, lengths):
        y, state = self.layer(unpad.torch.pack_padded_sequence(x, lengths, self.layer.batch_first, False))
        return unpad.torch.pad_packed_sequence(y, self.layer.batch_first)[0], state


class ByPacking(ByLengths):
    def forward(self, x, lengths):
        y, state = self.layer(rnn.pack_padded_sequence(x, lengths, self.layer.batch_first, False))
        return rnn.pad_packed_sequence(y, self.layer.batch_first)[0], state


class Dense(ByLengths):
    def forward(self, x, lengths):
        return self.layer(unpad.torch.reverse_sequence(x, lengths, 0, 1), self.layer(x)[1])


@pytest.mark.parametrize(
    ("wrapper", "kind"), list(zip([ByLengths, ByOurPacking, ByPacking, Dense, Dense], KINDS, strict=True))
)
@needs_torchscript
def test_scripted_and_traced_layers(wrapper, kind, engine):
    model, x = wrapper(twin(layer_and_input(kind)[0])), torch.randn(5, 4, 3).double()
    for converted in (torch.jit.script(model), torch.jit.trace(model, (x[:3, :2], torch.tensor([1, 3])))):
        file = io.BytesIO()
        torch.jit.save(converted, file)
        engine.clear()
        assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x, LENGTHS), model(x, LENGTHS))
        assert engine["recurrence"], "the model itself is still accelerated"
    assert "__overloads__" not in model.layer.__getstate__()


@needs_torchscript
def test_a_scripted_model_with_a_cell_and_an_embedding():
    stock = Tagger()
    assert_close(torch.jit.script(twin(stock))(*tagger_inputs()), stock(*tagger_inputs()))
    with pytest.raises(RuntimeError, match="super"):
        torch.jit.script(nn.Sequential(twin(Doubled(3, 4))))


@needs_torchscript
def test_scripted_packing_functions():
    x = torch.randn(5, 4, 3)
    sequences, packed = rnn.unpad_sequence(x.clone(), LENGTHS), rnn.pack_padded_sequence(x, LENGTHS, False, False)
    cases = {"pad_sequence": [sequences], "unpack_sequence": [packed], "unpad_sequence": [x, LENGTHS]}
    for name, arguments in (cases | {"pack_sequence": [sequences, False]}).items():
        function = getattr(unpad.torch, name)
        assert_close(tuple(torch.jit.script(function)(*arguments)), tuple(function(*arguments)))


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.layer = nn.Embedding(9, 3), nn.LSTMCell(3, 4), nn.GRU(4, 2)

    def step(self, ids):
        return self.cell(self.words(ids))[0]

    def forward(self, ids):
        return self.layer(self.step(ids))[0]


def test_graph_capture():
    stock, ids = Chain(), torch.tensor([1, 5, 2])
    ours = twin(stock)
    assert_close(torch.fx.symbolic_trace(ours)(ids), stock(ids))
    assert_close(torch.compile(ours.step, fullgraph=True, backend="eager")(ids), stock.step(ids))
    for strict in (False, True):
        assert_close(torch.export.export(ours, (ids,), strict=strict).module()(ids + 1), stock(ids + 1))


EXPORTS = [
    *[(wrapper, kind, False) for wrapper in (ByPacking, ByOurPacking, ByLengths) for kind in ("lstm", "gru", "relu")],
    (ByLengths, "lstm", True),
    *[pytest.param(ByLengths, kind, True, marks=pytest.mark.slow) for kind in ("gru", "relu", "tanh")],
]


@pytest.mark.parametrize(("wrapper", "kind", "dynamo"), EXPORTS)
def test_onnx_export_gives_standard_nodes_with_lengths(wrapper, kind, dynamo, tmp_path):
    batch_axis = int(kind != "gru")
    model = wrapper(twin(layer_and_input(kind, batch_first=batch_axis == 0)[0].float())).eval()
    axes = {"x": {batch_axis: "batch", 1 - batch_axis: "time"}, "lengths": {0: "batch"}}
    example, path = (torch.randn(5, 4, 3).movedim(1, batch_axis), LENGTHS), tmp_path / "model.onnx"
    options = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": list(axes), "dynamo": dynamo}
    torch.onnx.export(model, example, path, **options)
    nodes = [node for node in onnx.load(path).graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    assert len(nodes) == 2 and all(node.input[4] and not node.domain for node in nodes)

    x, lengths = torch.randn(7, 3, 3).movedim(1, batch_axis), torch.tensor([4, 7, 1])
    actual = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
    y, state = model(x, lengths)
    assert_close([torch.from_numpy(array) for array in actual], [y, *parts(state)])


@pytest.mark.parametrize(("batch_first", "total_length"), [(False, None), (True, 9)])
def test_the_tracing_exporter_keeps_the_padding(batch_first, total_length, tmp_path):
    class Padded(ByLengths):
        def forward(self, x, lengths):
            y = self.layer(unpad.torch.pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
            return unpad.torch.pad_packed_sequence(y, batch_first, -9, total_length)[0]

    model, path = Padded(unpad.torch.GRU(3, 4)).eval(), tmp_path / "model.onnx"
    axes = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}
    example = (torch.randn(5, 4, 3), LENGTHS)
    torch.onnx.export(model, example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    x, lengths = torch.randn(7, 3, 3), torch.tensor([4, 6, 1])
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
    assert_close(torch.from_numpy(actual), model(x, lengths))


@pytest.mark.parametrize("lengths", [[7, 1, 2], [5, -1, 2], [2], [1.5, 1, 1]])
def test_lengths_are_checked_under_a_transform(lengths):
    layer, x = unpad.torch.GRU(4, 6), torch.randn(5, 3, 4)
    with pytest.raises(ValueError, match="3 whole numbers, each from 0 to 5"):
        torch.func.vjp(lambda x: layer(x, lengths=lengths)[0], x)
    with pytest.raises(ValueError, match="3 whole numbers, each from 0 to 5"):
        torch.vmap(lambda n: layer(x, lengths=n)[0])(torch.tensor([lengths, lengths]))


@pytest.mark.parametrize("unpack", [unpad.torch.pad_packed_sequence, unpad.torch.unpack_sequence])
def test_pytorch_is_not_asked_to_unpack_an_empty_sequence(unpack):
    packed = unpad.torch.pack_padded_sequence(torch.randn(3, 2), [3, 0])
    under_transform = torch.func.vjp(lambda data: unpack(packed._replace(data=data))[0], packed.data)[0]
    assert_close(under_transform, unpack(packed)[0])


def test_an_embedding_leaves_nested_tensors_and_subclasses_to_pytorch():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            result = super().__torch_function__(function, types, arguments, options)
            return 2 * result if function is nn.functional.embedding else result

    table, ids = unpad.torch.Embedding(5, 3), torch.tensor([1, 1, 2])
    rows = table(ids)
    assert_close(table(torch.nested.nested_tensor([ids[:1], ids[1:]], layout=torch.jagged)).values(), rows)
    table.weight = nn.Parameter(table.weight.detach().as_subclass(Doubling))
    assert table(ids).tolist() == (2 * rows).tolist()
