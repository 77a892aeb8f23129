"""The inputs on which `unpad bench` runs a model: the user's own, or random ones."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


class Input(Protocol):
    """An input of a model, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


def _named(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} does not start with a name and '='")
    return name, value


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, value = _named(text)
    sizes = value.strip("[]()").replace("x", " ").replace(",", " ").split()
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of sizes, such as 50,1,128")
    return name, tuple(map(int, sizes))


def size(text: str) -> tuple[str, int]:
    name, value = _named(text)
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{value!r} is not a size")
    return name, int(value)


def bounds(text: str) -> tuple[str, tuple[float, float]]:
    name, value = _named(text)
    low, _, high = value.partition(":")
    if not -np.inf < float(low) <= float(high or low) < np.inf:
        raise argparse.ArgumentTypeError(f"{value!r} is neither a number nor a range from low to high")
    return name, (float(low), float(high or low))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--inputs", metavar="FILE.npz", help="arrays named as the model's inputs; the rest are random")
    parser.add_argument("--shape", type=shape, metavar="INPUT=50,1,128", help="a random input's shape", **repeated)
    parser.add_argument(
        "--size", type=size, metavar="AXIS=50", help="the size of a named axis, in all inputs", **repeated
    )
    parser.add_argument(
        "--values",
        type=bounds,
        metavar="INPUT=LOW[:HIGH]",
        help="a random input's range, ends included. By default floats are normal and integers are 0 or 1, "
        "but an input with 'len' in its name holds the full length of each sequence",
        **repeated,
    )


def _dtype(declared: Input) -> np.dtype[Any]:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    if _DTYPES.get(name, name) not in np.sctypeDict:
        raise ValueError(f"the input {declared.name!r} is a {declared.type}, which NumPy does not have.")
    return np.dtype(_DTYPES.get(name, name))


def _read(path: str, declared: Mapping[str, Input]) -> Feeds:
    with open(path, "rb") as file:
        try:
            stored = np.load(file)
            arrays = dict.fromkeys(list(declared)[:1], stored) if isinstance(stored, np.ndarray) else dict(stored)
        except Exception as error:
            raise ValueError(f"{path} is not a .npz or .npy file of plain arrays: {error}") from error
    _check_names(path, arrays, list(declared), "inputs")
    for name, array in arrays.items():
        if not np.can_cast(array.dtype, _dtype(declared[name]), "same_kind"):
            raise ValueError(f"{name!r} in {path} is {array.dtype}, but the model takes a {declared[name].type}.")
    return {name: np.asarray(array, _dtype(declared[name]), order="C") for name, array in arrays.items()}


def _check_names(source: str, given: Mapping[str, object], known: Sequence[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{source} names {name!r}, but the {what} are {list(known)}.")


def _shapes(
    declared: Sequence[Input], given: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    """An axis has the size that an axis of the same name has in another input."""
    known: dict[int | str | None, int] = {}
    for each in declared:
        known.update((axis, n) for axis, n in zip(each.shape, given.get(each.name, ()), strict=False) if axis)
    known.update(sizes.items())
    shapes = dict(given)
    for each in (each for each in declared if each.name not in given):
        if any(not isinstance(axis, int) and axis not in known for axis in each.shape):
            raise ValueError(
                f"the input {each.name!r} has shape {each.shape}. "
                f"Give its sizes with --shape {each.name}=... or --size AXIS=..., or the input itself with --inputs."
            )
        shapes[each.name] = tuple(axis if isinstance(axis, int) else known[axis] for axis in each.shape)
    return shapes


def _full_length(name: str, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The time axis of the first input whose first two axes are time and this input's batch, in either order."""
    batch = int(np.prod(shapes[name]))
    for other, sizes in shapes.items():
        if other != name and len(sizes) >= 2 and batch in sizes[:2]:
            return sizes[1] if sizes[0] == batch else sizes[0]
    raise ValueError(f"the input {name!r} seems to hold lengths. Give their range with --values {name}=LOW:HIGH.")


def make(declared: Sequence[Input], arguments: argparse.Namespace) -> tuple[Feeds, dict[str, str]]:
    """An array for each input, and where its values are from."""
    feeds = {} if arguments.inputs is None else _read(arguments.inputs, {each.name: each for each in declared})
    origins = dict.fromkeys(feeds, f"from {arguments.inputs}")
    drawn = [each for each in declared if each.name not in feeds]
    given, sizes, ranges = dict(arguments.shape), dict(arguments.size), dict(arguments.values)
    _check_names("--shape", given, [each.name for each in drawn], "random inputs")
    _check_names("--values", ranges, [each.name for each in drawn], "random inputs")
    axes = {axis for each in drawn for axis in each.shape if isinstance(axis, str)}
    _check_names("--size", sizes, sorted(axes), "named axes")
    shapes = _shapes(declared, given | {name: array.shape for name, array in feeds.items()}, sizes)

    rng = np.random.default_rng(0)
    for each in drawn:
        name, dtype = each.name, _dtype(each)
        if dtype.kind in "iu" and "len" in name.lower() and name not in ranges:
            ranges[name] = (_full_length(name, shapes),) * 2
        low, high = ranges.get(name, (0, 1))
        origins[name] = f"all {low:g}" if low == high else f"random, {low:g} to {high:g}"
        values: NDArray[np.number[Any]]
        if dtype.kind != "f":
            values = rng.integers(int(low), int(high), shapes[name], endpoint=True)
        elif name in ranges:
            values = rng.uniform(low, high, shapes[name])
        else:
            values, origins[name] = rng.standard_normal(shapes[name]), "random, normal"
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds, origins
