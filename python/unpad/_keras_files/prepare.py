"""A layer of a Keras file as an `Rnn`, by way of the ONNX node that computes the same."""

from typing import NamedTuple

import numpy as np

from .. import _native
from .._arrays import F32, F64, Array
from .._files import LayerInfo
from .layers import Direction, Layer, Settings

_KINDS = {4: "lstm", 3: "gru", 1: "rnn"}
_GATE_ORDERS = {"lstm": [0, 3, 1, 2], "gru": [0, 1, 2], "rnn": [0]}
"""Keras's index of each of ONNX's gates: i o f c from i f c o. A GRU's are z r h in both."""
_ACTIVATION_KEYS = {
    "lstm": ["recurrent_activation", "activation", "activation"],
    "gru": ["recurrent_activation", "activation"],
    "rnn": ["activation"],
}
_ACTIVATIONS: dict[str, tuple[str, list[float]]] = {
    "celu": ("Elu", [1.0]),
    "elu": ("Elu", [1.0]),
    "hard_sigmoid": ("HardSigmoid", [1 / 6, 0.5]),
    "leaky_relu": ("LeakyRelu", [0.2]),
    "linear": ("Affine", [1.0, 0.0]),
    "relu": ("Relu", []),
    "sigmoid": ("Sigmoid", []),
    "softplus": ("Softplus", []),
    "softsign": ("Softsign", []),
    "sparse_sigmoid": ("HardSigmoid", [0.5, 0.5]),
    "tanh": ("Tanh", []),
}
"""ONNX's name for each, and its alpha and beta."""
_KERAS_2_HARD_SIGMOID = ("HardSigmoid", [0.2, 0.5])


class _Sizes(NamedTuple):
    kind: str
    inputs: int
    units: int
    reset_after: object
    """None where only a configuration could tell."""


