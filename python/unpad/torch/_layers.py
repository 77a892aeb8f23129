"""`LSTM`, `GRU` and `RNN`."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from .._batch import Batch
from .._call import open_reset
from . import _cuda, _layouts, _private
from ._bridge import PUBLIC_MODULE, is_exporting, is_served, plain, uncompiled
from ._engine import Call, Outputs, run
from ._fallback import in_pytorch, structure_of
from ._frozen import Freezable, packed_weights
from ._moves import between, rearranged
from ._script import ScriptsOne, ScriptsPair


def _with_dropout(call: Call, x: Tensor, h: Any, c: Any, weights: list[Tensor], dropout: float) -> Outputs:
    """One layer at a time. Dropout is PyTorch's, so that a seed gives the masks that it gives there."""
    names, layers, directions = call.structure[1:4]
    each = len(names) // layers
    call = call._replace(structure=call.structure._replace(names=names[:each], layers=1), frozen=None)
    hs, cs = [], []
    for layer in range(layers):
        own = [None if part is None else part[layer * directions : (layer + 1) * directions] for part in (h, c)]
        x = nn.functional.dropout(x, dropout) if layer else x
        x, last_h, last_c = run(call, x, own[0], own[1], weights[layer * each : (layer + 1) * each])
        hs.append(last_h)
        cs += [] if last_c is None else [last_c]
    return x, torch.cat(hs), torch.cat(cs) if cs else None


def _packed_with_dropout(call: Call, x: Tensor, h: Any, c: Any, weights: list[Tensor], dropout: float) -> Outputs:
    """For a padded batch, of whose padding neither masks nor activations are to be made."""
    padded, packed = call.layout, _native.packed_layout(call.layout, False)[0]
    reset = None if call.reset is None else between(padded, packed)(call.reset, np.array(False))
    y, h, c = _with_dropout(Call(call.structure, packed, reset), rearranged(x, padded, packed), h, c, weights, dropout)
    return rearranged(y, packed, padded), h, c


def _open_state(module: Any, hx: Any, x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """`h` and `c`, after PyTorch's checks. `axes` are the sizes of all but their last."""
    if module.mode != "LSTM":
        parts = [("hidden", hx, module.hidden_size)]
    elif len(hx) == 2:
        parts = [("hidden[0]", hx[0], module.proj_size or module.hidden_size), ("hidden[1]", hx[1], module.hidden_size)]
    else:
        raise RuntimeError(f"hx has {len(hx)} parts, but an LSTM's is the pair (h, c).")
    for name, part, width in parts:
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} is of type {type(part).__name__}, but must be a tensor.")
        if part.shape != (*axes, width):
            raise RuntimeError(f"Expected {name} size {(*axes, width)}, got {list(part.shape)}")
        if not part.is_cpu or (part.dtype is not x.dtype and not torch.is_autocast_enabled("cpu")):
            raise RuntimeError(f"{name} is {part.dtype} on {part.device}, but the input is {x.dtype} on {x.device}.")
    return parts[0][1], parts[1][1] if len(parts) == 2 else None


