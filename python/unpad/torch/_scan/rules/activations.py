"""PyTorch's activation functions. The tracer takes their argument `inplace`."""

import math

import torch
from torch import Tensor

from ..graph import Unsupported
from ..rows import Row, apply, select
from .arithmetic import bounded
from .shapes import chunk
from .table import rule

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


@rule("sigmoid", "expit")
def sigmoid(input: Row) -> Row:
    return apply("sigmoid", input)


@rule("tanh")
def tanh(input: Row) -> Row:
    return apply("tanh", input)


@rule("relu")
def relu(input: Row) -> Row:
    return apply("relu", input)


@rule("hardtanh")
def hardtanh(input: Row, min_val: float = -1.0, max_val: float = 1.0) -> Row:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return select(input <= min_val, min_val, select(input >= max_val, max_val, input))


@rule("hardsigmoid")
def hardsigmoid(input: Row) -> Row:
    return (hardtanh(input, -3.0, 3.0) + 3.0) / 6.0


@rule("leaky_relu")
def leaky_relu(input: Row, negative_slope: float | Tensor = 0.01) -> Row:
    return select(input > 0.0, input, input * negative_slope)


@rule("rrelu")
def rrelu(input: Row, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Row:
    if training:
        raise Unsupported("draws random numbers in a way that has no fused form")
    return leaky_relu(input, (lower + upper) / 2)


@rule("prelu")
def prelu(input: Row, weight: Tensor) -> Row:
    return leaky_relu(input, weight.reshape(-1, *[1] * (input.ndim - 2)))


def _exponential_below_zero(input: Row, alpha: float, rate: float) -> Row:
    negative = apply("at_most", input, 0.0)
    below = apply("expm1", negative if rate == 1 else negative * rate)
    return select(input > 0.0, input, below if alpha == 1 else below * alpha)


@rule("softplus")
def softplus(input: Row, beta: float = 1.0, threshold: float = 20.0) -> Row:
    scaled = input if beta == 1 else input * beta
    smooth = apply("softplus", scaled) if beta == 1 else apply("softplus", scaled) / beta
    # From 20 on, float32 cannot tell the two sides apart.
    return smooth if threshold >= 20 and input.dtype is not torch.float64 else select(scaled > threshold, input, smooth)


@rule("gelu")
def gelu(input: Row, *, approximate: str = "none") -> Row:
    if approximate == "none":
        return input * 0.5 * (apply("erf", input * math.sqrt(0.5)) + 1.0)
    factor = {"tanh": 2 * math.sqrt(2 / math.pi)}[approximate]
    return input * sigmoid(input * (input * input * (0.044715 * factor) + factor))


@rule("glu")
def glu(input: Row, dim: int = -1) -> Row:
    values, gates = chunk(input, 2, dim)
    return values * sigmoid(gates)


@rule("softshrink")
def softshrink(input: Row, lambd: float = 0.5) -> Row:
    return select(apply("abs", input) <= lambd, 0.0, input - apply("sign", input) * lambd)


@rule("logit")
def logit(input: Row, eps: float | None = None) -> Row:
    chance = input if eps is None else bounded(input, eps, 1 - eps)
    return apply("log", chance / (1.0 - chance))


rule("relu6")(lambda input: hardtanh(input, 0.0, 6.0))
rule("hardswish")(lambda input: input * hardsigmoid(input))
rule("elu")(lambda input, alpha=1.0: _exponential_below_zero(input, alpha, 1))
rule("celu")(lambda input, alpha=1.0: _exponential_below_zero(input, alpha, 1 / alpha))
rule("selu")(lambda input: _exponential_below_zero(input, SELU_ALPHA, 1) * SELU_SCALE)
rule("silu")(lambda input: input * sigmoid(input))
rule("mish")(lambda input: input * tanh(apply("softplus", input)))
rule("logsigmoid")(lambda input: -apply("softplus", -input))
rule("softsign")(lambda input: input / (apply("abs", input) + 1.0))
rule("tanhshrink")(lambda input: input - tanh(input))
rule("hardshrink")(lambda input, lambd=0.5: select(apply("abs", input) <= lambd, 0.0, input))
rule("threshold")(lambda input, threshold, value: select(input <= threshold, value, input))
