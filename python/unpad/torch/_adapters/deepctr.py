"""DeepCTR-Torch's `DynamicGRU`: a GRU whose update is weighted by an attention score (AUGRU), or is one (AGRU)."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from .._scan import scan
from .adapter import Adapter, Draw, part_obstacle, require_cpu

_SOURCE = "deepctr_torch.layers.sequence"


def _forward(module: Any, inputs: object, att_scores: object = None, hx: Tensor | None = None) -> Any:
    """The library ignores the sorting indices, so `hx` is in the order of the packed rows."""
    if not isinstance(inputs, PackedSequence) or not isinstance(att_scores, PackedSequence):
        return NotImplemented
    rows, sizes, cell = inputs.data, inputs.batch_sizes, module.rnn
    if rows.ndim != 2 or att_scores.data.numel() != len(rows) or not len(rows):
        return NotImplemented
    require_cpu(rows)
    is_gated = type(cell).forward.__qualname__.startswith("AUGRUCell.")
    weight_ih, weight_hh, bias_ih, bias_hh = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh

    def step(h: Tensor, token: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, share = token
        x_reset, x_update, x_new = linear(x, weight_ih, bias_ih).chunk(3, -1)
        h_reset, h_update, h_new = linear(h, weight_hh, bias_hh).chunk(3, -1)
        if is_gated:
            share = share * (x_update + h_update).sigmoid()
        candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        h = h + share * (candidate - h)
        return h, h

    batch = int(sizes[0])
    initial = rows.new_zeros(batch, module.hidden_size) if hx is None else hx[:batch].expand(batch, -1)
    tokens = PackedSequence(rows, sizes), PackedSequence(att_scores.data.reshape(-1, 1), sizes)
    return inputs._replace(data=scan(step, initial, tokens)[1].data.to(rows.dtype))


def _obstacle(module: Any) -> str | None:
    if not hasattr(module, "rnn"):
        return "its gru_type is neither AGRU nor AUGRU"
    return part_obstacle("cell", module.rnn, f"{_SOURCE}.AGRUCell.", f"{_SOURCE}.AUGRUCell.")


def _probe(module: Any, draw: Draw) -> object:
    padded = draw(4, 3, module.input_size), draw(4, 3)
    inputs, scores = [pack_padded_sequence(each, [2, 4, 3], enforce_sorted=False) for each in padded]
    return [tuple(module.forward(inputs, scores, hx)) for hx in (None, draw(3, module.hidden_size))]


ADAPTERS = {f"{_SOURCE}.DynamicGRU": Adapter("forward", _forward, _probe, _obstacle)}
