"""The base of the GPU tests. They use unittest alone, since a machine with a GPU may have nothing else.

Without a GPU, the emulator of the Rust tests stands in for NVIDIA's libraries, and CPU tensors for CUDA ones.
"""

import contextlib
import ctypes
import functools
import subprocess
import sys
import unittest
import warnings
from pathlib import Path
from unittest import mock

import torch
import unpad.torch
from torch.nn.utils.rnn import PackedSequence
from unpad.torch import _cuda

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
ROOT = Path(__file__).resolve().parents[2]

needs_gpu = unittest.skipUnless(ON_GPU, "needs a real GPU")


@functools.cache
def load_emulator():
    if sys.platform != "linux" or (torch.version.cuda or "").startswith("12"):
        raise unittest.SkipTest("the emulator needs Linux, and a PyTorch that has not loaded the libraries of CUDA 12")
    out = ROOT / "target/tmp/emulator"
    subprocess.run(["make", "-s", "-C", ROOT / "crates/unpad-cuda/tests/emulator", f"OUT={out}"], check=True)
    return [ctypes.CDLL(out / name) for name in ("libcuda.so.1", "libnvrtc.so.12", "libcublas.so.12")]


@contextlib.contextmanager
def emulation():
    """Within it, the CUDA path takes CPU tensors, once it is enabled. It gives the emulator's driver."""
    driver = load_emulator()[0]
    with (
        mock.patch.multiple(_cuda, _DEVICE_TYPE="cpu", _stream=lambda device: 0),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
    ):
        yield driver


class GpuCase(unittest.TestCase):
    def setUp(self):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        if not ON_GPU:
            stack.enter_context(emulation())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", ".* refused a cooperative launch")
        self.engine = self.patch(_cuda, "_gpu", wraps=_cuda._gpu)
        self.addCleanup(torch.set_grad_enabled, torch.is_grad_enabled())
        self.addCleanup(unpad.torch.set_cuda_enabled, False)
        torch.set_grad_enabled(False)
        unpad.torch.set_cuda_enabled(True)
        torch.manual_seed(0)

    def patch(self, *arguments, **options):
        patcher = mock.patch.object(*arguments, **options)
        self.addCleanup(patcher.stop)
        return patcher.start()

    def ours(self, function, *arguments, **options):
        """Call it, and check that unpad's CUDA path ran."""
        self.engine.reset_mock()
        result = function(*arguments, **options)
        self.engine.assert_called()
        return result

    def paths(self, function, *arguments, **options):
        """Call it, and return the counts of the paths that its time loops took, without those of 0."""
        before = unpad.torch.cuda_paths(DEVICE)
        function(*arguments, **options)
        after = unpad.torch.cuda_paths(DEVICE)._asdict()
        return {name: new - old for (name, new), old in zip(after.items(), before, strict=True) if new != old}

    def on_cpu(self, function, *arguments):
        """Call it with the CUDA path off, so that CPU tensors go to the CPU's engine under emulation too."""
        with mock.patch.object(_cuda, "_enabled", False):
            return function(*arguments)

    def theirs(self, function, *arguments, **options):
        """Call it, and check that unpad's CUDA path did not run."""
        self.engine.reset_mock()
        result = function(*arguments, **options)
        self.engine.assert_not_called()
        return result


def assert_near(found, expected, tolerance=1e-4):
    """`expected` is in f64, on the CPU. Both may be nested tuples."""
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, tolerance)
    else:
        assert found.device.type == DEVICE
        torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=tolerance)


def flat(results):
    """The tensors of nested tuples."""
    if isinstance(results, PackedSequence):
        return [results.data]
    return [results] if isinstance(results, torch.Tensor) else [tensor for part in results for tensor in flat(part)]


def gradients(results, leaves):
    """From a fixed pattern for each result's own, which is exact in every dtype."""
    patterns = [(torch.arange(each.numel()) % 5 / 4 - 0.5).view(each.shape).to(each) for each in results]
    return list(torch.autograd.grad(results, leaves, patterns))


def assert_close_in_scale(found, expected, tolerance):
    """`tolerance` is of each expected tensor's largest magnitude, or of 1."""
    for ours, theirs in zip(found, expected, strict=True):
        scale = max(1, theirs.abs().max().item())
        assert_near(ours, theirs.cpu().double(), tolerance * scale)
