"""How a call reaches the engine or PyTorch, and how that shows."""

import pytest
import torch
import unpad.torch
from support import run_python
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from twins import LENGTHS, twin
from unpad.torch import _dispatch


@pytest.mark.without_engine
@pytest.mark.parametrize("lost", [None, pytest.param("_will_engine_execute_node", marks=pytest.mark.slow)])
def test_dynamo_is_not_imported_and_a_lost_private_name_leaves_calls_to_pytorch(lost):
    code = f"""
        import sys, warnings, torch
        vars(torch._C).pop({lost!r}, None)
        import unpad.torch

        layer, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3)
        expected = layer(x[:2])[1]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            h = unpad.torch.accelerate(layer)(x, lengths=[2, 2])[1]
            h.sum().backward()
        assert torch.allclose(h, expected, atol=1e-6)
        print([str(each.message).split()[-1] for each in caught][:1] or "torch._dynamo" in sys.modules)
    """
    assert run_python(code) == (f"['torch._C.{lost}.']" if lost else "False")


def test_the_profiler_names_the_engines_calls():
    table, layer, cell = unpad.torch.Embedding(9, 3, max_norm=1), unpad.torch.LSTM(3, 4), unpad.torch.GRUCell(4, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        packed = unpad.torch.pack_padded_sequence(table(torch.randint(9, (5, 4))), LENGTHS, enforce_sorted=False)
        cell(layer(packed)[1][0][0]).sum().backward()
    names = {event.name.removeprefix("unpad::") for event in profile.events() if event.name.startswith("unpad::")}
    assert names == {"embedding", "rearrange", "lstm", "lstm_backward", "gru", "gru_backward"}


@pytest.mark.without_engine
@pytest.mark.parametrize(("kind", "shape"), [(nn.GRU, (5, 2, 3)), (nn.GRUCell, (2, 3))])
def test_an_observer_hears_once_of_each_call_and_why_pytorch_ran(kind, shape, monkeypatch):
    heard, stock, x = [], kind(3, 4), torch.randn(shape)
    monkeypatch.setattr(_dispatch, "OBSERVERS", [lambda module, reason: heard.append(reason)])
    ours = twin(stock)
    ours(x)
    torch.func.grad(lambda x: ours(x)[0].sum())(x)
    assert_close(ours(TwoTensor(x, -x))[0].b, stock(TwoTensor(x, -x))[0].b)
    twin(stock).to("meta")(x.to("meta"))
    assert heard[0] is None
    for reason, word in zip(heard[1:], ["transform", "TwoTensor", "CPU"], strict=True):
        assert word in reason


@pytest.mark.without_engine
def test_a_cell_takes_what_pytorch_broadcasts_and_refuses_what_it_refuses():
    stock, x, h = nn.LSTMCell(3, 4), torch.randn(2, 3), torch.randn(2, 4)
    ours = twin(stock)
    cases = [(x, (h, h[:1])), (x, (h,)), (x, ()), (x, (h, None)), (x[0], (h, h)), (x[None], None), (x.double(), None)]
    for arguments in [*cases, (x.long(), None), (x, (h, h.double())), (x.to_sparse(), None), (x.tolist(), None)]:
        try:
            expected = stock(*arguments)
        except Exception as error:
            with pytest.raises(type(error)):
                ours(*arguments)
        else:
            assert_close(ours(*arguments), expected)


def test_a_weight_whose_memory_was_freed_is_an_error():
    layer, x = unpad.torch.GRU(3, 4), torch.randn(5, 2, 3)
    y = layer(x)[0]
    layer.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="no memory"):
        y.sum().backward()


@pytest.mark.parametrize("order", [(2, 0, 1), (0, 2, 1), (2, 1, 0)])
def test_features_that_lie_far_apart_give_the_same_bits(order):
    layer, x, lengths = unpad.torch.GRU(70, 2), torch.randn(131, 67, 70), torch.randint(132, (67,))
    apart = x.permute(order).contiguous().movedim((0, 1, 2), order)
    packed = unpad.torch.pack_padded_sequence(x, lengths, enforce_sorted=False)
    with torch.no_grad():
        assert apart.stride(-1) > 1
        assert_close(layer(apart, lengths=lengths), layer(x, lengths=lengths), rtol=0, atol=0)
        assert torch.equal(layer(packed._replace(data=packed.data.t().contiguous().t()))[1], layer(packed)[1])


@pytest.mark.parametrize(("kind", "name"), [(nn.GRU, "weight_ih_l0"), (nn.GRUCell, "weight_ih")])
def test_an_attribute_that_hides_a_parameter_is_the_weight(kind, name):
    x, halved = torch.randn(5, 3), property(lambda module: module._parameters[name] / 2)
    for hide in (
        lambda module: vars(module).update({name: halved.fget(module)}),
        lambda module: setattr(type(module), name, halved) if type(module).__name__ == "Subclass" else None,
    ):
        for stock in (kind(3, 4), type("Subclass", (kind,), {})(3, 4)):
            ours = twin(stock)
            hide(ours), hide(stock)
            assert_close(ours(x), stock(x))