def _sizes(layer: Layer, direction: Direction) -> _Sizes:
    """Checks a cell's arrays against each other and against its configuration."""
    paths, settings = direction.paths, direction.settings
    shapes = {role: list(layer.file.arrays[path].shape) for role, path in paths.items()}
    (inputs, columns), (units, _) = shapes["kernel"], shapes["recurrent_kernel"]
    kind = direction.kind or _KINDS.get(columns // max(units, 1), "rnn")
    columns = len(_GATE_ORDERS[kind]) * units
    reset_after = settings.get("reset_after", len(shapes["bias"]) == 2 if "bias" in shapes else None)
    reset_after = kind == "gru" and reset_after
    expected = {"kernel": [inputs, columns], "recurrent_kernel": [settings.get("units", units), columns]}
    if settings.get("use_bias", "bias" in shapes):
        expected["bias"] = [2, columns] if reset_after else [columns]
        if "bias" not in shapes:
            raise ValueError(f'the bias of "{layer.name}" is missing from the file.')
    for role, shape in shapes.items():
        if role not in expected:
            raise ValueError(f"{paths[role]} is no weight of Keras's own cell, so the file does not say what it does.")
        if shape != expected[role]:
            raise ValueError(f"{paths[role]} has shape {shape}, but must be {expected[role]}.")
    return _Sizes(kind, inputs, units, reset_after)


def _check_pair(layer: Layer, sizes: list[_Sizes]) -> None:
    way_out = f'Load "{layer.name}/forward" and "{layer.name}/backward" one by one.'
    if layer.merge_mode not in ("concat", None):
        raise ValueError(f"merge_mode is {layer.merge_mode!r}, but unpad puts the directions side by side. {way_out}")
    if sizes[0] != sizes[1] or layer.directions[0].settings.get("go_backwards"):
        raise ValueError(f"the directions are not one kind and size of cell, forward and then backward. {way_out}")


def _activation(key: str, settings: Settings) -> tuple[str, list[float]]:
    name = settings[key] or "linear"
    if name == "hard_sigmoid" and settings["keras_version"] == 2:
        return _KERAS_2_HARD_SIGMOID
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        shown = name.get("config") if isinstance(name, dict) and name.get("class_name") == "function" else name
        raise ValueError(f"its {key} is {shown!r}, but from a file unpad reads Keras's own {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _version(layer: Layer) -> Settings:
    return {} if layer.file.version is None else {"keras_version": layer.file.version}


def describe(layer: Layer) -> LayerInfo:
    """Refuses a layer that nothing could make load."""
    sizes = [_sizes(layer, direction) for direction in layer.directions]
    if len(sizes) == 2:
        _check_pair(layer, sizes)
    kind, inputs, units, _ = sizes[0]
    for direction in layer.directions:
        for key in direction.settings.keys() & _ACTIVATION_KEYS[kind]:
            _activation(key, {"keras_version": None, **direction.settings})
    return LayerInfo(layer.name, kind, inputs, units, len(sizes) * units, 1, len(sizes) == 2)


def _settle(layer: Layer, direction: Direction, given: Settings) -> Settings:
    """What the file says of a cell, with what is `given`. Anything that neither says is asked for."""
    sizes = _sizes(layer, direction)
    known = {**_version(layer), **direction.settings}
    if sizes.reset_after is not None:
        known["reset_after"] = sizes.reset_after
    if "bias" in direction.paths:
        known["use_bias"] = True
    # A bias that is not here may be in another shard of the weights.
    needed = [*dict.fromkeys(reversed(_ACTIVATION_KEYS[sizes.kind])), "go_backwards", "use_bias"]
    needed += ["reset_after"] * (sizes.kind == "gru")
    for key, value in given.items():
        if key not in (*needed, "keras_version"):
            raise ValueError(f"{key} is given, but the layer's cell is {sizes.kind}, which has none.")
        if known.get(key, value) != value:
            raise ValueError(f"{key} is {value!r}, but the file says {known[key]!r}. Leave it out.")
    settings = {**known, **given}
    needed += ["keras_version"] * ("hard_sigmoid" in (settings.get(key) for key in needed))
    if missing := [key for key in needed if key not in settings]:
        raise ValueError(
            f'the file has the weights of "{layer.name}", but no configuration that gives its {", ".join(missing)}. '
            "Pass them to Rnn.load_keras, or save the whole model."
        )
    if settings["use_bias"] and "bias" not in direction.paths:
        raise ValueError(f'use_bias is given, but the bias of "{layer.name}" is not in the file.')
    return settings


def _onnx_arrays(layer: Layer, direction: Direction, kind: str) -> list[Array]:
    """W, R and B of one direction."""
    order = _GATE_ORDERS[kind]

    def gates_first(array: Array) -> Array:
        blocks = np.split(array, len(order), -1)
        return np.concatenate([blocks[gate] for gate in order], -1).T

    arrays = {role: gates_first(layer.file.read(path)) for role, path in direction.paths.items()}
    w, r = arrays["kernel"], arrays["recurrent_kernel"]
    b = np.zeros(2 * len(w), w.dtype)
    if "bias" in arrays:
        b[: arrays["bias"].size] = arrays["bias"].T.ravel()
    return [w, r, b]


def prepare(layer: Layer, given: Settings) -> _native.Rnn:
    kind, directions = describe(layer).cell, layer.directions
    settings = [_settle(layer, directions[0], given)]
    if len(directions) == 2:
        if settings[0]["go_backwards"]:
            raise ValueError("go_backwards is True, but a bidirectional layer's first direction must run forward.")
        settings.append(_settle(layer, directions[1], {**given, "go_backwards": True}))

    activations = [_activation(key, own) for own in settings for key in _ACTIVATION_KEYS[kind]]
    one_way = "reverse" if settings[0]["go_backwards"] else "forward"
    attributes: list[tuple[str, object]] = [
        ("activations", [name for name, _ in activations]),
        ("activation_alpha", [numbers[0] for _, numbers in activations if numbers]),
        ("activation_beta", [numbers[1] for _, numbers in activations if len(numbers) == 2]),
        ("direction", "bidirectional" if len(directions) == 2 else one_way),
        ("layout", int(not settings[0].get("time_major"))),
    ]
    if kind == "gru":
        attributes.append(("linear_before_reset", int(bool(settings[0]["reset_after"]))))
    per_direction = [_onnx_arrays(layer, direction, kind) for direction in directions]
    dtype = F64 if per_direction[0][0].dtype.itemsize == 8 else F32
    w, r, b = (np.stack(arrays).astype(dtype) for arrays in zip(*per_direction, strict=True))
    has_bias = any(own["use_bias"] for own in settings)
    return _native.from_onnx_arrays(kind.upper(), (w, r, b if has_bias else None, None), attributes)
