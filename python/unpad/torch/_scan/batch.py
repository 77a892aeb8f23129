"""Which steps of a call are real, and where they lie in its tensors."""

from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._native import Layout
from .. import _layouts
from .._bridge import ArgumentError, is_traced, is_transformed


def beside(marks: Tensor, tensor: Tensor) -> Tensor:
    """`marks` with as many axes as `tensor`."""
    return marks.view(*marks.shape, *[1] * (tensor.ndim - marks.ndim))


class Batch:
    """The tensors of `xs`, checked against each other and against the lengths or the mask."""

    steps: int
    size: int

    def __init__(self, xs: dict[str, Any], like: Tensor | None, lengths: Any, mask: Any, batch_first: bool) -> None:
        """`like` is a part of the state, if there is one."""
        if lengths is not None and mask is not None:
            raise ArgumentError("both lengths and a mask are given, but one says all.")
        self.lengths, self.mask, self.batch_first = lengths, mask, bool(batch_first)
        self.packed = next((leaf for leaf in xs.values() if isinstance(leaf, PackedSequence)), None)
        self.tensors = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in xs.values()]
        self.device = next((each.device for each in (*self.tensors, like) if each is not None), torch.device("cpu"))
        if self.packed is None:
            self._open_padded(xs)
        else:
            self._open_packed(xs, self.packed)

    def _open_padded(self, xs: dict[str, Tensor]) -> None:
        for name, tensor in xs.items():
            if tensor.is_nested or tensor.ndim < 2:
                raise ArgumentError(f"{name} must be a padded tensor, with a time axis and a batch axis.")
        self.leading = self.tensors[0].shape[:2] if xs else self._leading_without_inputs()
        for name, tensor in xs.items():
            if tensor.shape[:2] != self.leading:
                first = f"{next(iter(xs))} has {list(self.tensors[0].shape)}"
                raise ArgumentError(
                    f"{name} has shape {list(tensor.shape)}, but {first}: the first two axes must agree."
                )
        self.steps, self.size = self.leading[::-1] if self.batch_first else self.leading
        # A trace and a transform may have no values to check.
        if not (is_traced() or is_transformed() or self.device.type == "meta"):
            self.layout  # noqa: B018
        for name, value, shape in (("lengths", self.lengths, (self.size,)), ("mask", self.mask, self.leading)):
            if isinstance(value, Tensor) and value.shape != shape:
                raise ArgumentError(f"{name} has shape {list(value.shape)}, but must have {list(shape)}.")

    def _leading_without_inputs(self) -> torch.Size:
        if self.mask is not None:
            return torch.as_tensor(self.mask).shape
        if self.lengths is None:
            raise ArgumentError("xs has no tensor, so lengths or a mask must say how many steps there are.")
        sizes = [max(0, int(max(self.lengths, default=0))), len(self.lengths)]
        return torch.Size(sizes[::-1] if self.batch_first else sizes)

    def _open_packed(self, xs: dict[str, Any], first: PackedSequence) -> None:
        if self.lengths is not None or self.mask is not None:
            raise ArgumentError("xs is packed, so it takes neither lengths nor a mask.")
        for name, leaf in xs.items():
            if not isinstance(leaf, PackedSequence) or not _are_packed_alike(leaf, first):
                raise ArgumentError(f"{name} is not packed as the other parts of xs are.")
        self.leading = first.data.shape[:1]
        self.steps = len(first.batch_sizes)
        self.size = int(first.batch_sizes[:1].sum()) if first.sorted_indices is None else len(first.sorted_indices)
        if not (is_traced() or is_transformed()):
            self.layout  # noqa: B018

    @cached_property
    def layout(self) -> Layout:
        if self.packed is not None:
            return _layouts.packed(self.packed)
        like = self.tensors[0] if self.tensors else torch.empty(self.leading, device="meta")
        return _layouts.padded(like, self.lengths, self.batch_first, self.mask)

    @property
    def tokens(self) -> int:
        return self.layout.tokens

    @cached_property
    def real(self) -> Tensor | None:
        """`[steps, size]`, or None if all are."""
        if self.mask is not None:
            mask = torch.as_tensor(self.mask, device=self.device).bool()
            return mask.T if self.batch_first else mask
        if self.packed is not None:
            return self._ranks(None) < self.packed.batch_sizes.to(self.device)[:, None]
        if self.lengths is None:
            return None
        return torch.arange(self.steps, device=self.device)[:, None] < torch.as_tensor(self.lengths, device=self.device)

    def _ranks(self, lengths: Tensor | None) -> Tensor:
        """Each sequence's place among the rows of a packed step."""
        order = None if self.packed is None else self.packed.sorted_indices
        if self.packed is None and lengths is not None:
            order = lengths.argsort(descending=True, stable=True)
        return torch.arange(self.size, device=self.device) if order is None else order.to(self.device).argsort()

    @cached_property
    def _packed_rows(self) -> Tensor:
        """`[steps, size]`: the row of each real step, once packed. That of another step is any row."""
        real = (
            torch.ones(self.steps, self.size, dtype=torch.bool, device=self.device) if self.real is None else self.real
        )
        lengths = real.sum(0)
        sizes = (torch.arange(self.steps, device=self.device)[:, None] < lengths).sum(1)
        return ((sizes.cumsum(0) - sizes)[real.cumsum(0) - 1] + self._ranks(lengths)) * real

    def from_packed(self, rows: Tensor) -> Tensor:
        """`[steps, size, ...]` from `[tokens, ...]`."""
        return rows[self._packed_rows] if len(rows) else rows.new_zeros(self.steps, self.size, *rows.shape[1:])

    def by_time(self, tensor: Tensor) -> Tensor:
        """`[steps, size, ...]` from the form of `xs`."""
        if self.packed is not None:
            return self.from_packed(tensor)
        return tensor.transpose(0, 1) if self.batch_first else tensor

    def from_time(self, tensor: Tensor) -> Tensor:
        """The reverse."""
        if self.packed is not None:
            return tensor[self.real][self._packed_rows[self.real].argsort()]
        return tensor.transpose(0, 1).contiguous() if self.batch_first else tensor

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor in the form of `xs`, with one axis for all of a token's elements."""
        count = len(self.leading)
        return tensor if tensor.ndim == count + 1 else tensor.reshape(*self.leading, tensor.shape[count:].numel())

    def cleared(self, tensor: Tensor) -> Tensor:
        """A tensor in the form of `xs`, with zeros for padding."""
        if self.packed is not None or self.real is None:
            return tensor
        return tensor.masked_fill(beside(~(self.real.T if self.batch_first else self.real), tensor), 0)

    def for_all_sequences(self, rows: Tensor) -> Tensor:
        """`[steps, width]` in the form of `xs`."""
        if self.packed is not None:
            return rows.repeat_interleave(self.packed.batch_sizes.to(self.device), 0)
        return rows.unsqueeze(0 if self.batch_first else 1).expand(*self.leading, -1)

    def keep(self) -> None:
        """Readies it for a backward pass, by when the caller may have changed the lengths or let `xs` go."""
        self.tensors = []
        self.lengths, self.mask = [
            each.clone() if isinstance(each, Tensor) else copy(each) for each in (self.lengths, self.mask)
        ]
        if self.packed is not None:
            self.packed = self.packed._replace(data=self.packed.batch_sizes)

    def wrapped(self, tensor: Tensor) -> Tensor | PackedSequence:
        """An output as the caller gets it."""
        return tensor if self.packed is None else self.packed._replace(data=tensor)


def _are_packed_alike(one: PackedSequence, other: PackedSequence) -> bool:
    def are_equal(a: Tensor | None, b: Tensor | None) -> bool:
        return a is b or (a is not None and b is not None and torch.equal(a, b))

    return len(one.data) == len(other.data) and all(map(are_equal, one[1:3], other[1:3]))
