"""The engine as a node of PyTorch's graph, in each of PyTorch's modes."""

import weakref
from itertools import accumulate

import pytest
import torch
import unpad.torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import LENGTHS, Tagger, assert_alike, flat, tagger_inputs, twin, with_gradients
from unpad import _native


@pytest.fixture
def tapes(monkeypatch):
    """The memory of the tapes that are alive."""
    alive, forward = weakref.WeakSet(), _native.forward

    def watched(run, x, state, weights, frozen, record, *others):
        outputs = forward(run, x, state, weights, frozen, record, *others)
        alive.update([outputs[-1].untyped_storage()] * (record is not None))
        return outputs

    monkeypatch.setattr(_native, "forward", watched)
    return alive


@pytest.fixture
def case():
    layer, x = unpad.torch.LSTM(3, 4, 2), torch.randn(5, 4, 3, requires_grad=True)
    leaves = [x, *layer.parameters()]
    return layer, x, leaves, with_gradients([layer(x, lengths=LENGTHS)[0]], leaves)


def test_the_tape_goes_with_the_saved_tensors(case, tapes, engine):
    layer, x, leaves, expected = case
    y = layer(x, lengths=LENGTHS)[0]
    engine.clear()
    for retain_graph in (True, False):
        assert len(tapes) == 1
        assert_close(with_gradients([y], leaves, retain_graph=retain_graph), expected, rtol=0, atol=0)
    assert not tapes and not engine
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    layer(x)
    with torch.inference_mode():
        kept = layer(x, lengths=LENGTHS)
    assert not tapes and torch.equal(kept[0], y)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_keeps_no_tape(case, tapes, engine, use_reentrant):
    layer, x, leaves, _ = case
    expected = torch.autograd.grad(layer(x, lengths=LENGTHS)[0].sum(), leaves)
    engine.clear()
    y = checkpoint(lambda x: layer(x, lengths=LENGTHS)[0], x, use_reentrant=use_reentrant)
    assert not tapes
    y.sum().backward()
    assert engine["recurrence"] == 2
    assert_close([leaf.grad for leaf in leaves], expected, rtol=0, atol=0)


def test_a_hook_on_saved_tensors_takes_the_tape(case, tapes, engine):
    layer, x, leaves, expected = case
    with saved_tensors_hooks(lambda tensor: torch.stack([tensor.detach()] * 2, -1), lambda pair: pair[..., 0]):
        y = layer(x, lengths=LENGTHS)[0]
    assert not tapes
    assert_close(with_gradients([y], leaves), expected, rtol=0, atol=0)
    assert engine["recurrence"] == 2, "nothing is computed again"


def saved_bytes(call):
    """Of the distinct storages that `call` saves for its backward pass."""
    sizes = {}
    with saved_tensors_hooks(lambda t: sizes.update({t.data_ptr(): t.untyped_storage().nbytes()}) or t, lambda t: t):
        kept = call()
    assert kept[0].requires_grad
    return sum(sizes.values())


def test_a_narrow_layer_has_a_narrow_tape():
    layer, x = unpad.torch.LSTM(2, 2), torch.randn(100, 100, 2)
    assert saved_bytes(lambda: layer(x)) < 100 * 100 * 80


def test_16_bit_steps_keep_no_copy_of_the_weights():
    cell, x = unpad.torch.GRUCell(512, 512, dtype=torch.bfloat16), torch.randn(10, 1, 512).bfloat16()
    assert saved_bytes(lambda: list(accumulate(x, lambda h, step: cell(step, h)))[1:]) < 4e6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_zero_state_does_not_hide_a_diverged_weight(kind, value):
    stock, x = kind(3, 4).double(), torch.randn(1, 3).double()
    list(stock.parameters())[1].detach()[1, 2] = value
    expected = stock(x)[0]
    assert expected.isnan().any()
    assert_close(twin(stock)(x)[0], expected, equal_nan=True)
    with torch.no_grad():
        for ours in (twin(stock), unpad.torch.freeze(twin(stock))):
            assert_close(ours(x)[0], expected, equal_nan=True)


@pytest.mark.parametrize("changed", range(3))
def test_a_change_in_place_before_backward_is_pytorchs_error(case, changed):
    layer, x, leaves, _ = case
    y = layer(x)[0]
    leaves[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_lengths_and_resets_may_change_before_backward(case):
    layer, x, leaves, expected = case
    lengths, reset = LENGTHS.clone(), torch.zeros(5, 4, dtype=torch.bool)
    with saved_tensors_hooks(torch.clone, torch.clone):
        y = layer(x, lengths=lengths, reset=reset)[0]
    lengths.fill_(1)
    reset.fill_(True)
    assert_close(with_gradients([y], leaves), expected, rtol=0, atol=0)


def test_autocast_takes_mixed_dtypes_and_rounds_no_state():
    front, layer, cell = nn.Linear(3, 3), unpad.torch.LSTM(3, 4), unpad.torch.GRUCell(4, 2)
    with torch.autocast("cpu"):
        x = front(torch.randn(5, 4, 3))
        y = layer(x, (torch.zeros(1, 4, 4),) * 2, LENGTHS)[0]
        h = cell(y[0], torch.zeros(4, 2))
        wide = layer(x.float(), lengths=LENGTHS)[0], cell(y[0].float())
    h.sum().backward()
    assert front.weight.grad.any() and layer.weight_hh_l0.grad.dtype == torch.float32
    assert wide[0].dtype == torch.float32
    assert_close((y, h), (wide[0].bfloat16(), wide[1]), rtol=0, atol=0)


def test_pytorchs_thread_count_is_used(monkeypatch):
    seen, forward, before = [], _native.forward, torch.get_num_threads()
    monkeypatch.setattr(_native, "forward", lambda *arguments: seen.append(arguments[-1]) or forward(*arguments))
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        unpad.torch.GRU(3, 4)(torch.ones(2, 3))
    assert seen == [1, 3, before]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_layers_and_packing_run_on_the_engine(backend, engine):
    stock = Tagger()
    assert_alike(lambda m: [m(*tagger_inputs())], stock, torch.compile(twin(stock), backend=backend))
    assert engine["recurrence"] >= 1
    layer, x = twin(stock.layer), torch.randn(5, 4, 4)

    def step(package, layer, lengths):
        y = package.pad_packed_sequence(layer(package.pack_padded_sequence(x * 2, lengths, False, False))[0])[0]
        return torch.autograd.grad(y.square().sum(), layer.weight_ih_l0)

    for lengths in (LENGTHS, LENGTHS.clamp(max=2)):
        assert_close(torch.compile(step, backend=backend)(unpad.torch, layer, lengths), step(rnn, stock.layer, lengths))
    assert engine["rearrange"] == 6
    assert_close(flat(torch.compile(layer, backend=backend)(x, lengths=LENGTHS)), flat(layer(x, lengths=LENGTHS)))
