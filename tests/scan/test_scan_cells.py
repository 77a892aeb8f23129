"""The cells of `benches/race.py --cells`, beside their own loop."""

import dataclasses
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import assert_same

BENCHES = Path(__file__).parents[2] / "benches"


def load_benches():
    """Other tests have modules of the same names."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("workloads", "cells", "cell_engines"):
            patch.setitem(sys.modules, name, SimpleNamespace(**runpy.run_path(str(BENCHES / f"{name}.py"))))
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
