"""The equations of Keras's three cells, on its own weights. They serve both a program's rows and tensors."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Literal, TypeAlias

from .._program import Builder, Json
from ._activations import ACTIVATIONS, OTHER_SLOPES

Value: TypeAlias = Any
"""A row or matrix of a program, or any back end's tensor."""
Activation: TypeAlias = Callable[[Value], Value]
Term: TypeAlias = Callable[[range], Value]
"""What a row adds to the inputs of a span of gates."""
Kind: TypeAlias = Literal["lstm", "gru", "simple"]

GATES: dict[Kind, int] = {"lstm": 4, "gru": 3, "simple": 1}


@dataclass(frozen=True)
class Cell:
    """All that decides a step.

    Its *operands* are the input, the input's dropout masks, the state's, the states, `kernel`, `recurrent_kernel`, and
    `bias` with one axis. A kind of dropout has no mask, one, or one for each gate.
    """

    kind: Kind
    inputs: int
    units: int
    activation: str = "tanh"
    recurrent_activation: str = "sigmoid"
    use_bias: bool = True
    reset_after: bool = False
    input_masks: int = 0
    state_masks: int = 0

    @property
    def states(self) -> slice:
        """Where the states are among the operands."""
        start = 1 + self.input_masks + self.state_masks
        return slice(start, start + (2 if self.kind == "lstm" else 1))

    def description(self, with_output: bool, other_slopes: Collection[str] = ()) -> Json:
        """Its program. The activations named in `other_slopes` take their other slope at zero."""
        builder, columns = Builder(), GATES[self.kind] * self.units
        operands: list[Value] = [builder.input("sequences", self.inputs)]
        operands += [builder.given(f"dropout_{gate}", self.inputs) for gate in range(self.input_masks)]
        operands += [builder.given(f"recurrent_dropout_{gate}", self.units) for gate in range(self.state_masks)]
        operands += [builder.state(name, self.units) for name in ("hc" if self.kind == "lstm" else "h")]
        operands.append(builder.matrix("kernel", self.inputs, columns))
        operands.append(builder.matrix("recurrent_kernel", self.units, columns))
        if self.use_bias:
            operands.append(builder.vector("bias", 2 * columns if self.reset_after else columns))
        states = self.step(operands, lambda name: (OTHER_SLOPES if name in other_slopes else ACTIVATIONS)[name])
        return builder.description(states, {"output": states[0]} if with_output else {})

    def step(self, operands: Sequence[Value], activation_named: Callable[[str], Activation]) -> list[Value]:
        """The next states, of which the first is the output."""
        x, *masks = operands[: self.states.start]
        input_masks, state_masks = masks[: self.input_masks], masks[self.input_masks :]
        h, *carry = operands[self.states]
        kernel, recurrent_kernel, *biases = operands[self.states.stop :]
        activation, gate = activation_named(self.activation), activation_named(self.recurrent_activation)
        gates = range(GATES[self.kind])

        def part(value: Value, span: range) -> Value:
            return value[..., span.start * self.units : span.stop * self.units]

        def term(row: Value, dropout: Sequence[Value], matrix: Value, bias: Value | None) -> Term:
            def of(span: range) -> Value:
                product = (row * dropout[span.start % len(dropout)] if dropout else row) @ part(matrix, span)
                return product if bias is None else product + part(bias, span)

            return of

        def sums(span: range, *terms: Term) -> list[Value]:
            """One for each gate. Those that see the same rows are added up whole, which makes them one product."""
            if len(span) > 1 and max(self.input_masks, self.state_masks) > 1:
                return [sums(span[index : index + 1], *terms)[0] for index in range(len(span))]
            whole = reduce(add, [each(span) for each in terms])
            return [part(whole, range(index, index + 1)) for index in range(len(span))]

        input_bias = biases[0] if biases else None
        state_bias = biases[0][..., len(gates) * self.units :] if biases and self.reset_after else None
        of_input = term(x, input_masks, kernel, input_bias)
        of_state = term(h, state_masks, recurrent_kernel, state_bias)
        if self.kind == "simple":
            return [activation(sums(gates, of_input, of_state)[0])]
        if self.kind == "lstm":
            i, f, g, o = sums(gates, of_input, of_state)
            c = gate(f) * carry[0] + gate(i) * activation(g)
            return [gate(o) * activation(c), c]
        update, reset = map(gate, sums(gates[:2], of_input, of_state))
        if self.reset_after:
            candidate = activation(reset * of_state(gates[2:]) + of_input(gates[2:]))
        else:
            of_reset_state = term(reset * h, state_masks, recurrent_kernel, None)
            candidate = activation(of_input(gates[2:]) + of_reset_state(gates[2:]))
        return [update * (h - candidate) + candidate]
