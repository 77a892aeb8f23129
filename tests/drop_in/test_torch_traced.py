"""The layers and packing as operators: compiled, exported, and on the meta device."""

import io

import onnx
import onnxruntime
import pytest
import torch
import unpad.torch
from support import make_module, run_python
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from twins import twin, with_gradients
from unpad.torch import pack_padded_sequence, pad_packed_sequence

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


def by_lengths(layer, x, lengths):
    return layer(x, layer(x)[1], lengths)


def by_mask(layer, x, lengths):
    return layer(x, mask=(x[..., 0] > -0.5) & (lengths > 0))


def by_packing(layer, x, lengths):
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, state = layer(packed._replace(data=packed.data.tanh()))
    y = y._replace(data=y.data * packed.data[:, :1])
    return pad_packed_sequence(y, True, -9.0), pad_packed_sequence(y, total_length=x.size(0))[0], state


def state_only(layer, x, lengths):
    return layer(pack_padded_sequence(x, lengths.sort(descending=True)[0]))[1]


def with_resets(layer, x, lengths):
    return layer(unpad.torch.reverse_sequence(x, lengths, 0, 1), lengths=lengths, reset=x[..., 1] > 0.5)


def by_lists(layer, x, lengths):
    packed = unpad.torch.pack_sequence([x[1:, 0], x[:, 1]], enforce_sorted=False)
    sequences = unpad.torch.unpack_sequence(layer(packed)[0])
    return sequences, unpad.torch.pad_sequence([x[1:, 0], x[:, 1]]), unpad.torch.unpad_sequence(x[:, :2], lengths[:2])


class Model(nn.Module):
    def __init__(self, call, kind, **options):
        super().__init__()
        self.call, self.layer = call, twin(make_module(kind, 3, 4, num_layers=2, bidirectional=True, **options))

    def forward(self, x, lengths):
        return tree_leaves(self.call(self.layer, x, lengths))


def inputs(steps, lengths):
    return torch.randn(steps, len(lengths), 3), torch.tensor(lengths)


