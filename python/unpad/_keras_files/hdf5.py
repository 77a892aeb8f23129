"""What a `.keras` or `.h5` file holds, as inert data. Nothing in it is run, and nothing outside it is read."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .._arrays import Array

if TYPE_CHECKING:
    import h5py

_MAGIC = b"\x89HDF\r\n\x1a\n"
_WEIGHTS = "model.weights.h5"
_MAX_DEPTH = 64
_BUILT_IN_FILTERS = {1, 2, 3, 32000}
"""Deflate, shuffle, checksums and LZF. For any other, HDF5 would look for a plug-in to run."""

DAMAGE = (
    *(OSError, RuntimeError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error),
    *(LookupError, TypeError, AttributeError),
)
"""What a damaged container raises, and what a configuration of the wrong form does."""


class NoH5pyError(ImportError, ValueError):
    """The optional dependency is missing, so the file cannot be read."""


@dataclass
class File:
    """Paths have slashes between their parts, and none at either end."""

    budget: int
    """The bytes that may still be read."""
    config: Any = None
    """The model's configuration, unless the file has weights alone."""
    version: int | None = None
    """The major version of the Keras that wrote it."""
    arrays: dict[str, "h5py.Dataset"] = field(default_factory=dict)
    groups: dict[str, str | None] = field(default_factory=dict)
    """Each with the name that it records."""

    def spend(self, what: str, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise ValueError(f"{what} claims more memory than the limit of 128 MiB plus 64 times the file's size.")

    def read(self, path: str) -> Array:
        dataset = self.arrays[path]
        self.spend(path, 8 * dataset.size)
        properties = dataset.id.get_create_plist()
        filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
        if not filters <= _BUILT_IN_FILTERS:
            raise ValueError(f"{path} is compressed by a plug-in of HDF5, which unpad does not run.")
        if dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2:  # bf16 is the upper half of f32
            return (np.asarray(dataset).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if dataset.dtype.kind != "f":
            raise ValueError(f"{path} has dtype {dataset.dtype}, but weights must be f16, bf16, f32 or f64.")
        return np.asarray(dataset)


def _open(source: str | bytes) -> IO[bytes]:
    return open(source, "rb") if isinstance(source, str) else io.BytesIO(source)


def is_keras(source: str | bytes) -> bool:
    """Whether this regular file, or this content, is HDF5 or an archive of Keras's."""
    with _open(source) as stream:
        if stream.read(len(_MAGIC)) == _MAGIC:
            return True
        try:
            return _WEIGHTS in zipfile.ZipFile(stream).namelist()
        except (*DAMAGE, ValueError):
            return False


def _text(value: object) -> str | None:
    return value.decode() if isinstance(value, bytes) else value if isinstance(value, str) else None


def _add_members(file: File, group: "h5py.Group", prefix: str, above: tuple["h5py.Group", ...]) -> None:
    import h5py

    if len(above) > _MAX_DEPTH or group in above:
        raise ValueError(f"its groups nest more than {_MAX_DEPTH} deep, or in a cycle.")
    for name in group:
        path = prefix + name.replace("\\", "/")  # Some releases joined paths as Windows does.
        file.spend("its list of groups", 4096 + len(path))
        # A soft link can lead to an external one, and Keras writes neither.
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{path} is a link, which may lead to another file.")
        member = group[name]
        if isinstance(member, h5py.Group):
            file.groups[path] = _text(member.attrs.get("name"))
            _add_members(file, member, f"{path}/", (*above, group))
        elif isinstance(member, h5py.Dataset):
            if member.external or member.is_virtual:
                raise ValueError(f"{path} is a link to data in another file.")
            file.arrays[path] = member


@contextmanager
def opened(source: str | bytes) -> Iterator[File]:
    """`source` is a path or the content of a file for which `is_keras` holds."""
    try:
        import h5py
    except ImportError:
        raise NoH5pyError('Keras\'s HDF5 files need h5py: pip install "unpad[h5]".') from None
    size = os.path.getsize(source) if isinstance(source, str) else len(source)
    file = File(budget=(128 << 20) + 64 * size)
    with _open(source) as stream:
        config: str | bytes | None = None
        version, weights = None, stream
        if stream.read(len(_MAGIC)) != _MAGIC:
            archive = zipfile.ZipFile(stream)

            def entry(name: str) -> bytes:
                file.spend(name, archive.getinfo(name).file_size)
                return archive.read(name)

            config, version = entry("config.json"), json.loads(entry("metadata.json")).get("keras_version")
            weights = io.BytesIO(entry(_WEIGHTS))
        with h5py.File(weights, "r") as root:
            _add_members(file, root, "", ())
            config = config or _text(root.attrs.get("model_config"))
            version = version or _text(root.attrs.get("keras_version"))
            file.config = json.loads(config) if config else None
            file.version = int(version.partition(".")[0]) if version else None
            yield file