@uncompiled
def _forward(module: Any, input: Any, hx: Any, lengths: Any, reset: Any) -> Any:
    is_packed = isinstance(input, PackedSequence)
    if is_packed and lengths is not None:
        raise ValueError("lengths is given, but a PackedSequence has its own. It is for padded tensors.")
    x = input.data if is_packed else input
    if reset is None and (result := _cuda.layer(module, input, hx, lengths)) is not None:
        return result
    if not is_served(x):
        return in_pytorch(module, input, hx, lengths, reset)

    weights, rank = _private.layer_weights(module), x.ndim
    if not weights[0].is_cpu:
        raise RuntimeError(f"the input is on {x.device}, but the weights are on {weights[0].device}.")
    if rank not in (2, 3):
        raise ValueError(f"{module.mode.partition('_')[0]}: Expected input to be 2D or 3D, got {rank}D instead")
    is_unbatched = rank == 2 and not is_packed
    # PyTorch's batch-first output is a view of a time-first one, and its dropout masks are time first.
    is_swapped = module.batch_first and rank == 3 and lengths is None and reset is None
    x = x.unsqueeze(1) if is_unbatched else x.transpose(0, 1) if is_swapped else x
    if x.shape[-1] != module.input_size or x.dtype is not weights[0].dtype or (is_packed and rank != 2):
        module.check_input(x, input.batch_sizes if is_packed else None)

    if is_packed:
        layout = _layouts.packed(input)
    else:
        lengths = np.atleast_1d(plain(lengths)) if is_unbatched and lengths is not None else lengths
        layout = _layouts.padded(x, lengths, module.batch_first and rank == 3 and not is_swapped)
    if reset is not None:
        reset = open_reset(plain(reset), input, Batch(x, layout, plain, is_unbatched))
    structure, h, c = structure_of(module), None, None
    if hx is not None:
        count = structure.layers * structure.directions
        h, c = _open_state(module, hx, x, (count,) if is_unbatched else (count, layout.batch))
        if is_unbatched:
            h, c = h.unsqueeze(1), None if c is None else c.unsqueeze(1)

    call = Call(structure, layout, reset, False, packed_weights(module, structure, weights))
    if module.training and module.dropout and structure.layers > 1:
        y, h, c = (_with_dropout if lengths is None else _packed_with_dropout)(call, x, h, c, weights, module.dropout)
    else:
        y, h, c = run(call, x, h, c, weights)

    if is_unbatched:
        y, h, c = y.squeeze(1), h.squeeze(1), None if c is None else c.squeeze(1)
    output = PackedSequence(y, *input[1:]) if is_packed else y.transpose(0, 1) if is_swapped else y
    return output, h if c is None else (h, c)


class Layer(Freezable):
    """What the three layers add to PyTorch's. It has no state: a module is converted by changing its class."""

    # TorchScript picks one of these by the input's type, in place of `forward`.
    __overloads__: ClassVar[dict[str, list[str]]] = {"forward": ["_script_padded", "_script_packed"]}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        script_own_forward(cls)

    @torch.jit.unused
    def forward(self, input: Any, hx: Any = None, lengths: Any = None, *, reset: Any = None) -> Any:
        """As PyTorch's, and returns the output and the final state.

        With `lengths`, `[batch]`, `input` is a padded tensor, and so is the output, which is zero past each length.
        `reset` has the shape of `input` without its features, and marks the steps before which the state is zeroed.
        """
        # Dynamo leaves recurrent layers out of its graphs, unless it is told to trace them.
        if torch.compiler.is_dynamo_compiling() and (is_exporting() or _private.dynamo_traces_layers()):
            return in_pytorch(self, input, hx, lengths, reset)
        return _forward(self, input, hx, lengths, reset)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[assignment]
        # Scripting leaves the names of private methods in the module.
        state.pop("__overloads__", None)
        return state


def script_own_forward(cls: type) -> None:
    """Has TorchScript compile the `forward` of a layer's subclass, if it has one, and not our overloads."""
    if issubclass(cls, Layer) and cls.forward is not Layer.forward:
        cls.__overloads__ = {}


class LSTM(Layer, ScriptsPair, nn.LSTM):
    """`torch.nn.LSTM` on unpad's engine. Its call also takes `lengths` and `reset`."""

    __module__ = PUBLIC_MODULE


class GRU(Layer, ScriptsOne, nn.GRU):
    """`torch.nn.GRU` on unpad's engine. Its call also takes `lengths` and `reset`."""

    __module__ = PUBLIC_MODULE


class RNN(Layer, ScriptsOne, nn.RNN):
    """`torch.nn.RNN` on unpad's engine. Its call also takes `lengths` and `reset`."""

    __module__ = PUBLIC_MODULE
