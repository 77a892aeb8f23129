"""When a tensor's memory may be used, and how."""

import threading
import warnings
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._arrays import Array
from . import _private

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")

PUBLIC_MODULE = "unpad.torch"
"""Where pickles find our classes."""
PLAIN_TYPES = (Tensor, nn.Parameter)
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
IN_A_STEP = "it is part of the step of a scan"
TRACING_A_STEP: set[int] = set()
"""The threads on which `scan` is calling a step with tensors that have no values."""


class ArgumentError(RuntimeError, ValueError):
    """PyTorch's callers expect the one, and unpad's the other."""


class AxesError(ArgumentError, IndexError):
    """An argument has too few or too many axes, which PyTorch finds out by indexing one."""


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` out of `function`."""
    return _private.disable_dynamo(function)


def as_in_pytorch(forward: F) -> F:
    """PyTorch's `forward` as a method `_in_pytorch`: TorchScript has no `super()`, and goes by a function's name."""
    return cast(F, FunctionType(forward.__code__, forward.__globals__, "_in_pytorch", forward.__defaults__))


def profiled(name: str, function: Callable[..., R], *arguments: object) -> R:
    """Calls `function`, which `torch.profiler` shows as `unpad::name`."""
    if not _private.is_profiling():
        return function(*arguments)
    with torch.profiler.record_function(f"unpad::{name}"):
        return function(*arguments)


@_private.assume_constant
def is_exporting() -> bool:
    """Dynamo calls this instead of tracing it: traced by PyTorch 2.11, it would be true under `torch.compile` too."""
    return torch.compiler.is_exporting()


@_private.assume_constant
def is_traced() -> bool:
    """Whether PyTorch is recording operations, which would miss the engine's."""
    return _private.is_jit_tracing() or torch.compiler.is_exporting() or _private.has_tracing_mode()


@_private.assume_constant
def is_vmapped() -> bool:
    """Whether `vmap` is under way, which PyTorch's recurrent kernels and its packing do not all take."""
    return _private.has_vmap()


@_private.assume_constant
def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _private.has_transform()


def mode_obstacle() -> str | None:
    """Why the engine takes no call at the moment, on any device. None if it does."""
    if _private.MISSING:
        reason = f"PyTorch {torch.__version__} lacks {_private.MISSING[0]}"
        warnings.warn(f"unpad leaves every call to PyTorch: {reason}.", stacklevel=1)
        return reason
    if TRACING_A_STEP and threading.get_ident() in TRACING_A_STEP:
        return IN_A_STEP
    if is_traced():
        return "the model is being traced or exported"
    if _private.has_transform():
        return "a torch.func transform or forward-mode differentiation is under way"
    return None


def obstacle(x: object) -> str | None:
    """Why the CPU's engine takes no call on `x`. None if it does."""
    if not isinstance(x, Tensor):
        return "the input is not a tensor"
    if not x.is_cpu:
        return "the input is not on the CPU"
    return None if _private.is_surely_eager() and not TRACING_A_STEP else mode_obstacle()


def is_served(x: object) -> bool:
    """Whether the engine takes a call on `x`, rather than PyTorch."""
    return obstacle(x) is None


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values. A subclass may have none, or may give operations another meaning."""
    return type(tensor) in PLAIN_TYPES and not tensor.is_neg()


def is_plain_gradient(gradient: Tensor | None) -> bool:
    """False for a batch of gradients, as in a vectorised Jacobian."""
    return gradient is None or not (is_transformed() or _private.is_batch_of_gradients(gradient))


def _plain_copy(tensor: object) -> Tensor:
    """For the native module, of what it cannot read in place."""
    if not isinstance(tensor, Tensor) or _private.has_own_dispatch(tensor) or tensor.layout is not torch.strided:
        raise BufferError(f"a {type(tensor).__name__} does not hold its values in memory as a plain tensor does")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BufferError("a tensor has no memory")
    return tensor.detach().as_subclass(Tensor).clone()


_private.connect(PLAIN_TYPES, _plain_copy)


class _Exported:
    """`Tensor.numpy` would forbid resizing the storage for good, and `Tensor.__dlpack__` takes several microseconds."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def view(tensor: Tensor) -> Array:
    """The memory of a CPU tensor, to read."""
    if not is_plain(tensor):
        return tensor.numpy(force=True)
    array = np.from_dlpack(_Exported(tensor))
    return array if array.flags.aligned else array.copy()


def writable_view(tensor: Tensor) -> Array:
    """The memory of a plain CPU tensor, to change. NumPy takes what DLPack gives it as read-only."""
    array = np.from_dlpack(_Exported(tensor))
    interface = array.__array_interface__ | {"data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def plain(value: Any) -> Any:
    """Lengths, indices or a mask, as NumPy can take them."""
    if isinstance(value, Tensor):
        return value if value.dtype is torch.bfloat16 else view(value.cpu())
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return list(map(plain, value))
    return value


def as_counts(lengths: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Lengths that are no tensor, on the CPU. In a trace, `as_tensor` would need the values that `tolist` gave."""
    make = torch.tensor if isinstance(lengths, (list, tuple)) else torch.as_tensor
    return make(lengths, dtype=dtype, device="cpu")


def padding(value: float, dtype: torch.dtype) -> Tensor:
    """`value` with no axes, on the CPU. PyTorch only refuses an overflow if it fills more than one element."""
    return torch.full([2], value, dtype=dtype, device="cpu")[0]


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is of type {type(model).__name__}, but must be a torch.nn.Module.")


def check_floats(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be float32, float64, float16 or bfloat16.")
