"""`Embedding`."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from .._arrays import Array, integers
from . import _cuda
from ._bridge import (
    PUBLIC_MODULE,
    as_in_pytorch,
    check_floats,
    is_plain,
    is_served,
    profiled,
    uncompiled,
    view,
    writable_view,
)
from ._fallback import as_leaf


def _look_up(indices: Array, table: Array, max_norm: float | None = None, norm_type: float = 2.0) -> Tensor:
    output = np.empty((*indices.shape, table.shape[1]), table.dtype)
    is_rescaled, threads = max_norm is not None, torch.get_num_threads()
    profiled("embedding", _native.embedding, indices, table, None, max_norm, norm_type, is_rescaled, output, threads)
    return torch.from_numpy(output)


def _rows(indices: Array, weight: Tensor, max_norm: float | None, norm_type: float) -> Tensor:
    """The rows of `weight`, after rescaling them there."""
    weight = weight.detach()
    if weight.dtype is torch.bfloat16:
        # NumPy has no such type. Its bits are copied as another's, and its rows are rescaled in a table of their own.
        if max_norm is not None:
            distinct = np.unique(indices)
            rows = _rows(distinct, weight, None, norm_type).float().numpy()
            rescaled = _look_up(np.arange(len(rows)), rows, max_norm, norm_type)
            weight[torch.from_numpy(distinct)] = rescaled.bfloat16()
        return _look_up(indices, view(weight.view(torch.float16))).view(torch.bfloat16)
    if max_norm is None:
        return _look_up(indices, view(weight))
    if 0 in weight.stride() and weight.numel() > 1:
        raise RuntimeError("max_norm rescales the weight in place, but it has elements that share memory.")
    output = _look_up(indices, writable_view(weight), max_norm, norm_type)
    # So that a backward pass that saved the old rows fails, rather than using the new ones.
    torch.autograd.graph.increment_version(weight)
    return output


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, input: Tensor, rows: list[Tensor], *options: Any) -> Tensor:
        """`rows` holds the result, which is looked up beforehand, because that may write to `weight`."""
        ctx.save_for_backward(input)
        ctx.options = (weight.shape[0], *options)
        return rows[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # PyTorch's sum, which has the sparse form that its optimisers expect and can be differentiated again.
        return torch.ops.aten.embedding_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


def _forward(module: Any, input: Any) -> Any:
    if isinstance(input, PackedSequence):
        return PackedSequence(_forward(module, input.data), *input[1:])
    if (rows := _cuda.embedding(module, input)) is not None:
        return rows
    if module.max_norm is None or torch.compiler.is_dynamo_compiling() or not is_served(input):
        return as_leaf(module, input) if isinstance(input, fx.Proxy) else module._in_pytorch(input)
    return _on_engine(module, input)


@uncompiled
def _on_engine(module: Any, input: Tensor) -> Any:
    weight = module.weight
    if not (weight.is_cpu and is_plain(weight) and is_plain(input)) or input.is_nested:
        return module._in_pytorch(input)
    check_floats("the weight", weight)
    if input.dtype is not torch.int64 and input.dtype is not torch.int32:
        raise RuntimeError(f"the indices have dtype {input.dtype}, but must be int64 or int32.")
    if weight.ndim != 2:
        raise RuntimeError(f"the weight has shape {list(weight.shape)}, but must be 2-D.")
    padding_idx = -1 if module.padding_idx is None else range(weight.shape[0])[module.padding_idx]
    rows = _rows(integers("input", view(input)), weight, module.max_norm, module.norm_type)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return rows
    return _Lookup.apply(weight, input, [rows], padding_idx, module.scale_grad_by_freq, module.sparse)


class Embedding(nn.Embedding):
    """`torch.nn.Embedding`, with `max_norm` on unpad's engine. Given a `PackedSequence` of indices, it returns one."""

    __module__ = PUBLIC_MODULE
    _in_pytorch = as_in_pytorch(nn.Embedding.forward)

    def forward(self, input: Tensor) -> Tensor:
        """The rows at `input`, `[..., embedding_dim]`. With `max_norm`, each is first rescaled once, in the table."""
        if not torch.jit.is_scripting():  # noqa: SIM102 TorchScript only skips a block with this very test.
            # A lookup alone is as fast in PyTorch.
            if self.max_norm is not None or type(input) is not Tensor:
                return cast(Tensor, _forward(self, input))
        return self._in_pytorch(input)
