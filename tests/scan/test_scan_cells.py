"""The cells of `benches/race.py --cells` and of `examples/tag_words.py`, beside their own loops."""

import dataclasses
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import assert_same
from torch.nn.utils.rnn import pack_sequence

ROOT = Path(__file__).parents[2]


def load_benches():
    """Other tests have modules of the same names."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("workloads", "cells", "cell_engines"):
            patch.setitem(sys.modules, name, SimpleNamespace(**runpy.run_path(str(ROOT / "benches" / f"{name}.py"))))
        return sys.modules["cells"].CELL_WORKLOADS, sys.modules["cell_engines"].CELL_ENGINES


WORKLOADS, ENGINES = load_benches()


@pytest.mark.filterwarnings("error:unpad")
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_cell_is_fused_and_right(workload, train):
    short = dataclasses.replace(workload, mean_length=8)
    answers = [
        ENGINES[engine](short, torch.get_num_threads(), train)(*short.batches()[0])
        for engine in ("unpad-scan", "torch-loop")
    ]
    assert_same(*[list(map(torch.from_numpy, answer)) for answer in answers], tolerance=1e-4)


@pytest.mark.filterwarnings("error:unpad")
def test_the_taggers_layer_norm_cell_is_the_same_in_a_scan_and_in_the_loop():
    bilstm = runpy.run_path(str(ROOT / "examples" / "tag_words.py"))["NormBiLstm"](3, 8, plain=False).double()
    xs = pack_sequence([torch.randn(length, 3).double() for length in (2, 5, 1, 5)], enforce_sorted=False)

    def run(plain):
        torch.manual_seed(0)
        bilstm.plain = plain
        ys, (last, _) = bilstm(xs)
        return ys.data, last, torch.autograd.grad(ys.data.sin().sum() + last.exp().sum(), list(bilstm.parameters()))

    torch.testing.assert_close(run(plain=False), run(plain=True))
