"""A call on the CPU's engine."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, bfloat16, is_grad_enabled, nn

from .. import _native
from .._arrays import mask
from . import _deferred, _engine, _layouts
from ._autograd import recorded
from ._bridge import plain
from ._call import Call
from ._engine import Run
from ._frozen import is_frozen, packed_weights
from ._moves import between, rearranged

HAS_AMX: bool = torch.cpu.get_capabilities().get("amx_bf16", False)
"""PyTorch multiplies in bf16 with it, and the engine only if it is asked to."""
_TILE_ROWS = 16
_LEAST_FOR_AMX = 1 << 22
"""Multiply-adds in the recurrent product of one step. Below that, PyTorch's other costs outweigh its products."""
_LEAST_FOR_FUSED = 1 << 26
"""The same, from which PyTorch's fused LSTM keeps AVX512-BF16 busier than the engine does."""
_LEAST_TO_STREAM = 1 << 22
"""Weights in both matrices. PyTorch's sums need no transposition, which from here on outweighs its other costs."""

_cell_run = cache(Run)
"""Making one takes a twentieth of a small call."""


def why_slower(module: nn.Module, call: Call) -> str | None:
    """Why PyTorch's kernels are the faster for a call in bf16. None if they are not, or if it has padding to skip."""
    if not call.is_cell:
        parts = call.lengths, call.mask, call.packed, call.offsets, call.reset
        if any(part is not None for part in parts):
            return None
    x, weight_ih, weight_hh = call.x, call.weights[0], call.weights[1]
    batch = x.shape[-2]
    if HAS_AMX and batch >= _TILE_ROWS and batch * weight_hh.numel() >= _LEAST_FOR_AMX:
        is_outrun = _engine.rounds(x, call.state, call.weights) and _native.bf16_level() != "amx"
        return "it multiplies large bf16 matrices faster on this CPU, with AMX" if is_outrun else None
    is_one_step = batch == 1 and (call.is_cell or x.shape[0] == 1)
    if is_one_step and weight_ih.numel() + weight_hh.numel() >= _LEAST_TO_STREAM:
        reason = "it reads very large bf16 weights faster for one step of one sequence"
    elif batch * weight_hh.numel() >= _LEAST_FOR_FUSED and _is_fused(module):
        reason = "its bf16 LSTM is faster on so large a batch without padding"
    else:
        return None
    is_plain = x.dtype is weight_hh.dtype is bfloat16 and not is_frozen(module)
    trains = is_grad_enabled() and weight_hh.requires_grad
    return reason if is_plain and not trains else None


def _is_fused(module: nn.Module) -> bool:
    """Whether PyTorch has one kernel for `module`, on the engine's own bf16 instruction."""
    return isinstance(module, nn.LSTM) and not module.proj_size and _native.bf16_level() == "avx512-bf16"


def run(module: nn.Module, call: Call) -> list[Tensor]:
    structure, weights, x, state = call[:4]
    rounds = _engine.rounds(x, state, weights)
    if call.is_cell:
        return _run(_cell_run(structure, None, None, rounds), x, state, weights, module)
    layout = _layouts.of_call(call)
    reset = None if call.reset is None else mask("reset", plain(call.reset))
    if not call.dropout:
        return _run(Run(structure, layout, reset, rounds), x, state, weights, module)
    if call.lengths is None and call.mask is None:
        return _by_layer(Run(structure, layout, reset, rounds), x, state, weights, call.dropout)

    # Neither masks nor activations are to be made of the padding.
    packed = _native.packed_layout(layout, False)[0]
    reset = None if reset is None else between(layout, packed)(reset, np.array(False))
    x = rearranged(x, layout, packed)
    y, *state = _by_layer(Run(structure, packed, reset, rounds), x, state, weights, call.dropout)
    return [rearranged(y, packed, layout), *state]


def _run(run: Run, x: Tensor, state: list[Tensor], weights: list[Tensor], module: nn.Module | None) -> list[Tensor]:
    """`module` is the one whose weights these are, if they are all of them."""
    if is_grad_enabled():
        for tensor in (*weights, x, *state):
            if tensor.requires_grad:
                defers = _deferred.pays(run, x, weights)
                if defers and run.structure.layers > 1:
                    return _by_layer(run, x, state, weights, 0.0)
                return recorded(run, x, state, weights, defers)
    frozen = None if module is None else packed_weights(module, run, weights)
    return _engine.forward(run, x, state, weights, frozen)


def _by_layer(run: Run, x: Tensor, state: list[Tensor], weights: list[Tensor], dropout: float) -> list[Tensor]:
    """One layer at a time. Dropout is PyTorch's, so that a seed gives the masks that it gives there."""
    _, layers, directions = run.structure
    each = len(weights) // layers
    run = run._replace(structure=run.structure._replace(layers=1))
    states = [part.split_with_sizes([directions] * layers) for part in state]
    finals = []
    for layer in range(layers):
        x = nn.functional.dropout(x, dropout) if layer and dropout else x
        x, *final = _run(run, x, [parts[layer] for parts in states], weights[layer * each : (layer + 1) * each], None)
        finals.append(final)
    return [x, *map(torch.cat, zip(*finals, strict=True))]
