"""Adapters: replacements for a method of a library's module, which run its loop on the engine."""

from . import deepctr, flair, neuralhydrology, sb3, speechbrain, torchrl
from .adapter import Adapter, replacement
from .probe import difference

__all__ = ["ADAPTERS", "Adapter", "adapter_for", "difference", "replacement"]

ADAPTERS: dict[str, Adapter] = {
    **deepctr.ADAPTERS,
    **flair.ADAPTERS,
    **neuralhydrology.ADAPTERS,
    **sb3.ADAPTERS,
    **speechbrain.ADAPTERS,
    **torchrl.ADAPTERS,
}
"""By the module and name of the class, so that no library has to be imported."""


def adapter_for(cls: type) -> tuple[type, Adapter] | None:
    """The nearest of `cls` and its bases that has an adapter, and that adapter."""
    for base in cls.__mro__:
        if adapter := ADAPTERS.get(f"{base.__module__}.{base.__qualname__}"):
            return base, adapter
    return None
