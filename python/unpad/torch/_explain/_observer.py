"""Follows the calls of modules, and keeps a record for each."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence

from .. import _dispatch, _private
from .._bridge import is_traced
from .._convert import is_recurrent
from ._signs import LOOP, Products, count_steps, has_values, is_partly_zeroed, padding_shares, tensors
from ._timing import Span, Stopwatch

_INSPECTED_CALLS = 256
"""How many of a module's calls have their values looked at."""
_SMALL_CALL = 64
"""The most tokens of a call that spends a good part of its time on reading the weights."""
_DESCRIBING = {"lengths", "mask"}


@dataclass
class Record:
    """What was seen of one module."""

    module: nn.Module
    is_recurrent: bool
    calls: int = 0
    steps: int = 0
    watch: Stopwatch = field(default_factory=Stopwatch)
    runs: Counter[str | None] = field(default_factory=Counter)
    """The calls that unpad saw, by why it left them to PyTorch. None stands for the engine."""
    loop: str | None = None
    """Why it looks like a loop written by hand."""
    looped: "Record | None" = None
    """The module that the loop calls, if it was found by that."""
    repeats: int = 0
    """The steps of that loop in the last call."""
    signs: Counter[str] = field(default_factory=Counter)
    """The calls that were "packed", "small" and without gradients, "fed back" their own state, or "zeroed" in part."""
    padding: tuple[float, float] = (0.0, 0.0)
    """The largest shares of an input that looked like padding, on the left and on the right."""
    last_outputs: list[Tensor] = field(default_factory=list)

    @property
    def is_listed(self) -> bool:
        return self.is_recurrent or self.loop is not None


@dataclass
class _Frame:
    """A call that is under way."""

    record: Record
    start: float
    first_node: int
    products: Products | None = None
    children: Counter[int] = field(default_factory=Counter)
    """The calls of each module that it has made, by `id`."""
    runs: dict[object, tuple[list[Tensor], int]] = field(default_factory=dict)
    """For each product in its code: the last matrices, held for their addresses, and how often one has recurred."""
    repeats: int = 0
    steps: int = 0
    """The most of any listed call inside it."""
    spans: list[Span] = field(default_factory=list)
    """The outermost listed calls inside it."""


class _Frames(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Frame] = []
        self.paused_at: float | None = None


def _may_loop(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "unpad.")) and not is_recurrent(module)


def _has_attention(module: nn.Module) -> bool:
    """PyTorch's attention leaves its fast path, whose results differ, while operations are watched."""
    return any(isinstance(each, nn.MultiheadAttention) for each in module.modules())


def _has_matrix(module: nn.Module) -> bool:
    return not isinstance(module, nn.Embedding) and any(weight.ndim >= 2 for weight in module.parameters())


