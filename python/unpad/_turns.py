"""A lock that never leaves the child of a fork waiting for a thread that it does not have."""

import os
import threading
import weakref
from contextlib import AbstractContextManager


class _Abandoned(AbstractContextManager[None]):
    def __init__(self, message: str) -> None:
        self._message = message

    def __enter__(self) -> None:
        raise RuntimeError(self._message)

    def __exit__(self, *_: object) -> None:
        pass


class Turns:
    """`with turns.lock:` takes turns. In a child that was forked during another thread's turn it raises `refusal`."""

    def __init__(self, refusal: str) -> None:
        self.lock: AbstractContextManager[object] = threading.RLock()
        self._refusal = refusal
        _LOCKS[self] = self.lock


_LOCKS: "weakref.WeakKeyDictionary[Turns, threading.RLock]" = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    for turns, lock in list(_LOCKS.items()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            turns.lock = _Abandoned(turns._refusal)
            # In a later child, a new thread may have been given the lost owner's identity.
            del _LOCKS[turns]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
