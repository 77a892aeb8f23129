"""Adapters: replacements for the methods of a library's module, which run its loop on the engine."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn


class Adapter(NamedTuple):
    """How `accelerate` serves one class of a library, and its subclasses."""

    methods: Mapping[str, object]
    """By name, what replaces the class's own. A subclass that overrides one of them is left as it is."""
    obstacle: Callable[[nn.Module, type], str | None]
    """Given a module that now has `methods`, and the class that it had: why it must get that class back, or None.

    Its submodules are converted by then. It leaves the module and the random generator as they are.
    """


ADAPTERS: dict[str, Adapter] = {}
"""By the module and name of the class, so that no library has to be imported."""


def adapter_for(cls: type) -> tuple[type, Adapter] | None:
    """The nearest of `cls` and its bases that has an adapter, and that adapter."""
    for base in cls.__mro__:
        if adapter := ADAPTERS.get(f"{base.__module__}.{base.__qualname__}"):
            return base, adapter
    return None
