"""From a trace to a lowered program, by way of a bounded cache."""

import json
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from ... import _native
from .._bridge import ArgumentError
from .columns import indices_of
from .graph import Node
from .reach import Reach
from .tracer import Trace, Untraceable

MOST_PROGRAMS = 128


class Structure(NamedTuple):
    """A trace without its tensors and numbers."""

    nodes: tuple[Node, ...]
    parameters: tuple[tuple[int, ...], ...]
    """Their shapes."""
    updates: tuple[int, ...]
    results: tuple[int, ...]


class Compiled(NamedTuple):
    program: _native.Program
    description: dict[str, Any]
    constants: tuple[float | None, ...]
    """The trace's numbers. Those that are None are read from one more parameter, the last, which has all."""
    reach: Reach
    repeated: WeakSet[Any]
    """The code of each step that has been seen to give this program twice in a row."""


def structure_of(trace: Trace) -> Structure:
    graph = trace.graph
    updates, results = tuple([row.node for row in trace.updates]), tuple([row.node for row in trace.results])
    return Structure(tuple(graph.nodes), tuple([tensor.shape for tensor in graph.parameters]), updates, results)


def _op(op: str, argument: Any) -> object:
    if op == "product":
        parameter, start, rows, columns, transposed = argument
        ranges = {"rows": {"start": start, "end": start + rows}, "columns": {"start": 0, "end": columns}}
        return {op: {"parameter": parameter, **ranges, "transposed": transposed}}
    if op == "cumsum":
        return {op: {"groups": argument, "from_last": False}}
    if op == "gather":
        return {op: indices_of(argument).tolist()}
    return op if argument is None else {op: argument}


def describe(structure: Structure, constants: Sequence[float | None]) -> dict[str, Any]:
    """The description, as JSON has it."""
    nodes: list[dict[str, Any]] = []
    ports: dict[str, list[dict[str, Any]]] = {"input": [], "given": [], "state": []}
    shapes = list(map(list, structure.parameters))

    def add(op: object, operands: Sequence[int], width: int) -> int:
        nodes.append({"op": op, "operands": list(operands), "width": width})
        return len(nodes) - 1

    if None in constants:
        numbers = add("detach", [add({"vector": len(shapes)}, [], len(constants))], len(constants))
        shapes.append([len(constants)])
    values = {-1: -1}
    for index, (op, argument, operands, width) in enumerate(structure.nodes):
        if op in ports:
            ports[op].append({"name": f"{op}{argument}", "width": width})
        if op != "number":
            values[index] = add(_op(op, argument), [values[operand] for operand in operands], width)
        elif constants[argument] is None:
            values[index] = add("spread", [add({"slice": argument}, [numbers], 1)], width)
        else:
            values[index] = add({"constant": repr(constants[argument])}, [], width)
    results = [values[node] for node in structure.results]
    return {
        "parameters": [{"name": f"parameter{index}", "shape": shape} for index, shape in enumerate(shapes)],
        "inputs": ports["input"],
        "given": ports["given"],
        "states": ports["state"],
        "outputs": [{"name": f"output{index}", "width": nodes[value]["width"]} for index, value in enumerate(results)],
        "nodes": nodes,
        "updates": [values[node] for node in structure.updates],
        "results": results,
    }


def _compile(structure: Structure, constants: tuple[float | None, ...]) -> Compiled:
    description = describe(structure, constants)
    try:
        program = _native.Program(json.dumps(description))
    except ValueError as error:
        raise Untraceable("program", f"is refused ({error})") from error
    return Compiled(program, description, constants, Reach(description), WeakSet())


@lru_cache(MOST_PROGRAMS)
def _place(structure: Structure) -> list[Compiled]:
    """Where the program of this structure is kept, once there is one."""
    return []


def _is_same(a: float, b: float) -> bool:
    return struct.pack("d", a) == struct.pack("d", b)


def compiled(trace: Trace) -> Compiled:
    """A number is a constant until it is seen to change, as a temperature does."""
    structure, numbers = structure_of(trace), trace.graph.numbers
    place = _place(structure)
    found = place[0] if place else None
    constants: tuple[float | None, ...] = tuple(numbers)
    if found is not None:
        pairs = zip(found.constants, numbers, strict=True)
        constants = tuple(
            [old if old is not None and (old == new != 0 or _is_same(old, new)) else None for old, new in pairs]
        )
    if found is None or constants != found.constants:
        found = _compile(structure, constants)
        place[:] = [found]
    return found


def check_repeats(first: Trace, second: Trace) -> None:
    """Two traces of a step differ if it counts its calls, reads an iterator, or has a generator of its own."""
    tensors = zip(*([*trace.graph.parameters, *trace.graph.given] for trace in (first, second)), strict=True)
    is_repeated = (
        structure_of(first) == structure_of(second)
        and all(map(_is_same, first.graph.numbers, second.graph.numbers))
        and all(a is b or torch.allclose(a.detach(), b.detach().to(a.dtype), equal_nan=True) for a, b in tensors)
    )
    if not is_repeated:
        raise ArgumentError(
            "the step has side effects: two calls of it compute different things, and it is not called once a step. "
            "Carry a counter in the state, pass what changes with time in xs, and draw noise with PyTorch."
        )
