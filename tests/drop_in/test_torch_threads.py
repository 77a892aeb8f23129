"""Whose threads the engine runs on. Each test needs a process of its own."""

import os
import sys
from pathlib import Path

import pytest
from support import run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is borrowed on Linux"),
    pytest.mark.without_engine,
]

PRELUDE = """
import os, signal, torch

torch.set_num_threads(2)
x, layer = torch.randn(40, 32, 64), torch.nn.LSTM(64, 128, bidirectional=True).requires_grad_(False)
expected = layer(x)[0].numpy()
torch.ones(1 << 20).sum()

def check():
    import unpad.torch
    assert abs(unpad.torch.accelerate(layer)(x)[0].numpy() - expected).max() < 1e-5
"""


def test_a_forked_child_may_be_the_first_to_import_unpad():
    run_python(
        PRELUDE
        + """
if os.fork() == 0:
    signal.alarm(200)
    check()
    os._exit(0)
assert os.wait()[1] == 0
"""
    )


def test_a_preloaded_runtime_is_the_one_that_is_borrowed(tmp_path):
    # Under another name, a copy of PyTorch's runtime stands in for libiomp5: it has the same entries, and its own pool.
    mapped = Path("/proc/self/maps").read_text().split()
    runtime = next((Path(word) for word in mapped if word.endswith("/libgomp.so.1")), None)
    if runtime is None:
        pytest.skip("this PyTorch does not ship libgomp.so.1")
    other = tmp_path / "libxomp.so.1"
    other.write_bytes(runtime.read_bytes().replace(b"libgomp.so.1\0", b"libxomp.so.1\0"))
    code = """
before = os.listdir("/proc/self/task")
check()
assert os.listdir("/proc/self/task") == before
"""
    run_python(PRELUDE + code, env=os.environ | {"LD_PRELOAD": str(other)})
