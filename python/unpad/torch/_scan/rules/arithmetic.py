"""Arithmetic, comparisons, choices and conversions, element by element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import Unsupported
from ..rows import Operand, Row, aligned, apply, assigned, cast, common, select
from .table import rule


def _unary(function: str) -> Callable[[Row], Row]:
    return lambda input: apply(function, input)


def _binary(function: str, is_swapped: bool = False) -> Callable[[Operand, Operand], Row]:
    return lambda input, other: apply(function, other, input) if is_swapped else apply(function, input, other)


for _name in ("floor", "round", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf"):
    rule(_name)(_unary(_name))
rule("neg", "negative")(_unary("neg"))
rule("abs", "absolute")(_unary("abs"))
rule("sign", "sgn")(_unary("sign"))
rule("mul", "multiply", "__rmul__")(_binary("mul"))
rule("__rdiv__", "__rtruediv__")(_binary("div", True))
rule("maximum")(_binary("max"))
rule("minimum")(_binary("min"))
rule("eq", "__eq__")(_binary("equal"))
rule("lt", "less", "__lt__")(_binary("less"))
rule("le", "less_equal", "__le__")(_binary("less_equal"))
rule("gt", "greater", "__gt__")(_binary("less", True))
rule("ge", "greater_equal", "__ge__")(_binary("less_equal", True))
rule("square")(lambda input: input * input)
rule("reciprocal")(lambda input: 1.0 / input)
rule("rsqrt")(lambda input: 1.0 / apply("sqrt", input))
rule("ceil")(lambda input: -apply("floor", -input))
rule("exp2")(lambda input: apply("exp", input * math.log(2)))
rule("log2")(lambda input: apply("log", input) / math.log(2))
rule("log10")(lambda input: apply("log", input) / math.log(10))
rule("tan")(lambda input: apply("sin", input) / apply("cos", input))
rule("sinh")(lambda input: (apply("expm1", input) - apply("expm1", -input)) * 0.5)
rule("cosh")(lambda input: (apply("exp", input) + apply("exp", -input)) * 0.5)
rule("atanh", "arctanh")(lambda input: (apply("log1p", input) - apply("log1p", -input)) * 0.5)
rule("isinf")(lambda input: apply("equal", apply("abs", input), math.inf))
rule("isfinite")(lambda input: apply("abs", input) < math.inf)


def _scaled(operand: Any, factor: float) -> Any:
    return operand if factor == 1 else operand * factor


@rule("add", "__radd__")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Row:
    return apply("add", input, _scaled(other, alpha))


@rule("sub", "subtract")
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Row:
    return apply("sub", input, _scaled(other, alpha))


@rule("rsub", "__rsub__")
def rsub(input: Operand, other: Operand, *, alpha: float = 1) -> Row:
    return sub(other, input, alpha=alpha)


@rule("div", "divide", "true_divide")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Row:
    if rounding_mode is None:
        return apply("div", input, other)
    # A quotient of floats may round to a whole number that PyTorch's exact division stays below.
    like = common((input, other))
    if like.dtype not in (torch.int32, torch.int64) or isinstance(other, Row) or not torch.as_tensor(other).all():
        raise Unsupported("is not of integers by a fixed divisor")
    like.graph.is_wide = True
    whole = {"floor": _unary("floor"), "trunc": trunc}[rounding_mode](apply("div", input, other))
    return whole.like(whole.node, like.dtype)


rule("floor_divide", "__floordiv__")(partial(div, rounding_mode="floor"))
rule("remainder", "__mod__")(lambda input, other: sub(input, div(input, other, rounding_mode="floor") * other))
rule("fmod")(lambda input, other: sub(input, div(input, other, rounding_mode="trunc") * other))


@rule("addcmul")
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Row:
    start, left, right = aligned(input, tensor1, tensor2)
    return add(start, left * right, alpha=value)


@rule("addcdiv")
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Row:
    start, left, right = aligned(input, tensor1, tensor2)
    return add(start, left / right, alpha=value)


@rule("lerp")
def lerp(input: Operand, end: Operand, weight: Operand) -> Row:
    """This form is exact at the weights 0 and 1, as PyTorch's is."""
    start, stop, share = aligned(input, end, weight)
    return (1.0 - share) * start + share * stop


