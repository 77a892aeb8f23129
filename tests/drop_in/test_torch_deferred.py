"""Successive one-step calls, whose weight gradients are one product, in each of autograd's modes."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import unpad.torch
from support import map_state, parts
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import twin
from unpad import _native
from unpad.torch import _deferred

MODULES = {
    "LSTMCell": lambda: nn.LSTMCell(3, 8),
    "GRUCell": lambda: nn.GRUCell(3, 8, bias=False),
    "RNNCell": lambda: nn.RNNCell(3, 8),
    "LSTM": lambda: nn.LSTM(3, 8, 2),
    "GRU": lambda: nn.GRU(3, 8, batch_first=True),
}


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Lets small modules defer. Lists the rows of each call of the engine that makes weight gradients."""
    rows, backward = [], _native.backward

    def counted(run, tape, x, weights, incoming, wanted, threads):
        rows.extend([x.shape[:-1].numel()] * any(wanted.weights))
        return backward(run, tape, x, weights, incoming, wanted, threads)

    monkeypatch.setattr(_deferred, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(_native, "backward", counted)
    return rows


def unroll(module, steps, state=None):
    """The loss, and the last state. Every other step's output is not used."""
    loss = 0
    for index, x in enumerate(steps):
        if isinstance(module, nn.RNNBase):
            y, state = module(x.unsqueeze(int(module.batch_first)), state)
        else:
            state = module(x, state)
            y = parts(state)[0]
        loss = loss + y.sin().sum() * (index % 2 == 0) if index % 3 else loss + parts(state)[-1].cos().sum()
    return loss, state


def in_one_pass(module, x):
    unroll(module, x)[0].backward()


def with_a_shrinking_batch(module, x):
    loss, state = 0, None
    for rows, step in zip([4, 4, 3, 1, 1, 0], x, strict=True):
        more, state = unroll(
            module, [step[:rows]], state and map_state(lambda part, n=rows: part[..., :n, :], state[0])
        )
        loss, state = loss + more, [state]
    loss.backward()


def with_a_retained_graph(module, x):
    loss, state = unroll(module, x)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    second = torch.autograd.grad(parts(state)[0].sum(), next(module.parameters()), retain_graph=True)
    loss.backward(retain_graph=True, inputs=list(module.parameters())[1:])
    unroll(module, x, state)[0].backward()
    return first, second


def with_graphs_that_overlap(module, x):
    losses = [unroll(module, x[first::3])[0] for first in range(3)]
    losses[1].backward()
    halfway = [weight.grad.clone() for weight in module.parameters()]
    (losses[0] + unroll(module, x)[0]).backward()
    return halfway


def up_to_a_state(module, x):
    early, state = unroll(module, x[:3])
    late = unroll(module, x[3:], state)[0]
    found = torch.autograd.grad(late, parts(state)[0], retain_graph=True)
    early.backward()
    return found


def with_hooks(module, x):
    seen = []
    for index, weight in enumerate(module.parameters()):
        weight.register_hook(lambda gradient, index=index: seen.append((index, gradient.clone())) or gradient.sin())
        weight.register_post_accumulate_grad_hook(lambda weight: weight.detach().sub_(weight.grad).sum() and None)
    for _ in range(2):
        in_one_pass(module, x)
    return sorted(seen, key=lambda pair: pair[0])


def after_a_pass_that_failed(module, x):
    state = unroll(module, x[:2])[1]
    loss = unroll(module, x[2:], state)[0]
    hook = parts(state)[0].register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    hook.remove()
    loss.backward()


def checkpointed(use_reentrant):
    def run(module, x):
        def middle(x, *state):
            loss, state = unroll(module, x, state if len(state) == 2 else state[0])
            return loss, *parts(state)

        first, state = unroll(module, x[:2])
        second, *state = checkpoint(middle, x[2:4], *parts(state), use_reentrant=use_reentrant)
        (first + second + middle(x[4:], *state)[0]).backward()

    return run


def with_a_weight_frozen_meanwhile(module, x):
    first = next(module.parameters()).requires_grad_(False)
    loss, state = unroll(module, x[:3])
    first.requires_grad_()
    (loss + unroll(module, x[3:], state)[0]).backward()


def with_computed_weights(module, x):
    name = next(name for name, _ in module.named_parameters() if "weight_hh" in name)
    parametrizations.weight_norm(module, name)
    loss, state = unroll(module, x[:3])
    with parametrize.cached():
        loss = loss + unroll(module, x[3:], state)[0]
    loss.backward()


def with_a_second_derivative(module, x):
    loss = unroll(module, x)[0]
    first = torch.autograd.grad(loss, [x, *module.parameters()], create_graph=True)
    (loss + sum(gradient.square().sum() for gradient in first)).backward()


def on_several_threads(module, x):
    losses = [unroll(module, x * scale)[0] for scale in range(4)]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda loss: torch.autograd.grad(loss, list(module.parameters())), losses))


USES = {
    **{
        use.__name__: use
        for use in (
            in_one_pass,
            with_a_shrinking_batch,
            with_a_retained_graph,
            with_graphs_that_overlap,
            up_to_a_state,
            with_hooks,
            after_a_pass_that_failed,
            with_a_weight_frozen_meanwhile,
            with_computed_weights,
            with_a_second_derivative,
            on_several_threads,
        )
    },
    "checkpointed": checkpointed(False),
    "checkpointed_reentrantly": checkpointed(True),
}


@pytest.mark.without_engine
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", MODULES)
def test_gradients_are_pytorchs(name, use, products):
    stock, start, results = MODULES[name]().double(), torch.randn(6, 4, 3).double(), []
    for module in (twin(stock), copy.deepcopy(stock)):
        x = start.clone().requires_grad_()
        results.append([USES[use](module, x), x.grad, [weight.grad for weight in module.parameters()]])
    assert_close(*results)
    assert max(products) > 4, "no steps were taken together"


@pytest.mark.parametrize(("rows_at_once", "expected"), [(512, [24]), (16, [16, 8])])
def test_steps_make_one_product_and_only_if_it_is_wanted(rows_at_once, expected, products, monkeypatch):
    monkeypatch.setattr(_deferred, "_ROWS_AT_ONCE", rows_at_once)
    stock, x = nn.LSTMCell(3, 8), torch.randn(6, 4, 3, requires_grad=True)
    ours = twin(stock)
    torch.autograd.grad(unroll(ours, x)[0], x)
    assert_close(*[torch.autograd.grad(unroll(m, x)[0], list(m.parameters())) for m in (ours, stock)])
    assert products == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_steps_are_summed_before_they_are_rounded(dtype):
    cell, x = unpad.torch.GRUCell(3, 8, dtype=dtype), torch.randn(6, 4, 3).to(dtype)
    wide = copy.deepcopy(cell).float()
    sum(cell(step).float().sum() for step in x).backward()
    wide(x.flatten(0, 1).float()).sum().backward()
    assert_close(cell.weight_ih.grad, wide.weight_ih.grad.to(dtype), rtol=0.02, atol=0.02)


def test_nothing_outlives_the_graph():
    cell, x = unpad.torch.GRUCell(3, 8), torch.randn(6, 4, 3)
    gc.collect()
    gc.disable()
    try:
        loss, weight = unroll(cell, x)[0], weakref.ref(cell.weight_hh)
        assert len(_deferred._OPEN) == 1
        del cell, loss
        assert not _deferred._OPEN and weight() is None
    finally:
        gc.enable()
