"""Calls a step once, on tensors without values, and records what it does as a graph."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from .._bridge import TRACING_A_STEP, uncompiled
from .columns import Shape
from .functions import Functions, applied_by_pytorch, check_linear
from .generators import generator_states
from .graph import Graph, Unsupported
from .known import Known
from .proxies import ESCAPED, Proxy, Slot, gradient_proxy, proxy
from .rows import MIXES, Operand, Row, assigned, lifted
from .rules import RULES, Rule
from .step import FlatStep

_BRANCHES = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_MOST_TRACES = 6


class Trace(NamedTuple):
    graph: Graph
    states: list[Tensor]
    """The initial ones, as `[batch, width]` of floats."""
    updates: list[Row]
    results: list[Row]


class Untraceable(Exception):
    """The `operation` of a step has no fused form. The cause has the traceback."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(f"its {operation} {reason}")


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


class _Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.known = Known(graph)
        self.functions = Functions(graph, self.trace_backward)
        self.without_gradients: list[tuple[Tensor, Slot]] = []
        """What has been made since gradients were turned off."""
        self.backward_scope: object = None
        self.failure: Untraceable | None = None
        """It is kept in case the step catches it."""

    @uncompiled  # The step may call what `torch.compile` has wrapped.
    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), options: dict[str, Any] | None = None
    ) -> Any:
        try:
            rule, options = RULES.get(function), options or {}
            # Functions that make a tensor from any data do not list its type.
            is_traced = Proxy in types or (rule is not None and rule.draws) or Proxy in map(type, arguments)
            if not is_traced and self.known.taken_over:
                is_traced = self._has_taken_over([*arguments, *options.values()]) and not _only_describes(function)
            if not is_traced:
                return self.known.call(function, arguments, options)
            if rule is None:
                is_branch = _name(function) in _BRANCHES
                raise Unsupported("branches on a value, or reads one" if is_branch else "has no fused form")
            return self._follow(rule, arguments, options)
        except Untraceable:
            raise
        except Exception as error:
            reason = (
                str(error) if isinstance(error, Unsupported) else f"has no fused form with these arguments ({error})"
            )
            self.failure = self.failure or Untraceable(f"`{_name(function)}`", reason)
            raise self.failure from error

    def _has_taken_over(self, values: Sequence[Any]) -> bool:
        return any(
            self._has_taken_over(value) if type(value) in (list, tuple) else self._slot(value) is not None
            for value in values
        )

    def _scope(self) -> object:
        """None where gradients are on, which also settles what was made while they were off."""
        if self.backward_scope is not None or not self.graph.is_differentiated:
            return self.backward_scope
        if not (torch.is_grad_enabled() and _private.is_outside_function()):
            return self.without_gradients
        if self.without_gradients:
            self.settle()
        return None

    def settle(self) -> None:
        made, self.without_gradients = self.without_gradients, []
        try:
            self.functions.settle(made)
        except Unsupported as error:
            self.failure = self.failure or Untraceable("`autograd.Function`", str(error))
            raise self.failure from error

    def trace_backward(self, node: Any, gradients: Sequence[Row | None]) -> list["Operand | None"]:
        self.backward_scope = scope = object()
        try:
            # Gradients are on, since a second derivative needs those of what it makes of closed-over tensors.
            with torch.enable_grad(), self:
                returned = node.apply(*[None if row is None else gradient_proxy(Slot(row, scope)) for row in gradients])
        finally:
            self.backward_scope = None
        return self.rows(list(returned) if isinstance(returned, tuple | list) else [returned])

    def _slot(self, value: object) -> Slot | None:
        if type(value) is Proxy:
            return value.slot
        slot = self.known.slot(value) if self.known.taken_over and isinstance(value, Tensor) else None
        if (
            slot is not None
            and slot.scope is None
            and self.graph.is_differentiated
            and not _private.is_outside_function()
        ):
            raise Unsupported("is in an autograd.Function, and reads a tensor that the step filled in place")
        return slot

    def rows(self, values: Sequence[Any]) -> list[Any]:
        """`values`, with a `Row` for each value of the step."""
        rows = []
        for value in values:
            kind = type(value)
            if kind is Proxy:
                value = value.slot.read()
                if value.graph is not self.graph:
                    raise RuntimeError(ESCAPED)
            elif kind is list or kind is tuple:
                value = kind(self.rows(value))
            elif self.known.taken_over and (slot := self._slot(value)):
                value = slot.read()
            rows.append(value)
        return rows

    def _follow(self, rule: Rule, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        scope = self._scope()
        first: Any = arguments[0] if arguments else options.get("input")
        is_in_place = rule.is_in_place
        if options:
            is_in_place = options.get("inplace") or is_in_place
            names = [_NUMPY_NAMES.get(name, name) for name in options]
            options = dict(zip(names, self.rows(list(options.values())), strict=True))
            options.pop("inplace", None)
            if options.pop("requires_grad", False):
                raise Unsupported("makes a tensor that collects a gradient of its own")
            if options.get("out") is not None:
                raise Unsupported("has the argument out")
        if is_in_place and self._slot(first) is None:
            made = self.known.take_over(first, scope)
            if scope is self.without_gradients:
                self.without_gradients.append(made)
        rows = self.rows(arguments)
        result = rule.compute(self.graph, *rows, **options) if rule.draws else rule.compute(*rows, **options)

        if rule.viewed is not None:
            pairs = zip(result if type(result) is tuple else [result], rule.viewed(*arguments), strict=True)
            views = [self._proxy(Slot(row.like(row.node), scope, self._slot(of)), scope) for row, of in pairs]
            return tuple(views) if type(result) is tuple else views[0]
        slot = self._slot(first) if is_in_place or rule.shares else None
        if slot is not None and is_in_place:
            slot.write(assigned(result, slot.read()), scope)
            return first if type(first) is Proxy else self._proxy(slot, scope)
        if slot is not None and result is slot.row:
            return first
        if type(result) is Row:
            # Dropout shares memory only where it does nothing, and a conversion only where it is none.
            shares = slot is not None and not rule.draws and result.dtype is slot.row.dtype
            return self._proxy(Slot(result, scope, slot if shares else None), scope)
        if isinstance(result, tuple):
            return type(result)([self._proxy(Slot(row, scope, slot), scope) for row in result])
        self.known.calls.append((tuple(rows), result))
        return result

    def _proxy(self, slot: Slot, scope: object) -> Proxy:
        graph = self.graph
        if slot.row.dtype is torch.float64:
            graph.is_wide = True
        made = proxy(slot, graph.is_differentiated)
        if scope is self.without_gradients:
            self.without_gradients.append((made, slot))
        return made

    def port(self, node: int, shape: Shape, dtype: torch.dtype) -> Proxy:
        self.graph.port_dtypes.add(dtype)
        slot = Slot(Row(self.graph, node, (1, *shape), 0 if self.graph.batch_size > 1 else None, dtype), None)
        slot.is_writable = False
        return self._proxy(slot, None)

    def result(self, name: str, tensor: Tensor) -> Row:
        """A state or an output."""
        graph, row = self.graph, self.rows([tensor])[0]
        if row.shape[:1] != (graph.batch_size,):
            raise Untraceable(name, "does not have a row for each sequence")
        if isinstance(row, Tensor):
            row = lifted(graph, row, 0)
        if row.axis != 0 and graph.batch_size > 1:
            raise Untraceable(name, MIXES)
        return row  # type: ignore[no-any-return]


def _only_describes(function: Any) -> bool:
    return _name(function) in ("shape", "size", "dim", "ndim", "dtype", "device", "numel", "__len__")


def _detached(tensor: Tensor) -> Tensor:
    with _private.without_overrides():
        return tensor.detach()


def _without_saved_tensor_hooks() -> AbstractContextManager[None]:
    """A checkpoint would start again when a traced `backward` reads what it saved, and hooks expect values."""
    if not _private.has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_detached, lambda tensor: tensor)


