"""Which of PyTorch's functions each rule stands for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Viewed = Callable[..., Sequence[object]]
"""From a call's arguments: those that its results may be views of, in their order."""


class Rule(NamedTuple):
    compute: Callable[..., Any]
    """Takes PyTorch's arguments, with a `Row` for each value of the step. One that it lacks is a `TypeError`."""
    is_in_place: bool
    """The result is written to the first argument."""
    shares: bool
    """A result may share memory with the first argument: for certain if it has `picks`, or is that argument."""
    draws: bool
    """It is random, so it applies to closed-over tensors too. It takes the graph first."""
    viewed: Viewed | None
    """Where results may share memory with other arguments than the first."""


RULES: dict[object, Rule] = {}

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)


def rule(*names: str, shares: bool = False, draws: bool = False, viewed: Viewed | None = None) -> Callable[[F], F]:
    """For the functions, methods and properties with these names, and their forms in place.

    A name with a dot is that of one namespace only.
    """

    def register(compute: F) -> F:
        for qualified in names:
            prefix, _, name = qualified.rpartition(".")
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for namespace in _NAMESPACES:
                if not prefix or namespace.__name__.rpartition(".")[2] == prefix:
                    _register(namespace, name, Rule(compute, name == "__setitem__", shares, draws, viewed))
                    # In place, a view or a `detach` changes what a tensor is, and not its values.
                    if draws or not shares:
                        _register(namespace, in_place, Rule(compute, True, shares, draws, viewed))
        return compute

    return register


def _register(namespace: object, name: str, entry: Rule) -> None:
    found: Any = getattr(namespace, name, None)
    if callable(found):
        RULES[found] = entry
    elif hasattr(found, "__get__"):
        RULES[found.__get__] = entry
