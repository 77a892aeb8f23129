"""The arrays of a state dict that may belong to recurrent layers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import _native
from ._arrays import F32, F64, Array, as_array, float_type, floats

_PARAMETERS = ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
_PLAIN_NAME = re.compile(rf"({'|'.join(_PARAMETERS)})(_l\d+(_reverse)?)?$")


def _recurrent(weights: Mapping[Any, object], path: str = "") -> Iterator[tuple[str, object]]:
    """The entries that look like part of a stack, with those of nested mappings under dotted names."""
    for key in weights:
        name = f"{path}{key}"
        is_recurrent = _native.looks_recurrent(name)
        # Another kind of mapping may read each value from a file when it is asked for.
        value = weights[key] if is_recurrent or isinstance(weights, dict) else None
        if isinstance(value, dict) or (is_recurrent and isinstance(value, Mapping)):
            yield from _recurrent(value, f"{name}.")
        # A number under a name like `weight_hh_dropout` is a setting.
        elif is_recurrent and (not isinstance(value, int | float | str) or _PLAIN_NAME.search(name)):
            yield name, value


def _is_parameter(name: str) -> bool:
    """Whether it holds a layer's values, rather than only mentioning a layer, as an optimiser's state does."""
    return name.rpartition(".")[2].startswith((*_PARAMETERS, "original"))


def recurrent_arrays(weights: Mapping[str, object]) -> list[tuple[str, Array]]:
    """Those entries as arrays of one type: float64 if any weight has it, and otherwise float32."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}, but must map names to arrays: a state dict.")
    found = dict(_recurrent(weights))
    typed = {name: value for name, value in found.items() if _is_parameter(name) and hasattr(value, "dtype")}
    is_f64 = any(float_type(as_array(name, value), F32) == F64 for name, value in typed.items())
    dtype = F64 if is_f64 else F32

    def convert(name: str, value: object) -> Array:
        try:
            return floats(name, value, dtype)
        except (TypeError, ValueError, RuntimeError):
            if _is_parameter(name):
                raise
            return np.empty(0, dtype)  # Its name alone decides whether it is refused.

    return [(name, convert(name, value)) for name, value in found.items()]
