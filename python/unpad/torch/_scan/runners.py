"""What runs a program on each kind of device. A runner has no part in autograd."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ... import _native
from .. import _cuda
from .._bridge import profiled
from .tracer import Trace, Untraceable


class Run(NamedTuple):
    program: _native.Program
    layout: _native.Layout
    reverse: bool
    is_wide: bool
    """The arithmetic and the states are float64, and otherwise float32."""
    rounds: bool = False
    """Products round their operands to bf16."""


class Runner(Protocol):
    """`tensors` are the program's parameters, inputs, given and initial states, of any float dtype and strides.

    An input has the layout's leading axes, or is `[tokens, width]` in packed order. The given and the states are
    `[batch, width]`. Results are new row-major tensors, with zeros for padding.
    """

    def fitted(self, trace: Trace) -> "Runner":
        """The runner for this step. Raises `Untraceable` if there is none."""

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
    def fitted(self, trace: Trace) -> Runner:
        return self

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


class _Cuda(NamedTuple):
    device: torch.device
    dtype: torch.dtype = torch.float32
    """That of the matrices, the inputs, the given and the outputs. Vectors and states are float32."""
    states: int = 0
    """How many there are."""

    def fitted(self, trace: Trace) -> Runner:
        graph = trace.graph
        if graph.is_wide:
            raise Untraceable("arithmetic", "needs float64, which the GPU's kernels do not compute in")
        matrices = [parameter for parameter in graph.parameters if parameter.ndim == 2]
        inputs = [each for each in graph.inputs if isinstance(each, Tensor)]
        dtypes = {each.dtype for each in (*matrices, *inputs, *graph.given)} | {row.dtype for row in trace.results}
        is_uniform = len(dtypes) == 1 and dtypes <= _cuda.FLOAT_NAMES.keys()
        return _Cuda(self.device, dtypes.pop() if is_uniform else torch.float32, len(trace.states))

    def _opened(self, run: Run, tensors: Sequence[Tensor]) -> tuple[object, list[Tensor], list[Tensor]]:
        """The native run, all that the program reads, and the states."""
        count = len(tensors) - self.states
        reads = [tensor.float() if tensor.ndim == 1 else tensor.to(self.dtype) for tensor in tensors[:count]]
        native = run.program, run.layout, run.reverse, _cuda.FLOAT_NAMES[self.dtype], None
        return native, reads, [state.float() for state in tensors[count:]]

    def forward(self, run: Run, tensors: Sequence[Tensor], record: bool) -> list[Tensor]:
        return _cuda.run_loops("scan", _native.cuda_forward, self.device, *self._opened(run, tensors), record)

    def backward(
        self,
        run: Run,
        tensors: Sequence[Tensor],
        tape: Tensor,
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        native, reads, _ = self._opened(run, tensors)
        from_results = incoming[: self.states], incoming[self.states :]
        arguments = native, reads, tape, from_results, wanted[: len(reads)]
        gradients = _cuda.run_loops("scan_backward", _native.cuda_backward, self.device, *arguments)
        return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


RUNNERS: dict[str, Runner] = {"cpu": _Cpu()}
"""Those that need no opting in, by the type of their device."""


def runner_on(device: torch.device) -> Runner | None:
    """None if calls on `device` go to the loop."""
    return _Cuda(device) if _cuda.is_enabled_on(device) else RUNNERS.get(device.type)
