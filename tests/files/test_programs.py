"""A cell of the user's own, served from NumPy and kept in files of format version 2."""

import copy
import json
import os
import pickle
import random

import cells
import numpy as np
import pytest
import safetensors.numpy
import unpad
from support import assert_same_state
from unpad._program import Builder
from unpad._rnn import from_program

X = np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)


def parameters(description, dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.uniform(-1, 1, parameter["shape"]).astype(dtype) for parameter in description["parameters"]]


def layer(description, dtype=np.float32):
    return from_program(json.dumps(description), parameters(description, dtype))


def oracle(x):
    """`cells.normalised_lstm` in float64."""
    weight_ih, weight_hh, gain = parameters(cells.normalised_lstm(), np.float64)
    h = c = np.zeros((x.shape[1], 4))
    outputs = []
    for row in x:
        gates = row @ weight_ih + h @ weight_hh
        i, f, g, o = np.split((gates - gates.mean(-1, keepdims=True)) * gain, 4, -1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        outputs.append(np.concatenate([h, c], -1)[:, 1:])
    return np.stack(outputs), (h[None], c[None])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_it_runs_and_comes_back_from_files_and_pickles(path, dtype, tolerance):
    rnn, x = layer(cells.normalised_lstm(), dtype), X.astype(dtype)
    output, state = rnn(x)
    np.testing.assert_allclose(output, oracle(x)[0], atol=tolerance)
    np.testing.assert_allclose(state, oracle(x)[1], atol=tolerance)
    rnn.save(path)
    assert unpad.list_layers(path) == [unpad.LayerInfo("", "program", 3, 8, 7, 1, False)]
    assert (rnn.cell, rnn.hidden_size, rnn.output_size) == ("program", 8, 7)
    for twin in [unpad.Rnn.load(path), pickle.loads(pickle.dumps(rnn)), copy.deepcopy(rnn)]:
        np.testing.assert_array_equal(twin(x)[0], output, strict=True)
        assert twin.to_bytes() == path.read_bytes()
    with pytest.raises(ValueError, match="is missing"):
        unpad.Rnn.from_state_dict(safetensors.numpy.load_file(path))
    with pytest.raises(ValueError, match="is a program"):
        unpad.Rnn.load(path, nonlinearity="tanh")


@pytest.mark.parametrize("describe", [cells.normalised_lstm, cells.every_operation])
def test_pieces_streams_and_embeddings_give_the_same_bits(describe):
    rnn = layer(describe())
    x = X[..., : rnn.input_size]
    output, state = rnn(x)
    rest, last = rnn(x[2:], state=rnn(x[:2])[1])
    np.testing.assert_array_equal(rest, output[2:])
    assert_same_state(last, state)
    np.testing.assert_array_equal(rnn(x[2:, 1], state=rnn(x[:2, 1])[1])[0], output[2:, 1])
    np.testing.assert_array_equal(rnn(x, [5, 2])[0][:2], output[:2])
    np.testing.assert_array_equal(rnn(x, reset=np.indices((5, 2))[0] == 3)[0][3:], rnn(x[3:])[0])
    np.testing.assert_array_equal(rnn.with_embedding(x.reshape(10, -1))(np.arange(10).reshape(5, 2))[0], output)

    streams = unpad.Streams(rnn)
    first, second = streams.open(), streams.open()
    streams.advance(first, x[:2, 0])
    streams.set_state(second, streams.state(first))
    np.testing.assert_array_equal(streams.advance(second, x[2:, 0]), output[2:, 0])


def test_a_cell_without_a_state_or_parameters():
    builder = Builder()
    rnn = pickle.loads(pickle.dumps(layer(builder.description([], {"y": builder.input("x", 3) * 2}))))
    streams = unpad.Streams(rnn)
    np.testing.assert_array_equal(rnn(X, state=rnn(X)[1])[0], 2 * X)
    np.testing.assert_array_equal(streams.advance(streams.open(), X[:, 0]), 2 * X[:, 0])


def test_a_state_of_the_wrong_form_is_named():
    rnn = layer(cells.normalised_lstm())
    h, c = rnn(X)[1]
    with pytest.raises(ValueError, match=r"tuple of 2 arrays, of widths \[4, 4\]"):
        rnn(X, state=h)
    with pytest.raises(ValueError, match=r"state\[0\] has shape \[1, 2, 3\], but must be \[1, 2, 4\]"):
        rnn(X, state=(h[..., 1:], np.concatenate([c, h[..., :1]], -1)))


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 2e-3), ("bf16", 2e-2), ("int8", 5e-2)])
def test_narrower_weights(precision, tolerance):
    narrow = layer(cells.normalised_lstm()).with_precision(precision)
    assert 1e-6 < np.abs(narrow(X)[0] - oracle(X)[0]).max() < tolerance
    twin = pickle.loads(pickle.dumps(narrow))
    assert twin.precision == precision
    np.testing.assert_array_equal(twin(X)[0], narrow(X)[0])


