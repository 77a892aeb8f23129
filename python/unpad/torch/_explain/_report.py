"""Puts what was seen into words, on one screen."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from .._classes import is_ours
from .._convert import is_convertible
from .._frozen import is_frozen
from .._obstacles import foreign_kind, obstacle
from ._observer import Observer, Record
from ._signs import LOOP

_WIDTH = 100
_ROWS = 6
_NOTES = 4
_TIPS = 3
_PADDING = 0.1
"""The least share of padding that is worth a word."""
_LITTLE = 0.1
"""The share of the time below which there is little to gain."""


class Report:
    """What `explain` has seen so far. Print it."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __repr__(self) -> str:
        observer = self._observer
        listed = [record for record in observer.records.values() if record.is_listed]
        listed.sort(key=lambda record: -record.watch.seconds)
        if not any(record.calls for record in observer.records.values()):
            return "No module was called inside the block. Call the model itself: model.forward(x) is not seen."
        if not listed:
            return "There is no recurrent module, and no sign of a loop written by hand: nothing to gain here."
        seconds = max(observer.seconds, 1e-9)
        share = min(observer.listed.seconds / seconds, 1.0)
        summary = f"Recurrent code took {share:.0%} of {_duration(seconds)}."
        summary += f" At most, the program could get {_gain(share)}."
        if not all(record.is_recurrent for record in listed):
            summary += " That counts all that a module with a loop does, outside the loop too."
            if part := min(observer.recurrent.seconds / seconds, 1.0):
                summary += f" The recurrent modules alone took {part:.0%}, for at most {_gain(part)}."
        notes = self._grouped([(self._note(record), record) for record in listed], _NOTES)
        tips = self._grouped([(tip, record) for record in listed for tip in _tips(record)], _TIPS)
        if share < _LITTLE:
            summary += " Most of the time is elsewhere, so there is little to gain. torch.profiler shows where."
        tips = ["To try next:", *[f"- {tip}" for tip in tips]] if tips else ["Nothing else to try."]
        paragraphs = [textwrap.fill(text, _WIDTH, subsequent_indent="  ") for text in (summary, *notes, *tips)]
        return "\n".join([*self._table(listed, seconds), "", *paragraphs])

    def _table(self, listed: list[Record], seconds: float) -> Iterator[str]:
        rows = [("Module", "Class", "Calls", "Steps", "Time", "Ran on")]
        for record in listed[:_ROWS]:
            name, kind = self._observer.name(record.module), type(record.module).__name__
            share = min(record.watch.seconds / seconds, 1.0)
            name = name if len(name) <= 36 else f"...{name[-33:]}"
            rows.append((name, kind[:20], f"{record.calls:,}", f"{record.steps:,}", f"{share:.0%}", _ran_on(record)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = zip(row, "<<>>><", widths, strict=True)
            yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
        if rest := listed[_ROWS:]:
            yield f"and {len(rest)} more, of which none took over {rest[0].watch.seconds / seconds:.0%}"

    def _grouped(self, texts: list[tuple[str | None, Record]], most: int) -> list[str]:
        """Says each text once, after the names of its modules."""
        groups = defaultdict(list)
        for text, record in texts:
            if text:
                groups[text].append(self._observer.name(record.module))
        lines = []
        for text, names in list(groups.items())[:most]:
            others = f" and {len(names) - 2} more" if len(names) > 2 else ""
            lines.append(f"{', '.join(names[:2])}{others}: {text}.")
        return lines

    def _note(self, record: Record) -> str | None:
        """Why the engine did not run, where it did not."""
        module = record.module
        if record.loop and not record.is_recurrent:
            return f"looks like a loop written by hand: {record.loop}"
        if reason := next(filter(None, record.runs), None):
            return f"PyTorch ran, because {reason}"
        if not record.is_recurrent or record.runs:
            return None
        if is_ours(module):
            return "accelerated, but its own forward never reached the engine" if record.calls else None
        if id(module) not in self._observer.names:
            return "missed, because it is no submodule of the model. Keep it in an nn.ModuleList, or accelerate it too"
        reason = obstacle(module) if is_convertible(module) else foreign_kind(module)
        return f"missed, because {reason}" if reason else "not accelerated"


def _gain(share: float) -> str:
    """If that share of the time were saved."""
    return f"{1 / (1 - share):.1f} times as fast" if share < 0.99 else "over 100 times as fast"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _ran_on(record: Record) -> str:
    if not record.calls and not record.runs:
        return "no call seen"
    if not record.is_recurrent:
        return "a Python loop"
    on_engine, total = record.runs[None], record.runs.total()
    return "PyTorch" if not on_engine else "the engine" if on_engine == total else f"the engine, {on_engine} of {total}"


def _tips(record: Record) -> Iterator[str]:
    """The most rewarding first."""
    module, signs = record.module, record.signs
    if not record.calls:
        return
    if not record.is_recurrent:
        # A loop that is there to zero the state goes away with the tip for the module in it.
        if record.loop and not (record.looped and record.looped.signs["zeroed"]):
            yield "if a step needs the last one, write it as step(state, x) for unpad.torch.scan. If not, batch them"
        return
    if not is_ours(module):
        if not is_convertible(module) or obstacle(module):
            return
        yield "call unpad.torch.accelerate(model)"
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return
    is_layer = isinstance(module, nn.RNNBase)
    if signs["zeroed"]:
        way = "Pass whole sequences" if is_layer else "Give whole sequences to the layer of this cell"
        yield f"the state is zeroed by hand between steps. {way}, with reset= to mark where episodes start"
    elif record.steps == record.calls and signs["fed back"] >= LOOP - 1:
        way = "in one call" if is_layer else "with the layer of this cell, or with unpad.torch.scan"
        yield f"it makes one step a call. If the inputs are known beforehand, run the sequence {way}"
    if is_layer and signs["packed"]:
        yield "pass the padded tensor with lengths=, which saves packing and unpacking it"
    left, right = record.padding
    if left + right >= _PADDING:
        way = "mask=" if left >= _PADDING / 2 else "lengths="
        yield f"{left + right:.0%} of the steps look like padding. If they are, skip them with {way}"
    if signs["small"] > 1 and not is_frozen(module):
        yield "the calls are small and need no gradient. unpad.torch.freeze(model) keeps the weights packed for them"
