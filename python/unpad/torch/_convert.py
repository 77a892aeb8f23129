"""Converts a model's modules in place, by changing their class and nothing else."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from ._adapters import adapter_for, difference
from ._bridge import check_model
from ._classes import OURS, accelerated_class, change_class, is_ours, original_class, own_class, set_class
from ._frozen import unfreeze
from ._obstacles import foreign_kind, obstacle

M = TypeVar("M", bound=nn.Module)

_NOTHING_CONVERTED = (
    "accelerate converted no recurrent module: the model holds no LSTM, GRU or RNN of torch.nn, and no cell of theirs. "
    "unpad.torch.explain(model) shows where its time goes, and unpad.torch.scan runs a loop written by hand."
)


def is_convertible(module: nn.Module) -> bool:
    """Whether it is of a kind that `accelerate` converts."""
    return issubclass(type(module), tuple(OURS)) or adapter_for(type(module)) is not None


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a recurrent module that unpad knows, be it converted or not."""
    return not isinstance(module, nn.Embedding) if is_convertible(module) else foreign_kind(module) is not None


@contextmanager
def _all_or_nothing(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Gives the modules their classes back if the block raises, as a warning does where warnings are errors."""
    before = [(module, type(module)) for module in modules]
    try:
        yield
    except BaseException:
        for module, cls in before:
            if type(module) is not cls:
                set_class(module, cls)
        raise
    for module, cls in before:
        if type(module) is not cls:
            # Scripting leaves the names of the old class's methods.
            vars(module).pop("__overloads__", None)


def _convert(module: nn.Module) -> str | None:
    """Converts it, or says why it stays as it is."""
    if not is_convertible(module):
        return foreign_kind(module)
    if reason := obstacle(module):
        return reason
    old, original = type(module), own_class(module)
    try:
        change_class(module, accelerated_class(original))
    except TypeError as error:
        return f"its class cannot be extended ({error})"
    adapted = adapter_for(original)
    if adapted and (reason := adapted[1].obstacle(module) or difference(adapted[1], module, old)):
        set_class(module, old)
    return reason


def accelerate(model: M) -> M:
    """Convert the recurrent layers, cells and embeddings of `model`, which may be one itself, and return it.

    Modules and parameters keep their identity, and a subclass keeps its own methods. A module that cannot be
    converted is left, with a warning. An error leaves the whole model as it was.
    """
    check_model(model)
    modules = dict(model.named_modules())
    with _all_or_nothing(modules.values()):
        # Submodules go first, so that an adapter is tried with those that it will run.
        reasons = {name: _convert(module) for name, module in reversed(modules.items()) if not is_ours(module)}
        for name in modules:
            if reason := reasons.get(name):
                warnings.warn(f"{name or 'the model'} is not accelerated: {reason}.", stacklevel=2)
        if not any(map(is_recurrent, modules.values())):
            warnings.warn(_NOTHING_CONVERTED, stacklevel=2)
    return model


def accelerated(model: nn.Module) -> dict[str, nn.Module]:
    """The modules of `model` that are unpad's, by their names in it."""
    check_model(model)
    return {name: module for name, module in model.named_modules() if is_ours(module)}


def restore(model: M) -> M:
    """Give the modules of `model` the classes that they had, and return it. Subclasses written for unpad's are left."""
    modules = accelerated(model).values()
    with _all_or_nothing(modules):
        unfreeze(model)
        for module in modules:
            change_class(module, original_class(own_class(module)))
    return model
