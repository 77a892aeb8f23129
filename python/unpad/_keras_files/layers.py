"""Finds the weights of recurrent cells in a Keras file, and pairs them with what its configuration says.

There are two arrangements. In a `.keras` or `.weights.h5` file paths come from classes, as in
`layers/lstm_1/cell/vars/0`. In an `.h5` file they come from names, as in `encoder/encoder/lstm_cell/kernel:0`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from .hdf5 import File

Settings: TypeAlias = Mapping[str, object]
"""Entries of a layer's configuration, by Keras's names."""
Config: TypeAlias = Any
"""An object as Keras serialises it: its `class_name`, its `config`, and perhaps its `module`."""

_KINDS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn"}
_ROLES = ("kernel", "recurrent_kernel", "bias")
_SIDES = ("forward", "backward")
_NAMED_ROOT = "model_weights/"


@dataclass(frozen=True)
class Direction:
    """One cell. Without a configuration it has no `kind` and no `settings`."""

    paths: dict[str, str]
    """Of its arrays: `kernel`, `recurrent_kernel`, `bias`, and whatever else a subclass has added."""
    kind: str | None = None
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    file: File
    name: str
    directions: list[Direction]
    merge_mode: object = "concat"

    def keys(self) -> list[str]:
        return [path for direction in self.directions for path in direction.paths.values()]

    def halves(self) -> list["Layer"]:
        """Each direction of a bidirectional layer by itself."""
        sides = zip(_SIDES, self.directions, strict=True) if len(self.directions) == 2 else ()
        return [Layer(self.file, f"{self.name}/{side}", [direction]) for side, direction in sides]


def _cells(file: File) -> dict[str, dict[str, str]]:
    """For the path of each cell, the paths of its arrays by their roles."""
    owners: dict[str, dict[str, str]] = {}
    for path in file.arrays:
        owner, _, leaf = path.rpartition("/")
        if re.search(r"(^|/|_)cell(_\d+)?/vars$", owner):
            owners.setdefault(owner.removesuffix("/vars"), {})[
                dict(zip("012", _ROLES, strict=True)).get(leaf, leaf)
            ] = path
        elif not path.startswith("optimizer"):
            role = re.sub(r"(_\d+)?(:\d+)?$", "", leaf)
            roles = owners.setdefault(owner, {})
            roles[leaf if role in roles else role] = path

    def is_cell(roles: dict[str, str]) -> bool:
        return all(role in roles and file.arrays[roles[role]].ndim == 2 for role in _ROLES[:2])

    return {owner: roles for owner, roles in owners.items() if is_cell(roles)}


def _own_class(config: Config) -> str | None:
    """The name of its class, if that is one of Keras's own. A subclass may compute anything."""
    is_keras = re.match(r"(tf_|tensorflow\.(python\.)?)?keras\b", config.get("module") or "keras")
    return str(config["class_name"]) if is_keras else None


def _side(path: str) -> tuple[str, str] | None:
    """For a cell of a bidirectional layer: the path of that layer, and which of `_SIDES` the cell is."""
    found = re.match(r"(.*)/(forward|backward)_[^/]*(/|$)", path)
    return (found[1], found[2]) if found else None


@dataclass(frozen=True)
class _Scope:
    """The part of a file that belongs to one object of the configuration."""

    file: File
    names: tuple[str, ...]
    path: str
    cells: list[str]

    def within(self, path: str) -> "_Scope":
        return replace(self, path=path, cells=[cell for cell in self.cells if f"{cell}/".startswith(f"{path}/")])

    def members(self, configs: list[Config], containers: list[str]) -> Iterator[tuple["_Scope", Config]]:
        """The scopes of a model's layers, or of stacked cells. One whose weights cannot be told is left out."""
        for config in configs:
            name = config["config"]["name"]
            named = replace(self, names=(*self.names, name))
            if not any(cell.startswith(_NAMED_ROOT) for cell in self.cells):
                yield from ((named.within(path), config) for path in self._groups_of(config, configs, containers))
            elif not self.path:
                yield named.within(_NAMED_ROOT + name), config
            else:  # Deeper paths leave out the names of models, and may leave out those of wrappers.
                is_model = "layers" in config["config"]
                own = [cell for cell in self.cells if is_model or f"/{name}/" in f"{cell}/"[len(self.path) :]]
                yield replace(named, cells=own), config

    def _groups_of(self, config: Config, siblings: list[Config], containers: list[str]) -> list[str]:
        """The group of one of `siblings`, which are numbered in order within their class, if it can be told."""
        alike = [sibling for sibling in siblings if sibling["class_name"] == config["class_name"]]
        for container in containers:
            prefix, numbered = f"{self.path}/{container}/".lstrip("/"), []
            for path in self.file.groups:
                found = path.startswith(prefix) and re.fullmatch(r"(\w+?)(?:_(\d+))?", path[len(prefix) :])
                if found and found[1].replace("_", "") == config["class_name"].lower():
                    numbered.append((int(found[2] or 0), path))
            paths = [path for _, path in sorted(numbered)]
            # Newer releases record each layer's name.
            if paths and all(recorded := [self.file.groups.get(f"{path}/vars") for path in paths]):
                return [path for path, name in zip(paths, recorded, strict=True) if name == config["config"]["name"]][
                    :1
                ]
            if len(paths) == len(alike):
                return [path for path, sibling in zip(paths, alike, strict=True) if sibling is config]
        return []

    def side(self, side: str) -> "_Scope":
        """A backward layer of the user's own may have any name, so it is whatever is not the forward one."""
        forward = [cell for cell in self.cells if (_side(cell) or ("", ""))[1] == "forward"]
        return replace(self, cells=[cell for cell in self.cells if (cell in forward) == (side == "forward")])


