"""Keras's built-in activations as programs, by name, with their default arguments.

`glu` and `threshold` are missing because no recurrent layer can use them: one halves its input, and the other has
arguments without a default.
"""

import math
from collections.abc import Callable

from .._program import Row

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _clamp(x: Row, low: float, high: float) -> Row:
    """It has no gradient at either bound."""
    return (x <= low).select(low, (x >= high).select(high, x))


def _falling(x: Row) -> Row:
    """`exp(x) - 1` up to zero. It is held there, since an infinity would spoil the other branch's gradient."""
    return x.apply("at_most", 0).apply("expm1")


def _elu(x: Row) -> Row:
    return (x > 0).select(x, _falling(x))


def _hard_sigmoid(x: Row) -> Row:
    return _clamp(x * (1 / 6) + 0.5, 0, 1)


def _shifted(x: Row) -> Row:
    return x - x.largest().detach()


def _softmax(x: Row) -> Row:
    powers = _shifted(x).apply("exp")
    return powers / powers.sum()


def _log_softmax(x: Row) -> Row:
    shifted = _shifted(x)
    return shifted - shifted.apply("exp").sum().apply("log")


def _sparsemax(x: Row) -> Row:
    """Newton's method finds the level above which `x` sums to 1, without a sort.

    Each round divides the product of the excess and its slope by 4 or more, from at most the width squared.
    """
    shifted = _shifted(x)
    fixed = shifted.detach()
    is_above = fixed > -1
    for _ in range(x.width.bit_length() + 26):
        is_above = fixed > (is_above.select(fixed, 0).sum() - 1) / is_above.sum()
    level = (is_above.select(shifted, 0).sum() - 1) / is_above.sum()
    return (shifted - level).apply("relu")


ACTIVATIONS: dict[str, Callable[[Row], Row]] = {
    "celu": _elu,
    "elu": _elu,
    "exponential": lambda x: x.apply("exp"),
    "gelu": lambda x: x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5),
    "hard_shrink": lambda x: (abs(x) <= 0.5).select(0, x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda x: x * _hard_sigmoid(x),
    "hard_tanh": lambda x: _clamp(x, -1, 1),
    "leaky_relu": lambda x: (x > 0).select(x, x * 0.2),
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -(-x).apply("softplus"),
    "log_softmax": _log_softmax,
    "mish": lambda x: x * x.apply("softplus").apply("tanh"),
    "relu": lambda x: x.apply("relu"),
    "relu6": lambda x: _clamp(x, 0, 6),
    "selu": lambda x: (x > 0).select(x, _falling(x) * _SELU_ALPHA) * _SELU_SCALE,
    "sigmoid": lambda x: x.apply("sigmoid"),
    "silu": lambda x: x * x.apply("sigmoid"),
    "soft_shrink": lambda x: (abs(x) <= 0.5).select(0, x - x.apply("sign") * 0.5),
    "softmax": _softmax,
    "softplus": lambda x: x.apply("softplus"),
    "softsign": lambda x: x / (abs(x) + 1),
    "sparse_plus": lambda x: (x <= -1).select(0, (x >= 1).select(x, (x + 1) * (x + 1) * 0.25)),
    "sparse_sigmoid": lambda x: _clamp(x, -1, 1) * 0.5 + 0.5,
    "sparsemax": _sparsemax,
    "squareplus": lambda x: (x + (x * x + 4).apply("sqrt")) * 0.5,
    "tanh": lambda x: x.apply("tanh"),
    "tanh_shrink": lambda x: x - x.apply("tanh"),
}

OTHER_SLOPES: dict[str, Callable[[Row], Row]] = {
    "celu": lambda x: (x > 0).select(x, (x < 0).select(_falling(x), x * 2)),
    "leaky_relu": lambda x: (x >= 0).select(x, x * 0.2),
    "selu": lambda x: (x >= 0).select(x, _falling(x) * _SELU_ALPHA) * _SELU_SCALE,
}
"""The same functions with another slope at zero, which some back end gives them: the one to the right, or both added.

It matters: unmasked zero padding meets the initial zero bias at exactly that point.
"""
