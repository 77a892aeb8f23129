"""What one trace of a step collects: its operations, and the tensors and numbers that they read."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _private
from .._bridge import PLAIN_TYPES
from .batch import Batch

Node: TypeAlias = tuple[str, Any, tuple[int, ...], int]
"""An operation or a function by its name in a description, its argument, its operands, and its width."""
Derived: TypeAlias = Callable[[Batch, torch.dtype], Tensor]
"""Makes an input that PyTorch computes for all steps at once, as noise is. It is told the dtype of the arithmetic."""

EXACT_IN_FLOAT32 = 1 << 24
ARRAY_KINDS = ("parameters", "inputs", "given", "states")
"""The lists of a description that declare what a runner takes, in its order."""


def split_op(op: str | dict[str, Any]) -> tuple[str, Any]:
    """The name and the argument of an operation in a description."""
    return (op, None) if isinstance(op, str) else next(iter(op.items()))


class Unsupported(Exception):
    """The step does something that a program cannot. The text completes "its <operation> ..."."""


class Graph:
    """Two traces with equal `nodes` differ only in the tensors and numbers that are listed here."""

    def __init__(self, batch_size: int, device: torch.device, is_standalone: bool = False) -> None:
        self.batch_size = batch_size
        self.device = device
        self.is_standalone = is_standalone
        """The program is to run on any batch, with nothing but its parameters."""
        self.is_differentiated = torch.is_grad_enabled()
        self.is_wide = False
        """The arithmetic must be float64."""
        self.port_dtypes: set[torch.dtype] = set()
        self.product_dtypes: set[torch.dtype] = set()
        """Those in which PyTorch would compute the step's products."""
        self.nodes: list[Node] = []
        self.numbers: list[float] = []
        self.parameters: list[Tensor] = []
        self.given: list[Tensor] = []
        self.inputs: list[Tensor | Derived] = []
        self.untouched: dict[int, Tensor] = {}
        """The tensor of `xs` that a value is."""
        self.read: list[Tensor] = []
        """Closed-over tensors, as the step has them."""
        self.shares: set[int] | None = None
        """In the `backward` of an `autograd.Function`: the values that stand for their own sum over the batch."""
        self._indices: dict[int, int] = {}

    def add(self, op: str, argument: object, operands: tuple[int, ...], width: int) -> int:
        self.nodes.append((op, argument, operands, width))
        return len(self.nodes) - 1

    def number(self, value: float, width: int) -> int:
        self.numbers.append(float(value))
        return self.add("number", len(self.numbers) - 1, (), width)

    def leaf(self, op: str, index: int, width: int, requires_grad: bool) -> int:
        """A leaf that needs no gradient is detached, so that the tape keeps nothing for its sake."""
        node = self.add(op, index, (), width)
        return self.add("detach", None, (node,), width) if self.is_differentiated and not requires_grad else node

    def admit(self, tensor: Tensor) -> None:
        """Notes a closed-over tensor, if the engine can read it."""
        is_plain = type(tensor) in PLAIN_TYPES
        is_special = not is_plain and (_private.has_own_dispatch(tensor) or _private.has_own_functions(tensor))
        if is_special or tensor.layout is not torch.strided or tensor.is_quantized:
            raise Unsupported(f"reads a {type(tensor).__name__} that is not a plain array")
        if tensor.device != self.device and tensor.ndim:
            raise Unsupported(f"reads a tensor on {tensor.device}")
        self.read.append(tensor)

    def as_floats(self, tensor: Tensor) -> Tensor:
        """Programs compute in floats, which must hold every integer exactly."""
        if tensor.is_floating_point():
            return tensor
        if tensor.is_complex():
            raise Unsupported("is of complex numbers")
        floats = tensor.float()
        if tensor.element_size() < 4 or not tensor.numel() or (largest := floats.abs().max()) < EXACT_IN_FLOAT32:
            return floats
        if largest >= 2**53:
            raise Unsupported("has integers of more than 53 bits")
        self.is_wide = True
        return tensor.double()

    def parameter(self, tensor: Tensor) -> int:
        """The index of a vector or a matrix."""
        index = self._indices.get(id(tensor))
        if index is None:
            floats = self.as_floats(tensor)
            index = self._indices[id(floats)] = len(self.parameters)
            self.parameters.append(floats)
        return index

    def vector(self, tensor: Tensor) -> int:
        """A value that is `tensor`, flattened, for every token."""
        flat = tensor if tensor.ndim == 1 else tensor.reshape(-1).to(self.device)
        return self.leaf("vector", self.parameter(flat), flat.shape[0], flat.requires_grad)

    def for_each_sequence(self, rows: Tensor) -> int:
        """A value from `[batch, width]`, or from `[1, width]` for all."""
        if self.is_standalone:
            if not torch.equal(rows, rows[:1].expand_as(rows)):
                raise Unsupported("reads a tensor with a row for each sequence")
            return self.vector(rows[0])
        # One row for all is a given too. It is the same case at a batch of 1, and bits must not depend on the batch.
        rows = rows if rows.shape[0] == self.batch_size else rows.expand(self.batch_size, -1)
        self.given.append(self.as_floats(rows))
        return self.leaf("given", len(self.given) - 1, rows.shape[1], rows.requires_grad)

    def derived(self, make: Derived, width: int, requires_grad: bool = False) -> int:
        if self.is_standalone:
            raise Unsupported("is random or looks rows up, which needs PyTorch at every call")
        self.inputs.append(make)
        return self.leaf("input", len(self.inputs) - 1, width, requires_grad)
