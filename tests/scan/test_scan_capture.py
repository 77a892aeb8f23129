"""A step as an `unpad.Rnn`."""

import numpy as np
import pytest
import torch
import unpad
from operations import OPERATIONS, WIDTH, closed_over
from oracle import assert_same, loop, normal, real_steps
from torch import nn
from torch.nn import functional as f
from unpad.torch import capture, scan

LENGTHS = [4, 0, 2]


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_is_served_from_a_file(name):
    w = closed_over(1)

    def step(h, x):
        own = type(w)(**vars(w) | {"given": w.given.repeat(len(h), 1)})
        y = OPERATIONS[name](h + w.v, x, own)
        return y.tanh(), y

    rnn = unpad.Rnn.from_bytes(capture(step, normal(1, WIDTH), normal(1, WIDTH)).to_bytes())
    x = normal(4, 3, WIDTH).detach()
    state, y = loop(step, x.new_zeros(3, WIDTH), x, real_steps(LENGTHS, 4))
    assert_same(list(map(torch.from_numpy, rnn(x.numpy(), LENGTHS))), [y, state[None]])


@pytest.fixture
def cell():
    lstm, norm = nn.LSTMCell(5, 16), nn.LayerNorm(16)

    def step(state, x):
        h, c = lstm(x, (state["h"], state["c"].flatten(1)))
        return {"h": norm(h), "c": c.view(-1, 4, 4)}, h[:, :7]

    return step, {"h": torch.randn(3, 16), "c": torch.randn(3, 4, 4)}, torch.randn(4, 3, 5), lstm


def test_it_has_the_bits_of_scan_and_its_own_weights(cell):
    step, init, x, lstm = cell
    rnn = capture(step, init, x[0])
    with torch.no_grad():
        state, y = scan(step, init, x, LENGTHS, strict=True)
        lstm.weight_hh.zero_()
    output, (h, c) = rnn(x.numpy(), LENGTHS, [part.view(1, 3, 16).numpy() for part in init.values()])
    assert_same(list(map(torch.from_numpy, (output, h[0], c[0]))), [y, state["h"], state["c"].flatten(1)], 0)


def test_it_streams_and_takes_narrower_weights(cell):
    step, init, x, _ = cell
    rnn, x = capture(step, init, x[0]), x.numpy()
    expected, streams = rnn(x)[0], unpad.Streams(rnn)
    key = streams.open()
    pieces = [streams.advance(key, piece) for piece in (x[:1, 0], x[1:, 0])]
    np.testing.assert_array_equal(np.concatenate(pieces), expected[:, 0])
    for precision in ("f16", "bf16", "int8"):
        assert 0 < np.abs(rnn.with_precision(precision)(x)[0] - expected).max() < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_needs_neither_parameters_nor_a_state(dtype):
    x = torch.randn(4, 3, 2, dtype=dtype)
    for step, state, expected in [(lambda h, x: (h + x, h + x), x[0], x.cumsum(0)), (lambda h, x: (h, -x), None, -x)]:
        rnn = unpad.Rnn.from_bytes(capture(step, state, x[0]).to_bytes())
        assert_same(torch.from_numpy(rnn(x.numpy())[0]), expected, 4 * torch.finfo(dtype).eps)


ONE, TWO = torch.zeros(1, 4), torch.arange(8.0).view(2, 4)


@pytest.mark.parametrize(
    ("step", "state", "x", "error", "message"),
    [
        (lambda h, x: (h, h), ONE, (ONE, ONE), ValueError, "x has 2 tensors"),
        (lambda h, x: (h, (h, x)), ONE, ONE, ValueError, "has 2 outputs"),
        (lambda h, x: (h, None), ONE, ONE, ValueError, "has 0 outputs"),
        (lambda h, x: (h, h), ONE, ONE.long(), TypeError, "x has dtype torch.int64"),
        (lambda h, x: (h, h), ONE, TWO, ValueError, "a row for each of the 2 sequences"),
        (lambda h, x: (h[:, :2], h), ONE, ONE, ValueError, "changes the shape"),
        (lambda h, x: (h, f.dropout(x)), ONE, ONE, ValueError, r"`dropout` is random.*capture.py:\d+"),
        (lambda h, x: (h * TWO, x), TWO, TWO, ValueError, "a row for each sequence"),
        (lambda h, x: (h, x.sort().values), ONE, ONE, ValueError, "`sort` has no fused form"),
        (lambda h, x: (h - h.mean(0), x), ONE, ONE, ValueError, "`mean` mixes the sequences"),
        (lambda h, x: (h / len(h), x), TWO, TWO, ValueError, "the size of the batch"),
    ],
)
def test_an_error_names_its_cause(step, state, x, error, message):
    with pytest.raises(error, match=message):
        capture(step, state, x)