def _check_other_functions(graph: Graph, numbers: range, traced: Collection[Any]) -> None:
    """An `autograd.Function` whose results are no values of the step is left to PyTorch, if that changes nothing."""
    try:
        for node in applied_by_pytorch(graph, numbers, traced):
            # In a batch of one, a closed-over matrix would count as the sequence's own.
            scratch = _Tracer(Graph(2, graph.device))
            del scratch.functions
            with _without_saved_tensor_hooks():
                check_linear(node, scratch.graph, scratch.trace_backward)
    except Unsupported as error:
        raise Untraceable("`autograd.Function`", str(error)) from error


def _trace(step: FlatStep, inputs: Sequence[Tensor], leading: int, graph: Graph) -> Trace:
    tracer, states, xs, floats = _Tracer(graph), [], [], []
    for index, tensor in enumerate(step.states.values()):
        shape = tensor.shape[1:]
        graph.admit(tensor)
        floats.append(graph.as_floats(tensor if len(shape) == 1 else tensor.reshape(len(tensor), shape.numel())))
        states.append(tracer.port(graph.add("state", index, (), shape.numel()), shape, tensor.dtype))
    for index, tensor in enumerate(inputs):
        shape = tensor.shape[leading:]
        graph.admit(tensor)
        graph.inputs.append(graph.as_floats(tensor))
        node = graph.leaf("input", index, shape.numel(), tensor.requires_grad or not shape.numel())
        graph.untouched[node] = tensor
        xs.append(tracer.port(node, shape, tensor.dtype))

    thread, first_number = threading.get_ident(), _private.next_node_number()
    TRACING_A_STEP.add(thread)
    try:
        with _without_saved_tensor_hooks():
            with tracer:
                updates, results = step(states, xs)
            tracer.settle()
    finally:
        TRACING_A_STEP.discard(thread)
        # The tracer is in cycles, which must not keep the step's tensors until they are collected.
        failure, tracer.failure, traced = tracer.failure, None, tracer.functions.outputs
        del tracer.functions
    if failure is not None:
        raise failure
    new = [tracer.result(name, tensor) for name, tensor in zip(step.states, updates, strict=True)]
    for (name, old), row in zip(step.states.items(), new, strict=True):
        if row.dtype is not old.dtype and torch.promote_types(row.dtype, old.dtype) is not old.dtype:
            raise Untraceable(name, f"changes from {old.dtype} to {row.dtype}")
    outputs = list(map(tracer.result, step.outputs or (), results))
    if graph.is_differentiated and (numbers := range(first_number, _private.next_node_number())):
        _check_other_functions(graph, numbers, traced)
    return Trace(graph, floats, new, outputs)


def trace(step: FlatStep, inputs: Sequence[Tensor], leading: int, new_graph: Callable[[], Graph]) -> Trace:
    """The `inputs` have `leading` axes before those of a token. Raises `Untraceable`, or whatever the step does."""
    # Another thread may draw meanwhile, but hardly every time. Normal numbers are drawn in pairs, at every other call.
    is_suspect = False
    for _ in range(_MOST_TRACES):
        graph = new_graph()
        before = generator_states(graph.device)
        step.forget()
        try:
            traced = _trace(step, inputs, leading, graph)
        except Unsupported as error:
            raise Untraceable("argument or result", str(error)) from error
        has_drawn = generator_states(graph.device) != before
        if not (has_drawn or is_suspect):
            return traced
        is_suspect = has_drawn
    raise Untraceable("random numbers", "come from Python, NumPy or an operation that has no fused form")
