"""Notices that a step has drawn random numbers which the trace would hold as constants."""

import ctypes
import random
from typing import Any

import numpy as np
import torch

_TWISTER_BYTES = 2500
"""A Mersenne twister's words, and its place among them."""

_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]


def _bytes_at(address: int) -> bytes:
    return ctypes.string_at(address, _TWISTER_BYTES)


def generator_states() -> tuple[object, ...]:
    """Those of PyTorch's, NumPy's and Python's own generators.

    The twisters are read where they lie: asking for their states would take as long as tracing a small step.
    """
    pytorchs = torch.default_generator.get_state()
    numpys = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_inline = random.Random.__basicsize__ >= object.__basicsize__ + _TWISTER_BYTES
    return (
        ctypes.string_at(pytorchs.data_ptr(), pytorchs.numel()),
        _bytes_at(numpys.ctypes.state_address) if type(numpys) is np.random.MT19937 else repr(numpys.state),
        _bytes_at(id(_PYTHONS) + object.__basicsize__) if is_inline else random.getstate(),
    )
