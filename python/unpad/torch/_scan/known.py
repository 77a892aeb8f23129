"""Tensors of a step that depend on neither the state nor the input. PyTorch computes them, once for all steps."""

from collections.abc import Callable
from typing import Any

from numpy.lib.stride_tricks import as_strided
from torch import Size, Tensor

from .columns import Indices, Shape
from .graph import Graph, Unsupported
from .proxies import Slot
from .rows import MIXES, lifted, likely_axis

_RANDOM = {"randint", "randint_like", "randperm", "multinomial", "poisson", "binomial", "random_", "geometric_"}
_HOOKS = {"register_hook", "retain_grad"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WRITING = {"__set__", "__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__"}


def _memory(tensor: object) -> int | None:
    is_array = isinstance(tensor, Tensor) and tensor.numel() and not tensor.is_sparse
    return tensor.untyped_storage().data_ptr() if is_array else None  # type: ignore[attr-defined]


def _strided(array: Indices, offset: int, shape: Shape, strides: Shape) -> Indices:
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= array.size:
        raise Unsupported(MIXES)
    return as_strided(array.ravel()[offset:], shape, [stride * array.itemsize for stride in strides])


class Known:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls: list[tuple[tuple[Any, ...], object]] = []
        """The arguments and the result of each."""
        self.taken_over: dict[int | None, tuple[Tensor, Slot]] = {}
        """By their memory: those that the step made and then wrote values of its own to."""

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _RANDOM or options.get("generator") is not None:
            raise Unsupported("draws random numbers in a way that has no fused form")
        if name in _HOOKS:
            raise Unsupported("would see the sum of all steps' gradients, and not each")
        if (name[-1:] == "_" and name[:2] != "__") or name in _WRITING or options.get("inplace"):
            self._check_write(arguments[0] if arguments else next(iter(options.values())))
        if options.get("out") is not None:
            self._check_write(options["out"])
        result = function(*arguments, **options)
        if name in _UNINITIALISED or (name == "new" and all(isinstance(size, int | Size) for size in arguments[1:])):
            # Two traces of one step must agree.
            result.detach().zero_()
        self.calls.append((arguments, result))
        return result

    def _made(self, tensor: Tensor) -> Tensor:
        """The tensor with the same memory that the step made."""
        memory = _memory(tensor)
        for arguments, result in self.calls:
            if memory in map(_memory, arguments):
                break
            if isinstance(result, Tensor) and _memory(result) == memory:
                return result
        raise Unsupported("writes to a tensor that the step did not make")

    def _check_write(self, tensor: Tensor) -> None:
        if _memory(self._made(tensor)) in map(_memory, self.graph.read):
            raise Unsupported("writes to a tensor that the step has read")

    def take_over(self, tensor: Tensor, scope: object) -> tuple[Tensor, Slot]:
        """From here on the memory of `tensor` is a value of the step."""
        whole = self._made(tensor)
        if not whole.is_contiguous() or whole.storage_offset():
            raise Unsupported("writes to a tensor that is not contiguous")
        slot = Slot(lifted(self.graph, whole, likely_axis(self.graph, whole.shape)), scope)
        self.taken_over[_memory(whole)] = whole, slot
        return whole, slot

    def slot(self, tensor: Tensor) -> Slot | None:
        """That of a tensor whose memory has been taken over."""
        whole, slot = self.taken_over.get(_memory(tensor), (None, None))
        if slot is None or tensor is whole:
            return slot
        row, own, axis = slot.read(), list(tensor.shape), None
        if tensor._base is not whole or tensor.dtype is not row.dtype:
            raise Unsupported("follows a write to a tensor that shares its memory")
        if row.axis is not None:
            axes = list(zip(own, tensor.stride(), strict=True))
            if row.axis != 0 or (self.graph.batch_size, row.width) not in axes:
                raise Unsupported(MIXES)
            axis = axes.index((self.graph.batch_size, row.width))
            own[axis] = 1
        return Slot(row.moved(axis, _strided, tensor.storage_offset(), tuple(own), tensor.stride()), slot.scope, slot)
