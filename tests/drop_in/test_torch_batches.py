"""Masks and jagged nested tensors in the three layers, and `vmap`."""

import numpy as np
import pytest
import torch
import unpad.torch
from support import KINDS, make_module, map_state, parts, random_state
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close
from twins import LENGTHS, flat, twin, with_gradients
from unpad.torch import _dispatch

MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]]).bool()


def layer_and_state(kind, **options):
    stock = make_module(kind, 3, 4, **{"num_layers": 2, "bidirectional": True, "batch_first": True} | options).double()
    return stock, map_state(torch.from_numpy, random_state(np.random.default_rng(0), stock, 4, np.float64))


def alone(stock, sequences, state):
    """PyTorch's outputs for each sequence, end to end, then its final state."""
    results = []
    for index, sequence in enumerate(sequences):
        own = map_state(lambda part, index=index: part[:, index], state)
        results.append(stock(sequence, own) if len(sequence) else (None, own))
    finals = [torch.stack(part, 1) for part in zip(*(parts(final) for _, final in results), strict=True)]
    return [torch.cat([y for y, _ in results if y is not None]), *finals]


def masked_input():
    return torch.randn(4, 5, 3, dtype=torch.float64).where(MASK[..., None], torch.nan).requires_grad_()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_runs_the_real_steps(kind, batch_first):
    stock, state = layer_and_state(kind, batch_first=batch_first)
    ours, x, axis = twin(stock), masked_input(), int(not batch_first)
    leaves = [x, *[part.requires_grad_() for part in parts(state)]]
    y, *final = flat(ours(x.movedim(0, axis), state, mask=MASK.movedim(0, axis)))
    y = y.movedim(axis, 0)
    assert not y[~MASK].any()
    expected = alone(stock, [row[real] for row, real in zip(x, MASK, strict=True)], state)
    assert_close(
        with_gradients([y[MASK], *final], [*leaves, *ours.parameters()]),
        with_gradients(expected, [*leaves, *stock.parameters()]),
    )


