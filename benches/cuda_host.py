"""Time what a call of the CUDA path costs on the host, against the emulator's driver with all its work dropped.

    python benches/cuda_host.py

It needs g++, and no GPU. CPU tensors stand in for CUDA ones, so their allocator does too.
"""

import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import unpad.torch
from torch.nn.utils.rnn import pack_padded_sequence

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
from gpu_case import emulation

CALLS, ROUNDS = 200, 50


def calls(steps: int = 20, batch: int = 8) -> dict[str, Callable[[], object]]:
    lstm, gru = unpad.torch.LSTM(32, 64), unpad.torch.GRU(32, 64)
    deep = unpad.torch.LSTM(32, 64, num_layers=2, bidirectional=True)
    x, lengths = torch.zeros(steps, batch, 32), torch.randperm(steps)[:batch] + 1
    packed, state = pack_padded_sequence(x, lengths, enforce_sorted=False), (torch.zeros(1, batch, 64),) * 2
    return {
        "LSTM": lambda: lstm(x),
        "LSTM, with a state": lambda: lstm(x, state),
        "LSTM, with lengths": lambda: lstm(x, lengths=lengths),
        "LSTM, packed unsorted": lambda: lstm(packed),
        "GRU, with lengths": lambda: gru(x, lengths=lengths),
        "2 x 2 LSTM, with lengths": lambda: deep(x, lengths=lengths),
    }


def main() -> None:
    torch.manual_seed(0)
    unpad.torch.set_cuda_enabled(True)
    rows = calls()
    with emulation() as driver, torch.inference_mode():
        driver.emulator_set_idle(True)
        for call in rows.values():
            call()  # compiles
        rounds = [[timeit.timeit(call, number=CALLS) for call in rows.values()] for _ in range(ROUNDS)]
    print(f"{'µs per call':<26}{'median':>8}{'best':>8}")
    for name, times in zip(rows, 1e6 / CALLS * np.transpose(rounds), strict=True):
        print(f"{name:<26}{np.median(times):>8.1f}{times.min():>8.1f}")


if __name__ == "__main__":
    main()
