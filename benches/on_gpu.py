"""Time unpad.torch beside PyTorch on a GPU, on the same tensors, in one run.

    python benches/on_gpu.py [--cells] [--rounds N] [WORKLOAD ...]

Each workload runs beside cuDNN at its own batch size and at 8 times it, in f32 and in f16. In the first pair of columns
both get a PackedSequence, or the plain tensor if the lengths are equal. In the second both get a padded batch, which
PyTorch packs and unpacks and unpad takes with `lengths=`. With --cells, `scan` trains the cells of `cells.py` beside
the faster of PyTorch's loop and its compiled step.

PyTorch keeps its default settings, so cuDNN may use TF32. Calls are queued one after another, so one that waits for
the stream pays for it. A lead is the median, over rounds, of PyTorch's time over unpad's. An answer that differs from
PyTorch's fails the run.
"""

import argparse
import copy
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import unpad.torch
from cell_engines import torch_forward
from cells import CELL_WORKLOADS, CellWorkload
from torch.nn.utils import rnn
from workloads import WORKLOADS, Workload

ROUND_SECONDS = 0.04
# Of the answer's largest magnitude. In f16, cuDNN rounds its states at every step.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-2}
# A gradient is a long sum, in an order of each engine's own.
GRADIENT_TOLERANCE = 2e-3
# The lead that the project aims at on these rows, in f32. On all others it is 1.
RAGGED_TARGETS = dict.fromkeys(["tagger", "word-chars", "text-gru", "basic-rnn"], 2)
# In the mean over the cells.
CELLS_TARGET = 5

# One engine's calls, one for each batch.
Calls = Sequence[Callable[[], Any]]


def tensors(answer: Any) -> list[torch.Tensor]:
    if isinstance(answer, rnn.PackedSequence):
        return [rnn.pad_packed_sequence(answer)[0]]
    return [answer] if isinstance(answer, torch.Tensor) else [tensor for part in answer for tensor in tensors(part)]


def seconds_per_call(calls: Calls) -> float:
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < ROUND_SECONDS:
        for call in calls:
            call()
        count += len(calls)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


@contextmanager
def without_tf32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def check(name: str, theirs: Calls, ours: Calls, tolerance: float | None = None) -> None:
    """Against PyTorch at its most exact."""
    for calls in zip(theirs, ours, strict=True):
        with without_tf32():
            answers = [tensors(call()) for call in calls]
        for expected, found in zip(*answers, strict=True):
            room = (tolerance or TOLERANCES.get(expected.dtype, 0)) * expected.abs().max().item()
            torch.testing.assert_close(found, expected, rtol=0, atol=room, msg=lambda text: f"{name}: {text}")


class Result(NamedTuple):
    """Two times in ms, and the lead."""

    peer: float
    own: float
    lead: float

    def columns(self, target: int | None) -> str:
        return f"{self.peer:>9.3f}{self.own:>9.3f}{self.lead:>7.2f} {verdict(self.lead, target):<6}"


def verdict(lead: float, target: int | None) -> str:
    return "" if target is None else "met" if lead >= target else "MISSED"


def timed(peers: Sequence[Calls], ours: Calls, rounds: int) -> Result:
    """Beside the fastest of the `peers`."""
    engines = [*peers, ours]
    for call in itertools.chain(*engines):
        call()  # compiles, and warms up
    times = 1e3 * np.array([[seconds_per_call(calls) for calls in engines] for _ in range(rounds)])
    peer, own = times[:, np.median(times[:, :-1], axis=0).argmin()], times[:, -1]
    return Result(np.median(peer), np.median(own), np.median(peer / own))


def compare(name: str, theirs: Calls, ours: Calls, rounds: int, target: int | None) -> str:
    """Check the answers, and give the columns of one comparison."""
    check(name, theirs, ours)
    return timed([theirs], ours, rounds).columns(target)


def paths_since(before: Sequence[int], device: str) -> str:
    """The names of the paths that time loops have taken."""
    counts = unpad.torch.cuda_paths(device)._asdict().items()
    return " ".join(name for (name, new), old in zip(counts, before, strict=True) if new > old)


def layer_row(w: Workload, dtype: torch.dtype, rounds: int, device: str) -> str:
    options = {"num_layers": w.layers, "bidirectional": w.directions == 2}
    if w.cell == "relu":
        theirs = torch.nn.RNN(w.inputs, w.hidden, nonlinearity="relu", **options)
    else:
        theirs = getattr(torch.nn, w.cell.upper())(w.inputs, w.hidden, **options)
    theirs.load_state_dict({key: torch.from_numpy(value) for key, value in w.weights().items()})
    ours = unpad.torch.accelerate(copy.deepcopy(theirs)).to(device, dtype).eval()
    theirs.to(device, dtype).eval()  # which also gives cuDNN its weights in one block
    batches = [(torch.from_numpy(x).to(device, dtype), torch.from_numpy(lengths)) for x, lengths in w.batches()]

    def pack(x: torch.Tensor, lengths: torch.Tensor) -> Any:
        return x if w.skew is None else rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)

    def pack_run_unpack(x: torch.Tensor, lengths: torch.Tensor) -> Any:
        output, state = theirs(pack(x, lengths))
        return rnn.pad_packed_sequence(output)[0], state

    before = unpad.torch.cuda_paths(device)
    with torch.inference_mode():
        inputs = [pack(*batch) for batch in batches]
        state = theirs(inputs[0])[1] if w.streams else None
        packed = [[lambda x=x, module=module: module(x, state) for x in inputs] for module in (theirs, ours)]
        row = compare(w.name, *packed, rounds, RAGGED_TARGETS.get(w.name, 1) if dtype == torch.float32 else None)
        if w.skew is not None:
            their_calls = [lambda x=x, n=n: pack_run_unpack(x, n) for x, n in batches]
            row += compare(w.name, their_calls, [lambda x=x, n=n: ours(x, lengths=n) for x, n in batches], rounds, None)
    return f"{w.name:<14}{w.batch:>6} {str(dtype).removeprefix('torch.'):<8}{row:<64}{paths_since(before, device)}"