def assert_trains_alike(traced, model, x, lengths):
    results = []
    for each in (traced, model):
        outputs = each(x.requires_grad_(), lengths)
        differentiable = [y for y in outputs if y.requires_grad]
        results.append([*outputs, *with_gradients(differentiable, [x, *each.parameters()])])
    assert_close(*results)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("call", "kind", "backend"),
    [
        (by_lengths, "projected", "aot_eager"),
        (by_packing, "gru", "aot_eager"),
        pytest.param(by_mask, "relu", "aot_eager", marks=slow),
        pytest.param(state_only, "lstm", "aot_eager", marks=slow),
        pytest.param(with_resets, "lstm", "aot_eager", marks=slow),
        pytest.param(by_lists, "tanh", "aot_eager", marks=slow),
        pytest.param(by_packing, "lstm", "inductor", marks=slow),
    ],
)
def test_one_graph_serves_every_size(call, kind, backend, engine):
    model = Model(call, kind)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_trains_alike(compiled, model, *inputs(7, [2, 7, 1, 3, 3]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(compiled, model, *inputs(7, [1, 1, 0, 2, 1]))
        assert_trains_alike(compiled, model, *inputs(9, [9, 4, 4, 1]))
        engine.clear()
        x = torch.randn(5, 4, 3, requires_grad=True)
        compiled(x, torch.tensor([1, 2, 1, 1]))
        assert engine["recurrence"]
        if call is not by_mask:
            with pytest.raises((RuntimeError, ValueError), match=r"lengths\[0\] is 6|<="):
                compiled(x, torch.tensor([6, 2, 1, 1]))


@slow
def test_lengths_from_tolist_stay_in_the_graph():
    layer, x = unpad.torch.GRU(3, 4), torch.randn(5, 2, 3)

    def call(lengths):
        return layer(pack_padded_sequence(x, lengths.tolist()))[1], layer(x, lengths=lengths.tolist())[1]

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for lengths in torch.tensor([[5, 2], [3, 1]]):
        assert_close(compiled(lengths), call(lengths))


@slow
def test_compiled_dropout_autocast_and_jagged_tensors():
    layer, x = unpad.torch.LSTM(3, 4, 2, dropout=0.5, batch_first=True), torch.randn(2, 5, 3)
    compiled, results = torch.compile(layer, fullgraph=True, backend="aot_eager"), []
    for each in (compiled, layer):
        torch.manual_seed(1)
        outputs = [each(x)[0], each(torch.nested.nested_tensor([x[0, :2], x[1]], layout=torch.jagged))[0].values()]
        with torch.autocast("cpu"):
            outputs.append(each(x.bfloat16())[0])
        results.append([with_gradients([y], list(layer.parameters())) for y in outputs])
    assert_close(*results)


@slow
@pytest.mark.without_engine
def test_dynamo_takes_our_layers_alone_whenever_it_is_imported():
    code = """
        import sys, torch, unpad.torch
        assert "torch._dynamo" not in sys.modules
        for layer in (unpad.torch.GRU(3, 4), torch.nn.GRU(3, 4)):
            try:
                print(torch.compile(lambda x: layer(x)[0], fullgraph=True, backend="eager")(torch.ones(2, 3)).ndim)
            except torch._dynamo.exc.Unsupported:
                print("refused")
    """
    assert run_python(code).split() == ["2", "refused"]


@slow
@pytest.mark.without_engine
def test_every_operator_passes_opcheck():
    seen = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "unpad":
                seen.setdefault(operator, arguments)
            return operator(*arguments, **(options or {}))

    x, lengths = inputs(5, [2, 4, 0])
    layer, operators = unpad.torch.LSTM(3, 4, 2), torch.ops.unpad
    described = (False, lengths, None, None, None, None, None)
    call = (x.requires_grad_(), [torch.randn(2, 3, 4), torch.randn(2, 3, 4)], list(layer.parameters()), "LSTM", 2, 1)
    seen[operators.rnn.default] = (*call, *described)
    seen[operators.pack_padded.default] = (x, lengths, False, False)
    with Recording():
        data, batch_sizes, order, _ = operators.pack_padded(x, lengths, False, False)
        y = operators.pad_packed(data, batch_sizes, order, False, 0.0, 5)[0]
        operators.rnn(operators.reverse_sequence(y, lengths, 0, 1), *call[1:], *described)[0].sum().backward()
    seen[operators.pad_packed.default] = (data, batch_sizes, order, True, -1.0, None)
    assert {operator.__name__.partition(".")[0] for operator in seen} == set(operators)
    for operator, arguments in seen.items():
        is_last = operator is operators.rnn_backward.default
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t, last=is_last: t.detach().requires_grad_(t.requires_grad and not last), arguments
        )
        torch.library.opcheck(operator, leaves)


@pytest.mark.without_engine
@pytest.mark.parametrize("call", [by_lengths, by_packing, state_only, with_resets, by_lists])
def test_the_meta_device_gives_the_shapes(call):
    model, (x, lengths) = Model(call, "projected"), inputs(5, [2, 4, 0])
    expected = [y.shape for y in model(x, lengths)]
    outputs = model.to("meta")(x.to("meta"), lengths)
    assert [y.shape for y in outputs] == expected and outputs[0].is_meta
    outputs[0].sum().backward()
    assert model.layer.weight_ih_l0.grad.is_meta


@pytest.mark.without_engine
def test_vmap_of_packing():
    model, (x, lengths) = Model(by_packing, "gru"), inputs(5, [2, 4, 0])

    def loss(x):
        return sum(y.sin().sum() for y in model(x, lengths))

    expected = [torch.autograd.functional.jacobian(loss, each) for each in (x, -x)]
    assert_close(torch.vmap(torch.func.grad(loss))(torch.stack([x, -x])), torch.stack(expected))


SHAPES = {"x": {0: Dim("time"), 1: Dim("batch")}, "lengths": {0: Dim("batch")}}


@pytest.mark.without_engine
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("call", [by_lengths, by_mask, by_packing, state_only, with_resets])
def test_an_exported_program_takes_other_sizes_on_the_engine(call, strict, engine):
    model, file = Model(call, "lstm"), io.BytesIO()
    torch.export.save(torch.export.export(model, inputs(5, [2, 5, 1, 3]), dynamic_shapes=SHAPES, strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    program(*inputs(1, [1]))
    assert engine["recurrence"]
    assert_trains_alike(program, model, *inputs(8, [4, 7, 0]))


@pytest.mark.without_engine
def test_a_plain_call_of_a_fixed_length_exports_without_unpad():
    program = torch.export.export(unpad.torch.GRU(3, 4), (torch.randn(5, 2, 3),))
    assert "aten.gru" in str(program.graph) and "unpad" not in str(program.graph)


@pytest.mark.without_engine
@pytest.mark.parametrize(
    ("call", "kind", "is_exported_first"),
    [
        (by_packing, "gru", False),
        pytest.param(by_packing, "lstm", True, marks=slow),
        pytest.param(by_mask, "lstm", False, marks=slow),
        pytest.param(by_mask, "tanh", True, marks=slow),
        pytest.param(state_only, "lstm", False, marks=slow),
        pytest.param(by_lengths, "relu", True, marks=slow),
    ],
)
def test_onnx_gets_standard_nodes(call, kind, is_exported_first, tmp_path):
    model, example, path = Model(call, kind).eval(), inputs(5, [2, 5, 1, 3]), tmp_path / "model.onnx"
    if is_exported_first:
        torch.onnx.export(torch.export.export(model, example, dynamic_shapes=SHAPES), f=path)
    else:
        torch.onnx.export(model, example, path, dynamic_shapes=SHAPES)
    nodes = onnx.load(path).graph.node
    assert not any(node.domain for node in nodes) and any(node.op_type in ("LSTM", "GRU", "RNN") for node in nodes)
    session = onnxruntime.InferenceSession(path)
    for x, lengths in (inputs(8, [4, 7, 0, 4, 1, 2]), inputs(1, [1])):
        actual = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
        assert_close([torch.from_numpy(array) for array in actual], model(x, lengths))
