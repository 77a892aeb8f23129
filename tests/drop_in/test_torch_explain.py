"""`explain`."""

import pickle
import re
import time

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from twins import Tagger, tagger_inputs, twin
from unpad.torch import accelerate, explain, freeze

pytestmark = [pytest.mark.without_engine, pytest.mark.filterwarnings("ignore")]
X = torch.linspace(-1, 1, 60).view(10, 2, 3)


def explained(model, call):
    with explain(model) as report:
        call()
    lines = str(report).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    return " ".join(str(report).split())


def test_it_counts_calls_and_steps_and_says_who_ran():
    stock, ours = Tagger(), twin(Tagger())
    text = explained(ours, lambda: [ours(*tagger_inputs()) for _ in range(3)])
    assert re.search(r"layer LSTM 3 15 \d+% the engine", text) and re.search(r"cell GRUCell 3 3 \d+% the engine", text)
    assert "lengths=" in text and "words" not in text and "loop" not in text and "accelerate" not in text
    text = explained(stock, lambda: stock(*tagger_inputs()))
    assert re.search(r"layer LSTM 1 5 \d+% PyTorch", text) and "call unpad.torch.accelerate(model)" in text
    text = explained(ours, lambda: torch.func.grad(lambda x: ours.cell(x).sum())(torch.ones(6)))
    assert "cell: PyTorch ran, because a torch.func transform" in text and "no call seen" in text


class Clock:
    """Time passes only where a test says so."""

    now = 0.0

    def taking(self, forward, backward):
        clock = self

        class Slow(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                clock.now += forward
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                clock.now += backward
                return gradient

        return Slow.apply


def test_the_share_counts_the_backward_pass_and_bounds_the_gain(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    class Layer(nn.GRU):
        def forward(self, x):
            return clock.taking(1, 5)(super().forward(x)[0])

    layer, elsewhere = accelerate(Layer(3, 4)), clock.taking(0.5, 0.5)
    text = explained(layer, lambda: elsewhere(layer(elsewhere(X.clone().requires_grad_()))).sum().backward())
    assert "took 75% of 8.0 s" in text and "could get 4.0 times" in text
    assert "little to gain" in explained(layer, lambda: clock.taking(99, 0)(layer(X)))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantised = torch.ao.nn.quantized.dynamic.LSTM(3, 3)
        self.hidden = [nn.GRU(3, 3)]
        self.bypassing = Bypassing(3, 3)

    def forward(self, x):
        return self.bypassing(self.hidden[0](self.quantised(x)[0])[0])


class Bypassing(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


def test_missed_modules_are_named_with_the_cause():
    model = accelerate(Awkward())
    text = explained(model, lambda: model(X))
    assert "quantised: missed, because it is quantised" in text and "bypassing: accelerated, but its own" in text
    assert "a hidden GRU: missed, because it is no submodule" in text


class ByProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3))

    def forward(self, x):
        h = x[0]
        for step in x:
            h = torch.tanh(step + h @ self.weight.t())
        return h


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, h):
        return torch.tanh(x + self.linear(h))


def stepped(cell, between=lambda h: h, h=None, x=X):
    for step in x:
        h = cell(step, h if h is None else between(h))
    return h


class ByModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def forward(self, x):
        return stepped(self.cell, h=x[0])


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.relu = nn.ParameterList(torch.eye(3) for _ in range(8)), nn.ReLU()

    def forward(self, x):
        return sum(self.relu(x @ weight) for weight in self.weights)


def test_loops_written_by_hand_are_found():
    model = nn.ModuleDict({"products": ByProducts(), "owner": ByModules(), "deep": Deep(), "cell": Cell()})
    text = explained(model, lambda: [model[name](X) for name in ("products", "owner", "deep") * 2])
    assert re.search(r"products ByProducts 2 20 .*one matrix 10 times in a call, at test_torch_explain.py:\d+", text)
    assert "calls owner.cell 10 times" in text and "unpad.torch.scan" in text and "deep" not in text
    assert "cell: looks like a loop" in explained(model, lambda: stepped(model.cell, h=X[0]))
    assert "nothing to gain" in explained(model, lambda: [model.deep(X) for _ in range(9)])


def test_a_loop_around_a_layer_gets_the_layers_share_and_tip(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    class Layer(nn.GRU):
        def forward(self, x, h):
            return clock.taking(1, 0)(super().forward(x, h)[1])

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer(3, 4)

        def forward(self, x):
            return clock.taking(30, 0)(stepped(self.layer, lambda h: h * torch.tensor([[1.0], [0.0]]), x=x[:, None]))

    agent = accelerate(Agent())
    text = explained(agent, lambda: agent(X))
    assert "outside the loop too" in text and "alone took 25%, for at most 1.3 times" in text
    assert "reset=" in text and "scan" not in text


def test_the_next_thing_to_try():
    layer, cell = accelerate(nn.GRU(3, 4)), accelerate(nn.GRUCell(3, 4))
    padded = X.clone()
    padded[4:, 1] = 0
    assert "30% of the steps look like padding. If they are, skip them with lengths=" in explained(
        layer, lambda: layer(padded)
    )
    assert "mask=" in explained(layer, lambda: layer(padded.flip(0)))
    for call in (lambda: layer(X), lambda: layer(padded, lengths=[10, 4]), lambda: layer(padded, None, [10, 4])):
        assert "Nothing else to try" in explained(layer, call)
    keep = torch.tensor([[1.0], [0.0]])
    assert "reset=" in explained(layer, lambda: stepped(lambda x, h: layer(x[None], h)[1], lambda h: h * keep))
    text = explained(cell, lambda: stepped(cell))
    assert "scan" in text and "freeze" not in text
    with torch.no_grad():
        assert "freeze" in explained(cell, lambda: stepped(cell))
        assert "freeze" not in explained(freeze(cell), lambda: stepped(cell))


def test_a_large_model_fits_one_screen():
    model = nn.ModuleDict({f"a_rather_long_name_for_a_module_number_{index}": Awkward() for index in range(20)})
    assert "and 54 more" in explained(model, lambda: [each(X) for each in model.values()])


def test_it_changes_nothing_and_leaves_nothing():
    model = nn.Sequential(ByProducts(), nn.Dropout(), accelerate(nn.GRUCell(3, 4)))
    before, results = pickle.dumps(model), []
    for context in (explain(model), torch.enable_grad()):
        torch.manual_seed(0)
        with context:
            results.append(torch.autograd.grad(model(X).sum(), model[0].weight)[0])
            assert len(pickle.dumps(model)) == len(before)
    assert torch.equal(*results)
    with pytest.raises(RuntimeError), explain(model) as report:
        model(X[..., :2])
    assert not modules._global_forward_hooks and not modules._global_forward_pre_hooks
    assert not torch.overrides.has_torch_function((X,)) and "no call seen" in str(report)
    assert "No module was called" in explained(model, lambda: None)


def test_no_global_hook_is_left_behind():
    model = accelerate(nn.GRU(2, 3))
    with explain(model):
        model(torch.ones(4, 1, 2))
    assert not modules._has_any_global_hook()
