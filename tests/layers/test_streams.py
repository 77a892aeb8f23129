"""A sequence fed in pieces gets the bits that it gets whole."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import unpad
from numpy.testing import assert_array_equal
from support import assert_same_state, make_module, map_state, prepared, random_module

RNN = prepared(make_module("lstm", 3, 4, num_layers=2))
X = np.random.default_rng(0).standard_normal((6, 2, 3), np.float32)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_chunks_with_the_state_carried(seed, dtype):
    rnn, rng = prepared(random_module(seed, bidirectional=False)), np.random.default_rng(seed)
    x, lengths = rng.normal(size=(300, 5, rnn.input_size)).astype(dtype), np.array([300, 0, 1, 77, 299])
    outputs, state = [], None
    for start, end in [(0, 1), (1, 1), (1, 8), (8, 9), (9, 280), (280, 300)]:
        y, state = rnn(x[start:end], np.clip(lengths - start, 0, end - start), state)
        outputs.append(y)
    whole, final = rnn(x, lengths)
    assert_array_equal(np.concatenate(outputs), whole, strict=True)
    assert_same_state(state, final)


@pytest.mark.parametrize("seed", range(10))
def test_streams_open_close_reset_and_advance_in_any_order(seed):
    module, rng = random_module(seed, bidirectional=False), np.random.default_rng(seed)
    dtype = [np.float32, np.float16, np.float64][seed % 3]
    rnn = prepared(module.double() if dtype == np.float64 else module)
    streams, fed, nothing = unpad.Streams(rnn), {}, np.zeros((0, rnn.input_size), dtype)
    for turn in range(30):
        fed[streams.open()] = nothing
        chosen = rng.choice(list(fed))
        if turn % 3 == 1:
            streams.close(chosen)
            del fed[chosen]
        elif turn % 5 == 2:
            streams.reset(chosen)
            fed[chosen] = nothing
        ids = rng.permutation(list(fed))[: rng.integers(1, 6)]
        pieces = [rng.normal(size=(rng.integers(4), rnn.input_size)).astype(dtype) for _ in ids]
        if turn % 4 == 0:
            padded, lengths = unpad.to_padded(pieces)
            outputs = unpad.to_list(streams.advance(ids, padded, lengths), lengths)
        else:
            outputs = unpad.to_list(
                streams.advance(ids, [list, unpad.to_ragged, unpad.to_packed][turn % 4 - 1](pieces))
            )
        for stream, piece, output in zip(ids, pieces, outputs, strict=True):
            fed[stream] = np.concatenate([fed[stream], piece])
            whole, final = rnn(fed[stream])
            assert_array_equal(output, whole[len(whole) - len(piece) :], strict=True)
            assert_same_state(streams.state(stream), final)
        assert len(streams) == len(fed)


def test_a_saved_state_goes_on_in_another_object():
    first, second = unpad.Streams(RNN), unpad.Streams(RNN)
    old, new = first.open(), second.open()
    first.advance(old, X[:2, 0])
    saved = first.state(old)
    first.advance(old, X[:, 1])
    second.set_state(new, map_state(np.ndarray.tolist, saved))
    assert_array_equal(second.advance(new, X[2:, 0]), RNN(X[:, 0])[0][2:])


def test_a_reset_mask_in_pieces():
    streams, reset = unpad.Streams(RNN), np.arange(12).reshape(6, 2) % 5 == 1
    ids = [streams.open(), streams.open()]
    outputs = [streams.advance(ids, X[part], reset=reset[part]) for part in (slice(3), slice(3, 6))]
    assert_array_equal(np.concatenate(outputs), RNN(X, reset=reset)[0])


def test_no_streams_advance_by_nothing():
    assert unpad.Streams(RNN).advance([], []) == []


def test_the_arithmetic_has_the_weights_type():
    streams = unpad.Streams(RNN)
    assert_array_equal(streams.advance(streams.open(), X[:, 0].astype(np.float64)), RNN(X[:, 0])[0], strict=True)


def test_threads_share_one_object():
    streams = unpad.Streams(RNN)

    def live(_):
        stream = streams.open()
        outputs = [streams.advance(stream, row[None]) for row in X[:, 0]]
        streams.close(stream)
        return np.concatenate(outputs)

    with ThreadPoolExecutor(6) as pool:
        for output in pool.map(live, range(100)):
            assert_array_equal(output, RNN(X[:, 0])[0])
    assert len(streams) == 0


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("is not open", lambda streams, a, b, closed: streams.advance([a, closed], X)),
        ("is not open", lambda streams, a, b, closed: streams.close(closed)),
        ("is not open", lambda streams, a, b, closed: streams.reset(99)),
        ("is named twice", lambda streams, a, b, closed: streams.advance([a, a], X)),
        ("1 streams are named, but the input has 2", lambda streams, a, b, closed: streams.advance([a], X)),
        ("For one step of each stream, pass x[None]", lambda streams, a, b, closed: streams.advance([a, b], X[0])),
        ("the input has shape [6, 2, 2]", lambda streams, a, b, closed: streams.advance([a, b], X[..., :2])),
        ("lengths[1] is 7", lambda streams, a, b, closed: streams.advance([a, b], X, [1, 7])),
        ("reset has shape", lambda streams, a, b, closed: streams.advance([a, b], X, reset=[0, 1])),
        ("the state's c has shape", lambda streams, a, b, closed: streams.set_state(a, (np.ones((2, 4)), X[0]))),
    ],
)
def test_a_refused_call_changes_no_stream(message, call):
    streams = unpad.Streams(RNN)
    a, closed = streams.open(), streams.open()
    streams.close(closed)
    b = streams.open()
    streams.advance([a, b], X)
    with pytest.raises(ValueError, match=re.escape(message)):
        call(streams, a, b, closed)
    for index, stream in enumerate([a, b]):
        assert_same_state(streams.state(stream), RNN(X[:, index])[1])


def test_a_bidirectional_layer_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="reverse direction starts at a sequence's end"):
        unpad.Streams(prepared(make_module("gru", 2, 2, bidirectional=True)))


@pytest.mark.slow
def test_the_rust_example_streams_through_a_file(tmp_path):
    RNN.save(tmp_path / "model")
    steps = [f"{name} {' '.join(map(str, row))}" for step in X for name, row in zip("ab", step, strict=True)]
    command = ["cargo", "run", "--quiet", "-p", "unpad", "--example", "stream", "--", tmp_path / "model"]
    lines = "\n".join([*steps, "a", steps[0]])
    answers = subprocess.check_output(command, input=lines, text=True, cwd=Path(__file__).parent).splitlines()
    expected = RNN(X)[0].reshape(12, 4)
    assert_array_equal(np.array([line.split()[1:] for line in answers], np.float32), [*expected, expected[0]])


@pytest.mark.parametrize("form", ["padded", "list", "one"])
def test_streams_of_a_folded_embedding_give_the_bits_of_a_lookup(form):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((9, 3), np.float32)
    embedded = RNN.with_embedding(table)
    tokens, rows = unpad.Streams(embedded), unpad.Streams(RNN)
    ids = [(tokens.open(), rows.open())[0] for _ in range(2)]
    for _ in range(3):
        indices, reset = rng.integers(9, size=(5, 2)), rng.random((5, 2)) < 0.3
        if form == "padded":
            named, x, looked_up = ids, indices, table[indices]
        elif form == "list":
            named, x, reset = ids, [indices[:, 0], indices[:2, 1]], [reset[:, 0], reset[:2, 1]]
            looked_up = [table[sequence] for sequence in x]
        else:
            named, x, looked_up, reset = ids[1], indices[:, 0], table[indices[:, 0]], reset[:, 0]
        pairs = [(tokens.advance(named, x, reset=reset), rows.advance(named, looked_up, reset=reset))]
        pairs.append((embedded(x, reset=reset)[0], RNN(looked_up, reset=reset)[0]))
        for actual, expected in pairs:
            assert_array_equal(np.concatenate(actual), np.concatenate(expected), strict=True)
    with pytest.raises(IndexError, match="index 9"):
        tokens.advance(ids, np.array([[0, 9]]))
    for stream in ids:
        assert_same_state(tokens.state(stream), rows.state(stream))
