"""A program's step in PyTorch's operations, which can be differentiated twice and batched.

The user's step could not be called again in the backward pass: its closure may have changed, and its noise would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import split_op
from .loop import Results

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda a: a,
    "softplus": lambda a: -torch.nn.functional.logsigmoid(-a),
    "max": torch.maximum,
    "min": torch.minimum,
    "at_least": lambda a, b: torch.where(a < b, b, a),
    "at_most": lambda a, b: torch.where(a > b, b, a),
    "less": lambda a, b: (a < b).to(a.dtype),
    "less_equal": lambda a, b: (a <= b).to(a.dtype),
    "equal": lambda a, b: (a == b).to(a.dtype),
    "select": lambda a, b, c: torch.where(a != 0, b, c),
}
"""Any other has PyTorch's name."""


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formulas: Callable[[Tensor, Tensor], list[Tensor]], value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.formulas, output = formulas, value.clone()
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *ctx.formulas(*ctx.saved_tensors, gradient)


class Interpreter:
    """All tensors have one dtype, and all but the parameters are `[batch, width]`."""

    def __init__(
        self, description: dict[str, Any], parameters: Sequence[Tensor], given: Sequence[Tensor], like: Tensor
    ) -> None:
        """`like` has the batch's size as its first, and the dtype and the device."""
        self.description, self.parameters, self.given, self.like = description, parameters, given, like

    def __call__(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> Results:
        ports = {"state": states, "input": inputs, "given": self.given}
        values: dict[int, Tensor] = {}
        for index, node in enumerate(self.description["nodes"]):
            op, argument = split_op(node["op"])
            if op in ports:
                values[index] = ports[op][argument]
            elif op == "custom":
                value, _, *pairs = node["operands"]
                formulas = self._formulas(index, dict(values))
                values[index] = _Custom.apply(formulas, values[value].detach(), *[values[i] for i in pairs[::2]])
            elif op != "seed" and all(operand in values for operand in node["operands"]):
                values[index] = self._compute(node, values)
        return [values[i] for i in self.description["updates"]], [values[i] for i in self.description["results"]]

    def _formulas(self, custom: int, forward: dict[int, Tensor]) -> Callable[[Tensor, Tensor], list[Tensor]]:
        nodes = self.description["nodes"]
        value, seed, *pairs = nodes[custom]["operands"]

        def formulas(output: Tensor, gradient: Tensor) -> list[Tensor]:
            values, changed = forward | {value: output, seed: gradient}, {value, seed}
            for index in range(seed + 1, custom):
                if changed.intersection(nodes[index]["operands"]):
                    values[index] = self._compute(nodes[index], values)
                    changed.add(index)
            return [values[index] for index in pairs[1::2]]

        return formulas

    def _compute(self, node: dict[str, Any], values: dict[int, Tensor]) -> Tensor:
        (op, argument), width = split_op(node["op"]), node["width"]
        operands: list[Tensor] = [values[operand] for operand in node["operands"]]
        rows = len(self.like)
        match op:
            case "vector":
                return self.parameters[int(argument)].expand(rows, width)
            case "constant":
                return self.like.new_full((rows, width), float(argument))
            case "apply":
                return (_FUNCTIONS.get(argument) or getattr(torch, argument))(*operands)
            case "product":
                matrix: Tensor = self.parameters[argument["parameter"]]
                block = matrix[argument["rows"]["start"] : argument["rows"]["end"]]
                return operands[0] @ (block.T if argument["transposed"] else block)
            case "slice":
                return operands[0].narrow(1, argument, width)
            case "concat":
                return torch.cat(operands, 1)
            case "sum":
                return operands[0].reshape(rows, width, -1).sum(2)
            case "largest":
                return operands[0].reshape(rows, width, -1).amax(2)
            case "spread":
                return operands[0].unsqueeze(2).expand(-1, -1, width // operands[0].shape[1]).reshape(rows, width)
            case "cumsum":
                return operands[0].reshape(rows, argument["groups"], -1).cumsum(2).reshape(rows, width)
            case "gather":
                return operands[0].index_select(1, torch.tensor(argument, device=self.like.device))
        return operands[0].detach()