def file(description, arrays, version=2):
    entry = {"version": version, "batch_first": False, "needs_state": False, "precision": "full", "cells": []}
    return safetensors.numpy.save(arrays, {"unpad": json.dumps(entry | {"program": description})})


def stored(description):
    names = (f"{index}:{parameter['name']}" for index, parameter in enumerate(description["parameters"]))
    return dict(zip(names, parameters(description), strict=True))


def chain(length, width=1):
    builder = Builder()
    row = builder.push("spread", [builder.input("x", 1) + builder.state("h", 1)], width)
    for _ in range(length):
        row = row.apply("sin")
    return builder.description([row.sum()], {"y": row.sum()})


def repeated_products():
    builder = Builder()
    row, matrix = builder.input("x", 128), builder.matrix("weight", 128, 128)
    for _ in range(1200):
        row = row @ matrix
    return builder.description([], {"y": row})


def test_what_is_beyond_the_limits_is_neither_read_nor_written():
    for description, cause in [
        (chain(2**14), "operations"),
        (chain(8, 2**30), "columns"),
        (repeated_products(), "weights"),
    ]:
        with pytest.raises(ValueError, match=cause):
            unpad.Rnn.from_bytes(file(description, stored(description)))
    with pytest.raises(ValueError, match="columns"):
        layer(chain(8, 2**19)).to_bytes()
    with pytest.raises(ValueError, match="version 1 cannot hold"):
        unpad.Rnn.from_bytes(file(chain(1), {}, version=1))
    assert np.isfinite(unpad.Rnn.from_bytes(file(chain(2**14 - 8), {}))(X[..., :1])[0]).all()


def places(value):
    """Every container in a JSON value, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def test_a_changed_program_runs_or_is_refused():
    rng, ran, rounds = random.Random(0), 0, int(os.environ.get("UNPAD_FUZZ_ROUNDS", 1500))
    originals = [(json.dumps(each), stored(each)) for each in [cells.normalised_lstm(), cells.every_operation()]]
    for _ in range(rounds):
        text, arrays = rng.choice(originals)
        description = json.loads(text)
        every = list(places(description))
        for container, key in rng.sample(every, rng.choice([1, 1, 2, 3])):
            old = container[key]
            alike = [other[own] for other, own in every if own == key or type(other[own]) is type(old)]
            numbers = [old + 1, old - 1, 2 * old, 0, 2**31 - 1, 2**64 - 1] if isinstance(old, int) else []
            container[key] = copy.deepcopy(rng.choice(numbers if numbers and rng.random() < 0.5 else alike))
        try:
            rnn = unpad.Rnn.from_bytes(file(description, arrays))
        except ValueError:
            continue
        x = np.ones((3, 2, rnn.input_size), np.float32)
        np.testing.assert_array_equal(rnn(x, [3, 1])[0][:, 0], rnn(x[:, 0])[0])
        ran += 1
    assert rounds / 50 < ran < rounds / 2
