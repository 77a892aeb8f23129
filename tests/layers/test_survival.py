"""Threads, processes, signals and special values."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import unpad
from isolation import isolated, lstm, ragged
from numpy.testing import assert_array_equal

LENGTHS = [20, 3, 0, 11] * 4
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or signals")


def run(rnn, seed=0):
    """A call that is large enough for every thread."""
    return rnn(ragged(LENGTHS, rnn.input_size, seed))[0].values


def test_threads_that_share_a_layer_each_get_the_right_bits(threads):
    threads(3)
    rnn = lstm(64, 128, layers=2, directions=2)
    expected = [run(rnn, seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for seed, output in enumerate(pool.map(lambda seed: run(rnn, seed % 8), range(80))):
            assert_array_equal(output, expected[seed % 8])


@contextlib.contextmanager
def meanwhile(action):
    """Repeats `action` on another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
            future.result()


@isolated
def test_a_call_releases_the_gil():
    rnn, x, ticks = lstm(64, 256), ragged([2000], 64), []

    def ticks_during_a_call():
        before = len(ticks)
        rnn(x)
        return len(ticks) - before

    sys.setswitchinterval(1000)  # so that the other thread only runs when the GIL is given up
    with meanwhile(lambda: ticks.append(time.sleep(0.0002))):
        assert any(ticks_during_a_call() > 4 for _ in range(200))


@posix
@isolated
def test_a_child_works_when_forked_in_the_middle_of_a_call():
    unpad.set_num_threads(2)
    rnn = lstm(64, 128, directions=2)
    expected = run(rnn)
    with meanwhile(lambda: run(rnn)):
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_array_equal(run(rnn), expected), daemon=True
            )
            child.start()
            child.join(120)
            assert child.exitcode == 0


@posix
@isolated
def test_streams_in_a_forked_child_work_unless_another_thread_was_inside_them():
    rnn = lstm(1, 512)
    busy, idle, x = unpad.Streams(rnn), unpad.Streams(rnn), np.ones((2000, 1), np.float32)
    stream, expected, refused = busy.open(), rnn(x[:3])[0], 17

    def in_child():
        assert_array_equal(idle.advance(idle.open(), x[:3]), expected)
        try:
            assert_array_equal(busy.advance(busy.open(), x[:3]), expected)
        except RuntimeError as error:
            assert "forked while another thread" in str(error)
            for call in (len, lambda streams: streams.state(stream), lambda streams: streams.close(stream)):
                with pytest.raises(RuntimeError, match="forked"):
                    call(busy)
            sys.exit(refused)

    def fork():
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode in (0, refused)
        return child.exitcode

    with meanwhile(lambda: busy.advance(stream, x)):
        assert any(fork() == refused for _ in range(100))
    assert fork() == 0


@isolated
def test_a_layer_is_pickled_into_a_spawned_process():
    rnn = lstm(16, 32, layers=2, directions=2)
    embedded, narrow = rnn.with_embedding(ragged([5], 16).values), rnn.with_precision("bf16")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_array_equal(pool.map(run, [rnn, narrow]), [run(rnn), run(narrow)])
        assert_array_equal(pool.apply(embedded, ([4, 0, 2],))[0], embedded([4, 0, 2])[0])


@isolated
def test_an_idle_pool_uses_no_cpu():
    unpad.set_num_threads(4)
    rnn = lstm(64, 256, directions=2)
    assert rnn.plan(LENGTHS)[0].threads > 1
    run(rnn)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.05


@posix
@pytest.mark.parametrize("count", [1, 3])
@isolated
def test_ctrl_c_ends_a_call_and_changes_no_stream(count):
    unpad.set_num_threads(count)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rnn = lstm(1, 1024)
    streams, expected = unpad.Streams(rnn), run(rnn)
    stream, x = streams.open(), np.ones((100_000, 1), np.float32)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        streams.advance(stream, x)
    # Had the call run to its end before the exception was raised, the stream would have moved.
    assert not np.any(streams.state(stream))
    assert_array_equal(run(rnn), expected)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="uses glibc's constants")
@isolated
def test_the_floating_point_mode_is_left_alone_and_has_no_effect():
    rnn, x, libm, upward = lstm(64, 128), ragged(LENGTHS, 64), ctypes.CDLL("libm.so.6"), 0x800
    tiny, one, expected = np.finfo(np.float32).tiny, np.float32(1), rnn(x)[0].values
    assert tiny / np.float32(2) > 0
    assert one + tiny == one
    libm.fesetround(upward)
    assert_array_equal(rnn(x)[0].values, expected)
    assert one + tiny > one


@pytest.mark.parametrize("value", [1e-42, 1e-20, 1e20, -3e38, np.inf, -np.inf])
def test_special_values_give_the_limit_of_the_equations(value):
    rnn, x = lstm(1, 20), np.full((50, 1), value, np.float32)
    near = np.full((50, 1), 0 if abs(value) < 1 else np.copysign(1e10, value))
    np.testing.assert_allclose(rnn(x)[0], rnn(near)[0], rtol=0, atol=2e-5, equal_nan=False)


def test_a_decaying_state_skips_the_subnormals():
    rnn = unpad.Rnn.from_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0.5]]}, nonlinearity="relu")
    y = rnn(np.eye(200, 1, dtype=np.float32))[0].ravel()
    assert_array_equal(y, np.where(np.arange(200) <= 126, 0.5 ** np.arange(200), 0))


@pytest.mark.parametrize("target", ["lengths", "offsets", "batch_sizes", "indices"])
@isolated
def test_a_thread_that_writes_to_an_argument_gets_the_right_answer_or_an_error(target):
    rnn, x = lstm(2, 2), np.ones((2, 2000, 2), np.float32)
    embedded, rows = rnn.with_embedding(x[0, :3]), x.reshape(-1, 2)
    good, call = {
        "lengths": (np.full(2000, 2), lambda array: rnn(x, array)[0]),
        "offsets": (np.arange(0, 4001, 2), lambda array: rnn(unpad.Ragged(rows, array))[0].values),
        "batch_sizes": (np.full(2000, 2), lambda array: rnn(unpad.PackedSequence(rows, array))[0].data),
        "indices": (np.full((2, 2000), 2), lambda array: embedded(array)[0]),
    }[target]
    shared, expected, outcomes = good.copy(), call(good), {"right": 0, "refused": 0}

    def scribble():
        # NumPy copies arrays of this size without the GIL, so the writes also land while a call holds it.
        for values in (good + 2**40, good, good, -1 - good, good, good):
            shared[...] = values

    sys.setswitchinterval(1e-5)
    with meanwhile(scribble):
        while min(outcomes.values()) < 20:
            try:
                output = call(shared)
            except (ValueError, IndexError):
                outcomes["refused"] += 1
            else:
                assert_array_equal(output, expected)
                outcomes["right"] += 1
