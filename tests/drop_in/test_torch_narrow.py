"""Narrow layers run a few sequences in registers and many abreast. No sequence can tell which it was."""

import itertools
import random

import pytest
import torch
import unpad.torch

CELLS = [unpad.torch.LSTM, unpad.torch.GRU, unpad.torch.RNN]


def results(module, x, h, mask, reset, weights):
    """What belongs to each sequence, with the batch as axis 1, and the parameters' gradients."""
    x, h = x.clone().requires_grad_(), h.clone().requires_grad_()
    is_lstm = isinstance(module, torch.nn.LSTM)
    output, state = module(x, (h, h) if is_lstm else h, mask=mask, reset=reset)
    last = state[1] if is_lstm else state
    to_x, to_h, *sums = torch.autograd.grad([output, last], [x, h, *module.parameters()], [weights, h.detach()])
    return [output, last, to_x, to_h], sums


@pytest.mark.parametrize("seed", range(40))
def test_a_sequence_has_the_same_bits_in_any_batch(seed):
    rng, steps = random.Random(seed), 24
    torch.manual_seed(seed)
    dtype, units = rng.choice([torch.float32, torch.float64]), rng.choice([1, 3, 8, 12, 17])
    module = rng.choice(CELLS)(rng.choice([1, 5, 17]), units, bidirectional=True, dtype=dtype)
    batch = rng.choice([15, 17, 33, 49, 100])
    x, weights = (torch.randn(steps, batch, width, dtype=dtype) for width in (module.input_size, 2 * units))
    h, reset, mask = torch.randn(2, batch, units, dtype=dtype), *(torch.rand(steps, batch) < p for p in (0.1, 0.9))
    mask[:, 2] = False
    x[~mask] = weights[~mask] = torch.nan

    def run(first, end):
        return results(module, *(tensor[:, first:end] for tensor in (x, h, mask, reset, weights)))

    whole, sums = run(0, batch)
    parts = [run(first, end) for first, end in itertools.pairwise([0, 1, 3, 8, batch])]
    for index, expected in enumerate(whole):
        assert torch.equal(torch.cat([own[index] for own, _ in parts], 1), expected)
    for index, expected in enumerate(sums):
        torch.testing.assert_close(sum(own[index] for _, own in parts), expected, rtol=1e-4, atol=1e-4)

    x[:, 0] = torch.nan
    for spoilt, expected in zip(run(0, batch)[0], whole, strict=True):
        assert torch.equal(spoilt[:, 1:], expected[:, 1:])
