"""Turns what users pass into arrays that the native module can read."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

F16, F32, F64, I64 = (np.dtype(t) for t in (np.float16, np.float32, np.float64, np.int64))
_RECYCLED_BYTES = range(1 << 18, 1 << 28)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """As `np.empty`. A large one reuses the pages of an earlier one: fresh pages cost as much as filling them."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, _native.recycled(size)) if size in _RECYCLED_BYTES else np.empty(shape, dtype)


def _of_tensor(name: str, tensor: Any) -> Array:
    try:
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
        return np.asarray(tensor)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"{name} is not a dense tensor of plain numbers: {error}") from None


def as_array(name: str, value: Any) -> Array:
    """`value` as an array of its own element type, with no copy where it is one. It may be a PyTorch tensor."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach"):
        return _of_tensor(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def float_type(value: Any, default: DType) -> DType:
    """The float type that `value` has of its own, in native byte order. Lists and integers have none."""
    if not hasattr(value, "dtype"):
        return default
    dtype = as_array("the input", value).dtype
    if dtype.kind == "f" and dtype.char in "efd":
        return dtype if dtype.isnative else dtype.newbyteorder()
    return dtype if dtype.name == "bfloat16" else default


def compute_type(dtype: DType) -> DType:
    """What arithmetic on `dtype` is done in."""
    return F64 if dtype == F64 else F32


def floats(name: str, value: Any, dtype: DType) -> Array:
    """`value` as an aligned array of `dtype`, with any strides."""
    array = as_array(name, value)
    if array.dtype == dtype and array.flags.aligned:
        return array
    if not np.can_cast(array.dtype, F64, "same_kind"):
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold real numbers.")
    with np.errstate(over="ignore", invalid="ignore"):  # padding may hold anything
        return array.astype(dtype)


def integers(name: str, value: Any) -> NDArray[np.int64]:
    """`value` as a row-major int64 array. Floats will do if they are whole."""
    array = as_array(name, value)
    if array.dtype == I64 and array.flags.carray:
        return array
    if array.dtype.kind == "i":
        return array.astype(I64, order="C")
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold integers of at most 64 bits.")
    with np.errstate(invalid="ignore"):
        whole = array.astype(I64, order="C")
    if not np.can_cast(array.dtype, I64) and (changed := np.argwhere(whole != array)).shape[0]:
        index = tuple(changed[0].tolist())
        kind = TypeError if array.dtype.kind == "f" else ValueError
        raise kind(f"{name}{list(index) or ''} is {array[index]}, but must be an integer that fits int64.")
    return whole


def vector(name: str, value: Any) -> NDArray[np.int64]:
    """As `integers`, with one axis."""
    array = as_array(name, value)
    if array.ndim != 1:
        way_out = " A state is passed as state=." if name == "lengths" and array.ndim > 2 else ""
        raise ValueError(f"{name} has shape {list(array.shape)}, but must have one axis.{way_out}")
    return integers(name, array)


def optional_vector(name: str, value: Any) -> NDArray[np.int64] | None:
    return None if value is None else vector(name, value)


def mask(name: str, value: Any) -> NDArray[np.bool_]:
    """Where `value` is not zero."""
    array = as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold booleans.")
    return (array.view(np.uint8) if array.dtype.kind == "b" else array).astype(np.bool_)