_POWERS: dict[float, Callable[[Row], Row]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(apply, "sqrt"),
    -0.5: lambda x: 1.0 / apply("sqrt", x),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


@rule("pow", "__pow__")
def power(input: Operand, exponent: Operand) -> Row:
    if not common((input, exponent)).dtype.is_floating_point:
        raise Unsupported("is of integers")
    if isinstance(input, Row) and input.dtype.is_floating_point and isinstance(exponent, int | float):
        return _POWERS[exponent](input) if exponent in _POWERS else apply("pow", input, exponent)
    return apply("pow", input, exponent)


rule("__rpow__")(lambda input, other: power(other, input))


@rule("trunc", "fix")
def trunc(input: Row) -> Row:
    return apply("sign", input) * apply("floor", apply("abs", input))


rule("frac")(lambda input: input - trunc(input))


@rule("logaddexp")
def logaddexp(input: Operand, other: Operand) -> Row:
    a, b = aligned(input, other)
    larger, smaller = select(a < b, b, a), select(a < b, a, b)
    # Two equal infinities have no difference.
    return larger + apply("softplus", select(apply("abs", smaller) >= math.inf, -math.inf, smaller - larger))


def _passes_gradient_at_a_bound() -> bool:
    """Whether this PyTorch's `clamp` gives its input the whole gradient there, as older ones do."""
    with torch.inference_mode(False), torch.enable_grad():
        node: Any = torch.zeros((), device="cpu", requires_grad=True).clamp(min=0).grad_fn
        return bool(node(torch.ones((), device="cpu")))


_BOUNDS_PASS = _passes_gradient_at_a_bound()


def bounded(row: Row, low: "Operand | None", high: "Operand | None") -> Row:
    """At a bound, `row` gets the whole gradient."""
    row = row if low is None else apply("at_least", row, low)
    return row if high is None else apply("at_most", row, high)


@rule("clamp", "clip")
def clamp(input: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Row:
    """At a bound, newer PyTorchs give the input no gradient, or half if the bound is a tensor."""
    given = [bound for bound in (min, max) if bound is not None]
    row, *bounds = aligned(input, *given)
    low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
    if _BOUNDS_PASS or not row.graph.is_differentiated:
        return bounded(row, low, high)
    if not any(isinstance(bound, Row | Tensor) for bound in given):
        row = row if low is None else select(row <= low, low, row)
        return row if high is None else select(row >= high, high, row)
    raised = row if low is None else apply("max", row, low)
    shared = raised if high is None else apply("min", raised, high)
    return shared if low is None or high is None else select(apply("equal", low, high), bounded(row, low, high), shared)


rule("clamp_min")(lambda input, min: clamp(input, min))
rule("clamp_max")(lambda input, max: clamp(input, None, max))


def truth(operand: Operand) -> Operand:
    return cast(operand, torch.bool) if isinstance(operand, Row) else operand != 0


@rule("logical_not")
def logical_not(input: Operand) -> Row:
    return apply("equal", input, False)


rule("ne", "not_equal", "__ne__")(lambda input, other: logical_not(apply("equal", input, other)))
rule("isnan")(lambda input: logical_not(apply("equal", input, input)))


def _logical(name: str, combine: Callable[[Operand, Operand], Row]) -> None:
    def bitwise(input: Operand, other: Operand) -> Row:
        if common((input, other)).dtype is not torch.bool:
            raise Unsupported("is of integers")
        return combine(input, other)

    rule(f"logical_{name}")(lambda input, other: combine(truth(input), truth(other)))
    rule(f"bitwise_{name}", f"__{name}__", f"__r{name}__")(bitwise)


_logical("and", partial(apply, "min"))
_logical("or", partial(apply, "max"))
_logical("xor", lambda a, b: logical_not(apply("equal", a, b)))


@rule("bitwise_not", "__invert__")
def invert(input: Row) -> Row:
    if input.dtype is not torch.bool:
        raise Unsupported("is of integers")
    return logical_not(input)


rule("torch.where")(lambda condition, input, other: select(condition, input, other))
rule("Tensor.where")(lambda input, condition, other: select(condition, input, other))


@rule("masked_fill")
def masked_fill(input: Operand, mask: Operand, value: Operand) -> Row:
    row = aligned(input, mask)[0]
    return select(mask, assigned(value, row), row)


@rule("heaviside")
def heaviside(input: Operand, values: Operand) -> Row:
    row, at_zero = aligned(input, values)
    return select(apply("equal", row, 0), at_zero, cast(row > 0, row.dtype)).then("detach")


@rule("nan_to_num")
def nan_to_num(input: Row, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Row:
    limits = torch.finfo(input.dtype)
    row = select(input >= math.inf, limits.max if posinf is None else posinf, input)
    row = select(input <= -math.inf, limits.min if neginf is None else neginf, row)
    return select(apply("equal", input, input), row, nan or 0.0)


def check_device(row: Row, device: Any) -> None:
    if device is not None and torch.device(device) not in (row.graph.device, torch.device(row.graph.device.type)):
        raise Unsupported(f"moves a value to {device}")


@rule("Tensor.to", shares=True)
def to(
    input: Row | Tensor, *targets: Any, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False
) -> Row | Tensor:
    for target in targets:
        if isinstance(target, Row):
            dtype, device = target.dtype, target.graph.device
        elif isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        else:
            device = target
    if isinstance(input, Tensor):
        return input.to(device, dtype)
    check_device(input, device)
    return cast(input, dtype or input.dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "int", "long"):
    rule(f"Tensor.{_name}", shares=True)(partial(to, dtype=getattr(torch, _name)))
rule("Tensor.type_as", shares=True)(lambda input, other: to(input, other))


@rule("Tensor.type", shares=True)
def to_type(input: Row, dtype: Any = None) -> Any:
    """It takes and gives the names of tensor types too, which have a device."""
    like = torch.empty(0, dtype=input.dtype, device=input.graph.device)
    return like.type() if dtype is None else to(input, like.type(dtype))


rule("torch.as_tensor", shares=True)(lambda data, dtype=None, device=None: to(data, dtype=dtype, device=device))
rule("Tensor.cpu", shares=True)(partial(to, device="cpu"))
rule("positive", shares=True)(lambda input: input)
rule("clone")(lambda input, *, memory_format=None: input)
rule("contiguous", shares=True)(lambda input, *, memory_format=None: input.like(input.node))
rule("detach", "Tensor.data", shares=True)(lambda input: input.then("detach"))
rule("Tensor.copy")(lambda input, other, non_blocking=False: assigned(other, input))
rule("fill")(lambda input, value: assigned(value, input))
rule("zero")(lambda input: input.full(0))


@rule("full_like")
def full_like(
    input: Row, fill_value: float, *, dtype: torch.dtype | None = None, device: Any = None, memory_format: object = None
) -> Row:
    check_device(input, device)
    return assigned(fill_value, input.like(input.node, dtype))


rule("zeros_like", "empty_like")(partial(full_like, fill_value=False))
rule("ones_like")(partial(full_like, fill_value=True))


def _factory(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def new(input: Row, *arguments: Any, **options: Any) -> Tensor:
        return make(*arguments, **{"dtype": input.dtype, "device": input.graph.device} | options)

    return new


rule("new_zeros", "new_empty")(_factory(torch.zeros))
rule("new_ones")(_factory(torch.ones))
rule("new_full")(_factory(torch.full))
rule("new_tensor")(_factory(torch.tensor))


@rule("Tensor.new")
def new(input: Row, *arguments: Any) -> Tensor:
    """Of sizes or of data. Two traces of one step must agree, so nothing is left uninitialised."""
    is_sizes = all(isinstance(each, int | torch.Size) for each in arguments)
    if not is_sizes and not isinstance(arguments[0], list | tuple):
        raise Unsupported("is of a tensor")
    return _factory(torch.zeros if is_sizes else torch.tensor)(input, *arguments or (0,))
