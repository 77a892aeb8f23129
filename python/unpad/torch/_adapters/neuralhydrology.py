"""NeuralHydrology's entity-aware LSTM, whose input gate depends only on a basin's static attributes."""

from typing import Any

import torch
from torch import Tensor

from .._scan import scan
from .adapter import Adapter, Draw, part_obstacle, require_cpu

_SOURCE = "neuralhydrology.modelzoo.ealstm"


def _forward(model: Any, data: Any) -> dict[str, Tensor]:
    gates = model.dynamic_gates
    require_cpu(gates.weight_hh)
    dynamic, static = model.embedding_net(data, concatenate_output=False)
    if static is None:
        raise ValueError("an EALSTM needs static attributes, but the data has neither x_s nor x_one_hot.")
    admitted = model.input_gate(static).sigmoid()
    weight_ih, weight_hh, bias = gates.weight_ih, gates.weight_hh, gates.bias

    def step(state: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        h, c = state
        kept, shown, candidate = (x @ weight_ih + bias + h @ weight_hh).chunk(3, -1)
        c = kept.sigmoid() * c + admitted * candidate.tanh()
        h = shown.sigmoid() * c.tanh()
        return (h, c), (h, c)

    zeros = dynamic.new_zeros(dynamic.shape[1], len(weight_hh), dtype=torch.promote_types(dynamic.dtype, bias.dtype))
    h, c = [states.transpose(0, 1) for states in scan(step, (zeros, zeros), dynamic)[1]]
    return {"h_n": h, "c_n": c, **model.head(model.dropout(h))}


def _obstacle(model: Any) -> str | None:
    return part_obstacle("dynamic_gates", model.dynamic_gates, f"{_SOURCE}._DynamicGates.")


def _probe(model: Any, draw: Draw) -> object:
    embedded = draw(4, 3, len(model.dynamic_gates.weight_ih)), draw(3, model.embedding_net.statics_output_size)
    # Both sides call the embedding, whose input has a form for each configuration.
    model.embedding_net.forward = lambda _data, concatenate_output=True: None if concatenate_output else embedded
    return model.forward({})


ADAPTERS = {f"{_SOURCE}.EALSTM": Adapter("forward", _forward, _probe, _obstacle, bypassed=("_cell",))}