def test_masks_as_users_have_them():
    layer, x = unpad.torch.GRU(3, 4, batch_first=True).double(), masked_input()
    expected = layer(x, mask=MASK)[0]
    for mask in (MASK.long(), MASK.bfloat16(), MASK.tolist(), MASK.numpy(), MASK.t().contiguous().t()):
        assert torch.equal(layer(x, mask=mask)[0], expected)
    assert torch.equal(layer(x[1], mask=MASK[1])[0], expected[1])
    changed = MASK.clone()
    y = layer(x, mask=changed)[0]
    changed.fill_(True)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))
    packed = unpad.torch.pack_padded_sequence(x, [1] * 4, True)
    for input, options, message in [
        (x, {"mask": MASK, "lengths": LENGTHS}, "both mask and lengths"),
        (x, {"mask": MASK.t()}, "Transpose"),
        (x, {"mask": MASK.float().log()}, "holds -inf"),
        (packed, {"mask": MASK}, "has no padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(input, **options)


def test_dropout_under_a_mask_is_that_of_the_real_steps():
    layer, x, results = twin(layer_and_state("lstm", dropout=0.5)[0]), masked_input(), []
    compact = unpad.torch.pad_sequence([row[real] for row, real in zip(x, MASK, strict=True)], True)
    for input, options in [(x, {"mask": MASK}), (compact, {"lengths": MASK.sum(1)})]:
        torch.manual_seed(0)
        results.append(with_gradients(layer(input, **options)[1], x))
    assert_close(*results)


def jagged(sequences):
    return torch.nested.as_nested_tensor(list(sequences), layout=torch.jagged)


@pytest.mark.parametrize("kind", KINDS)
def test_a_jagged_tensor_goes_in_and_comes_out(kind):
    stock, state = layer_and_state(kind, batch_first=kind != "gru")
    ours, x = twin(stock), masked_input()
    sequences = [row[real] for row, real in zip(x, MASK, strict=True)]
    nested = jagged(sequences)
    y, *final = flat(ours(nested, state))
    assert y.layout is torch.jagged and y.shape[:2] == nested.shape[:2] and y.offsets() is nested.offsets()
    assert_close(
        with_gradients([y.values(), *final], [x, *ours.parameters()], retain_graph=True),
        with_gradients(alone(stock, sequences, state), [x, *stock.parameters()]),
    )


def test_a_jagged_output_pads_as_its_input_does():
    nested = jagged([torch.randn(2, 3), torch.randn(4, 3)])
    assert (
        unpad.torch.GRU(3, 3)(nested)[0].to_padded_tensor(0.0).shape == nested.to_padded_tensor(0.0).shape == (2, 4, 3)
    )


@pytest.mark.without_engine
def test_pytorchs_own_code_refuses_an_additive_mask_too():
    layer, additive = unpad.torch.GRU(3, 4), torch.tensor([[0.0, 0.0, -torch.inf]] * 2)
    with pytest.raises(ValueError, match="mask holds -inf"):
        torch.vmap(lambda x, mask: layer(x, mask=mask))(torch.randn(2, 3, 3), additive)


def test_a_jagged_tensor_is_not_copied(monkeypatch):
    nested, seen, forward = jagged([torch.randn(2, 3), torch.randn(4, 3)]), [], unpad._native.forward

    def spy(run, x, *others):
        outputs = forward(run, x, *others)
        seen.extend([x.data_ptr(), outputs[0].data_ptr()])
        return outputs

    monkeypatch.setattr(unpad._native, "forward", spy)
    y = unpad.torch.LSTM(3, 4)(nested)[0]
    assert seen == [nested.values().data_ptr(), y.values().data_ptr()]


def test_jagged_tensors_with_gaps_and_resets():
    layer, x = unpad.torch.GRU(3, 4, batch_first=True, bidirectional=True), torch.randn(4, 5, 3)
    starts, reset = torch.tensor([3, 0, 2, 1]), torch.rand(4, 5) < 0.4
    mask = (torch.arange(5) >= starts[:, None]) & (torch.arange(5) < (starts + LENGTHS)[:, None])
    expected, h = layer(x, mask=mask, reset=reset)
    gapped = [torch.nested.narrow(each, 1, starts, LENGTHS, layout=torch.jagged) for each in (x, reset)]
    for input, marks in (gapped, [jagged(each.unbind()) for each in gapped]):
        y, final = layer(input, reset=marks)
        assert_close([torch.cat(y.unbind()), final], [expected[mask], h])
    for input, options, message in [
        (gapped[0], {"lengths": LENGTHS}, "has its own"),
        (jagged(x).transpose(1, 2), {}, "jagged in time"),
        (jagged(x), {"reset": jagged(reset.t())}, "offsets"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(input, **options)


@pytest.mark.without_engine
@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_own_code_takes_every_batch_too(kind, monkeypatch):
    """As it does on a GPU."""
    stock, state = layer_and_state(kind)
    layer, x, reset = twin(stock), masked_input(), torch.rand(4, 5) < 0.3
    sequences = [row[real] for row, real in zip(x, MASK, strict=True)]
    full = torch.randn(4, 5, 3, dtype=torch.float64)

    def results():
        packed = unpad.torch.pack_sequence(sequences, enforce_sorted=False)
        y, final = layer(jagged(sequences), state)
        outputs = [y.values(), *parts(final), *flat(layer(packed, state, reset=reset.ravel()[: len(packed.data)]))]
        for input, options in [(x, {"mask": MASK, "reset": reset}), (x, {"mask": MASK}), (full, {"mask": ~MASK})]:
            outputs += flat(layer(input, state, **options))
        return with_gradients(outputs, [x, *layer.parameters()], retain_graph=True)

    expected = results()
    monkeypatch.setattr(_dispatch, "run", _dispatch._fallback.run)
    assert_close(results(), expected)


VMAPPED = {
    "plain": lambda m, x: m(x),
    "unbatched": lambda m, x: m(x[0]),
    "lengths": lambda m, x: m(x, lengths=LENGTHS),
    "mask": lambda m, x: m(x, mask=x[..., 0] > 0),
}


def assert_vmapped_alike(module, call, xs):
    def loss(weights, x):
        result = call(lambda *arguments, **options: functional_call(module, weights, arguments, options), x)
        return sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(result))

    weights = dict(module.named_parameters())
    losses = [loss(weights, x) for x in xs]
    assert_close(vmap(loss, (None, 0))(weights, xs), torch.stack(losses))
    expected = zip(*[torch.autograd.grad(each, list(weights.values())) for each in losses], strict=True)
    assert_close(list(vmap(grad(loss), (None, 0))(weights, xs).values()), list(map(torch.stack, expected)))


@pytest.mark.without_engine
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", VMAPPED.values(), ids=VMAPPED)
@pytest.mark.parametrize("kind", KINDS)
def test_vmap_of_a_layer(kind, call):
    assert_vmapped_alike(twin(layer_and_state(kind)[0]), call, torch.randn(2, 4, 5, 3, dtype=torch.float64))


@pytest.mark.without_engine
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_vmap_of_a_cell(kind):
    assert_vmapped_alike(twin(kind(3, 4)), lambda m, x: m(x[1], m(x[0])), torch.randn(3, 2, 4, 3))
    assert_vmapped_alike(twin(kind(3, 4)), lambda m, x: m(x), torch.randn(3, 3))
