"""Time the narrower weights beside f32, and measure their error on trained weights.

    python benches/precisions.py NAMES.csv

NAMES.csv has the columns `prefix` and `truth`, as DKSplit's sample has. The last table races the word splitter
against its makers' code, in 8 bits on ONNX Runtime, with start-up taken off.
"""

import argparse
import csv
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import dksplit
import numpy as np
import unpad
from engines import openvino
from split_words import IDS, OTHER_ID, Splitter
from workloads import WORKLOADS

PRECISIONS = ["full", "f16", "bf16", "fast-bf16", "int8"]
THREADS = 2
# Lets the threads of the previous engine stop spinning.
SETTLE_SECONDS = 0.2


def rounds(calls: dict[str, Callable[[], object]], count: int, settle: float = 0) -> list[dict[str, float]]:
    def seconds(call: Callable[[], object]) -> float:
        time.sleep(settle)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return [{name: seconds(call) for name, call in calls.items()} for _ in range(count + 1)][1:]


def report(times: list[dict[str, float]], name: str, baseline: str) -> str:
    ratio = statistics.median(t[baseline] / t[name] for t in times)
    return f"{statistics.median(t[name] for t in times) * 1e3:9.2f} ms {ratio:5.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", type=Path)
    with parser.parse_args().names.open(encoding="utf-8-sig", newline="") as file:
        names, truths = map(list, zip(*((row["prefix"], row["truth"]) for row in csv.DictReader(file)), strict=True))
    unpad.set_num_threads(THREADS)

    print(f"bf16 products: {unpad.bf16_level()}. OpenVINO runs at its default precision, bf16 where it can.")
    print(f"{'':<14}", *(f"{name:>19}" for name in [*PRECISIONS, "OpenVINO"]))
    for w in (w for w in WORKLOADS if w.name in ("tagger", "bucketed", "char-lm", "text-gru", "one-utterance")):
        rnn, batch = unpad.Rnn.from_state_dict(w.weights()), w.batches()[0]
        times = rounds({precision: partial(rnn.with_precision(precision), *batch) for precision in PRECISIONS}, 15)
        # On its own, since its threads go on spinning.
        peer = rounds({"OpenVINO": partial(openvino(w, THREADS, train=False, precision=None), *batch)}, 15)
        time.sleep(SETTLE_SECONDS)
        times = [ours | theirs for ours, theirs in zip(times, peer, strict=True)]
        print(f"{w.name:<14}", *(report(times, name, "full") for name in times[0]))

    splitters = {precision: Splitter(precision) for precision in PRECISIONS}
    ids = [[IDS.get(character, OTHER_ID) for character in name.lower()] for name in names]
    outputs = {precision: np.concatenate(splitter.lstm(ids)[0]) for precision, splitter in splitters.items()}
    for precision in PRECISIONS[1:]:
        error = np.abs(outputs[precision] - outputs["full"])
        print(f"DKSplit's LSTM in {precision}: mean error {error.mean():.1e}, largest {error.max():.1e}")

    theirs = dksplit.Splitter(num_threads=THREADS)
    calls = {"split_batch": partial(theirs.split_batch, names)}
    calls["exact=False"] = partial(theirs.split_batch, names, exact=False)
    calls |= {f"unpad {precision}": partial(splitter.split, names) for precision, splitter in splitters.items()}
    times = rounds(calls, 3, SETTLE_SECONDS)
    for name, call in calls.items():
        right = sum(" ".join(words) == truth for words, truth in zip(call(), truths, strict=True))
        print(f"{name:<14}", report(times, name, "split_batch"), f"{right} right")


if __name__ == "__main__":
    main()
