"""Puts our time loop into a model's layers, and takes it out.

A layer keeps its class, its weights and its configuration. It only gains an attribute, `inner_loop`, which hides the
method of that name, and which Keras does not save.
"""

import sys
import warnings
from types import MethodType
from typing import Any, TypeAlias, TypeVar

Layer: TypeAlias = Any
"""A `keras.Layer`. Keras has no annotations."""
M = TypeVar("M")


def accelerate(model: M) -> M:
    """Has the `LSTM`, `GRU`, `SimpleRNN` and `Bidirectional` layers of `model` run on unpad's engine, and returns it.

    `model` is a Keras 3 model or layer, compiled or not, and is changed in place. A recurrent layer that cannot be
    served runs as before, with a warning that says why.
    """
    layers = _layers_of(model)
    from . import _layer

    recurrent = list(filter(_layer.is_recurrent, layers))
    if not recurrent:
        advice = "" if layers[0].built else " If it makes its layers when it is built, build it first."
        warnings.warn(f"unpad found no recurrent layer in {layers[0].name!r}.{advice}", stacklevel=2)
    served = []
    for layer in recurrent:
        if reason := _layer.obstacle(layer):
            warnings.warn(_layer.refusal(layer, reason), stacklevel=2)
        else:
            served.append(layer)
    if served and _layer.is_compiled_without_engine(model):
        reason = "it has jit_compile=True, so only its direct calls are served"
        warnings.warn(_layer.refusal(model, reason), stacklevel=2)
    for layer in served:
        layer.inner_loop = MethodType(_layer.inner_loop, layer)
    _forget_traces(layers)
    return model


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, and returns `model`."""
    layers = _layers_of(model)
    from . import _layer

    for layer in filter(_layer.is_accelerated, layers):
        del layer.inner_loop
    _forget_traces(layers)
    return model


def _layers_of(model: Layer) -> list[Layer]:
    """`model` and all that is nested in it."""
    is_layer = isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))
    if not is_layer:
        kind = f"{type(model).__module__}.{type(model).__qualname__}"
        raise TypeError(f"the model is of type {kind}, but must be a model or a layer of Keras 3.")
    return list(model._flatten_layers())


def _forget_traces(layers: list[Layer]) -> None:
    """A model that has run keeps compiled functions, with the other loop in them.

    That may be so even if no layer has just been changed: another model that shares them may have been converted first.
    """
    for model in layers:
        for job in ("train", "test", "predict"):
            if getattr(model, f"{job}_function", None) is not None:
                getattr(model, f"make_{job}_function")(force=True)
