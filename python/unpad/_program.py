"""Writes a cell as ordinary expressions, into the JSON form of the engine's `Description`.

Nothing is checked here: the engine checks every description.
"""

from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

Json: TypeAlias = "dict[str, Json] | list[Json] | str | int"
Operand: TypeAlias = "Row | float"


@dataclass(frozen=True)
class Matrix:
    """Some columns of a parameter of two axes, as the right side of `@`."""

    parameter: int
    rows: int
    columns: range

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Matrix":
        return Matrix(self.parameter, self.rows, self.columns[index[1]])


@dataclass(frozen=True)
class Row:
    """A value of the step: `[batch, width]`. Arithmetic is column by column, and a width of 1 stands for any."""

    builder: "Builder"
    value: int
    width: int

    def apply(self, function: str, *others: Operand) -> "Row":
        """One of the engine's functions, with this as its first operand."""
        return self.builder.apply(function, self, *others)

    def select(self, if_true: Operand, if_false: Operand) -> "Row":
        return self.apply("select", if_true, if_false)

    def sum(self) -> "Row":
        return self.builder.push("sum", [self], 1)

    def largest(self) -> "Row":
        return self.builder.push("largest", [self], 1)

    def detach(self) -> "Row":
        return self.builder.push("detach", [self], self.width)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Row":
        columns = range(self.width)[index[1]]
        return self.builder.push({"slice": columns.start}, [self], len(columns))

    def __matmul__(self, matrix: Matrix) -> "Row":
        block: Json = {
            "parameter": matrix.parameter,
            "rows": {"start": 0, "end": matrix.rows},
            "columns": {"start": matrix.columns.start, "end": matrix.columns.stop},
            "transposed": False,
        }
        return self.builder.push({"product": block}, [self], len(matrix.columns))

    def __add__(self, other: Operand) -> "Row":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Row":
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> "Row":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Row":
        return self.apply("div", other)

    def __neg__(self) -> "Row":
        return self.apply("neg")

    def __abs__(self) -> "Row":
        return self.apply("abs")

    def __lt__(self, other: Operand) -> "Row":
        return self.apply("less", other)

    def __le__(self, other: Operand) -> "Row":
        return self.apply("less_equal", other)

    def __gt__(self, other: Operand) -> "Row":
        return self.builder.apply("less", other, self)

    def __ge__(self, other: Operand) -> "Row":
        return self.builder.apply("less_equal", other, self)


class Builder:
    """Declare what the cell has, write one step with its rows, and take the `description`."""

    def __init__(self) -> None:
        lists = ("parameters", "inputs", "given", "states", "outputs", "nodes", "updates", "results")
        self._lists: dict[str, list[Json]] = {name: [] for name in lists}

    def _append(self, kind: str, entry: Json) -> int:
        self._lists[kind].append(entry)
        return len(self._lists[kind]) - 1

    def push(self, op: Json, operands: list[Row], width: int) -> Row:
        node: Json = {"op": op, "operands": [operand.value for operand in operands], "width": width}
        return Row(self, self._append("nodes", node), width)

    def input(self, name: str, width: int) -> Row:
        """It has a row for each step."""
        return self.push({"input": self._append("inputs", {"name": name, "width": width})}, [], width)

    def given(self, name: str, width: int) -> Row:
        """It has one row for each sequence."""
        return self.push({"given": self._append("given", {"name": name, "width": width})}, [], width)

    def state(self, name: str, width: int) -> Row:
        return self.push({"state": self._append("states", {"name": name, "width": width})}, [], width)

    def vector(self, name: str, width: int) -> Row:
        return self.push({"vector": self._append("parameters", {"name": name, "shape": [width]})}, [], width)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return Matrix(self._append("parameters", {"name": name, "shape": [rows, columns]}), rows, range(columns))

    def apply(self, function: str, *operands: Operand) -> Row:
        width = max(operand.width for operand in operands if isinstance(operand, Row))
        return self.push({"apply": function}, [self._widened(operand, width) for operand in operands], width)

    def _widened(self, operand: Operand, width: int) -> Row:
        if not isinstance(operand, Row):
            return self.push({"constant": repr(float(operand))}, [], width)
        return operand if operand.width == width else self.push("spread", [operand], width)

    def description(self, updates: list[Row], outputs: dict[str, Row]) -> Json:
        """`updates` has the next value of each state."""
        return {
            **self._lists,
            "updates": [row.value for row in updates],
            "outputs": [{"name": name, "width": row.width} for name, row in outputs.items()],
            "results": [row.value for row in outputs.values()],
        }
