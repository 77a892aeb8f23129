"""What each of Keras's back ends supplies."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType

import keras

from ._cells import Activation, Value
from ._loop import Loop

_OLDEST_KERAS = "3.10"
"""Early releases compute something else under recurrent dropout."""
_OLDEST_JAXLIB = "0.6.2"
"""The handlers read XLA's structures, so a release that has not been tried could crash."""


@dataclass(frozen=True)
class Backend:
    run: Callable[[Loop, Value | None, Sequence[Value]], list[Value]]
    """The results of a loop, for a mask and operands of float32 or float64. They can be differentiated."""
    is_exporting: Callable[[], bool]
    """Whether operations are being recorded for use without unpad."""
    obstacle: Callable[[Value | None], str | None]
    """Why the engine takes no call on this input, or with None, on any. None if it does."""
    activations: Mapping[Activation, str]
    """Its own functions that are one of Keras's activations."""
    other_slopes: frozenset[str] = frozenset()
    """The activations whose slope at zero is that of `OTHER_SLOPES`."""
    hide: Callable[[Callable[..., Value]], Callable[..., Value]] = lambda function: function
    """Keeps a compiler of Python code out of a function, and out of all that it calls."""
    refuses_jit: bool = False
    """What a model compiles with `jit_compile=True` cannot hold the engine."""
    masked_output_is_state: bool = False
    """Its loop gives the state at a masked step, and has no use for `zero_output_for_mask` when unrolled."""


def _too_old(package: str, oldest: str) -> str | None:
    installed = importlib.import_module(package).__version__
    found, needed = ([int(number) for number in re.findall(r"\d+", version)] for version in (installed, oldest))
    return f"{package} {installed} is older than {oldest}" if found < needed else None


def obstacle() -> str | None:
    """Why no layer is served with the libraries that are installed. None if layers are."""
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax", "torch"):
        return f"the back end is {name}"
    return _too_old("keras", _OLDEST_KERAS) or (_too_old("jaxlib", _OLDEST_JAXLIB) if name == "jax" else None)


def load() -> Backend | None:
    """That of Keras, or None if there is an `obstacle`."""
    if obstacle():
        return None
    backend: Backend = importlib.import_module(f"._{keras.backend.backend()}", __package__).BACKEND
    return backend


def callers() -> Iterator[str]:
    """The functions that are running, as `package.module.function`.

    Exporters trace a model as its own training does, and tell it nothing: only the call stack shows the difference.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        frame = frame.f_back
