"""Time whole ONNX models in ONNX Runtime, with and without unpad's provider.

    python benches/provider.py DATA [ROW ...] [--threads 2]
    python benches/provider.py --sweep 100 [--threads 2]

DATA has UD English-EWT in `ewt/` and DKSplit's sample of names in `dksplit/`. A sweep draws single nodes of seeded
kinds and sizes, and prints those that gain least.
"""

import argparse
import csv
import logging
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import numpy as np
import onnxruntime
import unpad.ort
from onnx_graph import onnx_model, zero_states
from split_words import IDS, OTHER_ID, model_folder
from unpad._cli.bench import times
from workloads import FURTHER, WORKLOADS, Workload

Feeds = dict[str, np.ndarray]
Case = tuple[bytes, list[Feeds]]
"""A model, and the inputs of the calls that are timed together."""


def of_workload(w: Workload) -> Case:
    def others(lengths: np.ndarray) -> Feeds:
        return {"lengths": lengths.astype(np.int32)} if w.skew else zero_states(w)

    return onnx_model(w), [{"x0": x, **others(lengths)} for x, lengths in w.batches()]


def quantised(case: Case) -> Case:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(case[0]), Path(folder, "model.onnx"))
        return Path(folder, "model.onnx").read_bytes(), case[1]


def dksplit(data: Path) -> Case:
    """One name a call."""
    with next((data / "dksplit").glob("*.csv")).open(encoding="utf-8-sig", newline="") as file:
        names = [row["prefix"].lower() for row in csv.DictReader(file)][::25]
    calls = [{"chars": np.int64([[IDS.get(character, OTHER_ID) for character in name]])} for name in names]
    return (model_folder() / "dksplit-int8.onnx").read_bytes(), calls


def word_tagger(data: Path) -> Case:
    """The example's tagger on padded batches of real sentences, exported with `lengths=`. It is not trained."""
    import torch
    import unpad.torch
    from tag_words import BATCH, Tagger, Vocabulary, read_sentences
    from torch import Tensor
    from torch.nn.utils.rnn import pad_sequence

    class PaddedTagger(Tagger):
        def forward(self, words: Tensor, lengths: Tensor, spellings: Tensor, spelling_lengths: Tensor) -> Tensor:
            """`words` is `[time, batch]`, and `spellings` is `[characters, time * batch]`."""
            _, (spelled, _) = self.speller(self.characters(spellings), lengths=spelling_lengths)
            features = torch.cat([self.words(words), *(half.view(*words.shape, -1) for half in spelled)], 2)
            return self.tags(self.reader(features, lengths=lengths)[0])

    sentences = read_sentences(next((data / "ewt").glob("*test*")))
    vocabulary = Vocabulary(sentences)

    def inputs(first: int) -> dict[str, Tensor]:
        encoded = [vocabulary.encode(sentence) for sentence in sentences[first : first + BATCH]]
        padded = pad_sequence(encoded)
        rows = padded.flatten(0, 1)
        spellings = rows[:, 3 : 3 + int(rows[:, 2].max())].T
        lengths = torch.tensor([len(sentence) for sentence in encoded])
        named = {"words": padded[..., 0], "lengths": lengths, "spellings": spellings, "spelling_lengths": rows[:, 2]}
        return {name: tensor.contiguous() for name, tensor in named.items()}

    torch.manual_seed(0)
    model = PaddedTagger(vocabulary).eval()
    model.words.max_norm = None
    free = {name: dict.fromkeys(range(tensor.ndim), torch.export.Dim.DYNAMIC) for name, tensor in inputs(0).items()}
    exported = torch.onnx.export(
        unpad.torch.accelerate(model), (), kwargs=inputs(0), dynamic_shapes=free, verbose=False
    )
    calls = [{name: tensor.numpy() for name, tensor in inputs(first).items()} for first in range(0, 2000, 250)]
    return exported.model_proto.SerializeToString(), calls


def drawn(seed: int) -> tuple[str, Callable[[], Case]]:
    rng = np.random.default_rng(seed)
    kind = str(rng.choice(["lstm", "gru", "relu", "int8"]))
    while True:
        inputs, hidden, batch, steps = (round(np.exp(rng.uniform(0, np.log(most)))) for most in (1024, 1024, 256, 256))
        if (inputs + hidden + 20) * (hidden + 20) * batch * steps < 1e8:
            break
    directions, cell = int(rng.integers(1, 3)), "lstm" if kind == "int8" else kind
    w = Workload("drawn", cell, inputs, hidden, 1, directions, batch, steps, None)
    name = f"{kind}({inputs}, {hidden}) x{directions}, {batch} of {steps}"
    return name, lambda: quantised(of_workload(w)) if kind == "int8" else of_workload(w)


def gain(name: str, case: Case, threads: int, seconds: float) -> tuple[float, str]:
    """The gain, and its row of the table."""
    model, calls = case

    def timed(kind: type[onnxruntime.InferenceSession]) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = kind(model, options)
        return lambda: [session.run(None, feeds) for feeds in calls]

    both = [timed(onnxruntime.InferenceSession), timed(unpad.ort.InferenceSession)]
    before, after = (each * 1e3 / len(calls) for each in times(both, seconds))
    return before / after, f"{name:<36}{before:>10.3f}{after:>10.3f}{before / after:>7.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("rows", nargs="*", default=["tagger", "text-gru", "word-tagger", "dksplit"])
    parser.add_argument("--sweep", type=int, metavar="COUNT")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if (options.data is None) == (options.sweep is None):
        parser.error("give either DATA or --sweep.")

    logging.disable(logging.WARNING)  # The exporter and the quantiser have advice for every model.
    print(f"{'ms per call':<36}{'stock':>10}{'unpad':>10}{'gain':>7}")
    if options.sweep:
        results = sorted(gain(name, make(), options.threads, 0.01) for name, make in map(drawn, range(options.sweep)))
        print(*(row for _, row in results[:10]), sep="\n")
        print(f"The mean gain is {statistics.geometric_mean(each for each, _ in results):.2f}.")
        return
    cases = {w.name: partial(of_workload, w) for w in WORKLOADS + FURTHER}
    cases |= {"word-tagger": partial(word_tagger, options.data), "dksplit": partial(dksplit, options.data)}
    for name in options.rows:
        print(gain(name, cases[name](), options.threads, 0.7)[1], flush=True)


if __name__ == "__main__":
    main()
