"""The recurrent layers of Keras's files, read with h5py and without Keras: file → cells → layers → `Rnn`."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import _native
from .._files import Contents, Entry, LayerInfo
from . import hdf5
from .hdf5 import is_keras
from .layers import Layer, Settings, find_layers
from .prepare import describe, prepare

__all__ = ["contents", "is_keras", "list_layers", "load"]

_ABSENCE = "It has no LSTM, GRU or SimpleRNN with weights. Other cells are code, which is not in the file."


@contextmanager
def _layers(source: str | bytes) -> Iterator[list[Layer]]:
    """Errors get the file's name."""
    title = source if isinstance(source, str) else "the given bytes"
    try:
        with hdf5.opened(source) as file:
            yield find_layers(file)
    except hdf5.NoH5pyError:
        raise
    except ValueError as error:
        raise ValueError(f"{title}: {error}") from None
    except hdf5.DAMAGE as error:
        raise ValueError(f"{title}: it is a cut or corrupt HDF5 or Keras file: {error!r}.") from None


def _entry(layer: Layer) -> Entry:
    try:
        return Entry(layer.name, layer.keys(), describe(layer), None)
    except ValueError as error:
        return Entry(layer.name, layer.keys(), None, str(error))


def contents(source: str | bytes) -> Contents:
    with _layers(source) as layers:
        return Contents("Keras", [_entry(layer) for layer in layers], None if layers else _ABSENCE)


def list_layers(source: str | bytes) -> list[LayerInfo]:
    """Those that load. If there are layers and none does, the first one's error."""
    with _layers(source) as layers:
        entries = [_entry(layer) for layer in layers]
        if entries and not any(entry.info for entry in entries):
            raise ValueError(entries[0].error)
        return [entry.info for entry in entries if entry.info]


def _choose(layers: list[Layer], name: str | None) -> Layer:
    """The layer that has this name, or else the only one whose name ends with it."""
    if not layers:
        raise ValueError(f"there is no recurrent layer in it. {_ABSENCE}")
    chosen = layers
    if name is not None:
        every = [*layers, *(half for layer in layers for half in layer.halves())]
        chosen = [layer for layer in every if layer.name == name]
        chosen = chosen or [layer for layer in every if layer.name.endswith(f"/{name}")]
    if len(chosen) == 1:
        return chosen[0]
    menu = "".join(f'\n  "{layer.name}"' for layer in chosen or layers)
    if name is None:
        raise ValueError(f"it has {len(layers)} recurrent layers. Pass the name of one:{menu}")
    if chosen:
        raise ValueError(f'"{name}" fits several recurrent layers. Pass the whole name of one:{menu}')
    raise ValueError(f'it has no recurrent layer named "{name}". It has:{menu}')


def load(source: str | bytes, name: str | None, nonlinearity: str | None, given: Settings) -> _native.Rnn:
    """`given` adds to what the file says of the layer, and may not contradict it."""
    with _layers(source) as layers:
        layer = _choose(layers, name)
        if nonlinearity is not None:
            if (cell := describe(layer).cell) != "rnn":
                raise ValueError(
                    f"nonlinearity is given, but the layer's cell is {cell}. Only a one-gate RNN takes it."
                )
            given = {**given, "activation": nonlinearity}
        return prepare(layer, given)
