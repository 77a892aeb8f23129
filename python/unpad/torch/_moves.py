"""Differentiable moves of elements of any dtype, from one layout to another."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._arrays import Array, vector
from .._elements import moved
from .._native import Layout
from . import _cuda
from ._bridge import is_plain_gradient, padding, plain, profiled, uncompiled, view

Move: TypeAlias = Callable[[Array, Array], Array]
"""Given an array and the padding, as an array of no axes, returns the moved array."""

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _words(tensor: Tensor) -> Array:
    return view(tensor.detach().resolve_conj().resolve_neg().view(_WORDS[tensor.element_size()]))


def _apply(x: Tensor, move: Move, padding_value: float = 0.0) -> Tensor:
    words = profiled("rearrange", move, _words(x), _words(padding(padding_value, x.dtype)))
    return torch.from_numpy(words).view(x.dtype)


def origins(shape: tuple[int, ...], move: Move) -> Tensor:
    """For each element that `move` gives, its flat index in an array of `shape`. Padding has -1."""
    return torch.from_numpy(move(np.arange(np.prod(shape, dtype=np.int64)).reshape(shape), np.array(-1)))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Move, inverse: Move | None, padding_value: float) -> Tensor:
        ctx.moves, ctx.shape = (move, inverse), x.shape
        return _apply(x, move, padding_value)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> Any:
        move, inverse = ctx.moves
        if inverse is not None and is_plain_gradient(gradient):
            return permuted(gradient, inverse, move), None, None, None
        # Position 0 collects the padding.
        positions = origins(ctx.shape, move).ravel() + 1
        sums = gradient.new_zeros(ctx.shape.numel() + 1).index_add(0, positions, gradient.reshape(-1))
        return sums[1:].view(ctx.shape), None, None, None


def permuted(x: Tensor, move: Move, inverse: Move | None, padding_value: float = 0.0) -> Tensor:
    """`x` after `move`, which uses no element twice. `inverse` moves a gradient back, if the engine can."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Move.apply(x, move, inverse, padding_value)  # type: ignore[no-any-return]
    return _apply(x, move, padding_value)


def between(source: Layout, target: Layout, left: bool = False) -> Move:
    def fill(words: Array, filler: Array, output: Array) -> None:
        _native.rearrange(words, source, target, filler, left, output, torch.get_num_threads())

    return lambda array, filler: moved(array, _native.rearranged_shape(array.shape, source, target), fill, filler)


def rearranged(x: Tensor, source: Layout, target: Layout, padding_value: float = 0.0, left: bool = False) -> Tensor:
    """The rows of `x`, in another layout of the same lengths."""
    if not left and _cuda.serves(x):
        return _cuda.rearranged(x, source, target, padding_value)
    return permuted(x, between(source, target, left), None if left else between(target, source), padding_value)


@uncompiled
def reversed_sequences(x: Tensor, seq_lengths: Any, seq_axis: int, batch_axis: int) -> Tensor:
    """`reverse_sequence` on the CPU."""
    # The copy is for the backward pass, by when the caller may have changed the lengths.
    lengths = vector("seq_lengths", plain(seq_lengths)).copy()

    def fill(words: Array, _padding: Array, output: Array) -> None:
        _native.reverse_sequence(words, lengths, seq_axis, batch_axis, output, torch.get_num_threads())

    def move(array: Array, padding: Array) -> Array:
        return moved(array, array.shape, fill, padding)

    return permuted(x, move, move)
