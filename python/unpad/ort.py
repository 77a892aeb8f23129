"""Whole ONNX models in ONNX Runtime, with their recurrent nodes on unpad.

It needs the `ort` extra, and must be imported by name.
"""

import ctypes
import json
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["PROVIDER", "InferenceSession", "Node", "library_path", "register"]

PROVIDER = "UnpadExecutionProvider"
"""The provider's name, as in `get_providers()`."""

_CPU = "CPUExecutionProvider"
_EXTENDED: "weakref.WeakSet[onnxruntime.SessionOptions]" = weakref.WeakSet()
"""The options that have the provider already. The runtime refuses to make a session that has it twice."""

_Provider = str | tuple[str, dict[str, Any]]
_T = TypeVar("_T")


class Node(NamedTuple):
    """A recurrent node of a session's model."""

    name: str
    """Its name, or that of its first output if it has none."""
    op_type: str
    claimed: bool
    """Whether unpad runs it."""
    reason: str | None
    """Why it is left to the runtime."""


def library_path() -> str:
    """The provider's shared library. It needs no Python, so the runtime's other languages can register it too."""
    name = {"win32": "unpad_ort.dll", "darwin": "libunpad_ort.dylib"}.get(sys.platform, "libunpad_ort.so")
    return str(Path(__file__).with_name(name))


def _devices() -> list[onnxruntime.OrtEpDevice]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER][:1]


def _options_for(sess_options: onnxruntime.SessionOptions | None) -> dict[str, str]:
    if sess_options is None:
        return {}
    if not isinstance(sess_options, onnxruntime.SessionOptions):
        kind = type(sess_options).__name__
        raise TypeError(f"sess_options is a {kind}, but must be an onnxruntime.SessionOptions.")
    return {"threads": str(max(sess_options.intra_op_num_threads, 0))}


def _given_options(providers: Sequence[_Provider], options: Sequence[dict[str, Any]] | None) -> dict[str, str]:
    """Those for our provider. The runtime would answer a bad one by making the session without it."""
    if isinstance(providers, str):
        raise TypeError(f"providers is the string {providers!r}, but must be a list of names.")
    pairs = [each for each in providers if not isinstance(each, str)] + list(
        zip(providers, options or [], strict=False)
    )
    given = {key: str(value) for name, own in pairs if name == PROVIDER for key, value in dict(own).items()}
    for key, value in given.items():
        if key != "threads":
            raise ValueError(f"{PROVIDER} has no option {key!r}. Its one option is 'threads'.")
        if not (value.isascii() and value.isdecimal()):
            raise ValueError(f"the option threads is {value!r}, but must be the session's number of threads, or 0.")
    return given


def _add_to(sess_options: onnxruntime.SessionOptions, options: dict[str, str]) -> None:
    if sess_options not in _EXTENDED:
        sess_options.add_provider_for_devices(_devices(), options)
        _EXTENDED.add(sess_options)


def register(sess_options: onnxruntime.SessionOptions | None = None) -> None:
    """Load the provider into ONNX Runtime, and add it to `sess_options`. Calling it again changes nothing.

    A session that is made with those options, and with no `providers`, then runs its recurrent nodes on unpad.
    """
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23):
        raise ImportError(f"ONNX Runtime is {onnxruntime.__version__}, but unpad.ort needs 1.23 or later.")
    _options_for(sess_options)
    if not _devices():
        try:
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())
        except Exception:
            # Another thread may have come first.
            if not _devices():
                raise
    if sess_options is not None:
        # The provider counts the threads itself here, since their number may yet be changed.
        _add_to(sess_options, {})


def _last_report() -> list[Node]:
    report = ctypes.CDLL(library_path()).UnpadLastReport
    report.restype = ctypes.c_char_p
    return [Node(**entry, claimed=entry["reason"] is None) for entry in json.loads(report())]


def _name(provider: _Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """ONNX Runtime's session, with unpad's provider before those that are named."""

    recurrent_nodes: list[Node]
    """Every `LSTM`, `GRU`, `RNN` and `DynamicQuantizeLSTM` node, in subgraphs too, with the claimed ones first."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        register()
        own_options, given = _options_for(sess_options), _given_options(providers or [], provider_options)
        has_providers = sess_options is not None and sess_options.has_providers() and not providers
        if PROVIDER in onnxruntime.get_available_providers() and not has_providers:
            providers, provider_options = _with_ours_first(own_options, providers or [_CPU], provider_options)
        elif any(_name(provider) not in (PROVIDER, _CPU) for provider in providers or []):
            raise ValueError(
                f"ONNX Runtime {onnxruntime.__version__} cannot take unpad's provider beside those named in providers. "
                "Add them to sess_options with add_provider, after unpad.ort.register(sess_options)."
            )
        else:
            # An older runtime only takes a plug-in from the options, and has no way to copy those.
            sess_options = onnxruntime.SessionOptions() if sess_options is None else sess_options
            providers = provider_options = None
            _add_to(sess_options, given)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self._read_report()

    def set_providers(
        self,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """As the runtime's: the session is made again, and has unpad's provider only if it is among these."""
        _given_options(providers or [], provider_options)
        super().set_providers(providers, provider_options)
        self._read_report()

    def _read_report(self) -> None:
        self.recurrent_nodes = _last_report() if PROVIDER in self.get_providers() else []


def _with_ours_first(
    own_options: dict[str, str], providers: Sequence[_Provider], options: Sequence[dict[str, Any]] | None
) -> tuple[Sequence[_Provider], Sequence[dict[str, Any]] | None]:
    """The runtime takes options either beside each name or in a list of their own."""
    if PROVIDER not in map(_name, providers):
        if options is None:
            return [(PROVIDER, own_options), *providers], None
        return [PROVIDER, *providers], [own_options, *options]
    # It is last in `get_available_providers()`, where it would get no node.
    place = [_name(provider) for provider in providers].index(PROVIDER)
    return _moved_first(providers, place), options and _moved_first(options, place)


def _moved_first(items: Sequence[_T], place: int) -> list[_T]:
    return [*items[place : place + 1], *items[:place], *items[place + 1 :]]
