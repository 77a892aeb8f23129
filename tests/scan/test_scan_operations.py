"""Each operation, and random programs of all, beside the loop in float64. `make test` runs this on every SIMD level."""

import random
from types import SimpleNamespace

import pytest
import torch
from operations import CORNERED, OPERATIONS, SMOOTH, WIDTH, closed_over
from oracle import assert_same, check, gradients, normal
from torch.nn import functional as f
from unpad.torch import scan


def with_operation(name, batch):
    w = closed_over(batch)

    def step(h, x):
        y = OPERATIONS[name](h, x, w)
        return y.tanh(), y

    return step, vars(w).values()


# A batch may have the size of any other axis.
@pytest.mark.parametrize("batch", [1, 3, 4, WIDTH])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_has_pytorchs_values_and_gradients(name, batch):
    step, weights = with_operation(name, batch)
    check(step, normal(batch, WIDTH), normal(3, batch, WIDTH), ([3, 0, 2] * 4)[:batch], weights)


@pytest.mark.parametrize("name", sorted(set(SMOOTH) - {"group norm", "instance norm"}))
def test_and_its_second_derivatives(name):
    step, weights = with_operation(name, 2)
    check(step, normal(2, WIDTH), normal(2, 2, WIDTH), [1, 2], weights, order=2)


@pytest.mark.parametrize("name", CORNERED)
def test_at_a_corner_it_chooses_as_pytorch_does(name):
    step, weights = with_operation(name, 20)
    h, x = ((torch.randint(-4, 5, (20, WIDTH)) / 2).double().requires_grad_() for _ in range(2))
    check(step, h, x[None], [1] * 20, weights)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_sequence_has_the_same_bits_alone(name):
    w = {key: tensor.detach().float() for key, tensor in vars(closed_over(5)).items()}
    h, x = torch.randn(5, WIDTH), torch.randn(3, 5, WIDTH)

    def run(rows):
        own = SimpleNamespace(**w | {key: w[key][rows] for key in ("given", "each")})
        leaf = x[:, rows].clone().requires_grad_()
        y = scan(lambda h, x: (OPERATIONS[name](h, x, own).tanh(),) * 2, h[rows], leaf, strict=True)[1]
        return y, gradients(y.sum(), [leaf])[0]

    assert_same(run(slice(3, 4)), [each[:, 3:4] for each in run(slice(None))], tolerance=0)


def random_step(dice, batch):
    """Several states, inputs and outputs of any widths. Products fit them to each other and to the operations."""
    widths = [1, 2, 5, WIDTH, WIDTH, 16, 17, 32, 50, 70]
    states, inputs = ([dice.choice(widths) for _ in range(dice.randint(least, 3))] for least in (0, 1))
    w, matrices, seed = closed_over(batch), {}, dice.random()

    def step(state, x):
        dice, pool = random.Random(seed), [*state, *x]

        def value(width):
            chosen = torch.cat(dice.sample(pool, 2), 1) if len(pool) > 1 and dice.random() < 0.3 else pool[-1]
            chosen = dice.choice([chosen, dice.choice(pool)])
            key, spare = (width, chosen.shape[1], dice.randrange(2)), chosen.shape[1] - width
            if spare >= 0 and dice.random() < 0.7:
                return chosen.narrow(1, dice.randint(0, spare), width)
            if key not in matrices:
                matrices[key] = normal(*key[:2], scale=key[1] ** -0.5), normal(width)
            return f.linear(chosen, *matrices[key])

        for _ in range(dice.randint(1, 6)):
            if dice.random() < 0.5:
                operation = OPERATIONS[dice.choice(list(OPERATIONS))]
                # Different offsets, since the last bit of two equal values decides on which side of a corner they are.
                y = operation(value(WIDTH) + offsets[0], value(WIDTH) + offsets[1], w)
            else:
                width = dice.choice(widths)
                y = dice.choice(ANY_WIDTH)(value(width), value(width))
            pool.append(y / (1 + y * y).sqrt())
        return [value(width) for width in states], [value(dice.choice(widths)) for _ in range(dice.randint(1, 2))]

    offsets = torch.randn(2, WIDTH, dtype=torch.float64)
    init = [normal(batch, width) for width in states]
    step(init, [normal(batch, width) for width in inputs])
    return step, init, inputs, [vars(w), matrices]


ANY_WIDTH = [
    lambda a, b: a * b.sigmoid() + b,
    lambda a, b: a + b,
    lambda a, b: f.layer_norm(a + b.sin(), a.shape[1:], eps=0.01),
    lambda a, b: a.softmax(1).cumsum(1) * b,
    lambda a, b: torch.lerp(a.tanh(), b, a.mean(1, keepdim=True)),
    lambda a, b: f.gelu(a) - b.amax(1, keepdim=True),
]


def check_random_program(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    batch = dice.choice([1, 2, 3, 7, WIDTH, 37])
    step, init, inputs, weights = random_step(dice, batch)
    steps = dice.choice([1, 2, 5, 9])
    lengths = [dice.randint(0, steps) for _ in range(batch)]
    xs = [normal(steps, batch, width).detach().requires_grad_(dice.random() < 0.7) for width in inputs]
    check(step, init, xs, lengths, weights, reverse=dice.random() < 0.5, tolerance=1e-8)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_agrees_with_the_loop(seed):
    check_random_program(seed)


@pytest.mark.slow
def test_and_so_do_many_more():
    for seed in range(60, 600):
        check_random_program(seed)
