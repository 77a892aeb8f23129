"""One layer's time loop, as every back end sees it: a function of a mask and a list of operands."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from .. import _native
from .._arrays import Array, empty
from ._cells import Cell

Shape: TypeAlias = tuple[int, ...]

ABSENT: Shape = (0,)
"""The shape of an array that stands for none: a mask, a tape or a gradient."""


@dataclass(frozen=True)
class Loop:
    """Runs `cell` over `[batch, time, inputs]`, where a mask of `[batch, time]` is true.

    Its *results* are the outputs, `[batch, time, units]` and in the input's order, if it returns `sequences`, and then
    the final states.
    """

    cell: Cell
    sequences: bool
    reverse: bool
    repeats_output: bool
    """A masked step gives the last real step's output, and not zeros."""
    other_slopes: frozenset[str]

    @property
    def text(self) -> str:
        """All of it, as the native module reads it."""
        return _compiled(self)[0]

    def tape_shape(self, batch: int, time: int) -> Shape:
        """Room for every step, masked or not."""
        return (batch * time * _compiled(self)[1].tape_stride,)

    def result_shapes(self, batch: int, time: int) -> list[Shape]:
        states = self.cell.states.stop - self.cell.states.start
        return [*[(batch, time, self.cell.units)] * self.sequences, *[(batch, self.cell.units)] * states]

    def forward(self, mask: Array, operands: Sequence[Array], record: bool, threads: int | None) -> list[Array]:
        """The tape, which is absent unless it is to `record`, and the results."""
        batch, time, _ = operands[0].shape
        shapes = [self.tape_shape(batch, time) if record else ABSENT, *self.result_shapes(batch, time)]
        targets = [empty(shape, operands[0].dtype) for shape in shapes]
        _compiled(self)[1].run(False, mask, operands, targets, threads)
        return targets

    def backward(
        self,
        mask: Array,
        operands: Sequence[Array],
        tape: Array,
        gradients: Sequence[Array],
        wanted: Sequence[bool],
        threads: int | None,
    ) -> list[Array]:
        """From the `gradients` of the results, those of the operands. Any that is not `wanted` is absent."""
        if not tape.size:
            tape = self.forward(mask, operands, True, threads)[0]
        shapes = [operand.shape if is_wanted else ABSENT for operand, is_wanted in zip(operands, wanted, strict=True)]
        targets = [empty(shape, tape.dtype) for shape in shapes]
        _compiled(self)[1].run(True, mask, [*operands, tape, *gradients], targets, threads)
        return targets


NO_MASK = np.empty(ABSENT, np.bool_)


@cache
def _compiled(loop: Loop) -> tuple[str, _native.KerasLoop]:
    program = loop.cell.description(loop.sequences, loop.other_slopes)
    text = json.dumps({"program": program, "reverse": loop.reverse, "repeats_output": loop.repeats_output})
    return text, _native.KerasLoop(text)
