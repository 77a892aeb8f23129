"""Defines operators, and says when a call becomes one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _private
from .._bridge import is_exporting, is_traced, is_transformed, uncompiled

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: Any = torch.ops.unpad
_LIBRARY: Any = torch.library.Library("unpad", "DEF")  # type: ignore[no-untyped-call]


def composite(schema: str) -> Callable[[F], F]:
    """Defines an operator as a function of other operators."""

    def define(function: F) -> F:
        name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, uncompiled(function), "CompositeImplicitAutograd")
        return function

    return define


def kernel(schema: str, shapes: Callable[..., Any]) -> Callable[[F], F]:
    """Defines an operator on the CPU. `shapes` takes the same arguments, and gives results without values."""

    def define(function: F) -> F:
        name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, uncompiled(function), "CPU")
        torch.library.register_fake(f"unpad::{name}", shapes, lib=_LIBRARY)
        return function

    return define


def differentiate(name: str, keep: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`keep` is given the context, the `inputs` and the `output`."""
    torch.library.register_autograd(f"unpad::{name}", backward, setup_context=keep, lib=_LIBRARY)


def unknown_size() -> Any:
    """In a kernel's `shapes`: a size that depends on values."""
    return torch.library.get_ctx().new_dynamic_size()


def is_recorded(x: object) -> bool:
    """Whether a call on `x` becomes an operator: under Dynamo, in an export, on fake tensors or on the meta device."""
    if not isinstance(x, Tensor) or _private.MISSING or is_transformed():
        return False
    if torch.compiler.is_dynamo_compiling():
        return x.is_cpu or x.is_meta or is_exporting()
    return not _private.is_jit_tracing() and (x.is_meta or is_exporting() or (x.is_cpu and is_traced()))


def needs_standard_operations(x: Tensor) -> bool:
    """In a composite operator: whether the engine is out of reach."""
    return not x.is_cpu or torch.onnx.is_in_onnx_export()
