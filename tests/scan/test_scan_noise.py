"""Dropout and noise: fresh at each step, from PyTorch's generator, and the same in the backward pass."""

import math

import pytest
import torch
import unpad.torch
from oracle import assert_same, gradients, loop, normal, real_steps
from torch import nn
from torch.nn import functional as f
from unpad.torch import scan

STEPS, BATCH, WIDTH = 40, 16, 50
ONES, CHANCES = torch.ones(BATCH, WIDTH), torch.full([BATCH, WIDTH], 0.3)
BERNOULLI = 0.3, math.sqrt(0.21)

DRAWS = {
    "dropout": (lambda x: f.dropout(x + 1, 0.2), 1, 0.5),
    "dropout in place": (lambda x: nn.Dropout(0.2, inplace=True)(x + 1), 1, 0.5),
    "dropout of what is closed over": (lambda x: x + torch.dropout(ONES, 0.2, True), 1, 0.5),
    "alpha dropout": (lambda x: f.alpha_dropout(torch.randn_like(x), 0.3, True), 0, 1),
    "randn_like": (torch.randn_like, 0, 1),
    "randn": (lambda x: torch.randn(x.shape) * 2, 0, 2),
    "rand": (lambda x: torch.rand(len(x), WIDTH, device=x.device), 0.5, math.sqrt(1 / 12)),
    "normal": (lambda x: torch.normal(x + 3, 0.5), 3, 0.5),
    "normal of a size": (lambda x: torch.normal(1, 2, (BATCH, WIDTH)), 1, 2),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), *BERNOULLI),
    "bernoulli of what is closed over": (lambda x: CHANCES.bernoulli(), *BERNOULLI),
    "bernoulli_": (lambda x: x.new_empty(x.shape).bernoulli_(0.3), *BERNOULLI),
    "bernoulli_ of a half": (lambda x: torch.empty_like(x).bernoulli_(), 0.5, 0.5),
    "uniform_": (lambda x: torch.empty(BATCH, WIDTH).uniform_(-1, 1).mul_(3), 0, math.sqrt(3)),
    "rsample": (lambda x: torch.distributions.Normal(x + 1, 2, validate_args=False).rsample(), 1, 2),
    "gumbel_softmax": (lambda x: f.gumbel_softmax(x.view(BATCH, -1, 2), hard=True).flatten(1), 0.5, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_step_and_sequence_draws_its_own(name):
    draw, mean, deviation = DRAWS[name]

    def run(seed):
        torch.manual_seed(seed)
        return scan(lambda _, x: (None, (draw(x), draw(x))), None, torch.zeros(STEPS, BATCH, WIDTH), strict=True)[1]

    y, again = run(0)
    assert abs(y.mean() - mean) < 0.03 * deviation and abs(y.std() - deviation) < 0.03 * deviation
    for a, b in [(y, again), (y[1:], y[:-1]), (y[:, 1:], y[:, :-1]), (y, run(1)[0])]:
        assert abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]) < 0.04
    assert torch.equal(y, run(0)[0])


@pytest.mark.parametrize("form", ["time first", "batch first", "packed"])
def test_noise_without_a_batch_axis_is_shared_by_the_sequences(form):
    x = torch.zeros(6, 6, 5)
    xs = unpad.torch.pack_padded_sequence(x, [6] * 6) if form == "packed" else x
    _, y = scan(lambda _, x: (None, x + torch.randn(5)), None, xs, batch_first=form == "batch first", strict=True)
    y = y.data.view(x.shape) if form == "packed" else y.transpose(0, 1) if form == "batch first" else y
    assert (y == y[:, :1]).all() and len(y.unique()) == 6 * 5


@pytest.mark.parametrize(("drop", "channel"), [(f.dropout1d, [4]), (f.dropout2d, [2, 2])])
def test_channels_are_dropped_whole(drop, channel):
    y = scan(lambda _, x: (None, drop(x, 0.2)), None, torch.ones(STEPS, BATCH, 8, *channel), strict=True)[1].flatten(3)
    assert (y == y[..., :1]).all() and y.unique().tolist() == [0, 1.25] and abs(y.mean() - 1) < 0.03
    assert all(y.diff(dim=axis).any() for axis in range(3))


def test_a_generator_is_used():
    def run():
        own = torch.Generator().manual_seed(5)
        return scan(lambda _, x: (None, torch.randn(2, 3, generator=own)), None, torch.zeros(4, 2), strict=True)[1]

    assert torch.equal(run(), run())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", ["lengths", "mask"])
def test_every_derivative_sees_the_same_noise(form, reverse):
    w, h, x, lengths = normal(6, 6, scale=0.4), normal(4, 6), normal(5, 4, 6), [2, 5, 0, 3]
    real = real_steps(lengths, 5) if form == "lengths" else torch.rand(5, 4) < 0.6

    def with_noise(h, x):
        return ((h * x[1]) @ w + x[0]).tanh(), x[1]

    options = {"reverse": reverse, "strict": True} | ({"lengths": lengths} if form == "lengths" else {"mask": real})
    found, noise = scan(lambda h, x: with_noise(h, (x, f.dropout(torch.ones_like(h)))), h, x, **options)
    expected, _ = loop(with_noise, h, (x, noise.detach()), real, reverse)
    assert_same(found, expected)
    assert_same(gradients(found, [w, h, x]), gradients(expected, [w, h, x]))
    found, expected = (gradients(each, [w, h, x], create_graph=True) for each in (found, expected))
    assert_same(gradients(found, [w, h, x]), gradients(expected, [w, h, x]))
