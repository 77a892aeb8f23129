"""The CUDA path, for calls that need no derivative."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._arrays import vector
from . import _layouts
from ._bridge import PLAIN_TYPES, ArgumentError, mode_obstacle, padding, plain, profiled
from ._call import Call
from ._steps import by_field

_DEVICE_TYPE = "cuda"
_LAYER_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_DTYPE_NAMES = {getattr(torch, name): name for name in _NAMES.split()}

_enabled = False


def set_cuda_enabled(enable: bool) -> None:
    """Let unpad's own kernels serve CUDA tensors that need no gradient, in the whole process.

    It is off by default, because they have only run under emulation.
    """
    global _enabled
    _enabled = bool(enable)


def _stream(device: torch.device) -> tuple[int, int]:
    return device.index, torch.cuda.current_stream(device).cuda_stream


def _gpu(device: torch.device) -> _native.Gpu:
    def allocate(shape: list[int], dtype: str) -> tuple[Tensor, int]:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        return tensor, tensor.data_ptr()

    return _native.Gpu(*_stream(device), allocate)


def serves(input: Any, *others: Any) -> bool:
    """Whether the call is eager, on plain tensors of which the first is on an NVIDIA GPU, and needs no derivative."""
    if not _enabled or torch.compiler.is_compiling() or type(input) not in PLAIN_TYPES:
        return False
    if input.device.type != _DEVICE_TYPE or torch.version.hip or torch.cuda.is_current_stream_capturing():
        return False
    if mode_obstacle():
        return False
    recording = torch.is_grad_enabled()
    return all(
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.dtype in _DTYPE_NAMES
        and not (recording and tensor.requires_grad)
        for tensor in (input, *others)
        if tensor is not None
    )


def _raw(name: str, tensor: Tensor | None, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """What the native module takes for a tensor, which is copied only if it is strided or not of `dtype`."""
    if tensor is None:
        return None
    if tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the call runs on {device}.")
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor, tensor.data_ptr(), _DTYPE_NAMES[tensor.dtype], tensor.shape


def takes(call: Call) -> bool:
    """Whether `layer` runs this call of a layer."""
    if not _enabled or call.dropout or call.reset is not None or call.mask is not None:
        return False
    return serves(call.x, *call.state, *call.weights) and call.x.dtype in _LAYER_TYPES


def layer(call: Call) -> list[Tensor]:
    device, (mode, _, directions) = call.x.device, call.structure
    cast = torch.get_autocast_dtype(_DEVICE_TYPE) if torch.is_autocast_enabled(_DEVICE_TYPE) else None
    weights = []
    for fields in by_field(call.structure, call.weights):
        raw = [_raw(name, fields.get(name), device, cast) for name in _FIELDS]
        weights.append((raw[:2], raw[2:]))
    h, c, *_ = [_raw("hx", part, device, torch.float32) for part in call.state] + [None, None]
    arguments = (mode, directions == 2, weights), _raw("the input", call.x, device, cast), _layouts.of_call(call)
    try:
        output, *last = profiled(mode.lower(), _gpu(device).rnn, *arguments, h and (h, c))
    except ValueError as error:
        raise ArgumentError(error) from None
    return [output, *[part.to(output.dtype) for part in last[: 1 + (mode == "LSTM")]]]


def rearranged(x: Tensor, source: _native.Layout, target: _native.Layout, padding_value: float) -> Tensor:
    filler = bytes(x.element_size())
    if padding_value != 0 or math.copysign(1, padding_value.real) < 0:
        filler = padding(padding_value, x.dtype)[None].view(torch.uint8).numpy().tobytes()
    output: Tensor = _gpu(x.device).rearrange(_raw("the input", x, x.device), source, target, filler)[0]
    return output


def reverse_sequence(input: Tensor, seq_lengths: Any, seq_axis: int, batch_axis: int) -> Tensor:
    x, lengths = _raw("the input", input, input.device), vector("seq_lengths", plain(seq_lengths))
    output: Tensor = _gpu(input.device).reverse_sequence(x, lengths, seq_axis, batch_axis)[0]
    return output


def embedding(module: nn.Embedding, input: Any) -> Any:
    """The `forward` of `Embedding`, or None. With no `max_norm`, PyTorch's lookup will do, and does not wait."""
    if not _enabled or module.max_norm is None or input is None or not serves(weight := module.weight, input):
        return None
    device = weight.device
    indices, table = _raw("the input", input.to(device), device), _raw("weight", weight, device)
    (output,) = _gpu(device).embedding(indices, table, module.padding_idx, module.max_norm, module.norm_type)
    if table[0] is weight:
        torch.autograd.graph.increment_version(weight)
    else:
        weight.detach().copy_(table[0])
    return output
