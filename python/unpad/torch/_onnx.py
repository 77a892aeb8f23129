"""A call as ONNX nodes, for the exporter that is built on `torch.export` and cannot follow packing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._steps import Structure, by_field

_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN_TANH": [0], "RNN_RELU": [0]}
"""Where PyTorch keeps each of ONNX's gates."""


def _stacked(mode: str, directions: list[dict[str, Tensor]], *fields: str) -> Tensor:
    gates = _GATES[mode]
    return torch.stack([torch.cat([w[f].chunk(len(gates))[g] for f in fields for g in gates]) for w in directions])


def run_nodes(
    structure: Structure, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """`x` is `[time, batch, features]`, and `state` is `h` and `c`, or empty."""
    mode, layers, directions = structure
    width = weights[1].shape[1]
    fields, parts = by_field(structure, weights), 2 if mode == "LSTM" else 1
    if "weight_hr" in fields[0]:
        raise NotImplementedError("an LSTM with proj_size cannot be exported: ONNX's has no projection.")
    attributes: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "GRU":
        attributes["linear_before_reset"] = 1
    elif mode != "LSTM":
        attributes["activations"] = ["Relu" if mode == "RNN_RELU" else "Tanh"] * directions
    sequence_lens = None if lengths is None else lengths.int()
    (steps, batch), finals = x.shape[:2], []
    for layer in range(layers):
        span = slice(layer * directions, (layer + 1) * directions)
        own = fields[span]
        bias = _stacked(mode, own, "bias_ih", "bias_hh") if "bias_ih" in own[0] else None
        inputs = [x, _stacked(mode, own, "weight_ih"), _stacked(mode, own, "weight_hh"), bias, sequence_lens]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            f"::{mode.partition('_')[0]}",
            [*inputs, *[part[span] for part in state]],
            attributes,
            dtypes=[x.dtype] * (1 + parts),
            shapes=[[steps, directions, batch, width], *[[directions, batch, width]] * parts],
        )
        x = y.transpose(1, 2).flatten(2)
        finals.append(final)
    results = [torch.cat(part) for part in zip(*finals, strict=True)]
    if lengths is None or not state:
        return x, results
    # ONNX Runtime zeroes the state of a sequence of length 0.
    return x, [old.where((lengths == 0)[:, None], new) for new, old in zip(results, state, strict=True)]
