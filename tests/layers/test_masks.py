"""`mask=` from NumPy: a sequence's real steps, wherever they lie."""

import numpy as np
import pytest
import unpad
from numpy.testing import assert_array_equal
from support import assert_same_state, prepared, random_module, random_state

TOTAL = unpad.Rnn.from_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[1]]}, nonlinearity="relu")


def masked_batch(rng, width, dtype=np.float32):
    """`[batch, time, width]` with NaN for what is not real, and its mask: holes, left padding or right padding."""
    batch, steps = rng.integers(1, 12, 2)
    mask = rng.random((batch, steps)) < rng.random((batch, 1)) * 1.3
    mask = [mask, mask, np.sort(mask), np.sort(mask)[:, ::-1]][rng.integers(4)]
    return np.where(mask[..., None], rng.normal(size=(batch, steps, width)), np.nan).astype(dtype), mask


def real(array, mask):
    return [row[marks] for row, marks in zip(array, mask, strict=True)]


def scattered(sequences, mask):
    rows = np.concatenate(sequences)
    result = np.zeros((*mask.shape, rows.shape[-1]), rows.dtype)
    result[mask] = rows
    return result


def test_a_hole_is_skipped():
    output, h = TOTAL(np.array([[1], [2], [4]], np.float32), mask=[1, 0, 1])
    assert output.ravel().tolist() == [1, 0, 5] and h.tolist() == [[5]]


@pytest.mark.parametrize("seed", range(30))
def test_a_mask_gives_the_bits_of_the_real_steps_alone(seed):
    rng, module = np.random.default_rng(seed), random_module(seed)
    x, mask = masked_batch(rng, module.input_size, [np.float32, np.float64, np.float16][seed % 3])
    rnn, state = prepared(module), random_state(rng, module, len(x))
    reset = rng.random(mask.shape) < 0.3 * (seed % 2)
    outputs, expected = rnn(real(x, mask), state=state, reset=real(reset, mask))

    output, final = rnn(x, state=state, batch_first=True, mask=mask, reset=reset)
    assert_array_equal(output, scattered(outputs, mask), strict=True)
    assert_same_state(final, expected)
    output, final = rnn(x.swapaxes(0, 1), state=state, mask=mask.T.astype(">i4"), reset=reset.T)
    assert_array_equal(output.swapaxes(0, 1), scattered(outputs, mask), strict=True)
    assert_same_state(final, expected)


@pytest.mark.parametrize("seed", range(4))
def test_all_that_takes_lengths_takes_a_mask(seed):
    rng = np.random.default_rng(seed)
    rnn = prepared(random_module(seed, bidirectional=False))
    x, mask = masked_batch(rng, rnn.input_size)
    expected = scattered(rnn(real(x, mask))[0], mask)

    streams = unpad.Streams(rnn)
    ids = [streams.open() for _ in x]
    pieces = [streams.advance(ids, x[:, part], batch_first=True, mask=mask[:, part]) for part in np.s_[:3, 3:]]
    assert_array_equal(np.concatenate(pieces, 1), expected)

    indices = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, -7)
    assert_array_equal(rnn.with_embedding(x[mask])(indices.T, mask=mask.T)[0].swapaxes(0, 1), expected)

    padded, lengths = unpad.to_padded(x, batch_first=True, mask=mask)
    for sequences in (unpad.to_list(x, batch_first=True, mask=mask), unpad.to_list(padded, lengths, batch_first=True)):
        assert [each.tolist() for each in sequences] == [each.tolist() for each in real(x, mask)]

    weights = [rng.normal(size=shape) for shape in [(3, rnn.input_size), (3, 3), 3] * 2]
    both = unpad.SequenceRnn(*weights)
    compact = both(padded, lengths=lengths, merge_outputs=True).fw_output
    outputs = unpad.to_list(compact, lengths, batch_first=True)
    assert_array_equal(both(x, mask=mask, merge_outputs=True).fw_output, scattered(outputs, mask))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (3, 2)])
def test_nothing_real(shape):
    state = np.ones((1, shape[1], 1), np.float32)
    output, h = TOTAL(np.full((*shape, 1), np.nan, np.float32), state=state, mask=np.zeros(shape, bool))
    assert output.shape == (*shape, 1) and not output.any() and np.array_equal(h, state)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((3, 2, 1)), {"mask": np.ones((3, 2)), "lengths": [1, 1]}, "both mask and lengths"),
        (np.ones((3, 2, 1)), {"mask": np.ones((2, 3))}, r"shape \[2, 3\], but must be \[3, 2\].*Transpose"),
        (np.ones((3, 1)), {"mask": np.ones((3, 1))}, r"must be \[3\]"),
        (np.ones((2, 1)), {"mask": [0, -np.inf]}, "holds -inf"),
        (np.ones((2, 1)), {"mask": [1, np.nan]}, "holds nan"),
        ([np.ones((2, 1))], {"mask": [[1, 1]]}, "list of sequences has no padding"),
        (unpad.Ragged(np.ones((2, 1)), [0, 2]), {"mask": [1, 1]}, "Ragged has no padding"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(x, options, message):
    with pytest.raises(ValueError, match=message):
        TOTAL(x, **options)
