"""What runs as the plain loop, and how `scan` gets on with the rest of PyTorch."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from operations import WIDTH, Reversal, Spike, Squash, Threshold, closed_over
from oracle import assert_same, check, gradients, loop, normal, real_steps
from torch import nn
from torch.nn import functional as f
from torch.utils.checkpoint import checkpoint
from unpad.torch import scan

LENGTHS = [3, 1, 2, 3]
MEMORY = torch.linspace(-1, 1, 4 * 5 * 4, dtype=torch.float64).view(4, 5, 4).sin()


def written_through_a_reshape(h):
    a = h * 2
    a.reshape(4, 2, 2).add_(1)
    return a


def written_after_detach(h):
    a = h * 2
    same = a.detach()
    a += 1
    return same


def written_without_gradients(h):
    a = h * 2
    with torch.no_grad():
        a.clamp_(0, 1)
    return a


def changed_after_use(h):
    scale = torch.ones(4)
    a = h + scale
    scale.mul_(2)
    return a + scale


def transposed_in_place(h):
    a = h * 2
    a.view(4, 2, 2).transpose_(1, 2)
    return a


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(options or {}))
            return result * 2 if function.__name__ == "add" else result


def swallowed(h):
    try:
        return h.sort(1).values
    except Exception:
        return h


class ScaledByTheBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + gradient.abs().sum())


class Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.new_ones(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def written_behind(view):
    def operation(h):
        a = h * 2
        same = view(a)
        a += 1
        return same * 2

    return operation


# The batch is as large as the width, so that no shape gives a mistake away.
UNFUSED = [
    ("mean", lambda h: h - h.mean(0)),
    ("sum", lambda h: h / (1 + h.square().sum())),
    ("softmax", lambda h: h.softmax(0)),
    ("cumsum", lambda h: h.cumsum(0)),
    ("flip", lambda h: h.flip(0)),
    ("__getitem__", lambda h: h + h[0]),
    ("__getitem__", lambda h: h[[1, 0, 3, 2]]),
    ("add", lambda h: h + h.sum(1)),
    ("add", lambda h: h + h.T),
    ("view", lambda h: h.view(2, 8).softmax(1).view(4, 4)),
    ("matmul", lambda h: MEMORY[0, :4] @ h),
    ("matmul", lambda h: h @ h),
    ("bmm", lambda h: torch.bmm(torch.bmm(MEMORY, h[..., None]).softmax(1).mT, MEMORY)[:, 0]),
    ("einsum", lambda h: torch.einsum("bsi,bi->bs", MEMORY, h)[:, :4]),
    ("einsum", lambda h: torch.einsum("bi,bo->oi", h, MEMORY[0, :4])),
    ("cat", lambda h: torch.cat([h, h])[2:6]),
    ("batch_norm", lambda h: f.batch_norm(h, None, None, training=True)),
    ("__bool__", lambda h: h if h[:, 0].gt(0).any(0) else -h),
    ("as_tensor", lambda h: torch.as_tensor(h, dtype=torch.float32).double()),
    ("tolist", lambda h: h * h.tolist()[0][0]),
    ("transpose_", transposed_in_place),
    ("requires_grad", lambda h: h * 2 if h.requires_grad is None else h),
    ("add", lambda h: (h + MEMORY[0, 0].as_subclass(Doubling)).as_subclass(torch.Tensor)),
    ("float", lambda h: h.float().double()),
    ("sort", swallowed),
    ("add", lambda h: h.T),
    ("", written_through_a_reshape),
    ("", written_after_detach),
    ("mul", written_behind(lambda a: torch.einsum("bi->bi", a))),
    ("mul", written_behind(lambda a: torch.broadcast_tensors(MEMORY[0, 0], a)[1])),
    ("remainder", lambda h: h % 0.3),
    ("Function", Replaced.apply),
    ("clamp_", written_without_gradients),
    ("mul_", changed_after_use),
    ("sum|Function", ScaledByTheBatch.apply),
]


@pytest.mark.parametrize(("name", "operation"), UNFUSED)
def test_the_loop_takes_over_with_one_warning(name, operation):
    w, h, x = normal(4, 4), normal(4, 4), normal(3, 4, 4)

    def step(h, x):
        return (operation(h @ w) + x).tanh(), h

    named = f"({name.replace('__bool__', 'any')}).*test_scan_fallback.py:"
    with pytest.warns(UserWarning, match=f"plain loop: .*{named}") as caught:
        check(step, h, x, [3] * 4, [w], strict=False)
    # Without gradients, some of them can be fused.
    assert len(caught) in (1, 2) and caught[0].filename.endswith("oracle.py")
    with pytest.raises(RuntimeError, match=f"cannot be fused: .*{named}"):
        scan(step, h, x, strict=True)


def hooked(weight):
    copy = weight * 1
    if copy.requires_grad:
        copy.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return copy


@pytest.mark.parametrize(("name", "clipped"), [("not linear", Reversal.apply), ("register_hook", hooked)])
def test_a_weights_gradient_is_clipped_at_every_step_or_once_as_it_is_written(name, clipped):
    w, h, x = normal(4, 4), normal(4, 4), normal(3, 4, 4)
    with pytest.warns(UserWarning, match=name):
        check(lambda h, x: ((h @ clipped(w).T + x).tanh(), h), h, x, LENGTHS, [w], strict=False)
    once = clipped(w)
    check(lambda h, x: ((h @ once.T + x).tanh(), h), h, x, LENGTHS, [w])


def test_the_warning_has_the_line_and_a_branch_is_taken_at_every_step():
    def step(h, x):
        if x > 0:
            return h + 1, h
        return h - 1, h

    line = step.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"branches on a value.*fallback.py:{line}\)") as caught:
        state, _ = scan(step, torch.zeros(1), torch.tensor([[1.0], [1], [-1], [1]]))
    assert state == 2 and len(caught) == 1


def test_padding_does_not_reach_a_mean_over_the_batch():
    h, x, real = normal(4, 4), normal(3, 4, 4), real_steps(LENGTHS, 3)

    def step(h, x):
        return h + x.mean(0), h

    with pytest.warns(UserWarning, match="mean"):
        found = scan(step, h, x.masked_fill(~real[..., None], torch.nan), LENGTHS)
    assert_same(found, loop(step, h, x * real[..., None], real))


@pytest.mark.parametrize("target", ["count", "view", "state"])
def test_a_write_to_what_the_step_did_not_make_happens_at_every_step(target):
    count = torch.zeros(2)

    def step(h, x):
        {"count": count, "view": count.detach()[:], "state": h}[target].add_(1)
        return h + count, None

    with pytest.warns(UserWarning, match="add_"):
        state, _ = scan(step, torch.zeros(1, 2), torch.zeros(3, 1))
    assert state.tolist() == [[3, 3] if target == "state" else [6, 6]]


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        np.random.randn,
        lambda: random.gauss(0, 1),
        lambda: torch.randint(9999, [1]),
        lambda: f.rrelu(-torch.ones(1), training=True),
    ],
)
def test_other_random_numbers_are_drawn_at_every_step(draw):
    with pytest.warns(UserWarning, match="random"):
        _, y = scan(lambda h, x: (h, x + draw()), None, torch.zeros(5, 2, 1))
    assert len(y.unique()) == 5


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_generators_are_watched_by_their_public_states_too(kind, monkeypatch):
    monkeypatch.setattr("unpad.torch._scan.generators._ARE_TWISTERS_READABLE", False)
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        scan(lambda h, x: (h, x + 1), None, torch.zeros(5, 2, 1), strict=True)
        for draw in (np.random.rand, random.random):
            with pytest.warns(UserWarning, match="random"):
                scan(lambda h, x, draw=draw: (h, x + draw()), None, torch.zeros(5, 2, 1))
    finally:
        np.random.set_bit_generator(usual)


def test_a_value_that_is_kept_outside_the_step_says_so():
    kept = []
    scan(lambda h, x: (kept.append(h) or h + x, h), torch.zeros(2, 3), torch.zeros(4, 2, 3), strict=True)
    with pytest.raises(RuntimeError, match="no side effects"):
        torch.stack(kept)


@pytest.mark.parametrize("kind", ["number", "index", "branch", "generator"])
def test_a_step_that_differs_from_call_to_call_is_refused(kind):
    times, table, own = itertools.count(), torch.randn(9, 3), np.random.default_rng(0)
    term = {
        "number": lambda x: next(times),
        "index": lambda x: table[next(times)],
        "branch": lambda x: x.sin() if next(times) % 2 else x,
        "generator": lambda x: own.normal(),
    }[kind]
    for _ in range(2):
        with pytest.raises(ValueError, match="the step has side effects"):
            scan(lambda h, x: (h + term(x), h), torch.zeros(2, 3), torch.zeros(4, 2, 3))


def test_a_mask_that_the_first_step_draws_for_all_is_refused():
    masks = []

    def step(h, x):
        if not masks:
            masks.append(torch.rand_like(h))
        return h * masks[0] + x, h

    with pytest.raises(RuntimeError, match="no side effects"):
        scan(step, torch.zeros(2, 3), torch.zeros(4, 2, 3))


def test_a_lazy_module_is_initialised_by_the_loop():
    linear, h, x = nn.LazyLinear(4, dtype=torch.float64), normal(4, 4), normal(3, 4, 4)

    def step(h, x):
        return linear(h + x), h

    with pytest.warns(UserWarning, match="plain loop"):
        scan(step, h, x)
    assert 0.2 < linear.weight.abs().max() <= 0.5
    check(step, h, x, LENGTHS, linear.parameters())


@pytest.mark.parametrize("wrapper", ["checkpoint", "offload"])
def test_hooks_on_saved_tensors_do_not_see_the_trace(wrapper):
    w, h, x = closed_over(4), normal(4, WIDTH), normal(3, 4, WIDTH)

    def step(h, x):
        spikes = Spike.apply(h @ Spike.apply(w.m, 5).tanh() + x, 5) + Threshold.apply(h, w.v, w.s)
        return Squash.apply(spikes, w.u.exp()), h

    leaves, expected = [h, x, *vars(w).values()], loop(step, h, x, real_steps(LENGTHS, 3))
    if wrapper == "checkpoint":
        found = checkpoint(scan, step, h, x, LENGTHS, strict=True, use_reentrant=False)
    else:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.numpy(force=True), torch.tensor):
            found = scan(step, h, x, LENGTHS, strict=True)
    assert_same([found, gradients(found, leaves)], [expected, gradients(expected, leaves)])


@pytest.fixture
def model():
    cell, h, x = nn.GRUCell(3, 4).double(), normal(4, 4), normal(3, 4, 3)

    def step(h, x):
        h = cell(x, h)
        return h, h.sin()

    def ours(x, h=h):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "unpad")
            return scan(step, h, x, torch.tensor(LENGTHS), strict=True)[1]

    return ours, lambda x, h=h: loop(step, h, x, real_steps(LENGTHS, 3))[1], x, [x, h, *cell.parameters()]


@pytest.mark.parametrize(
    "transform",
    [
        lambda run, x: torch.func.grad(lambda x: run(x).square().sum())(x),
        lambda run, x: torch.func.vmap(run)(torch.stack([x, -x])),
        lambda run, x: torch.func.jvp(run, (x,), (x.cos(),)),
        lambda run, x: torch.func.jacrev(run)(x),
        lambda run, x: torch.autograd.functional.jacobian(run, x, vectorize=True),
        lambda run, x: torch.autograd.functional.hvp(lambda x: run(x).square().sum(), x, x.cos()),
    ],
)
def test_transforms_and_second_derivatives(model, transform):
    ours, theirs, x, _ = model
    assert_same(transform(ours, x), transform(theirs, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(model, reentrant):
    ours, theirs, x, leaves = model
    checkpoint(ours, x, use_reentrant=reentrant).square().sum().backward()
    assert_same([leaf.grad for leaf in leaves], torch.autograd.grad(theirs(x).square().sum(), leaves))


def test_inference_mode_and_offloading(model):
    ours, theirs, x, leaves = model
    with torch.inference_mode():
        assert_same(ours(x), theirs(x))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = ours(x)
    assert_same(gradients(y, leaves), gradients(theirs(x), leaves))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x, lengths):
        h = x.new_zeros(x.shape[1], 4)
        return scan(lambda h, x: (self.cell(x, h), h), h, x.cos(), lengths, strict=True)[1] * 2


def test_compile_keeps_the_step_fused():
    module, x, lengths = Recurrent().double(), normal(3, 4, 3), torch.tensor(LENGTHS)
    with torch.profiler.profile() as profile:
        found = torch.compile(module, backend="aot_eager")(x, lengths)
    assert "unpad::scan" in [event.name for event in profile.events()]
    expected, leaves = module(x, lengths), [x, *module.parameters()]
    assert_same([found, gradients(found, leaves)], [expected, gradients(expected, leaves)])


def test_a_step_may_call_what_is_compiled():
    linear, h, x = nn.Linear(4, 4).double(), normal(4, 4), normal(3, 4, 4)
    gate = torch.compile(lambda h, x: (linear(h) * linear.bias.exp() + x).tanh(), backend="aot_eager")
    check(lambda h, x: (gate(h, x), h), h, x, LENGTHS, list(linear.parameters()))


def test_export_records_the_loop():
    module, x = Recurrent(), torch.randn(3, 4, 3)
    exported = torch.export.export(module, (x, torch.tensor(LENGTHS))).module()
    assert_same(exported(-x, torch.tensor([1, 2, 3, 0])), module(-x, torch.tensor([1, 2, 3, 0])), 1e-5)


def test_another_device_uses_the_loop():
    y = Recurrent().to("meta")(torch.empty(3, 4, 3, device="meta"), torch.tensor(LENGTHS))
    assert y.is_meta and y.shape == (3, 4, 4)


def test_autocast_gives_the_loops_dtypes():
    wx, wh, h, x = nn.Linear(3, 4), nn.Linear(4, 4), torch.randn(4, 4), torch.randn(3, 4, 3)

    def step(h, x):
        gate = (wx(x) + wh(h)).tanh()
        return h * 0.5 + gate, gate

    with torch.autocast("cpu"):
        check(step, h, x, LENGTHS, [*wx.parameters(), *wh.parameters()], tolerance=3e-2)
