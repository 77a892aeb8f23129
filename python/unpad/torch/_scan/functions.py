"""What a step computes without gradients, and the `autograd.Function`s that give some of it gradients of their own.

No hook tells when a function is applied. But its `forward` runs with gradients off, and afterwards its outputs have its
node as their `grad_fn`, which leads to its inputs and can run its `backward`.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _private
from .columns import concatenated, picked
from .graph import Graph, Unsupported
from .proxies import Proxy, Slot
from .rows import MIXES, Operand, Row, aligned

Backward = Callable[[Any, Sequence[Row | None]], Sequence["Operand | None"]]
"""Traces the `backward` of a function's node, on the gradients of its outputs."""

_NOT_LINEAR = "is of closed-over tensors alone, and its backward is not linear in the gradient"
_LINEAR = {"add", "sub", "neg", "slice", "concat", "sum", "spread", "gather", "detach", "product"}


def _spread_shares(graph: Graph, shares: set[int], otherwise: str) -> set[int]:
    """Adds what is computed from `shares`. A sum over the batch or the steps can only be moved past what is linear."""
    fixed: set[int] = set()
    zeros: set[int] = set()
    for index, (op, function, operands, _) in enumerate(graph.nodes if shares else ()):
        if op == "number" and not graph.numbers[function]:
            zeros.add(index)
        if op in ("number", "vector") or (operands and fixed.issuperset(operands)):
            fixed.add(index)
        if shares.isdisjoint(operands):
            continue
        kinds = ["share" if operand in shares else "fixed" if operand in fixed else "other" for operand in operands]
        if op == "apply" and function == "mul":
            is_linear = sorted(kinds) == ["fixed", "share"]
        elif op == "apply" and function == "div":
            is_linear = kinds == ["share", "fixed"]
        elif op == "apply" and function == "select":
            is_linear = kinds[0] == "fixed" and all(each in shares or each in zeros for each in operands[1:])
        else:
            is_linear = set(kinds) == {"share"} and (function if op == "apply" else op) in _LINEAR
        if not is_linear:
            raise Unsupported(otherwise)
        shares.add(index)
    return shares


def applied_by_pytorch(graph: Graph, numbers: range, traced: Collection[Any]) -> list[Any]:
    """The nodes of the functions that the step applied, other than those `traced`, and that it reads results of.

    The nodes that autograd made during the step have these `numbers`.
    """
    seen, pending = set(), [tensor.grad_fn for tensor in graph.read]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in traced and _private.node_number(node) in numbers:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    applied: list[Any] = [node for node in seen if isinstance(node, BackwardCFunction)]
    for earlier, _ in (edge for node in applied for edge in node.next_functions):
        if earlier in traced or isinstance(getattr(earlier, "variable", None), Proxy):
            raise Unsupported("returns a tensor that it has not computed from its inputs")
    return applied


def check_linear(node: Any, scratch: Graph, backward: Backward) -> None:
    """PyTorch will run this node once, on the sum of all steps' gradients, where the loop runs it on each."""
    seeds = [
        Row(scratch, scratch.add("seed", None, (), prod(shape)), shape, None, dtype)
        for shape, dtype in _private.output_kinds(node)
    ]
    gradients = [gradient for gradient in backward(node, seeds) if gradient is not None]
    shares = _spread_shares(scratch, {seed.node for seed in seeds}, _NOT_LINEAR)
    if not all(isinstance(gradient, Row) and gradient.node in shares for gradient in gradients):
        raise Unsupported(_NOT_LINEAR)


class Functions:
    def __init__(self, graph: Graph, backward: Backward) -> None:
        self.graph = graph
        self.backward = backward
        self.outputs: dict[Any, dict[int, Slot]] = {}
        """For the node of each function that has been applied: its outputs that have gradients, by position."""

    def settle(self, made: Sequence[tuple[Tensor, Slot]]) -> None:
        """Gives their gradients to the tensors that have just been `made` without."""
        rows = [slot.read() for _, slot in made]
        applied: dict[Any, dict[int, Slot]] = {}
        for (tensor, slot), row in zip(made, rows, strict=True):
            # With gradients off, even a view is a value of its own to autograd.
            slot.row = slot.view = row.then("detach")
            with _private.without_overrides():
                if (node := tensor.grad_fn) is not None:
                    applied.setdefault(node, {})[tensor.output_nr] = slot
        for node, outputs in applied.items():
            self._attach(node, outputs)
            self.outputs[node] = outputs

    def _attach(self, node: Any, outputs: dict[int, Slot]) -> None:
        graph, slots = self.graph, list(outputs.values())
        width = sum(slot.row.width for slot in slots)
        value = concatenated(graph, tuple(slot.row.node for slot in slots), width)
        seed = graph.add("seed", len(graph.nodes), (), width)

        def parts(whole: int) -> list[Row]:
            starts = [sum(slot.row.width for slot in slots[:index]) for index in range(len(slots))]
            return [s.row.like(picked(graph, whole, ((at, s.row.width),))) for s, at in zip(slots, starts, strict=True)]

        # A second derivative finds the outputs that the formulas read by way of `value`.
        for slot, row in zip(slots, parts(value), strict=True):
            slot.row = row
        seeds = dict(zip(outputs, parts(seed), strict=True))
        graph.shares = set()
        gradients = self.backward(node, [seeds.get(index) for index in range(len(_private.output_kinds(node)))])
        shares, graph.shares = _spread_shares(graph, graph.shares, MIXES), None
        needed = [gradient for gradient, is_needed in zip(gradients, node.needs_input_grad, strict=False) if is_needed]
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        operands = [value, seed]
        for edge, gradient in zip(edges, needed, strict=True):
            if gradient is None:
                continue
            input = self._input(*edge)
            if isinstance(gradient, Row) and gradient.node in shares and isinstance(input, Row):
                raise Unsupported(MIXES)
            operands += self._pair(input, gradient)
        for slot, row in zip(slots, parts(graph.add("custom", None, tuple(operands), width)), strict=True):
            slot.row = row

    def _input(self, node: Any, position: int) -> Row | Tensor:
        """What an edge of autograd's graph leads to."""
        if node in self.outputs:
            return self.outputs[node][position].read()
        leaf: Tensor | None = getattr(node, "variable", None)
        if leaf is not None:
            return leaf.slot.read() if isinstance(leaf, Proxy) else leaf
        for tensor in self.graph.read:
            if tensor.grad_fn is node and tensor.output_nr == position:
                return tensor
        raise Unsupported("gives a gradient to a tensor that it does not read")

    def _pair(self, input: Row | Tensor, gradient: Operand) -> list[int]:
        """Autograd sums a gradient over the axes that its input is broadcast along."""
        if not isinstance(gradient, Row) and not isinstance(input, Row):
            raise Unsupported("gives a closed-over tensor a gradient that is the same at every step")
        rows = aligned(input, gradient)
        if rows[1].shape != tuple(gradient.shape):  # type: ignore[union-attr]
            raise Unsupported("returns a gradient whose shape does not fit")
        return [row.node for row in rows]
