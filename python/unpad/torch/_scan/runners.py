"""What runs a program on each kind of device. A runner has no part in autograd."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ... import _native
from .._bridge import profiled


class Run(NamedTuple):
    program: _native.Program
    layout: _native.Layout
    reverse: bool
    is_wide: bool
    """The arithmetic and all results are float64, and otherwise float32."""
    rounds: bool = False
    """Products round their operands to bf16."""


class Runner(Protocol):
    """`tensors` are the program's parameters, inputs, given and initial states, of any float dtype and strides.

    An input has the layout's leading axes, or is `[tokens, width]` in packed order. The given and the states are
    `[batch, width]`. Results are new row-major tensors, with zeros for padding.
    """

    def takes(self, device: torch.device) -> bool:
        """Whether calls on `device` come here, rather than go to the loop."""

    def forward(self, run: Run, tensors: Sequence[Tensor], record: bool) -> list[Tensor]:
        """The final states, the outputs, and the tape if `record`."""

    def backward(
        self,
        run: Run,
        tensors: Sequence[Tensor],
        tape: Tensor,
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of the `tensors` that are `wanted`, from those of the final states and the outputs."""


class _Cpu:
    def takes(self, device: torch.device) -> bool:
        return True

    def forward(self, run: Run, tensors: Sequence[Tensor], record: bool) -> list[Tensor]:
        return profiled("scan", _native.scan_forward, run, tensors, record, torch.get_num_threads())

    def backward(
        self,
        run: Run,
        tensors: Sequence[Tensor],
        tape: Tensor,
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        threads = torch.get_num_threads()
        return profiled("scan_backward", _native.scan_backward, run, tensors, tape, incoming, wanted, threads)


RUNNERS: dict[str, Runner] = {"cpu": _Cpu()}
"""By the type of their device."""