class Observer:
    """Its hooks are those of the process, so that no module changes, and one that the model hides is seen too."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name or "the model" for name, module in model.named_modules()}
        self.records = {id(module): Record(module, is_recurrent(module)) for module in model.modules()}
        self.listed = Stopwatch()
        """The time in listed modules, of which one may be inside another."""
        self.recurrent = Stopwatch()
        """The part of that time in recurrent modules."""
        self._frames = _Frames()
        self._overhead = 0.0
        self._start = time.perf_counter()
        self._end: float | None = None

    def _now(self) -> float:
        """A clock that stands still while this object works."""
        return (self._frames.paused_at or time.perf_counter()) - self._overhead

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._frames.paused_at = start = time.perf_counter()
        try:
            yield
        finally:
            self._frames.paused_at = None
            self._overhead += time.perf_counter() - start

    def name(self, module: nn.Module) -> str:
        """Its path in the model, or else its class."""
        return self.names.get(id(module), f"a hidden {type(module).__name__}")

    @property
    def seconds(self) -> float:
        """The time of the block so far."""
        return (self._now() if self._end is None else self._end) - self._start

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            if _private.DYNAMO_BUILDER in sys.modules:
                # The calls in a compiled graph have no hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(register_module_forward_pre_hook(self._before))
            hook = stack.enter_context(register_module_forward_hook(self._after, with_kwargs=True, always_call=True))
            stack.callback(_private.forget_global_hook, hook.id)
            _dispatch.OBSERVERS.append(self._ran)
            stack.callback(self._finish)
            self._start = self._now()
            yield

    def _finish(self) -> None:
        self._end = self._now()
        _dispatch.OBSERVERS.remove(self._ran)
        # An interrupt ends calls without their hooks.
        while self._frames.stack:
            self._pop()
        for record in self.records.values():
            record.last_outputs = []

    def _ran(self, module: nn.Module, obstacle: str | None) -> None:
        """It counts for an adapted module around `module` too."""
        around = [frame.record for frame in self._frames.stack if frame.record.is_recurrent]
        for record in {id(each): each for each in (self._record(module), *around)}.values():
            record.runs[obstacle] += 1

    def _record(self, module: nn.Module) -> Record:
        if id(module) not in self.records:
            self.records[id(module)] = Record(module, is_recurrent(module))
        return self.records[id(module)]

    def _before(self, module: nn.Module, _arguments: object) -> None:
        if torch.compiler.is_compiling() or is_traced():
            return
        with self._pause():
            record, stack = self._record(module), self._frames.stack
            frame = _Frame(record, self._now(), _private.next_node_number())
            is_watched = any(outer.products for outer in stack)
            if record.calls == 0 and not is_watched and _may_loop(module) and not _has_attention(module):
                frame.products = Products(self._multiplied).__enter__()  # type: ignore[no-untyped-call]
            stack.append(frame)

    def _multiplied(self, code: FrameType, matrices: list[Tensor]) -> None:
        frame, place = self._frames.stack[-1], (code.f_code, code.f_lasti)
        if frame.record.calls > 0 or not _may_loop(frame.record.module):
            return
        last, count = frame.runs.get(place, ([], 0))
        is_repeat = {each.data_ptr() for each in last} & {each.data_ptr() for each in matrices}
        count = count + 1 if is_repeat else 1
        frame.runs[place] = matrices, count
        if count >= max(LOOP, frame.repeats + 1):
            frame.repeats = count
            line = f"{Path(code.f_code.co_filename).name}:{code.f_lineno}"
            frame.record.loop = f"it multiplies by one matrix {count} times in a call, at {line}"

    def _pop(self) -> _Frame:
        frame = self._frames.stack.pop()
        if frame.products:
            frame.products.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return frame

    def _after(self, module: nn.Module, arguments: Sequence[object], *results: object) -> None:
        """`results` are the keyword arguments and the output. If the call has raised, the first are missing."""
        if torch.compiler.is_compiling() or is_traced():
            return
        stack = self._frames.stack
        if not stack or stack[-1].record.module is not module:
            return
        with self._pause():
            frame = self._pop()
            record = frame.record
            options = results[0] if len(results) == 2 and isinstance(results[0], dict) else {}
            outputs = list(tensors(results[-1]))
            self._look_for_loop(frame)
            if record.is_recurrent or (not stack and _may_loop(module)):
                _inspect(record, [*arguments, *options.values()], options, outputs)
            record.calls += 1
            if record.is_listed:
                x = next(iter([*arguments, *options.values()]), None)
                frame.steps = max(frame.steps, frame.repeats, count_steps(module, x))
                record.steps += frame.steps
                span = Span(record.watch, self._now() - frame.start, self._now)
                span.follow_backward(outputs, frame.first_node)
                frame.spans = [span]
                if record.is_recurrent and not any(outer.record.is_recurrent for outer in stack):
                    span.add_to(self.recurrent)
            if stack:
                stack[-1].children[id(module)] += 1
                stack[-1].steps = max(stack[-1].steps, frame.steps)
                stack[-1].spans += frame.spans
            else:
                for span in frame.spans:
                    span.add_to(self.listed)

    def _look_for_loop(self, frame: _Frame) -> None:
        record = frame.record
        if not _may_loop(record.module):
            return
        for key, count in frame.children.most_common():
            child = self.records[key].module
            if count >= max(LOOP, frame.repeats + 1) and _has_matrix(child):
                frame.repeats, record.looped = count, self.records[key]
                record.loop = f"it calls {self.name(child)} {count} times in a call"
        # Its products are only watched once.
        frame.repeats = record.repeats = frame.repeats or record.repeats


def _inspect(record: Record, arguments: list[object], options: Mapping[str, object], outputs: list[Tensor]) -> None:
    """Notes the signs in one call."""
    module, x = record.module, next(iter(arguments), None)
    state, last = list(tensors(arguments[1:])), record.last_outputs
    record.last_outputs = outputs
    if any(given is returned for given in state for returned in last):
        record.signs["fed back"] += 1
        if not record.is_recurrent and record.signs["fed back"] >= LOOP - 1 and _has_matrix(module):
            record.loop = record.loop or "it is a cell, which is called again and again on its own result"
    if isinstance(x, PackedSequence):
        record.signs["packed"] += 1
        x = x.data
    if not (record.is_recurrent and has_values(x)) or record.calls >= _INSPECTED_CALLS:
        return
    if x.shape[:-1].numel() <= _SMALL_CALL and not any(output.requires_grad for output in outputs):
        record.signs["small"] += 1
    with torch.no_grad():
        if count_steps(module, x) == 1:
            pairs = [(given, returned) for given in state for returned in last[-2:]]
            record.signs["zeroed"] += any(all(map(has_values, pair)) and is_partly_zeroed(*pair) for pair in pairs)
        elif x.ndim == 3 and x.numel() and len(arguments) - len(options) < 3 and not options.keys() & _DESCRIBING:
            shares = padding_shares(x.transpose(0, 1) if module.batch_first else x)
            record.padding = max(record.padding, shares, key=sum)
