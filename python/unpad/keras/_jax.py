"""The engine as a custom call that XLA makes on its own buffers, without Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .. import _native
from . import _reference
from ._backend import Backend, callers
from ._cells import Value
from ._loop import ABSENT, NO_MASK, Loop, Shape

Tree: TypeAlias = Any
"""Nested lists of arrays."""

_EXPORTERS = ("keras.src.export.", "jax._src.export.", "jax.experimental.jax2tf.", "orbax.export.")
_FORWARD_MODE = ("jax._src.api.jvp", "jax._src.api._jvp", "jax._src.api.linearize")

for _name, _handler in zip(("unpad_forward", "unpad_backward"), _native.xla_handlers(), strict=True):
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")


def _is_exporting() -> bool:
    return any(caller.startswith(_EXPORTERS) for caller in callers())


def _obstacle(x: Value | None) -> str | None:
    chosen = jax.config.jax_default_device or jax.default_backend()
    if (platform := getattr(chosen, "platform", chosen)) != "cpu":
        return f"JAX runs on a {platform}"
    if x is not None and any(caller in _FORWARD_MODE for caller in callers()):
        return "it is being differentiated in forward mode"
    if x is not None and (jax.debug_nans.value or jax.debug_infs.value):  # The unused parts of a tape may hold either.
        return "jax_debug_nans or jax_debug_infs is set"
    return None


def _custom_call(name: str, loop: Loop, mask: Value | None, arrays: list[Value], shapes: list[Shape]) -> list[Value]:
    targets = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in shapes]
    call = jax.ffi.ffi_call(name, targets, vmap_method="sequential")
    return list(call(NO_MASK if mask is None else mask, *arrays, loop=loop.text))


def _forward(loop: Loop, record: bool, mask: Value | None, operands: list[Value]) -> list[Value]:
    """The tape, and the results."""
    batch, time, _ = operands[0].shape
    shapes = [loop.tape_shape(batch, time) if record else ABSENT, *loop.result_shapes(batch, time)]
    return _custom_call("unpad_forward", loop, mask, operands, shapes)


def _record(loop: Loop, mask: Value | None, operands: list[Value]) -> list[Value]:
    return _forward(loop, True, mask, operands)


def _record_tangents(loop: Loop, primals: Tree, tangents: Tree) -> tuple[list[Value], list[Value]]:
    mask, operands = primals
    tape, *results = _recorded(loop, mask, operands)
    _, changes = jax.jvp(partial(_reference.results, loop, mask), [operands], [tangents[1]])
    return [tape, *results], [jnp.zeros_like(tape), *changes]


def _backward(
    loop: Loop, wanted: tuple[bool, ...], mask: Value | None, operands: list[Value], tape: Value, gradients: list[Value]
) -> list[Value]:
    """The gradient of each operand. Any that is not `wanted` is absent."""
    shapes = [operand.shape if is_wanted else ABSENT for operand, is_wanted in zip(operands, wanted, strict=True)]
    return _custom_call("unpad_backward", loop, mask, [*operands, tape, *gradients], shapes)


def _backward_tangents(
    loop: Loop, wanted: tuple[bool, ...], primals: Tree, tangents: Tree
) -> tuple[list[Value], list[Value]]:
    mask, operands, _, gradients = primals

    def backward(operands: list[Value], gradients: list[Value]) -> list[Value]:
        results, pull = jax.vjp(partial(_reference.results, loop, mask), operands)
        whole = [given if given.size else jnp.zeros_like(own) for given, own in zip(gradients, results, strict=True)]
        found = zip(pull(whole)[0], wanted, strict=True)
        return [each if is_wanted else jnp.zeros(ABSENT, each.dtype) for each, is_wanted in found]

    return _pulled(loop, wanted, *primals), jax.jvp(backward, [operands, gradients], [tangents[1], tangents[3]])[1]


# A gradient of a gradient differentiates both of these.
_recorded = jax.custom_jvp(_record, nondiff_argnums=(0,))
_recorded.defjvp(_record_tangents)
_pulled = jax.custom_jvp(_backward, nondiff_argnums=(0, 1))
_pulled.defjvp(_backward_tangents)


@dataclass(frozen=True)
class _Wanted:
    """Which operands are being differentiated. It is kept for the backward pass as structure, not as an array."""

    operands: tuple[bool, ...]


jax.tree_util.register_static(_Wanted)


def _results(loop: Loop, mask: Value | None, operands: list[Value]) -> list[Value]:
    return _forward(loop, False, mask, operands)[1:]


def _results_and_residuals(loop: Loop, mask: Tree, operands: Tree) -> tuple[list[Value], Tree]:
    wanted = _Wanted(tuple(operand.perturbed for operand in operands))
    mask, operands = jax.custom_derivatives.custom_vjp_primal_tree_values((mask, operands))
    tape, *results = _recorded(loop, mask, operands)
    return results, (wanted, mask, operands, tape)


def _gradients(loop: Loop, residuals: Tree, gradients: list[Value]) -> Tree:
    wanted, mask, operands, tape = residuals
    given = [jnp.zeros(ABSENT, tape.dtype) if isinstance(each, SymbolicZero) else each for each in gradients]
    found = zip(_pulled(loop, wanted.operands, mask, operands, tape, given), wanted.operands, strict=True)
    return None, [each if is_wanted else None for each, is_wanted in found]


_differentiable = jax.custom_vjp(_results, nondiff_argnums=(0,))
_differentiable.defvjp(_results_and_residuals, _gradients, symbolic_zeros=True)
_compiled = jax.jit(_differentiable, static_argnums=0)


def _run(loop: Loop, mask: Value | None, operands: Sequence[Value]) -> list[Value]:
    return list(_compiled(loop, mask, list(operands)))


BACKEND = Backend(
    run=_run,
    is_exporting=_is_exporting,
    obstacle=_obstacle,
    activations={jax.nn.relu: "relu", jax.nn.sigmoid: "sigmoid", jnp.tanh: "tanh"},
    other_slopes=frozenset({"leaky_relu"}),
    masked_output_is_state=True,
)
