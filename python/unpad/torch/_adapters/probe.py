"""Compares an adapter with the library's own code, on replicas, so that the module itself is never called."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _private
from .._scan.trees import leaves
from .adapter import Adapter

_TOLERANCE = 1e-7
"""The probe computes in float64."""
_SMALL = 1 << 16
"""The most elements of a weight whose gradient is compared."""


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=torch.float64, device="cpu").uniform_(-1, 1, generator=generator)


def _replica(module: nn.Module, weight_for: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy on the CPU, in evaluation mode, without hooks, that has other weights."""

    def attribute(value: object) -> object:
        """A layer also lists its weights, and pruning keeps one as a plain attribute."""
        if type(value) is list:
            return list(map(attribute, value))
        return weight_for(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    replica = object.__new__(type(module))
    attributes = vars(replica)
    attributes.update({name: attribute(value) for name, value in vars(module).items()})
    for name in _private.BOUND_CALLS:
        attributes.pop(name, None)
    attributes.update(vars(nn.Module()), training=False)
    makers: tuple[Callable[[Any], object], ...] = (weight_for, _copied, partial(_replica, weight_for=weight_for))
    for registry, make in zip(_private.REGISTRIES, makers, strict=True):
        entries = vars(module)[registry].items()
        attributes[registry].update({name: None if entry is None else make(entry) for name, entry in entries})
    return replica


def _copied(buffer: Tensor) -> Tensor:
    dtype = torch.float64 if buffer.is_floating_point() else buffer.dtype
    if buffer.is_meta:
        return torch.ones_like(buffer, dtype=dtype, device="cpu")
    return buffer.detach().to("cpu", dtype, copy=True)


def _results(adapter: Adapter, replica: nn.Module) -> dict[str, Tensor]:
    """What the probe returns, and gradients, by name. Its inputs are the same each time."""
    generator = torch.Generator().manual_seed(1)
    sources: list[Tensor] = [weight for weight in replica.parameters() if weight.requires_grad]

    def draw(*shape: int) -> Tensor:
        sources.append(_uniform(shape, generator).requires_grad_())
        return sources[-1]

    # The probes draw nothing from PyTorch's generator, but a library's next version might.
    with torch.random.fork_rng(devices=[]):
        results = leaves(adapter.probe(replica, draw), "result")
    outputs = [results[name] for name in sorted(results) if results[name].requires_grad]
    if not outputs:
        return results
    incoming = [_uniform(output.shape, generator) for output in outputs]
    return results | leaves(torch.autograd.grad(outputs, sources, incoming, materialize_grads=True), "gradient")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    return torch.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE)


def difference(adapter: Adapter, module: nn.Module, original: type) -> str | None:
    """Why `module`, which has the adapter, does not do what its class `original` did. None if it does.

    The weights are random, since a module's own may be zeros that hide a difference, or not yet initialised.
    """
    generator = torch.Generator().manual_seed(0)

    @cache
    def weight_for(own: Tensor) -> Tensor:
        scale = max(own.shape[1:].numel(), 1) ** -0.5
        return nn.Parameter(_uniform(own.shape, generator).mul_(scale), requires_grad=own.numel() <= _SMALL)

    with torch.inference_mode(False), torch.enable_grad():
        try:
            plain = _replica(module, weight_for)
            object.__setattr__(plain, "__class__", original)
            theirs = _results(adapter, plain)
            ours = _results(adapter, _replica(module, weight_for))
        except Exception as error:
            return f"a small probe of its {adapter.method} raised {type(error).__name__}: {str(error).rstrip('.')}"
        if ours.keys() == theirs.keys() and all(_agree(ours[name], theirs[name]) for name in ours):
            return None
    return f"its {adapter.method} differs from unpad's on a small probe, as it may in another version of its library"
