from collections import Counter

import pytest
import torch
from unpad import _native
from unpad.torch import _autograd, _cpu, _dispatch


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    """Counts the engine's calls. A test fails if it made none, or if a layer left one to PyTorch, unless marked."""
    calls = Counter()

    def count(owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments):
            calls[key] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    for name in ("embedding", "rearrange", "reverse_sequence"):
        count(_native, name, name)
    count(_native, "forward", "recurrence")
    monkeypatch.setattr(_cpu, "HAS_AMX", False)
    is_exempt = request.node.get_closest_marker("without_engine")
    if not is_exempt:
        monkeypatch.setattr(
            _dispatch, "OBSERVERS", [lambda _, reason: reason and pytest.fail(f"PyTorch ran: {reason}")]
        )
        monkeypatch.setattr(_autograd, "run_steps", lambda *_: pytest.fail("a gradient was left to PyTorch"))
    torch.manual_seed(0)
    yield calls
    assert is_exempt or calls, "the engine did not run"
