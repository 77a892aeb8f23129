"""The switch of the CUDA path, its hold on a device, and the operators that need no derivative."""

import math
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from .. import _native
from .._arrays import vector
from . import _private
from ._bridge import PLAIN_TYPES, ArgumentError, mode_obstacle, padding, plain, profiled

R = TypeVar("R")

FLOAT_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
"""The dtypes of a time loop, as the native module names them."""
_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_DTYPES = {getattr(torch, name) for name in _NAMES.split()}
_DEVICE_TYPE = "cuda"
_MOST_STREAMS = 256

_enabled = False


class CudaPaths(NamedTuple):
    """How often a time loop has taken each path. A direction of a layer counts once, and so does a backward pass."""

    block: int
    """In one launch, with the recurrent weights in one block of threads."""
    team: int
    """In one launch, with the recurrent weights in a team of blocks."""
    steps: int
    """Step by step."""
    refused: int
    """Those of `steps` that were meant for a team, whose cooperative launch the driver refused."""


def set_cuda_enabled(enable: bool) -> None:
    """Let unpad's own kernels serve CUDA tensors, in the whole process.

    It is off by default, because they have only run under emulation.
    """
    global _enabled
    _enabled = bool(enable)


def cuda_paths(device: torch.device | str | int = "cuda") -> CudaPaths:
    """How unpad's time loops have run on `device`, in the whole process."""
    device = torch.empty(0, device=device).device
    if device.type != _DEVICE_TYPE:
        raise ValueError(f"the device is {device}, but must be a CUDA device.")
    return CudaPaths(*_gpu(device).paths())


def _stream(device: torch.device) -> int:
    return _private.current_stream(device.index)


@lru_cache(_MOST_STREAMS)
def _gpu_on(device: torch.device, stream: int) -> _native.Gpu:
    return _native.Gpu(lambda dtype: torch.empty(0, dtype=getattr(torch, dtype), device=device), stream)


def _gpu(device: torch.device) -> _native.Gpu:
    return _gpu_on(device, _stream(device))


def is_enabled_on(device: torch.device) -> bool:
    """Whether the user has opted in, and `device` is an NVIDIA GPU whose stream is not capturing a graph."""
    if not _enabled or device.type != _DEVICE_TYPE or torch.version.hip:
        return False
    return not torch.cuda.is_current_stream_capturing()


def is_open_to(input: object) -> bool:
    """Whether a call on `input` is eager, and on such a device."""
    if not _enabled or torch.compiler.is_compiling() or not isinstance(input, Tensor):
        return False
    return is_enabled_on(input.device) and mode_obstacle() is None


def serves(input: object, *others: Tensor | None) -> bool:
    """Whether, beyond that, all are plain arrays that need no derivative."""
    if not is_open_to(input):
        return False
    is_recording = torch.is_grad_enabled()
    return all(
        isinstance(tensor, Tensor)
        and type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.dtype in _DTYPES
        and not (is_recording and tensor.requires_grad)
        for tensor in (input, *others)
        if tensor is not None
    )


def autocast_dtype() -> torch.dtype | None:
    """That of a layer's results, if autocast is on. PyTorch hands cuDNN float16, whichever dtype was asked for."""
    return torch.float16 if torch.is_autocast_enabled(_DEVICE_TYPE) else None


def run_loops(name: str, function: Callable[..., R], device: torch.device, *arguments: object) -> R:
    """Calls a native `function` that runs time loops. The profiler shows it as `unpad::name`."""
    gpu = _gpu(device)
    refused = gpu.paths()[-1]
    try:
        results = profiled(name, function, gpu, *arguments)
    except ValueError as error:
        raise ArgumentError(error) from None
    if gpu.paths()[-1] != refused:
        warnings.warn(f"{device} refused a cooperative launch, so unpad ran a time loop step by step.", stacklevel=1)
    return results


def rearranged(x: Tensor, source: _native.Layout, target: _native.Layout, padding_value: float) -> Tensor:
    filler = bytes(x.element_size())
    if padding_value != 0 or math.copysign(1, padding_value.real) < 0:
        filler = padding(padding_value, x.dtype)[None].view(torch.uint8).numpy().tobytes()
    output: Tensor = _native.cuda_rearrange(_gpu(x.device), x, source, target, filler)[0]
    return output


def reverse_sequence(input: Tensor, seq_lengths: Any, seq_axis: int, batch_axis: int) -> Tensor:
    lengths = vector("seq_lengths", plain(seq_lengths))
    output: Tensor = _native.cuda_reverse_sequence(_gpu(input.device), input, lengths, seq_axis, batch_axis)[0]
    return output


def embedding(module: nn.Embedding, input: Any) -> Tensor | None:
    """The `forward` of `Embedding`, or None. With no `max_norm`, PyTorch's lookup will do, and does not wait."""
    if not _enabled or module.max_norm is None or input is None or not serves(weight := module.weight, input):
        return None
    options = module.padding_idx, module.max_norm, module.norm_type
    output, table = _native.cuda_embedding(_gpu(weight.device), input.to(weight.device), weight, *options)
    if table is weight:
        torch.autograd.graph.increment_version(weight)
    else:
        weight.detach().copy_(table)
    return cast(Tensor, output)
