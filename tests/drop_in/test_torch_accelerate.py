"""Conversion, storage, and weights that change."""

import copy
import pickle
import pickletools

import pytest
import torch
import unpad.torch
from support import run_python
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from twins import Doubled, Tagger, assert_alike, flat, tagger_inputs, twin
from unpad.torch import accelerate, accelerated, freeze, restore, unfreeze

X = torch.linspace(-1, 1, 30).view(5, 2, 3)


def test_a_model_keeps_its_parameters_hooks_and_optimiser_and_can_go_back(engine):
    stock = Tagger()
    ours, calls = copy.deepcopy(stock), []
    optimisers, before = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (stock, ours)], list(ours.parameters())
    ours.layer.register_forward_hook(lambda *_: calls.append(1))
    assert accelerate(accelerate(ours)) is ours
    assert list(accelerated(ours)) == ["words", "layer", "cell"]
    assert all(a is b for a, b in zip(ours.parameters(), before, strict=True))
    for model, optimiser in list(zip((stock, ours), optimisers, strict=True)) * 3:
        optimiser.zero_grad()
        model(*tagger_inputs()).square().mean().backward()
        optimiser.step()
    assert_close(ours.state_dict(), stock.state_dict())
    assert len(calls) == 3 and engine == {"recurrence": 6}
    assert [type(m) for m in restore(ours).modules()] == [type(m) for m in stock.modules()]
    assert not accelerated(ours)


def test_a_subclass_keeps_its_forward():
    stock = Doubled(3, 4)
    ours = twin(stock)
    for model in (ours, copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert isinstance(model, Doubled) and isinstance(model, unpad.torch.LSTM)
        assert_close(model(X), stock(X))
    assert type(restore(ours)) is Doubled


@pytest.mark.without_engine
def test_what_cannot_be_converted_is_named():
    model = nn.ModuleDict({"wrapped": nn.GRU(3, 4), "complex": nn.RNN(3, 4, dtype=torch.complex64)})
    model.wrapped.forward = model.wrapped.forward
    with pytest.warns(UserWarning) as caught:
        assert not accelerated(accelerate(model))
    assert [str(warning.message).split()[0] for warning in caught] == ["wrapped", "complex"]


def test_a_pickle_has_only_public_names_and_pytorchs_state(tmp_path):
    stock = nn.ModuleList([Tagger(), Doubled(3, 4)])
    ours = freeze(twin(stock))
    ours[0](*tagger_inputs())
    assert [vars(m).keys() for m in ours.modules()] == [vars(m).keys() for m in stock.modules()]
    names = {name for _, name, _ in pickletools.genops(pickle.dumps(ours, 2)) if str(name).startswith("unpad")}
    assert names == {f"unpad.torch {name}" for name in ("Embedding", "LSTM", "GRUCell", "new_accelerated")}
    torch.save(ours[0].layer, tmp_path / "layer.pt")
    code = f"""
        import sys, unpad
        assert "torch" not in sys.modules
        import torch
        layer = torch.load({str(tmp_path / "layer.pt")!r}, weights_only=False)
        print(layer(torch.ones(2, 1, 4), lengths=[1])[0].tolist())
    """
    assert run_python(code) == str(ours[0].layer(torch.ones(2, 1, 4), lengths=[1])[0].tolist())


def fused_step(module):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(module.parameters(), 0.1, fused=True).step()


WRITES = {
    "data": lambda m, name: getattr(m, name).data.mul_(2),
    "new data": lambda m, name: setattr(getattr(m, name), "data", getattr(m, name).data.t().contiguous().t() * 2),
    "numpy": lambda m, name: getattr(m, name).detach().numpy().fill(0.3),
    "fused optimiser": lambda m, _: fused_step(m),
    "assignment": lambda m, name: setattr(m, name, nn.Parameter(getattr(m, name).detach() * 2)),
    "swapped in": lambda m, name: m._parameters.update({name: nn.Parameter(getattr(m, name).detach() * 2)}),
    "pruning": lambda m, name: prune.l1_unstructured(m, name, 0.5),
    "parametrisation": lambda m, name: parametrize.register_parametrization(m, name, nn.Tanh()),
    "weight drop": lambda m, name: parametrize.register_parametrization(m, name, nn.Dropout()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(("kind", "name", "x"), [(nn.LSTM, "weight_hh_l0", X), (nn.LSTMCell, "weight_ih", X[0])])
def test_weights_are_never_stale(write, kind, name, x):
    stock = kind(3, 4)
    ours = twin(stock)
    for module in (stock, ours):
        with torch.no_grad():
            module(x)
        write(module, name)
    assert_alike(lambda m: flat(m(x)), stock, ours)


def test_a_parametrised_module_converts_both_ways():
    stock = parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")
    ours = accelerate(parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0"))
    ours.load_state_dict(stock.state_dict())
    assert_alike(lambda m: flat(m(X)), stock, ours)
    assert type(restore(ours)).__bases__ == (nn.GRU,)
    assert type(parametrize.remove_parametrizations(accelerate(ours), "weight_hh_l0")) is unpad.torch.GRU


def test_functional_call_uses_the_weights_given():
    stock = nn.GRU(3, 4)
    weights = nn.GRU(3, 4).state_dict()
    assert_close(*[(torch.func.functional_call(m, weights, X), m(X)) for m in (twin(stock), stock)])


@pytest.mark.parametrize(("kind", "x"), [(unpad.torch.LSTM, X), (unpad.torch.LSTMCell, X[0])])
def test_freeze_keeps_the_weights_until_pytorch_sees_a_change(kind, x):
    module = kind(3, 4)
    weight = next(module.parameters())

    def is_current():
        with torch.no_grad():
            return torch.equal(module(x)[0], copy.deepcopy(module)(x)[0])

    assert freeze(module) is module and is_current()
    weight.data.mul_(2)
    assert not is_current()
    assert torch.equal(module(x)[0], copy.deepcopy(module)(x)[0]), "a call that needs gradients is never frozen"
    for refresh in (freeze, lambda m: m.load_state_dict(kind(3, 4).state_dict()), unfreeze):
        weight.data.mul_(2)
        refresh(module)
        assert is_current()
    with pytest.raises(ValueError, match="accelerate"):
        freeze(nn.GRU(3, 4))


def test_a_subclass_keeps_its_private_names_and_is_registered_once():
    registry = []

    class Registered(nn.GRU):
        def __init_subclass__(cls, *, key):
            registry.append(key)

    class Mixing(Registered, key="mixing"):
        def __init__(self):
            super().__init__(3, 4)
            self._kernel = nn.Parameter(torch.randn(3, 3))

        def forward(self, x):
            return super().forward(x @ self._kernel)

    stock = Mixing()
    assert_alike(lambda m: flat(m(X)), stock, twin(stock))
    assert registry == ["mixing"]


def test_freeze_sees_a_weight_replaced_by_a_view_of_itself():
    stock = nn.RNN(3, 4)
    ours = freeze(twin(stock))
    with torch.no_grad():
        ours(X)
        for layer in (stock, ours):
            layer.weight_hh_l0 = nn.Parameter(layer.weight_hh_l0.t())
        assert_close(ours(X), stock(X))


@pytest.mark.without_engine
@pytest.mark.parametrize("function", [accelerate, accelerated, restore, freeze, unfreeze])
def test_a_state_dict_is_not_a_model(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        function(nn.GRU(3, 4).state_dict())
