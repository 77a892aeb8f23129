"""Time `mask=` beside `lengths=` on the same sequences.

    python benches/masks.py [--threads N] [--rounds N]

Each figure is the median over rounds of the time with a mask over the time with lengths.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import unpad.torch
from torch import Tensor, nn

# The layer, its width, the steps and the sequences.
CASES = [(unpad.torch.LSTM, 128, 60, 32), (unpad.torch.GRU, 64, 100, 64), (unpad.torch.RNN, 16, 50, 256)]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def step(layer: nn.Module, x: Tensor, trains: bool, **described: Tensor) -> None:
    with torch.set_grad_enabled(trains):
        y = layer(x, **described)[0]
        if trains:
            torch.autograd.grad(y, list(layer.parameters()), y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{'':38}{'lengths, ms':>12}{'left':>7}{'holes':>7}")
    for kind, width, steps, batch in CASES:
        layer = kind(width, width, batch_first=True, bidirectional=True)
        x, lengths = torch.randn(batch, steps, width), torch.randint(1, steps + 1, [batch])
        left = torch.arange(steps) >= steps - lengths[:, None]
        holes = left.gather(1, torch.rand(batch, steps).argsort(1))
        for trains in (False, True):
            ways = [{"lengths": lengths}, {"mask": left}, {"mask": holes}]
            calls = [partial(step, layer, x, trains, **way) for way in ways]
            rounds = [[seconds(call) for call in calls] for _ in range(options.rounds)]
            ratios = [statistics.median(times[index] / times[0] for times in rounds) for index in (1, 2)]
            name = f"{kind.__name__}({width}), {batch} x {steps}, {'training' if trains else 'inference'}"
            base = statistics.median(times[0] for times in rounds)
            print(f"{name:38}{base * 1e3:12.2f}{ratios[0]:7.2f}{ratios[1]:7.2f}")


if __name__ == "__main__":
    main()
