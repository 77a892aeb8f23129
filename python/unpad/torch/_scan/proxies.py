"""The tensors that a step is traced with, and what writing to one does to its views."""

from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _private
from .columns import picked
from .graph import Unsupported
from .rows import Row
from .rules.shapes import with_columns

ESCAPED = (
    "this value of a step was kept outside it. unpad.torch.scan only calls a step to trace it, "
    "so a step must have no side effects: return the value as an output, or make it before the scan."
)
_MAY_SHARE = "follows a write to a tensor that may share its memory"


class Slot:
    """The present value of a tensor. If it has a `parent`, it shares memory with that, or may."""

    __slots__ = ("is_writable", "parent", "row", "scope", "version", "view")

    def __init__(self, row: Row, scope: object, parent: "Slot | None" = None) -> None:
        self.row = row
        self.scope = scope
        """Stands for the stretch of the step without gradients in which it was made. None outside one."""
        self.parent = parent
        self.view = row
        """The row as it was made, whose `picks` are the parent's columns if the sharing is certain."""
        self.version = 0 if parent is None else parent.writes()
        """How many writes to its memory the row has seen. After one that it cannot follow, it is -1."""
        self.is_writable = True

    def writes(self) -> int:
        return self.version if self.parent is None else self.parent.writes()

    def read(self) -> Row:
        if self.parent is not None and self.version != self.parent.writes():
            if self.view.picks is None:
                raise Unsupported(_MAY_SHARE)
            whole = self.parent.read()
            self.row = self.view.like(picked(whole.graph, whole.node, self.view.picks))
            self.version = self.parent.writes()
        if self.version < 0:
            raise Unsupported(_MAY_SHARE)
        return self.row

    def write(self, row: Row, scope: object) -> None:
        root = self
        while root.parent is not None:
            root = root.parent
        if not root.is_writable:
            raise Unsupported("writes to a state or an input")
        if scope is not None and root.scope is not scope:
            raise Unsupported("writes, without gradients, to a value that has them")
        if self.parent is not None and self.view.picks is not None:
            self.parent.write(with_columns(self.parent.read(), self.view, row), scope)
            return
        if self.parent is not None:
            # It goes on as a copy. Whether the original changed too only matters if that is read again.
            root.version, self.parent = -1, None
        self.row = row
        self.version += 1


class Proxy(Tensor):
    """A tensor with a shape and no values. It is a real one, so that `autograd.Function` takes it in its graph."""

    slot: Slot
    is_gradient = False

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(ESCAPED)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> "Proxy":  # type: ignore[override]
        # Autograd does this to the outputs that it saves.
        if function is not torch.ops.aten.detach.default:
            raise Unsupported(f"calls {function} from compiled code")
        return proxy(arguments[0].slot, False)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.slot.row.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.slot.row.ndim

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.slot.row.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.slot.row.graph.device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        """A function's `forward` asks this to know what to save. Elsewhere the answer may change from step to step."""
        if self.is_gradient:
            return False
        if _private.is_outside_function():
            return super().requires_grad
        return self.slot.row.graph.is_differentiated and self.dtype.is_floating_point

    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_meta = is_nested = is_sparse = is_quantized = False
    layout = torch.strided

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.slot.row.shape[dim]

    def dim(self) -> int:
        return self.slot.row.ndim

    def numel(self) -> int:
        return prod(self.slot.row.shape)

    ndimension, nelement = dim, numel

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return False

    def __len__(self) -> int:
        return self.slot.row.shape[0]


_NOTHING = torch.empty(0, dtype=torch.float32, device="meta")
_NO_GRADIENT = torch.empty(0, dtype=torch.bool, device="meta")


def proxy(slot: Slot, is_differentiated: bool) -> Proxy:
    is_float = slot.row.dtype.is_floating_point
    made: Proxy = Tensor._make_subclass(Proxy, _NOTHING if is_float else _NO_GRADIENT, is_differentiated and is_float)
    made.slot = slot
    return made


def gradient_proxy(slot: Slot) -> Proxy:
    """What the `backward` of an `autograd.Function` is given."""
    made = proxy(slot, False)
    made.is_gradient = True
    return made
