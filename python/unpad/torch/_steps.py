"""The layers as a loop of PyTorch's own operations, for calls that neither the engine nor PyTorch's layers can take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear


class Structure(NamedTuple):
    """What a list of weights stands for."""

    mode: str
    """PyTorch's: "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"."""
    layers: int
    directions: int


def by_field(structure: Structure, weights: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """Each direction's weights, by PyTorch's names for them without the layer's suffix."""
    each = len(weights) // (structure.layers * structure.directions)
    fields = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * (each >= 4), *["weight_hr"] * (each % 2)]
    return [dict(zip(fields, weights[first : first + each], strict=True)) for first in range(0, len(weights), each)]


def _step(mode: str, w: dict[str, Tensor], from_input: Tensor, state: list[Tensor]) -> list[Tensor]:
    from_state = linear(state[0], w["weight_hh"], w.get("bias_hh"))
    if mode == "LSTM":
        i, f, g, o = (from_input + from_state).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return [linear(h, w["weight_hr"]) if "weight_hr" in w else h, c]
    if mode == "GRU":
        r, z, _ = (from_input + from_state).sigmoid().chunk(3, -1)
        n = (from_input.chunk(3, -1)[2] + r * from_state.chunk(3, -1)[2]).tanh()
        return [n + z * (state[0] - n)]
    return [(torch.relu if mode == "RNN_RELU" else torch.tanh)(from_input + from_state)]


def _direction(
    mode: str, w: dict[str, Tensor], x: Tensor, state: list[Tensor], live: Tensor, reset: Tensor, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    from_input, outputs = linear(x, w["weight_ih"], w.get("bias_ih")).unbind(), []
    # No boundary lies before a sequence's first step, for the direction that ends there.
    reset = reset & (live.cumsum(0) > 1) if reverse else reset
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        # An episode's boundary lies before a marked step, so the reverse direction crosses it after that step.
        if not reverse:
            state = [part.masked_fill(reset[t], 0) for part in state]
        stepped = _step(mode, w, from_input[t], state)
        state = [new.where(live[t], old) for new, old in zip(stepped, state, strict=True)]
        outputs.append(stepped[0].where(live[t], 0))
        if reverse:
            state = [part.masked_fill(reset[t], 0) for part in state]
    return torch.stack(outputs[::-1] if reverse else outputs) if outputs else state[0][None][:0], state


def run_steps(
    structure: Structure,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    live: Tensor,
    reset: Tensor | None,
    dropped: float = 0.0,
) -> tuple[Tensor, list[Tensor]]:
    """`x` is `[time, batch, features]`, the two masks `[time, batch]`, and `state` is `h` and `c`, or empty."""
    mode, layers, directions = structure
    width = weights[1].shape[1]
    count, fields = layers * directions, by_field(structure, weights)
    sizes = [width, weights[0].shape[0] // 4] if mode == "LSTM" else [width]
    initial = state or [x.new_zeros(count, x.shape[1], size) for size in sizes]
    live = live[..., None]
    reset = torch.zeros_like(live) if reset is None else reset[..., None] & live
    x, finals = x.where(live, 0), []
    for layer in range(layers):
        x, outputs = dropout(x, dropped) if layer and dropped else x, []
        for index in range(layer * directions, (layer + 1) * directions):
            own = [part[index] for part in initial]
            y, final = _direction(mode, fields[index], x, own, live, reset, index % directions == 1)
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x, [torch.stack(part) for part in zip(*finals, strict=True)]
