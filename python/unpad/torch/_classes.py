"""The class that a module gets when it is accelerated, and the way back."""

import copyreg
import threading
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import cache
from types import BuiltinFunctionType
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ._adapters import adapter_for, replacement
from ._bridge import PUBLIC_MODULE
from ._cells import GRUCell, LSTMCell, RNNCell
from ._embedding import Embedding
from ._layers import GRU, LSTM, RNN, script_own_forward

M = TypeVar("M", bound=nn.Module)

OURS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
    nn.Embedding: Embedding,
}
_ORIGINALS: dict[type, type] = {ours: stock for stock, ours in OURS.items()}
"""Also has the classes that are made for other people's."""

_SUBCLASSING = threading.Lock()
_COPYREG: Any = copyreg
_MAKERS = (_COPYREG.__newobj__, _COPYREG.__newobj_ex__)


def _quiet_subclass(name: str, bases: tuple[type, ...], namespace: Mapping[str, object]) -> type:
    """A class that neither its metaclass nor `__init_subclass__` sees made: they may fill a registry or need arguments.

    No base of ours can go first to stop the hook, because a module only takes a class whose first base is laid out
    like its own. So the hook is hidden for the moment.
    """
    first, metaclass = bases[0], type(bases[0])
    new: Callable[..., type] = ABCMeta.__new__ if issubclass(metaclass, ABCMeta) else type.__new__
    with _SUBCLASSING:
        hook = vars(first).get("__init_subclass__")
        type.__setattr__(first, "__init_subclass__", classmethod(lambda _: None))
        try:
            return new(metaclass, name, bases, dict(namespace))
        finally:
            if hook is None:
                type.__delattr__(first, "__init_subclass__")
            else:
                type.__setattr__(first, "__init_subclass__", hook)


@cache
def accelerated_class(original: type) -> type:
    """Puts our class between a subclass and PyTorch's, where its `super().forward` finds ours; or adds an adapter."""
    if original in OURS:
        return OURS[original]

    def reduce(self: Any, _protocol: int) -> Any:
        make, *rest = super(made, self).__reduce_ex__(2)
        if make is made:
            return new_accelerated, (original,), self.__getstate__()
        # This class has no name that another process could import.
        is_plain = type(self) is made and make in _MAKERS
        return (new_accelerated, (original,), *rest[1:]) if is_plain else (make, *rest)

    def set_state(self: Any, state: object) -> None:
        from ._convert import accelerate

        super(made, self).__setstate__(state)
        accelerate(self)

    namespace = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    methods: dict[str, object] = {}
    if adapted := adapter_for(original):
        adapter = adapted[1]
        methods[adapter.method] = replacement(adapter, original)
        if adapter.is_rebuilt:
            methods["__setstate__"] = set_state
    ours = [OURS[base] for base in original.__mro__ if base in OURS][:1]
    made: type[Any] = _quiet_subclass(
        original.__name__, (original, *ours), {**namespace, **methods, "__reduce_ex__": reduce}
    )
    script_own_forward(made)
    _ORIGINALS[made] = original
    return made


def original_class(cls: type) -> type:
    """The reverse of `accelerated_class`. Any other class is its own."""
    return _ORIGINALS.get(cls, cls)


def new_accelerated(subclass: type[M]) -> M:
    """An uninitialised, accelerated instance of a subclass of one of PyTorch's modules. Pickles of those call this."""
    # A `__new__` in Python may want arguments, and that of `object` refuses a class that also extends `dict`.
    new = next(base.__new__ for base in subclass.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
    return cast(M, cast(Any, new)(accelerated_class(cast(type, subclass))))


new_accelerated.__module__ = PUBLIC_MODULE


def is_ours(module: nn.Module) -> bool:
    """Whether its class is, or extends, one of unpad's or one that was made here."""
    return not _ORIGINALS.keys().isdisjoint(type(module).__mro__)


def own_class(module: nn.Module) -> type:
    """Its class, or the base of the one that PyTorch has made for its parametrisations."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def set_class(module: nn.Module, cls: type) -> None:
    """The module's own `__setattr__` has no say."""
    object.__setattr__(module, "__class__", cls)


def change_class(module: nn.Module, cls: type) -> None:
    """Makes `cls` its `own_class`."""
    old = type(module)
    # PyTorch removes the last parametrisation by going back to the base of its class.
    set_class(module, _quiet_subclass(old.__name__, (cls,), vars(old)) if is_parametrized(module) else cls)
