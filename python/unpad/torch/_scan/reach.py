"""Where the gradient of each result of a program can go. PyTorch's loop sends none anywhere else, not even zeros."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, compress
from operator import or_
from typing import Any

from .graph import ARRAY_KINDS, split_op
from .rows import COMPARISONS


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _differentiated_operands(op: str, argument: Any, operands: list[int]) -> list[int]:
    if op == "detach" or (op == "apply" and argument in COMPARISONS):
        return []
    return operands[2::2] if op == "custom" else operands[1:] if argument == "select" else operands


class Reach:
    """A set is an integer, with a bit for each of the program's arrays and then one for each of its nodes.

    The results are the final states, and then the outputs.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        *starts, count = accumulate((len(description[kind]) for kind in ARRAY_KINDS), initial=0)
        first = dict(zip(("vector", "input", "given", "state"), starts, strict=True))
        self._arrays = [1 << index for index in range(count)]
        of_nodes: list[int] = []
        of_formulas = 0
        for index, node in enumerate(description["nodes"]):
            op, argument = split_op(node["op"])
            found = _union(of_nodes[each] for each in _differentiated_operands(op, argument, node["operands"]))
            if op == "product":
                found |= self._arrays[argument["parameter"]]
            if op == "custom":
                of_formulas |= _union(of_nodes[each] for each in node["operands"][3::2])
            if op in first:
                found = self._arrays[first[op] + argument]
            elif found:
                found |= 1 << (count + index)
            of_nodes.append(found)

        states = self._arrays[first["state"] :]
        updates = [state | of_nodes[node] for state, node in zip(states, description["updates"], strict=True)]

        def through_time(found: int) -> int:
            while (more := found | _union(compress(updates, [found & state for state in states]))) != found:
                found = more
            return found

        self._results = [through_time(found) for found in (*updates, *(of_nodes[n] for n in description["results"]))]
        self._nodes = _union(self._results) >> count
        reached = _union(self._results) | through_time(of_formulas)
        self.arrays = [reached & array != 0 for array in self._arrays]
        """For each array: whether any result can give it a gradient, if only in a second derivative."""

    def arrays_from(self, results: Sequence[bool]) -> list[bool]:
        """For each array: whether one of these `results` can give it a gradient."""
        found = _union(compress(self._results, results))
        return [found & array != 0 for array in self._arrays]

    def results_of(self, arrays: Sequence[bool]) -> list[bool]:
        """For each result: whether it can give one of these `arrays` a gradient."""
        wanted = _union(compress(self._arrays, arrays))
        return [found & wanted != 0 for found in self._results]

    def leaves_nodes_idle(self, results: Sequence[bool]) -> bool:
        """Whether some nodes only get gradients from other `results` than these."""
        return _union(compress(self._results, results)) >> len(self._arrays) != self._nodes