class _Finder:
    def __init__(self, file: File) -> None:
        self.file = file
        self.unclaimed = _cells(file)

    def configured(self, scope: _Scope, config: Config, outer: Settings) -> Iterator[Layer]:
        """The layers in one object of the configuration. `outer` is what an `RNN` says for the cells in it."""
        if not scope.cells:
            return
        settings, own_class, name = config["config"], _own_class(config), "/".join(scope.names)
        if isinstance(settings, list) or "layers" in settings:  # An early `Sequential` is a list.
            layers = settings if isinstance(settings, list) else settings["layers"]
            for inner, layer in scope.members(layers, ["layers", "_layer_checkpoint_dependencies"]):
                yield from self.configured(inner, layer, {})
        elif own_class == "Bidirectional":
            yield from self._bidirectional(scope, settings)
        elif own_class == "TimeDistributed":
            inner = scope if scope.path.startswith(_NAMED_ROOT) else scope.within(f"{scope.path}/layer")
            yield from self.configured(inner, settings["layer"], {})
        elif own_class == "StackedRNNCells":
            for inner, cell in scope.members(settings["cells"], ["cell/cells"]):
                yield from self.configured(inner, cell, outer)
        elif own_class == "RNN" and _own_class(settings["cell"]) == "StackedRNNCells":
            yield from self.configured(scope, settings["cell"], settings)
        elif direction := self._direction(scope, config, outer):
            del self.unclaimed[scope.cells[0]]
            yield Layer(self.file, name, [direction])

    def _direction(self, scope: _Scope, config: Config, outer: Settings) -> Direction | None:
        if _own_class(config) == "RNN":
            return self._direction(scope, config["config"]["cell"], config["config"])
        kind = _KINDS.get((_own_class(config) or "").removesuffix("Cell"))
        if kind is None or len(scope.cells) != 1 or scope.cells[0] not in self.unclaimed:
            return None
        # Releases that had no such argument left it out.
        settings = {"use_bias": True, "reset_after": False, "time_major": False, **outer, **config["config"]}
        return Direction(self.unclaimed[scope.cells[0]], kind, settings)

    def _bidirectional(self, scope: _Scope, settings: Config) -> Iterator[Layer]:
        first = settings["layer"]
        mirrored = {**first, "config": {**first["config"], "go_backwards": not first["config"].get("go_backwards")}}
        forward = self._direction(scope.side("forward"), first, {})
        backward = self._direction(scope.side("backward"), settings.get("backward_layer") or mirrored, {})
        if forward and backward:
            for side in _SIDES:
                del self.unclaimed[scope.side(side).cells[0]]
            yield Layer(self.file, "/".join(scope.names), [forward, backward], settings.get("merge_mode", "concat"))

    def _name(self, path: str) -> str:
        """For the layer that the cell or wrapper at `path` belongs to."""
        parts = path.removeprefix(_NAMED_ROOT).split("/")
        if (
            len(parts) > 1
            and "cells" not in parts
            and re.fullmatch(r"cell|(lstm|gru|simple_rnn)_cell(_\d+)?", parts[-1])
        ):
            parts.pop()
        names = [self.file.groups.get("/".join([*parts[: end + 1], "vars"])) or part for end, part in enumerate(parts)]
        kept = [name for name in names if name not in ("layers", "_layer_checkpoint_dependencies", "cell", "cells")]
        return "/".join(dict.fromkeys(kept))

    def unconfigured(self) -> Iterator[Layer]:
        """The cells that the configuration, if there is one, says nothing of."""
        wrapped: dict[str, dict[str, list[str]]] = {}
        for path in self.unclaimed:
            wrapper, side = _side(path) or (path, "")
            wrapped.setdefault(wrapper, {}).setdefault(side, []).append(path)
        for wrapper, sides in wrapped.items():
            if [len(sides.get(side, [])) for side in _SIDES] == [1, 1]:
                directions = [Direction(self.unclaimed[sides[side][0]]) for side in _SIDES]
                yield Layer(self.file, self._name(wrapper), directions)
            else:
                paths = (path for paths in sides.values() for path in paths)
                yield from (Layer(self.file, self._name(path), [Direction(self.unclaimed[path])]) for path in paths)


def find_layers(file: File) -> list[Layer]:
    """Every recurrent layer, each with a name of its own."""
    finder = _Finder(file)
    layers: list[Layer] = []
    if file.config:
        layers += finder.configured(_Scope(file, (), "", list(finder.unclaimed)), file.config, {})
    layers += finder.unconfigured()
    unique: dict[str, Layer] = {}
    for index, layer in enumerate(layers):
        name = f"{layer.name}#{index}" if layer.name in unique else layer.name
        unique[name] = replace(layer, name=name)
    return list(unique.values())
