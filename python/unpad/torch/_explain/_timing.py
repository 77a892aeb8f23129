"""The time of a module's call, and later of its part of the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .. import _private


@dataclass
class Stopwatch:
    """Adds the time of calls up."""

    seconds: float = 0.0


class Span:
    """One call. It is counted by each stopwatch that it is added to."""

    def __init__(self, watch: Stopwatch, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self._watches: list[Stopwatch] = []
        self._since = 0.0
        self._pass = -1
        self.add_to(watch)

    def add_to(self, watch: Stopwatch) -> None:
        watch.seconds += self._seconds
        self._watches.append(watch)

    def follow_backward(self, outputs: Sequence[Tensor], first_node: int) -> None:
        """Autograd runs a call's nodes, which are numbered from `first_node`, one after another.

        So it is enough to watch those at which it enters them, and those from which it can leave.
        """
        seen = {node for output in outputs if (node := output.grad_fn) and _private.node_number(node) >= first_node}
        for node in seen:
            node.register_prehook(self._enter)
        end, waiting = _private.next_node_number(), list(seen)
        while waiting:
            node = waiting.pop()
            following = {each for each, _ in node.next_functions if each is not None}
            inside = {each for each in following if first_node <= _private.node_number(each) < end}
            if inside != following:
                node.register_hook(self._leave)
            waiting += inside - seen
            seen |= inside

    def _enter(self, *_: object) -> None:
        if self._pass != _private.backward_pass_id():
            self._since, self._pass = self._now(), _private.backward_pass_id()

    def _leave(self, *_: object) -> None:
        if self._pass == _private.backward_pass_id():
            seconds, self._since = self._now() - self._since, self._now()
            for watch in self._watches:
                watch.seconds += seconds
