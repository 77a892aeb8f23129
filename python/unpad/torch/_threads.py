"""Has the engine run on PyTorch's own threads, which would otherwise spin on its cores."""

import ctypes
import sys
from pathlib import Path

import torch

from .. import _native
from . import _private

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")
_PF_FORKNOEXEC = 0x40


def _may_have_lost_threads() -> bool:
    """Whether this process came from a fork with no `exec`. OpenMP then waits for ever for its parent's threads."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return True
    flags = int(after_name.split()[6])
    return bool(flags & _PF_FORKNOEXEC)


def borrow() -> None:
    """Does nothing unless PyTorch runs on OpenMP, on Linux; the engine then keeps threads of its own."""
    uses_openmp = torch.backends.openmp.is_available()  # type: ignore[no-untyped-call]
    if sys.platform != "linux" or not uses_openmp or _may_have_lost_threads():
        return
    # The order in which the loader bound PyTorch's own calls: a preloaded runtime comes before the one that it ships.
    for scope in (ctypes.CDLL(None), ctypes.CDLL(_private.LIBRARY)):
        if all(hasattr(scope, name) for name in _FUNCTIONS):
            parallel, thread_number = (ctypes.cast(scope[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS)
            _native.borrow_openmp(parallel, thread_number)
            return
