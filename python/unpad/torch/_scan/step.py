"""The user's step as a function of flat lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._bridge import ArgumentError
from . import trees


class FlatStep:
    """Checks what the step returns, and remembers the structure of its `y`."""

    def __init__(self, step: Callable[[Any, Any], Any], init: Any, xs: Any) -> None:
        if not callable(step):
            raise TypeError(f"step is of type {type(step).__name__}, but must be a function of a state and an input.")
        self.step, self.init, self.xs = step, init, xs
        self.states: dict[str, Tensor] = trees.leaves(init, "state")
        self.inputs = trees.leaves(xs, "xs")
        self.forget()

    def forget(self) -> None:
        self.outputs: dict[str, Tensor] | None = None
        self._y: Any = None

    def check_states(self, batch_size: int) -> None:
        for name, state in self.states.items():
            if isinstance(state, PackedSequence):
                raise TypeError(f"the initial {name} is a PackedSequence, but must be a tensor.")
            if state.shape[:1] != (batch_size,):
                need = f"must have a row for each of the {batch_size} sequences"
                raise ArgumentError(f"the initial {name} has shape {list(state.shape)}, but {need}.")

    def arguments(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
        return trees.rebuilt(self.init, iter(states).__next__), trees.rebuilt(self.xs, iter(inputs).__next__)

    def __call__(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        returned = self.step(*self.arguments(states, inputs))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            found = "a tensor" if isinstance(returned, Tensor) else f"a {type(returned).__name__}"
            raise TypeError(f"the step returns {found}, but must return a pair: the next state, and an output or None.")
        updates = trees.matching(returned[0], "state", self.states)
        for name, old, new in zip(self.states, states, updates, strict=True):
            if new.shape != old.shape:
                raise ArgumentError(
                    f"the step changes the shape of {name}, from {list(old.shape)} to {list(new.shape)}."
                )
        if self.outputs is None:
            self._y, self.outputs = returned[1], trees.leaves(returned[1], "y")
            return updates, list(self.outputs.values())
        return updates, trees.matching(returned[1], "y", self.outputs)

    def results(self, states: Sequence[Tensor], outputs: Sequence[Any]) -> tuple[Any, Any]:
        return trees.rebuilt(self.init, iter(states).__next__), trees.rebuilt(self._y, iter(outputs).__next__)
