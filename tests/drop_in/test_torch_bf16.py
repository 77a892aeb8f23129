"""bf16 modules and autocast: products round their operands, forward and backward, and nothing else is rounded."""

import pytest
import torch
import unpad.torch
from torch import nn
from torch.testing import assert_close
from twins import flat, twin, with_gradients
from unpad.torch import _cpu, _dispatch


def rounded(tensor):
    return tensor.bfloat16().to(tensor.dtype)


class RoundedProduct(torch.autograd.Function):
    """`x @ weight.T`, as the oracle of each of its three products."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(rounded(x), rounded(weight))
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return rounded(gradient) @ weight, rounded(gradient).T @ x


def by_hand(x, h, weight_ih, weight_hh):
    outputs = []
    for step in x:
        h = torch.tanh(RoundedProduct.apply(step, weight_ih) + RoundedProduct.apply(h, weight_hh))
        outputs.append(h)
    return torch.stack(outputs)


def by_cell(cell, x, h):
    return torch.stack([h := cell(step, h) for step in x])


# The wide cell defers the gradients of its weights.
@pytest.mark.parametrize(("kind", "width"), [(nn.RNN, 5), (nn.RNNCell, 5), (nn.RNNCell, 256)])
def test_autocast_rounds_the_operands_of_every_product(kind, width):
    module = twin(kind(7, width, bias=False))
    x, h = torch.randn(3, 2, 7, requires_grad=True), torch.randn(2, width, requires_grad=True)
    leaves = [x, h, *module.parameters()]

    def results():
        return with_gradients([module(x, h[None])[0] if kind is nn.RNN else by_cell(module, x, h)], leaves)

    exact = results()
    with torch.autocast("cpu"):
        actual = results()
    expected = with_gradients([by_hand(*leaves)], leaves)
    # A number on the boundary between two bf16 values may fall either way, so a few elements are further off.
    for ours, theirs, unrounded in zip(actual, expected, exact, strict=True):
        assert (ours - theirs).abs().median() < (unrounded - theirs).abs().median() / 10
        assert_close(ours, theirs, rtol=0.01, atol=0.02)


def test_bf16_modules_autocast_and_frozen_weights_give_the_same_bits():
    narrow, x = unpad.torch.LSTM(9, 20, 2, dtype=torch.bfloat16), torch.randn(5, 3, 9).bfloat16()
    wide = twin(narrow).float()
    with torch.no_grad():
        expected, exact = flat(narrow(x)), flat(wide(x.float()))
        assert not torch.equal(expected[0], exact[0].bfloat16())
        assert_close(flat(unpad.torch.freeze(narrow)(x)), expected, rtol=0, atol=0)
        for prepare in (unpad.torch.unfreeze, unpad.torch.freeze):
            with torch.autocast("cpu"):
                assert_close(flat(prepare(wide)(x)), expected, rtol=0, atol=0)
            assert_close(flat(wide(x.float())), exact, rtol=0, atol=0)


def test_autocast_to_float16_and_float64_modules_round_nothing():
    for dtype, target in [(torch.float32, torch.float16), (torch.float64, torch.bfloat16)]:
        layer, x = unpad.torch.GRU(3, 4, dtype=dtype), torch.randn(5, 2, 3, dtype=dtype)
        with torch.autocast("cpu", target):
            y = layer(x)[0]
        assert torch.equal(y, layer(x)[0])


@pytest.mark.parametrize(("inputs", "width"), [(16, 16), (272, 48), (784, 32), (7000, 16), (33, 20)])
def test_a_sequence_has_the_same_bits_in_any_batch(inputs, width):
    cell = unpad.torch.LSTMCell(inputs, width, dtype=torch.bfloat16)
    x, state = torch.randn(9, inputs), torch.randn(2, 9, width)
    with torch.autocast("cpu"):
        together = torch.stack(cell(x, tuple(state)))
        for rows in (slice(0, 1), slice(1, 4)):
            assert torch.equal(torch.stack(cell(x[rows], tuple(state[:, rows]))), together[:, rows])


@pytest.mark.without_engine
@pytest.mark.skipif(unpad.bf16_level() == "amx", reason="the engine has AMX too")
def test_a_cpu_with_amx_leaves_large_plain_calls_to_pytorch(monkeypatch):
    heard, stock, x = [], nn.GRU(4, 300), torch.randn(1, 16, 4)
    monkeypatch.setattr(_cpu, "HAS_AMX", True)
    monkeypatch.setattr(_dispatch, "OBSERVERS", [lambda _, reason: heard.append(reason is None)])
    ours = twin(stock)
    ours(x)
    with torch.autocast("cpu"):
        results = [flat(ours(x[:, :15])), flat(ours(x, lengths=[1] * 16)), flat(ours(x))]
        assert_close(results[-1], [part.float() for part in flat(stock(x))], rtol=0, atol=0)
    assert heard == [True, True, True, False]
    assert all(part.dtype is torch.float32 for result in results for part in result)


@pytest.mark.without_engine
def test_a_large_plain_batch_of_an_lstm_is_left_to_pytorchs_fused_kernel(monkeypatch):
    heard, stock, x = [], nn.LSTM(4, 8, dtype=torch.bfloat16), torch.randn(3, 5, 4).bfloat16()
    monkeypatch.setattr(_cpu, "_LEAST_FOR_FUSED", 5 * 32 * 8)
    monkeypatch.setattr(_cpu._native, "bf16_level", lambda: "avx512-bf16")
    monkeypatch.setattr(_dispatch, "OBSERVERS", [lambda _, reason: heard.append(reason is None)])
    ours = twin(stock)
    ours(x)
    with torch.no_grad():
        ours(x[:, :4])
        ours(x, lengths=[3] * 5)
        assert_close(flat(ours(x)), flat(stock(x)), rtol=0, atol=0)
    assert heard == [True, True, True, False]


@pytest.mark.without_engine
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_that_is_left_to_pytorch_computes_its_weights_once(kind, monkeypatch):
    monkeypatch.setattr(_cpu, "_LEAST_TO_STREAM", 1)
    stock, x = kind(3, 4, bias=kind is nn.GRUCell, dtype=torch.bfloat16), torch.randn(1, 3).bfloat16()
    nn.utils.parametrize.register_parametrization(stock, "weight_hh", nn.Dropout())
    results = []
    for cell in (twin(stock), stock):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append([cell(x, cell(x)), cell(x[0]), torch.rand(1)])
            with pytest.raises(ValueError, match="1D or 2D"):
                cell(x[None])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.without_engine
def test_one_row_of_a_very_wide_cell_is_left_to_pytorch_unless_it_is_frozen_or_trains(monkeypatch):
    heard, cell, x = [], unpad.torch.RNNCell(3, 4, dtype=torch.bfloat16), torch.randn(2, 3).bfloat16()
    monkeypatch.setattr(_cpu, "_LEAST_TO_STREAM", 28)
    monkeypatch.setattr(_dispatch, "OBSERVERS", [lambda _, reason: heard.append(reason is None)])
    cell(x[0])
    with torch.no_grad():
        cell(x)
        assert torch.equal(cell(x[0]), nn.RNNCell.forward(cell, x[0]))
        unpad.torch.freeze(cell)(x[0])
    assert heard == [True, True, False, True]
