import pytest


@pytest.fixture
def path(tmp_path):
    """A suffix that says nothing."""
    return tmp_path / "model.bin"
