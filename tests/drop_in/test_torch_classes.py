"""`accelerate` on any class, all or nothing."""

import abc
import copy
import pickle
import typing
import warnings

import pytest
import torch
import unpad.torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from unpad.torch import _adapters, accelerate, accelerated, restore

X = torch.linspace(-1, 1, 30).view(5, 2, 3)
REGISTRY = []


class Registering(abc.ABCMeta):
    def __new__(cls, name, bases, namespace, *, key):
        REGISTRY.append(key)
        return super().__new__(cls, name, bases, namespace)

    def __setattr__(cls, name, value):
        assert "abc" in name or "abstract" in name or name == "__slotnames__"
        super().__setattr__(name, value)


class Hooked(abc.ABC):  # noqa: B024
    __slots__ = ()

    def __init_subclass__(cls, *, key="unnamed"):
        REGISTRY.append(key)


class AbstractBase(abc.ABC, nn.RNNBase):
    def forward(self, x):
        return super().forward(x)


class Abstract(abc.ABC, nn.LSTM): ...


class Diamond(AbstractBase, nn.GRU): ...


class Generic(typing.Generic[typing.AnyStr], nn.GRU): ...


class WithMetaclass(nn.LSTM, metaclass=Registering, key="metaclass"): ...


class WithHook(Hooked, nn.RNN, key="hook"): ...


class WithSlots(nn.GRU):
    __slots__ = ("extra",)


class Listing(nn.GRU, list):
    __hash__ = object.__hash__


class WithNew(nn.GRU):
    def __new__(cls, inputs, hidden):
        return super().__new__(cls)

    def __getnewargs__(self):
        return 3, 4


class WithReduce(nn.GRU):
    def __reduce__(self):
        return type(self), (3, 4), self.__getstate__()


class Guarded(nn.GRU):
    def __setattr__(self, name, value):
        assert not name.startswith("__")
        super().__setattr__(name, value)


CLASSES = [Abstract, Diamond, Generic, WithMetaclass, WithHook, WithSlots, Listing, WithNew, WithReduce, Guarded]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", CLASSES)
def test_any_bases_and_metaclass(cls, engine):
    layer, registered = cls(3, 4), list(REGISTRY)
    expected = layer(X)
    for model in (accelerate(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        engine.clear()
        assert_close(model(X), expected)
        assert engine and isinstance(model, cls) and list(accelerated(model)) == [""]
    assert not isinstance(cls(3, 4), type(layer)) and isinstance(layer, cls)
    assert type(restore(layer)) is cls and REGISTRY == registered  # noqa: SIM300
    accelerate(layer)(X)


def test_a_hook_still_sees_the_users_own_subclasses():
    layer = accelerate(parametrizations.weight_norm(WithHook(3, 4), "weight_hh_l0"))
    layer(X)
    assert type(restore(parametrize.remove_parametrizations(layer, "weight_hh_l0"))) is WithHook

    class Later(WithHook, key="later"): ...

    assert REGISTRY[-1] == "later" and "__init_subclass__" not in vars(WithHook)


class Permuting(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return -hx


class ByInstance(nn.GRU):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class Final(type):
    def mro(cls):
        if any(isinstance(base, Final) for base in cls.__bases__):
            raise TypeError("it is final")
        return super().mro()


class Sealed(nn.GRU, metaclass=Final): ...


def awkward_model():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantised = torch.ao.nn.quantized.dynamic.LSTM(3, 4)
    left = {"helper": Permuting(3, 4), "super": ByInstance(3, 4), "sealed": Sealed(3, 4), "quantised": quantised}
    return nn.ModuleDict({"first": Abstract(3, 4), "left": nn.ModuleDict(left), "last": nn.GRU(3, 4)})


def test_a_module_that_is_left_is_named_by_its_path():
    model = awkward_model()
    with pytest.warns(UserWarning) as caught:
        assert list(accelerated(accelerate(model))) == ["first", "last"]
    assert {warning.filename for warning in caught} == {__file__}
    causes = ["permute_hidden", "super()", "it is final", "quantised"]
    for warning, name, cause in zip(caught, model.left, causes, strict=True):
        assert str(warning.message).startswith(f"left.{name} is not accelerated") and cause in str(warning.message)
    model.first(X)


@pytest.mark.without_engine
def test_an_error_leaves_the_model_as_it_was():
    model = awkward_model()
    parametrizations.weight_norm(model.last, "weight_hh_l0")
    before = [type(module) for module in model.modules()]
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        accelerate(model)
    assert [type(module) for module in model.modules()] == before


@pytest.mark.without_engine
@pytest.mark.filterwarnings("error")
def test_converting_nothing_recurrent_warns():
    with pytest.warns(UserWarning, match="no recurrent module"):
        accelerate(nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4)))
    accelerate(accelerate(nn.GRUCell(3, 4)))


class Looping(nn.Module):
    """Stands for a library's module."""

    def __init__(self, scale=1):
        super().__init__()
        self.gru, self.scale = nn.GRU(3, 4), scale

    def forward(self, x):
        state, outputs = None, []
        for step in x.split(1):
            y, state = self.gru(step, state)
            outputs.append(y * self.scale)
        return torch.cat(outputs)


class Extended(Looping): ...


class Overriding(Looping):
    def forward(self, x):
        return super().forward(x)


def test_an_adapter_is_treated_as_a_stock_layer_is(engine, monkeypatch):
    def obstacle(module):
        assert isinstance(module.gru, unpad.torch.GRU)

    adapter = _adapters.Adapter(
        "forward", lambda self, x: self.gru(x)[0], lambda module, draw: module(draw(4, 2, 3)), obstacle
    )
    monkeypatch.setitem(_adapters.ADAPTERS, f"{__name__}.Looping", adapter)
    model = nn.ModuleList([Looping(), Extended(), Looping(2), Overriding()])
    expected, classes = [module(X) for module in model], [type(module) for module in model.modules()]
    with pytest.warns(UserWarning) as caught:
        accelerate(model)
    assert [str(warning.message).partition(",")[0] for warning in caught] == [
        "2 is not accelerated: its forward differs from unpad's on a small probe",
        "3 is not accelerated: it overrides forward",
    ]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert [name for name in accelerated(each) if "." not in name] == ["0", "1"]
        assert_close([module(X) for module in each], expected)
    assert [type(module) for module in restore(model).modules()] == classes

    monkeypatch.setitem(_adapters.ADAPTERS, f"{__name__}.Looping", adapter._replace(obstacle=lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        accelerate(model)
    assert [type(module) for module in model.modules()] == classes
