"""Time a seeded sample of PyTorch's modules with and without `accelerate`, and list the worst.

    python benches/everyday_sweep.py [--count N] [--seed N] [--processes N] [--seconds S]

The grid is cell x width x input width x batch x dtype, for inference and training. A module is a cell, a layer that is
called one step at a time, or a layer on a whole sequence. With several processes, all time the same thing at once, each
with a thread for every core, as a server's workers do.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from typing import NamedTuple

import torch
import unpad.torch
from everyday import case, noise, stepped, whole
from torch import nn

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
WIDTHS = [2, 8, 25, 64, 128, 256, 512, 1024]
INPUT_RATIOS = [0.25, 1, 4]
BATCHES = [1, 2, 8, 32, 128, 1024]
# The form of the calls, and the steps that are timed together.
FORMS = [("cell", 1), ("cell", 12), ("stepped", 12), ("whole", 1), ("whole", 8), ("whole", 100)]
DTYPES = ["float32"] * 4 + ["bfloat16", "float64"]
MOST_FLOPS = 1e9
ROUNDS = 3
WORST = 10


class Shape(NamedTuple):
    cell: str
    inputs: int
    width: int
    batch: int
    form: str
    steps: int
    dtype: str
    train: bool

    def __str__(self) -> str:
        module = f"{self.cell}{'Cell' * (self.form == 'cell')}({self.inputs}, {self.width})"
        calls = f"{self.steps} steps in one call" if self.form == "whole" else f"{self.steps} calls of one step"
        return f"{module}, batch {self.batch}, {calls}, {self.dtype}, {'training' if self.train else 'inference'}"

    def flops(self) -> int:
        """Below a few rows, the time goes into reading the weights."""
        weights = GATES[self.cell] * self.width * (self.inputs + self.width)
        return 2 * (weights + 500) * max(self.batch, 8) * self.steps * (3 if self.train else 1)

    def build(self) -> tuple[nn.Module, Callable[[], object]]:
        dtype = getattr(torch, self.dtype)
        kind = getattr(nn, self.cell + "Cell" * (self.form == "cell"))
        data = noise(self.steps, *[1] * (self.form == "stepped"), self.batch, self.inputs, dtype=dtype)
        forward = whole if self.form == "whole" else stepped
        return case(lambda: kind(self.inputs, self.width, dtype=dtype), self.train, forward, data)()


def grid() -> list[Shape]:
    choices = itertools.product(GATES, WIDTHS, INPUT_RATIOS, BATCHES, FORMS, DTYPES, [False, True])
    shapes = [
        Shape(cell, max(1, int(width * ratio)), width, batch, *form, dtype, train)
        for cell, width, ratio, batch, form, dtype, train in choices
    ]
    return [shape for shape in shapes if shape.flops() <= MOST_FLOPS]


def time_shape(shape: Shape, seconds: float, together: Barrier) -> list[tuple[float, float]]:
    """PyTorch's seconds for a call and ours, in each round."""
    model, call = shape.build()

    def timed(convert: Callable[[nn.Module], nn.Module]) -> float:
        convert(model)
        call()
        together.wait(120)
        calls, start = 0, time.perf_counter()
        while not calls or time.perf_counter() - start < seconds:
            call()
            calls += 1
        elapsed = time.perf_counter() - start
        together.wait(120)
        return elapsed / calls

    return [(timed(unpad.torch.restore), timed(unpad.torch.accelerate)) for _ in range(ROUNDS)]


def work(shapes: list[Shape], seconds: float, together: Barrier, results: Queue) -> None:
    for shape in shapes:
        results.put(time_shape(shape, seconds, together))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.02, help="of each timing")
    args = parser.parse_args()
    shapes = random.Random(args.seed).sample(grid(), args.count)
    context = multiprocessing.get_context("spawn")
    together, results = context.Barrier(args.processes), context.Queue()
    for _ in range(args.processes):
        context.Process(target=work, args=(shapes, args.seconds, together, results), daemon=True).start()

    rows = []
    for shape in shapes:
        rounds = [times for _ in range(args.processes) for times in results.get(timeout=300)]
        theirs, ours = (statistics.median(side) * 1e3 for side in zip(*rounds, strict=True))
        rows.append((theirs / ours, f"{theirs:>10.3f}{ours:>10.3f}{theirs / ours:>7.2f}  {shape}"))
        print(rows[-1][1], flush=True)
    rows.sort()
    losses = sum(gain < 1 for gain, _ in rows)
    print(f"\nMedian gain {rows[len(rows) // 2][0]:.2f}, and {losses} of {len(rows)} under 1. The worst, in ms:")
    print(f"{'PyTorch':>10}{'unpad':>10}{'gain':>7}", *[line for _, line in rows[:WORST]], sep="\n")


if __name__ == "__main__":
    main()
