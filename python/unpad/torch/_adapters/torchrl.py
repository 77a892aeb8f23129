"""TorchRL's `LSTMModule` and `GRUModule`, which cut rollouts into episodes and pad those, and its layers in Python."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _dispatch, _private
from .._call import Call, State, as_state
from .._layers import Layer
from .._steps import Structure
from .adapter import Adapter, Declined, Draw, layer_obstacle, part_obstacle, require_cpu, require_no_dropout

_SOURCE = "torchrl.modules.tensordict_module.rnn"


def _state_shapes(layer: nn.RNNBase) -> list[tuple[int, int]]:
    """Of `h`, or `h` and `c`, for one sequence."""
    count = layer.num_layers * (2 if layer.bidirectional else 1)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size] if layer.mode == "LSTM" else [layer.hidden_size]
    return [(count, width) for width in widths]


def _run_episodes(layer: nn.RNNBase, x: Tensor, stored: list[Tensor], is_first: Tensor) -> list[Tensor]:
    """Each tensor has a row for each step. An episode starts from the state that is stored at its first step.

    Returns the output, and each part of the state: an episode's final one at its last step, and zeros elsewhere.
    """
    firsts = is_first.nonzero()[:, 0]
    offsets = nn.functional.pad(firsts, (0, 1), value=len(x))
    initial = [part.index_select(0, firsts).transpose(0, 1) for part in stored]
    structure = Structure(layer.mode, layer.num_layers, 2 if layer.bidirectional else 1)
    y, *finals = _dispatch.run(layer, Call(structure, _private.layer_weights(layer), x, initial, offsets=offsets))
    lasts = offsets[1:] - 1
    finals = [final.transpose(0, 1) for final in finals]
    return [y, *[final.new_zeros(len(x), *final.shape[1:]).index_copy_(0, lasts, final) for final in finals]]


def _module_forward(name: str, module: Any, tensordict: Any) -> Any:
    """`name` is that of the module's layer. Single steps and malformed calls are left to the library."""
    if not module.recurrent_mode or not sys.modules["tensordict"].is_tensor_collection(tensordict):
        return NotImplemented
    layer, batch = getattr(module, name), tensordict.shape
    shapes = _state_shapes(layer)
    keys = ["is_init", *module.in_keys[: 1 + len(shapes)]]
    is_init, x, *stored = [tensordict.get(key, None) for key in keys]
    stored = [part for part in stored if part is not None]
    if not (batch and batch.numel() and _fits(is_init, (*batch, 1), torch.bool)):
        return NotImplemented
    dtype = _private.layer_weights(layer)[0].dtype
    if not _fits(x, (*batch, layer.input_size), dtype) or len(stored) not in (0, len(shapes)):
        return NotImplemented
    if not all(_fits(part, (*batch, *shape), dtype) for part, shape in zip(stored, shapes, strict=False)):
        return NotImplemented
    require_cpu(x)
    require_no_dropout(layer)

    is_first = is_init.flatten().clone()
    is_first[:: batch[-1]] = True
    results = _run_episodes(layer, x.flatten(0, -2), [part.flatten(0, -3) for part in stored], is_first)
    # Unlike `set`, this also writes to a part of another tensordict.
    tensordict.update({key: torch.unflatten(y, 0, batch) for key, y in zip(module.out_keys, results, strict=True)})
    return tensordict


def _fits(value: object, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.shape == shape and value.dtype is dtype


def _module_obstacle(name: str, module: Any) -> str | None:
    layer, backend = getattr(module, name), getattr(module, "recurrent_backend", "pad")
    if backend not in ("pad", "auto"):
        return f"its recurrent_backend is {backend!r}, and unpad only stands in for 'pad' and 'auto'"
    if len(module.out_keys) != 1 + len(_state_shapes(layer)):
        return "some of its out_keys are deselected"
    if hasattr(type(layer).forward, "adapter"):
        return part_obstacle(name, layer, _SOURCE) or _layer_obstacle(layer)
    return layer_obstacle(name, layer)


def _probe_module(name: str, module: Any, draw: Draw) -> object:
    layer = getattr(module, name)
    x = draw(2, 4, layer.input_size)
    stored = [draw(2, 4, *shape) for shape in _state_shapes(layer)]
    is_init = x.new_tensor([[1, 0, 1, 1], [0, 0, 1, 0]]).bool()[..., None]
    results = []
    for inputs, starts in (([x, *stored], is_init), ([x], is_init), ([x, *stored], torch.zeros_like(is_init))):
        entries = dict(zip(module.in_keys, inputs, strict=False), is_init=starts)
        with sys.modules[_SOURCE].set_recurrent_mode(True):
            result = module.forward(sys.modules["tensordict"].TensorDict(entries, batch_size=[2, 4], device="cpu"))
        results.append(result.to_dict())
    return results


def _layer_forward(layer: Any, input: Tensor, hx: State | None = None, mask: Tensor | None = None) -> Any:
    """Of the layers that `python_based` chooses."""
    if not isinstance(input, Tensor) or input.ndim != 3:
        return NotImplemented
    require_cpu(input)
    require_no_dropout(layer)
    if mask is not None:
        raise Declined("it is given a mask, and TorchRL has outputs where that is false")
    y, state = Layer.forward(layer, input, hx)
    return y.contiguous(), state


def _layer_obstacle(layer: Any) -> str | None:
    if getattr(layer, "use_scan", False):
        return "it has use_scan=True, which asks for PyTorch's scan"
    return None


def _probe_layer(layer: Any, draw: Draw) -> object:
    x = draw(3, 3, layer.input_size)
    state = as_state([draw(count, 3, width) for count, width in _state_shapes(layer)])
    return layer.forward(x), layer.forward(x, state)


def _adapters(kind: str) -> dict[str, Adapter]:
    name = kind.lower()
    module = Adapter(
        "forward",
        partial(_module_forward, name),
        partial(_probe_module, name),
        partial(_module_obstacle, name),
        bypassed=(f"_{name}",),
    )
    helpers = (f"_{name}", f"_{name}_cell", "check_forward_args")
    layer = Adapter("forward", _layer_forward, _probe_layer, _layer_obstacle, bypassed=helpers)
    return {f"{_SOURCE}.{kind}Module": module, f"{_SOURCE}.{kind}": layer}


ADAPTERS = _adapters("LSTM") | _adapters("GRU")
