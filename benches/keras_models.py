"""Time three usual Keras models with and without `unpad.keras.accelerate`, in turns, in one process.

    KERAS_BACKEND=jax python benches/keras_models.py [MODEL ...]

`make bench-keras` runs it on each back end. A result that differs from Keras's fails the run.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import unpad.keras
from keras import layers

ROUNDS, ROUND_SECONDS = 5, 0.1

rng = np.random.default_rng(0)
WORDS = rng.integers(1, 10000, (32, 200)) * (np.arange(200) < rng.gamma(2, 60, (32, 1)).clip(5))
MODELS = {
    "forecast": (
        rng.standard_normal((32, 60, 1), np.float32),
        lambda: [layers.LSTM(50, return_sequences=True), layers.LSTM(50)],
    ),
    "weather": (rng.standard_normal((32, 120, 14), np.float32), lambda: [layers.GRU(32)]),
    "reviews": (WORDS, lambda: [layers.Embedding(10000, 64, mask_zero=True), layers.Bidirectional(layers.LSTM(64))]),
}


def seconds(call: Callable[[], object]) -> float:
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < ROUND_SECONDS:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def gains(name: str) -> list[float]:
    """Prints and returns Keras's time over ours, for a training step and for a prediction."""
    x, body = MODELS[name]
    y = rng.random((len(x), 1), np.float32)
    plain, fast = models = [keras.Sequential([keras.Input(x.shape[1:]), *body(), layers.Dense(1)]) for _ in range(2)]
    fast.set_weights(plain.get_weights())
    unpad.keras.accelerate(fast)
    for model in models:
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.train_on_batch(x, y)
    np.testing.assert_allclose(fast.predict_on_batch(x), plain.predict_on_batch(x), atol=1e-4, err_msg=name)

    jobs = {
        "train": [partial(model.train_on_batch, x, y) for model in models],
        "predict": [partial(model.predict_on_batch, x) for model in models],
    }
    found = []
    for job, calls in jobs.items():
        times = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
        before, after = np.median(times, 0) * 1e3
        found.append(statistics.median(theirs / ours for theirs, ours in times))
        print(f"{f'{name}-{job}':<22}{before:>10.3f}{after:>10.3f}{found[-1]:>7.2f}", flush=True)
    return found


def main() -> None:
    print(f"{f'{keras.backend.backend()}, ms':<22}{'Keras':>10}{'unpad':>10}{'gain':>7}")
    found = [gain for name in sys.argv[1:] or MODELS for gain in gains(name)]
    print(f"{'geometric mean':<42}{statistics.geometric_mean(found):>7.2f}")


if __name__ == "__main__":
    main()
