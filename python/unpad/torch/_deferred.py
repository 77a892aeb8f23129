"""The weight gradients of successive one-step calls, as one product.

A step of a few rows would write whole matrices of gradients, and autograd would add them up: more work than the rest
of the step. So such steps share one more node of the graph, which lies between them and their weights. Each leaves
its rows there, and the node, which autograd runs after all of them, takes the rows for one large batch of one step.

The node saves no tensor, and keeps the rows of each backward pass apart. It may therefore serve any number of graphs,
passes and threads, and each weight still gets its whole gradient at once.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from . import _engine, _private
from ._bridge import uncompiled
from ._engine import Run, Wanted

_LEAST_WEIGHTS = 1 << 16
"""In both matrices. Below that, a step's gradients cost less than setting its rows aside."""
_MOST_ROWS = 128
"""In one step. From there on, its own product outweighs the writing of its result."""
_ROWS_AT_ONCE = 512
"""More would hold memory, and be no faster."""

with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def pays(run: Run, x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the weight gradients of each layer of this run are better deferred."""
    weight_ih, weight_hh = weights[0], weights[1]
    if weight_ih.numel() + weight_hh.numel() < _LEAST_WEIGHTS or not weight_hh.requires_grad:
        return False
    layout, structure = run.layout, run.structure
    if layout is not None:
        is_projected = len(weights) // structure.layers % 2 == 1
        is_one_step = x.ndim == 3 and x.shape[0] * x.shape[1] == layout.tokens == layout.batch and layout.steps == 1
        if not is_one_step or is_projected or structure.directions == 2 or run.reset is not None:
            return False
    return 0 < x.shape[:-1].numel() <= min(_MOST_ROWS, weight_hh.shape[-1] // 2)


class _Step(NamedTuple):
    tape: Tensor
    rows: Tensor
    """`[batch, features + parts * width]`: the input, beside the gradients of the final state."""


class _Owed:
    """The steps whose gradients are still to be computed."""

    def __init__(self, run: Run, key: Hashable) -> None:
        self.run, self.key = run._replace(layout=None), key
        self.passes: dict[int, tuple[list[_Step], Sequence[Tensor], Sequence[bool]]] = {}
        """For each backward pass, its steps, their weights and which of those want a gradient."""

    def settle(self) -> Sequence[Tensor | None] | None:
        """The sum of the gradients that the current backward pass owes, if it owes any."""
        found = self.passes.pop(_private.backward_pass_id(), None)
        if found is None:
            return None
        steps, weights, wanted = found
        tape, rows = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*steps, strict=True))
        features, width = weights[0].shape[1], weights[1].shape[1]
        x, *incoming = rows.split_with_sizes([features, *[width] * ((rows.shape[1] - features) // width)], 1)
        return _engine.backward(self.run, tape, x, weights, incoming, Wanted(False, (), wanted))[1:]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owed: _Owed, *weights: Tensor) -> Tensor:
        """An empty tensor, by which a step depends on this node."""
        ctx.owed = owed
        ctx.set_materialize_grads(False)
        return _NOTHING.detach()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        # Autograd runs the oldest nodes last, so later steps get a new one, which runs soon after them.
        _OPEN.pop(ctx.owed.key, None)
        return None, *(ctx.owed.settle() or [None] * (len(ctx.needs_input_grad) - 1))


class Share:
    """What the steps of one set of weights have in common. Their nodes keep it alive."""

    def __init__(self, run: Run, key: Hashable, weights: Sequence[Tensor]) -> None:
        self._owed = _Owed(run, key)
        self.link: Tensor = _Sum.apply(self._owed, *weights)
        """To be an input of each step's node."""

    def backward(
        self,
        run: Run,
        tape: Tensor,
        x: Tensor,
        weights: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        wanted: Wanted,
    ) -> list[Tensor | None]:
        """As `_engine.backward`, but mostly without the weights' gradients, and at times with other steps' too."""
        this_pass = _private.backward_pass_id()
        if this_pass < 0:
            # The step's node is being called by hand, and nothing would run ours.
            return _engine.backward(run, tape, x, weights, incoming, wanted)
        if wanted.x or any(wanted.state):
            own = Wanted(wanted.x, wanted.state, [False] * len(weights))
            gradients = _engine.backward(run, tape, x, weights, incoming, own)
        else:
            gradients = [None] * (1 + len(wanted.state) + len(weights))
        if not _private.will_run(self.link.grad_fn):
            return gradients

        steps, *_ = self._owed.passes.setdefault(this_pass, ([], weights, wanted.weights))
        steps.append(_Step(tape, _rows(run, x, incoming, weights[1].shape[1])))
        if len(steps) * len(steps[-1].rows) >= _ROWS_AT_ONCE:
            gradients[-len(weights) :] = self._owed.settle() or ()
        return gradients


def _rows(run: Run, x: Tensor, incoming: Sequence[Tensor | None], width: int) -> Tensor:
    """A copy, since a hook may yet change these tensors in place."""
    if run.layout is not None:
        x, y, h, *c = [None if part is None else part.flatten(0, 1) for part in (x, *incoming)]  # type: ignore[assignment]
        # The output of one step is its final `h`.
        incoming = [y if h is None else h if y is None else y + h, *c]
    return torch.cat([x, *[x.new_zeros(len(x), width) if part is None else part for part in incoming]], 1)


_OPEN: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()


def share_of(run: Run, x: Tensor, weights: Sequence[Tensor]) -> Share:
    """The one that earlier steps of these weights have, unless a backward pass has been through it."""
    # Where each gradient goes. The share's node holds a leaf that needs one, so no other tensor gets its `id`.
    targets = [(w.grad_fn or id(w), w.output_nr, w.requires_grad, w.data_ptr(), w.shape) for w in weights]
    key = (run.structure, run.rounds, x.dtype, *targets)
    share = _OPEN.get(key)
    if share is None:
        share = _OPEN[key] = Share(run, key, weights)
    return share
