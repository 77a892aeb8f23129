"""What is in a model file."""

import io
import os
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from . import _native

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
File: TypeAlias = Path | IO[bytes]


class LayerInfo(NamedTuple):
    """A recurrent layer or stack in a file. All but its name are what the loaded `Rnn` has."""

    name: str
    """What `Rnn.load` takes: the prefix of its keys, or the name of its first ONNX node."""
    cell: str
    input_size: int
    hidden_size: int
    output_size: int
    num_layers: int
    bidirectional: bool


class Entry(NamedTuple):
    """A layer or stack in a file, whether or not it loads."""

    name: str
    parts: list[str]
    """Its keys, or its ONNX nodes from the bottom up."""
    info: LayerInfo | None
    error: str | None
    """Why it does not load."""


class Contents(NamedTuple):
    """What a file holds."""

    format: str
    entries: list[Entry]
    absence: str | None
    """Why there is no entry, if there is none."""


def _check_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError('the file is open as text, but must be open as binary, with "b" in its mode.')
    if not hasattr(file, method):
        raise TypeError(f"path is a {type(file).__name__}, but must be a path or an open binary file.")


def _path_of(file: IO[bytes]) -> str | None:
    """The path of a plain file that is open at its start, if the path still leads to it."""
    raw = getattr(getattr(file, "file", file), "raw", file)  # `tempfile` wraps its files
    if not isinstance(raw, io.FileIO) or isinstance(raw.name, int) or not (raw.readable() and raw.seekable()):
        return None
    file.flush()
    is_same = os.path.isfile(raw.name) and os.path.samestat(os.stat(raw.name), os.fstat(raw.fileno()))
    return os.fsdecode(raw.name) if is_same and file.tell() == 0 else None


def native_source(file: File) -> str | bytes:
    """A path where there is one, since shards and external data lie beside it. Otherwise the rest of the content."""
    if isinstance(file, str | bytes | os.PathLike):
        return os.fsdecode(file)
    _check_binary(file, "read")
    return _path_of(file) or bytes(file.read())


def write(rnn: _native.Rnn, file: File) -> None:
    """Save a layer to a path, or at the position of an open file."""
    if isinstance(file, str | bytes | os.PathLike):
        _native.save(rnn, os.fsdecode(file))
    else:
        _check_binary(file, "write")
        file.write(_native.to_bytes(rnn))


def load(source: str | bytes, name: str | None, nonlinearity: str | None) -> _native.Rnn:
    """`source` is a path, or the content of a file."""
    try:
        return _native.load(source, name, nonlinearity)
    except ValueError:
        from . import _keras_files

        if not _keras_files.is_keras(source):
            raise
    return _keras_files.load(source, name, nonlinearity, {})


def load_keras(path: File, name: str | None, given: dict[str, object]) -> _native.Rnn:
    from . import _keras_files

    source = native_source(path)
    if (format := _contents(source).format) != "Keras":
        raise ValueError(f"the file is not one of Keras's, but: {format}. Open it with Rnn.load.")
    return _keras_files.load(source, name, None, given)


def _contents(source: str | bytes) -> Contents:
    try:
        format, layers, absence = _native.inspect(source)
    except ValueError:
        from . import _keras_files

        if not _keras_files.is_keras(source):
            raise
    else:
        entries = [Entry(name, parts, info and LayerInfo(*info), error) for name, parts, info, error in layers]
        return Contents(format, entries, absence)
    return _keras_files.contents(source)


def contents(path: File) -> Contents:
    """Every recurrent layer of a file, or why there is none."""
    return _contents(native_source(path))


def list_layers(path: File) -> list[LayerInfo]:
    """The recurrent layers and stacks that `Rnn.load` can read from this file.

    A layer that would be refused is left out. If that leaves none of them, the error says why.
    For a file that has none at all, the list is empty, and the command `unpad inspect` gives the reason.
    """
    source = native_source(path)
    try:
        return [LayerInfo(*fields) for fields in _native.list_layers(source)]
    except ValueError:
        from . import _keras_files

        if not _keras_files.is_keras(source):
            raise
    return _keras_files.list_layers(source)


def plain_attribute(value: Any) -> Any:
    """An ONNX attribute without NumPy's types, and without the bytes that the `onnx` package has for strings."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain_attribute(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
