"""Notices that a step has drawn random numbers which the trace would hold as constants."""

import ctypes
import pickle
import random

import numpy as np
import torch

_TWISTER_BYTES = 2500
"""A Mersenne twister's 624 words, and its place among them."""


def _is_twister_readable() -> bool:
    """Whether the address that NumPy gives for a twister's state is inside the object, and has all of that state."""
    twister = np.random.MT19937(0)
    address, state = twister.ctypes.state_address, twister.state["state"]
    if not id(twister) <= address <= id(twister) + type(twister).__basicsize__ - _TWISTER_BYTES:
        return False
    return ctypes.string_at(address, _TWISTER_BYTES) == np.array([*state["key"], state["pos"]], np.uint32).tobytes()


_IS_TWISTER_READABLE = _is_twister_readable()


def _numpys_state() -> bytes:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # A twister's `state` takes as long as tracing six operations.
    if _IS_TWISTER_READABLE and type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    return pickle.dumps(generator.state)


def generator_states() -> tuple[object, ...]:
    """Those of PyTorch's, NumPy's and Python's own generators."""
    return torch.default_generator.get_state().numpy().tobytes(), _numpys_state(), random.getstate()
