"""`unpad bench`: a whole ONNX model in ONNX Runtime, with and without unpad's provider."""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import _inputs

SUMMARY = "Time a whole ONNX model in ONNX Runtime, with and without unpad, and compare the results."

_RECURRENT = {"LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"}
_CONTAINERS = {"If", "Loop", "Scan"}
_ROUNDS = 5
_NAP_SECONDS = 0.004
_MOST_NAPS = 50


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < convert(text) < 2**31:
            raise ValueError(text)
        return convert(text)

    return positive_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx")
    _inputs.add_arguments(parser)
    parser.add_argument("--threads", type=_positive(int), help="for each session; by default the runtime's choice")
    parser.add_argument("--seconds", type=_positive(float), default=1.0, help="to time each session for; 1 by default")


def _settle() -> None:
    """Wait until the threads of the session that ran last have stopped spinning."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 4:
            return


def times(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median seconds of each call. They take turns, so that a slow spell of the machine falls on all."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, samples, strict=True):
            _settle()
            began = now = time.perf_counter()
            while now - began < seconds / _ROUNDS:
                call()
                before, now = now, time.perf_counter()
                own.append(now - before)
    return [statistics.median(own) for own in samples]


def _recurrent_share(profile: str) -> float:
    """Of the time in nodes. Each operator counts with its median over the runs, so that a slow run does not decide."""
    runs: list[Counter[str]] = [Counter()]
    for event in json.loads(Path(profile).read_text("utf-8", "replace")):
        if event["name"] == "model_run":
            runs.append(Counter())
        # A node that holds a subgraph would count that twice.
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTAINERS:
            runs[-1][event["args"]["op_name"]] += event["dur"]
    medians = {op_type: statistics.median(run[op_type] for run in runs if run) for op_type in runs[0]}
    return sum(medians.get(op_type, 0) for op_type in _RECURRENT) / max(sum(medians.values()), 1)


def _difference(ours: Any, theirs: Any) -> float:
    """The largest over outputs, which may be arrays, or lists and dicts of them. NaN equals NaN."""
    if isinstance(theirs, dict):
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list):
        return max(map(_difference, ours, theirs), default=0.0) if len(ours) == len(theirs) else np.inf
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or theirs.dtype.kind not in "biuf":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differ].astype(float) - theirs[differ].astype(float))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0.0))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    Path(arguments.model).open("rb").close()
    try:
        from .. import ort
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. It comes with: pip install 'unpad[ort]'") from error
    try:
        return _measure(ort.InferenceSession, arguments)
    except Exception as error:
        # The runtime's exceptions have no base class of their own.
        if type(error).__module__.startswith("onnxruntime"):
            raise ValueError(str(error)) from error
        raise


def _measure(our_session: Callable[..., Any], arguments: argparse.Namespace) -> dict[str, Any]:
    import onnxruntime

    def options(profile: Path | None = None) -> onnxruntime.SessionOptions:
        made = onnxruntime.SessionOptions()
        made.intra_op_num_threads = arguments.threads or 0
        made.log_severity_level = 4
        if profile:
            made.enable_profiling, made.profile_file_prefix = True, str(profile)
        return made

    cpu = ["CPUExecutionProvider"]
    with tempfile.TemporaryDirectory() as folder:
        profiled = onnxruntime.InferenceSession(arguments.model, options(Path(folder, "profile")), cpu)
        try:
            feeds, origins = _inputs.make(profiled.get_inputs(), arguments)
            for _ in range(_ROUNDS):
                expected = profiled.run(None, feeds)
        finally:
            profile = profiled.end_profiling()
        share = _recurrent_share(profile)
        del profiled

    stock, ours = onnxruntime.InferenceSession(arguments.model, options(), cpu), our_session(arguments.model, options())
    difference = _difference(ours.run(None, feeds), expected)
    before, after = times([lambda: stock.run(None, feeds), lambda: ours.run(None, feeds)], arguments.seconds)
    return {
        "model": arguments.model,
        "threads": arguments.threads,
        "inputs": {
            name: {"dtype": array.dtype.name, "shape": array.shape, "values": origins[name]}
            for name, array in feeds.items()
        },
        "nodes": [node._asdict() for node in ours.recurrent_nodes],
        "recurrent_share": share,
        "onnxruntime_ms": before * 1e3,
        "unpad_ms": after * 1e3,
        "gain": before / after,
        # JSON has no infinity.
        "largest_difference": difference if np.isfinite(difference) else None,
    }


def as_text(report: dict[str, Any]) -> str:
    nodes, difference = report["nodes"], report["largest_difference"]
    claimed = sum(node["claimed"] for node in nodes)
    lines = [f"{report['model']}: unpad runs {claimed} of {len(nodes)} recurrent nodes"]
    lines += [f"  {node['op_type']} {node['name']!r} is left: {node['reason']}" for node in nodes if node["reason"]]
    lines += [f"  {name}: {of['dtype']} {list(of['shape'])}, {of['values']}" for name, of in report["inputs"].items()]
    figures = {
        "Recurrent share": f"{report['recurrent_share']:.0%} of the time without unpad",
        "ONNX Runtime": f"{report['onnxruntime_ms']:.3f} ms",
        "With unpad": f"{report['unpad_ms']:.3f} ms, a gain of {report['gain']:.2f}",
        "Largest difference": "not finite" if difference is None else f"{difference:.2g}",
    }
    return "\n".join([*lines, "", *(f"{label:<20}{figure}" for label, figure in figures.items())])
