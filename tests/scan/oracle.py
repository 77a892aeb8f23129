"""The loop that defines `scan`, and a comparison with it."""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from unpad.torch import scan

F64 = torch.float64


def normal(*shape, scale=1.0):
    return (torch.randn(shape, dtype=F64) * scale).requires_grad_()


def real_steps(lengths, steps):
    return torch.arange(steps)[:, None] < torch.as_tensor(lengths)


def mapped(function, *trees):
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def loop(step, state, xs, real, reverse=False):
    """Time first. `real` is `[time, batch]`."""
    ys = [None] * len(real)
    for t in reversed(range(len(real))) if reverse else range(len(real)):

        def keep(new, old, t=t):
            return torch.where(real[t].view(-1, *[1] * (new.ndim - 1)), new, old)

        new, y = step(state, mapped(lambda x, t=t: x[t], xs))
        state, ys[t] = mapped(keep, new, state), mapped(lambda y, keep=keep: keep(y, torch.zeros_like(y)), y)
    return state, mapped(lambda *parts: torch.stack(parts), *ys)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def gradients(results, leaves, create_graph=False):
    """Of a fixed random sum of `results`."""
    generator = torch.Generator().manual_seed(1)
    floats = [result for result in tensors(results) if result.is_floating_point()]
    loss = sum((result * torch.randn(result.shape, generator=generator, dtype=F64)).sum() for result in floats)
    if not (leaves and floats and loss.requires_grad):
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(loss, leaves, retain_graph=True, create_graph=create_graph, materialize_grads=True)


def assert_same(found, expected, tolerance=1e-9):
    found, expected = tensors(found), tensors(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        scale = (
            float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
            if theirs.is_floating_point() and theirs.numel()
            else 0
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True)


def check(step, init, xs, lengths, weights=(), *, reverse=False, strict=True, tolerance=1e-9, order=1):
    """Values with and without gradients, and gradients up to `order`."""
    leaves = [leaf for leaf in tensors((init, xs, list(weights))) if leaf.requires_grad]
    expected = loop(step, init, xs, real_steps(lengths, len(tensors(xs)[0])), reverse)
    with torch.no_grad():
        assert_same(scan(step, init, xs, lengths, reverse=reverse, strict=strict), expected, tolerance)
    found = scan(step, init, xs, lengths, reverse=reverse, strict=strict)
    assert_same(found, expected, tolerance)
    for remaining in reversed(range(order)):
        found, expected = gradients(found, leaves, remaining > 0), gradients(expected, leaves, remaining > 0)
        assert_same(found, expected, tolerance)
