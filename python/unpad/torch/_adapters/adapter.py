"""What an adapter is, and how it hands a call back to the library.

A library's module is `Any` here, because its class is never imported.
"""

from collections.abc import Callable
from functools import wraps
from inspect import getattr_static, signature
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .. import _dispatch, _private
from .._bridge import mode_obstacle, uncompiled
from .._layers import Layer

Draw: TypeAlias = Callable[..., Tensor]
"""Given sizes, makes a random input for a probe."""


class Adapter(NamedTuple):
    """How `accelerate` serves one class of a library, and its subclasses."""

    method: str
    """The one that is replaced."""
    run: Callable[..., Any]
    """Takes the module and that method's arguments. It may return `NotImplemented`, or raise `Declined`, before it has
    changed anything. Either leaves the call to the library."""
    probe: Callable[[Any, Draw], object]
    """Makes a few small calls that reach the method, on a replica that it may change, and returns their tensors."""
    obstacle: Callable[[Any], str | None] = lambda _: None
    """Why a module is not served. It is asked once the submodules are converted, and again for each call."""
    bypassed: tuple[str, ...] = ()
    """The methods that the library's code calls and `run` does not. A subclass must not override them either."""
    is_rebuilt: bool = False
    """Whether unpickling makes the submodules anew, with PyTorch's classes."""


class Declined(Exception):
    """The library's code must take this call. `explain` shows the reason."""


def replacement(adapter: Adapter, original: type) -> Callable[..., Any]:
    """The method that stands in for that of `original`."""
    parameters = signature(adapter.run)
    is_static = isinstance(getattr_static(original, adapter.method), staticmethod)

    def attempt(module: nn.Module, arguments: tuple[object, ...], options: dict[str, object]) -> Any:
        try:
            parameters.bind(module, *arguments, **options)
        except TypeError:
            return NotImplemented
        try:
            if reason := mode_obstacle() or adapter.obstacle(module):
                raise Declined(reason)
            result = adapter.run(module, *arguments, **options)
        except Declined as declined:
            _dispatch.report(module, str(declined))
            return NotImplemented
        if result is not NotImplemented:
            _dispatch.report(module, None)
        return result

    uncompiled(attempt)

    # TorchScript follows `wraps` to the library's source.
    @wraps(getattr(original, adapter.method))
    def method(self: nn.Module, *arguments: object, **options: object) -> Any:
        result = NotImplemented if torch.compiler.is_dynamo_compiling() else attempt(self, arguments, options)
        if result is not NotImplemented:
            return result
        own = getattr(original, adapter.method)
        return own(*arguments, **options) if is_static else own(self, *arguments, **options)

    vars(method)["adapter"] = adapter
    return method


def require_cpu(x: Tensor) -> None:
    if not x.is_cpu:
        raise Declined("the input is not on the CPU")


def require_no_dropout(layer: nn.RNNBase) -> None:
    if layer.training and layer.dropout and layer.num_layers > 1:
        raise Declined("the masks of its dropout between layers would not be those that the library draws")


def part_obstacle(name: str, part: nn.Module, *sources: str) -> str | None:
    """Why the adapter cannot do the work of `part`, whose `forward` must have a full name that starts with a source."""
    forward = type(part).forward
    if "forward" in vars(part) or not f"{forward.__module__}.{forward.__qualname__}".startswith(sources):
        return f"its {name} has a forward that unpad does not know"
    if _private.has_hooks(part):
        return f"its {name} has hooks, which would not see the calls that the library makes"
    if next(part.buffers(), None) is not None:
        return f"its {name} has buffers, which each of the library's calls may change"
    return None


def layer_obstacle(name: str, layer: nn.Module) -> str | None:
    """As `part_obstacle`, for a layer that must take `lengths` and `reset`."""
    return part_obstacle(name, layer, f"{Layer.forward.__module__}.{Layer.forward.__qualname__}")
