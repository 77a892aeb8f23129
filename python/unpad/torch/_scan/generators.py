"""Notices that a step has drawn random numbers which the trace would hold as constants.

Asking Python and NumPy for their Mersenne twisters' states would make a call's Python a quarter slower. So a twister is
read where it lies, if that is inside its object and a trial finds the public state there. Otherwise it is asked.
"""

import ctypes
import pickle
import random
from collections.abc import Sequence

import numpy as np
import torch

_TWISTER_BYTES = 2500
"""624 words, and the place among them."""
_HEADER_BYTES = object.__basicsize__

_PYTHONS: random.Random = random.random.__self__  # type: ignore[attr-defined]


def _bytes_at(address: int) -> bytes:
    return ctypes.string_at(address, _TWISTER_BYTES)


def _holds(owner: object, address: int, words: Sequence[int]) -> bool:
    is_inside = 0 <= address - id(owner) <= type(owner).__basicsize__ - _TWISTER_BYTES
    return is_inside and _bytes_at(address) == np.array(words, np.uint32).tobytes()


def _are_twisters_readable() -> bool:
    pythons, numpys = random.Random(0), np.random.MT19937(0)
    (*words, place), state = pythons.getstate()[1], numpys.state["state"]
    is_pythons = _holds(pythons, id(pythons) + _HEADER_BYTES, [place, *words])
    return is_pythons and _holds(numpys, numpys.ctypes.state_address, [*state["key"], state["pos"]])


_ARE_TWISTERS_READABLE = _are_twisters_readable()


def generator_states(device: torch.device) -> tuple[object, ...]:
    """Those of PyTorch's, NumPy's and Python's own generators. PyTorch has one more for a `device` that is a GPU."""
    state, numpys = torch.default_generator.get_state(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    if device.type == "cuda":
        state = torch.cat([state, torch.cuda.get_rng_state(device)])
    pytorchs = ctypes.string_at(state.data_ptr(), state.nbytes)
    if _ARE_TWISTERS_READABLE and type(numpys) is np.random.MT19937 and type(_PYTHONS) is random.Random:
        return pytorchs, _bytes_at(numpys.ctypes.state_address), _bytes_at(id(_PYTHONS) + _HEADER_BYTES)
    return pytorchs, pickle.dumps(numpys.state), random.getstate()