def operator_rows(rounds: int, device: str, batch: int = 64, lookups: int = 16_384) -> Iterator[str]:
    """On the data of the CPU's operator benchmark."""
    rng = np.random.default_rng(0)
    lengths = torch.from_numpy(np.maximum(1, rng.gamma(1.3, 62 / 1.3, batch).round()).astype(np.int64))
    padded = torch.randn(int(lengths.max()), batch, 256, device=device)
    packed = rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
    indices = torch.from_numpy((rng.zipf(1.2, lookups) - 1) % 50_000).to(device)
    original = torch.randn(50_000, 256, device=device)
    table = torch.nn.Embedding.from_pretrained(original.clone(), max_norm=1.0)
    accelerated = unpad.torch.Embedding.from_pretrained(table.weight.data, max_norm=1.0)

    def gather_reversed() -> torch.Tensor:
        """PyTorch has no reversal, so this is what its users write."""
        ends, steps = lengths.to(device), torch.arange(len(padded), device=device)[:, None]
        return padded.gather(0, torch.where(steps < ends, ends - 1 - steps, steps)[..., None].expand_as(padded))

    def look_up(module: torch.nn.Module) -> torch.Tensor:
        """Both pay for restoring the table. Otherwise only the first call would have rows to rescale."""
        table.weight.data.copy_(original)
        return module(indices)

    rows = {
        "pack, unsorted": [
            lambda api=api: api.pack_padded_sequence(padded, lengths, enforce_sorted=False)
            for api in (rnn, unpad.torch)
        ],
        "unpack": [lambda api=api: api.pad_packed_sequence(packed) for api in (rnn, unpad.torch)],
        "reverse": [gather_reversed, lambda: unpad.torch.reverse_sequence(padded, lengths, 0, 1)],
        "embedding, max_norm": [lambda: look_up(table), lambda: look_up(accelerated)],
    }
    for name, (theirs, ours) in rows.items():
        yield f"{name:<29}{compare(name, [theirs], [ours], rounds, 1)}"


def race(workloads: Sequence[Workload], rounds: int) -> None:
    unpad.torch.set_cuda_enabled(True)
    columns = f"{'PyTorch':>9}{'unpad':>9}{'lead':>7}{'':7}"
    print(f"{torch.cuda.get_device_name()}, ms per call\n{'':31}{'packed':<32}padded\n{'':15}batch{'':9}{columns * 2}")
    wrong = 0
    for dtype, w, factor in itertools.product(TOLERANCES, workloads, (1, 8)):
        try:
            print(layer_row(dataclasses.replace(w, batch=factor * w.batch), dtype, rounds, "cuda"), flush=True)
        except AssertionError as difference:
            # A GPU is seldom at hand, so the other rows still run.
            wrong += 1
            print(f"WRONG in {dtype} at {factor} times the batch: {difference}", flush=True)
    for row in operator_rows(rounds, "cuda"):
        print(row, flush=True)
    if wrong:
        raise SystemExit(f"{wrong} rows differ from PyTorch's")


def training_calls(way: str, w: CellWorkload, device: str) -> Calls:
    """Each returns the gradients of the input and of every weight."""
    forward, weights = torch_forward(way, w, True, device)

    def learn(x: torch.Tensor, lengths: np.ndarray) -> Any:
        y = forward(x, lengths)[1]
        return torch.autograd.grad(y, [x, *weights.values()], y.detach(), materialize_grads=True)

    batches = [(torch.from_numpy(x).to(device).requires_grad_(), lengths) for x, lengths in w.batches()]
    return [lambda batch=batch: learn(*batch) for batch in batches]


def cell_result(w: CellWorkload, rounds: int, device: str) -> Result:
    loop, compiled, ours = [training_calls(way, w, device) for way in ("live", "compiled", "scan")]
    check(w.name, loop, ours, GRADIENT_TOLERANCE)
    return timed([loop, compiled], ours, rounds)


def race_cells(workloads: Sequence[CellWorkload], rounds: int) -> None:
    unpad.torch.set_cuda_enabled(True)
    print(f"{torch.cuda.get_device_name()}, ms per training step\n{'':14}{'PyTorch':>9}{'unpad':>9}{'lead':>7}")
    leads = []
    for w in workloads:
        try:
            result = cell_result(w, rounds, "cuda")
        except AssertionError as difference:
            print(f"WRONG: {difference}", flush=True)
        else:
            leads.append(result.lead)
            print(f"{w.name:<14}{result.columns(None)}", flush=True)
    if len(leads) < len(workloads):
        raise SystemExit(f"{len(workloads) - len(leads)} rows differ from PyTorch's")
    mean = statistics.geometric_mean(leads)
    print(f"{'geometric mean':<32}{mean:>7.2f} {verdict(mean, CELLS_TARGET)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="default: all")
    parser.add_argument("--cells", action="store_true", help="train cells written by hand")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    by_name = {w.name: w for w in (CELL_WORKLOADS if arguments.cells else WORKLOADS)}
    if unknown := set(arguments.workloads) - set(by_name):
        parser.error(f"no workload {sorted(unknown)}; choose from {list(by_name)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    chosen = [by_name[name] for name in arguments.workloads or by_name]
    (race_cells if arguments.cells else race)(chosen, arguments.rounds)


if __name__ == "__main__":
    main()
