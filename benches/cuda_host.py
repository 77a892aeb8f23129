"""Time what a call of the CUDA path costs on the host, against the emulator's driver with all its work dropped.

    python benches/cuda_host.py

It needs g++, and no GPU. CPU tensors stand in for CUDA ones, so their allocator does too.
"""

import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import unpad.torch
from torch.nn.utils.rnn import pack_padded_sequence

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
from gpu_case import emulation

CALLS, ROUNDS = 200, 15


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
        print(f"{'call':<26}{'µs':>7}")
        for name, call in rows.items():
            call()  # compiles
            seconds = sorted(timeit.repeat(call, number=CALLS, repeat=ROUNDS))[ROUNDS // 2]
            print(f"{name:<26}{1e6 * seconds / CALLS:>7.1f}")


if __name__ == "__main__":
    main()
