"""Fills fuzz/corpus/readers with a small file of each kind that unpad reads, and fuzz/corpus/programs."""

import copy
import json
import pathlib
import shutil
import sys

import numpy as np
import safetensors.torch
import torch
from torch.nn.utils import parametrizations, prune

ROOT = pathlib.Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests" / "files"))
import cells  # noqa: E402
import graphs  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self, rnn: torch.nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.rnn(x)[0]


def main() -> None:
    programs = ROOT / "fuzz" / "corpus" / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    for describe in [cells.normalised_lstm, cells.every_operation]:
        (programs / describe.__name__).write_text(json.dumps(describe(), separators=(",", ":")))

    corpus = ROOT / "fuzz" / "corpus" / "readers"
    corpus.mkdir(parents=True, exist_ok=True)
    for saved in (ROOT / "crates" / "unpad" / "tests" / "files").glob("*.safetensors"):
        shutil.copy(saved, corpus)

    models = {name: graphs.with_computed_weights(*recipe) for name, recipe in graphs.folded().items()}
    models |= {"branches": graphs.in_branches(), "function": graphs.in_function()}
    models |= {f"quantised {each}": graphs.quantised(np.uint8, each, 1, 1)[0] for each in (False, True)}
    for name, model in models.items():
        (corpus / f"{name}.onnx").write_bytes(model.SerializeToString())

    # Without checksums, a changed byte reaches the pickle.
    torch.serialization.set_crc32_options(False)
    for rnn in [torch.nn.LSTM(1, 1, 2, bidirectional=True), torch.nn.GRU(2, 1, 2), torch.nn.RNN(1, 2)]:
        model, stem = Model(rnn), corpus / rnn.mode
        weights = model.state_dict()
        safetensors.torch.save_file(weights, f"{stem}.safetensors")
        np.savez(f"{stem}.npz", **{key: np.asfortranarray(value) for key, value in weights.items()})
        np.savez_compressed(f"{stem}-compressed.npz", **weights)
        torch.save({"state_dict": weights}, f"{stem}.pt")
        torch.save(weights, f"{stem}-legacy.pt", _use_new_zipfile_serialization=False)
        arrays = {key: value.numpy() for key, value in weights.items()}
        torch.save(arrays, f"{stem}-numpy.pt", _use_new_zipfile_serialization=False)
        pruned = prune.identity(copy.deepcopy(rnn), "weight_hh_l0")
        normalised = parametrizations.weight_norm(pruned, "weight_ih_l0")
        safetensors.torch.save_file(normalised.state_dict(), f"{stem}-computed.safetensors")
        torch.save(model, f"{stem}-whole.pt", _use_new_zipfile_serialization=False, pickle_protocol=4)
        example = (torch.zeros(2, 1, rnn.input_size),)
        for fold in (False, True):
            graphs.export(model, example, f"{stem}-{fold}.onnx", dynamo=False, do_constant_folding=fold)


if __name__ == "__main__":
    main()
