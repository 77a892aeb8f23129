"""Packed weights that are kept between calls. They live here, so that no copy or pickle of a module has them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _native
from . import _private
from ._bridge import check_model, view
from ._engine import Run
from ._steps import by_field

M = TypeVar("M", bound=nn.Module)

_NONLINEARITIES = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}


class _Packed(NamedTuple):
    rnn: _native.Rnn
    rounds: bool
    stamps: Sequence[tuple[object, ...]]
    sources: list[Tensor]
    """Held so that no other tensor can get their addresses."""


class Freezable:
    """Marks the modules whose calls ask for `packed_weights`."""


_FROZEN: WeakKeyDictionary[nn.Module, _Packed | None] = WeakKeyDictionary()
_has_frozen = False
"""Whether `freeze` was ever called. A weak dictionary is written in Python, and a small call notices asking it."""


def _pack(run: Run, weights: Sequence[Tensor]) -> _native.Rnn:
    structure = run.structure
    dtype = torch.promote_types(weights[0].dtype, torch.float32)
    arrays = []
    for index, fields in enumerate(by_field(structure, weights)):
        layer, is_reverse = divmod(index, structure.directions)
        suffix = f"_l{layer}_reverse" if is_reverse else f"_l{layer}"
        arrays += [(field + suffix, view(weight.to(dtype))) for field, weight in fields.items()]
    rnn = _native.Rnn.from_state_dict(arrays, "", _NONLINEARITIES.get(structure.mode))
    return rnn.with_precision("fast-bf16") if run.rounds else rnn


def packed_weights(module: nn.Module, run: Run, weights: Sequence[Tensor]) -> _native.Rnn | None:
    """Those of a frozen module. They are packed again after any change that PyTorch tracks."""
    if not _has_frozen or module not in _FROZEN:
        return None
    stamps = [(w.data_ptr(), w.shape, w.stride(), 0 if w.is_inference() else _private.version(w)) for w in weights]
    packed = _FROZEN.get(module)
    if packed is None or packed.stamps != stamps or packed.rounds != run.rounds:
        sources = [weight.detach() for weight in weights]
        packed = _FROZEN[module] = _Packed(_pack(run, sources), run.rounds, stamps, sources)
    return packed.rnn


def is_frozen(module: nn.Module) -> bool:
    return _has_frozen and module in _FROZEN


def freeze(model: M) -> M:
    """Let the accelerated layers and cells of `model` keep packed weights between calls, and return `model`.

    They serve the calls that need no gradient, and are packed by the first call. A later write that PyTorch
    does not track, such as one through `.data`, takes effect only after another `freeze`, or `unfreeze`.
    """
    global _has_frozen
    check_model(model)
    modules = [module for module in model.modules() if isinstance(module, Freezable)]
    if not modules:
        raise ValueError("the model has no accelerated layer or cell to freeze. Call accelerate first.")
    _has_frozen = True
    _FROZEN.update(dict.fromkeys(modules))
    return model


def unfreeze(model: M) -> M:
    """Drop the packed weights that `freeze` keeps, and return `model`."""
    check_model(model)
    for module in model.modules():
        if isinstance(module, Freezable):
            _FROZEN.pop(module, None)
    return model
