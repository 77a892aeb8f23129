"""Nested tuples, lists and dicts of tensors. None may stand anywhere."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._bridge import ArgumentError

_BRANCHES = (tuple, list, dict)
_LEAVES = (Tensor, PackedSequence)


def _is_branch(tree: object) -> bool:
    return isinstance(tree, _BRANCHES) and not isinstance(tree, PackedSequence)


def _items(tree: Any) -> Iterator[tuple[Any, Any]]:
    return iter(tree.items()) if isinstance(tree, dict) else enumerate(tree)


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """Each tensor or `PackedSequence`, by what messages call it."""
    if isinstance(tree, _LEAVES):
        return {name: tree}
    if _is_branch(tree):
        return {path: leaf for key, part in _items(tree) for path, leaf in leaves(part, f"{name}[{key!r}]").items()}
    if tree is not None:
        raise TypeError(f"{name} is of type {type(tree).__name__}, but must be a tensor, or a tuple, list or dict.")
    return {}


def matching(tree: Any, name: str, expected: dict[str, Any]) -> list[Any]:
    """The leaves of `tree`, which must have the names of those `expected`, in their order."""
    found = leaves(tree, name)
    if found.keys() != expected.keys():
        had, has = (", ".join(each) or "no tensor" for each in (expected, found))
        raise ArgumentError(f"the step changes the structure of {name}, from {had} to {has}.")
    return [found[path] for path in expected]


def rebuilt(tree: Any, next_leaf: Callable[[], Any]) -> Any:
    """`tree` with other leaves."""
    if not _is_branch(tree):
        return None if tree is None else next_leaf()
    parts = [rebuilt(part, next_leaf) for _, part in _items(tree)]
    if isinstance(tree, dict):
        copy = tree.copy()
        copy.update(zip(tree, parts, strict=True))
        return copy
    return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
