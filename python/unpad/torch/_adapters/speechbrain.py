"""The layers of SpeechBrain's `LiGRU` and `SLiGRU`. They multiply and normalise their input before the loop."""

from functools import partial
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn

from .._scan import scan
from .adapter import Adapter, Draw, part_obstacle, require_cpu

_PROBE_BATCH = 2


def _cell(on_state: tuple[str, ...], layer: Any, w: Tensor, ht: Tensor) -> Tensor:
    """`w` is `[batch, time, 2 * hidden]`. `on_state` names the modules that the state passes through."""
    require_cpu(w)
    # Calling `forward` keeps the step's empty tensors from the hooks of the process.
    functions = [getattr(layer, name).forward for name in on_state]
    activation = getattr(layer.act, "forward", layer.act)
    dropout_mask = layer._sample_drop_mask(w)

    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        recurrent = h
        for function in functions:
            recurrent = function(recurrent)
        candidate, update = (x + recurrent).chunk(2, -1)
        kept = update.sigmoid()
        h = kept * h + (1 - kept) * (activation(candidate) * dropout_mask)
        return h, h

    outputs: Tensor = scan(step, ht.expand(len(w), -1), w, batch_first=True)[1]
    return outputs


def _obstacle(on_state: tuple[str, ...], layer: Any) -> str | None:
    if not isinstance(layer.act, nn.Module | BuiltinFunctionType):
        return "its act is a function that unpad does not know"
    for name in (*on_state, "act"):
        if isinstance(part := getattr(layer, name), nn.Module):
            for each in part.modules():
                if reason := part_obstacle(name, each, "torch.nn.modules."):
                    return reason
    return None


def _probe(layer: Any, draw: Draw) -> object:
    rows = _PROBE_BATCH * (2 if layer.bidirectional else 1)
    # With these, training takes its dropout masks from the stock, and draws none.
    layer.batch_size, layer.drop_mask_cnt, layer.drop_masks = rows, 0, draw(2 * rows, layer.hidden_size).detach()
    x = draw(_PROBE_BATCH, 4, layer.input_size)
    evaluated = layer.forward(x)
    layer.training = True
    return evaluated, layer.forward(x, draw(rows, layer.hidden_size)), x.new_tensor(layer.drop_mask_cnt)


def _adapter(method: str, *on_state: str) -> Adapter:
    return Adapter(method, partial(_cell, on_state), _probe, partial(_obstacle, on_state))


ADAPTERS = {
    "speechbrain.nnet.RNN.LiGRU_Layer": _adapter("_ligru_cell", "u"),
    "speechbrain.nnet.RNN.SLiGRU_Layer": _adapter("_sligru_cell", "u", "layer_norm"),
}
