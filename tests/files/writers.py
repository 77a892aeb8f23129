"""The ways to write a state dict to a file."""

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "zip": torch.save,
    "zip, protocol 5": lambda data, path: torch.save(data, path, pickle_protocol=5),
    "legacy": lambda data, path: torch.save(data, path, _use_new_zipfile_serialization=False),
    "legacy, protocol 1": lambda data, path: torch.save(
        data, path, _use_new_zipfile_serialization=False, pickle_protocol=1
    ),
    "npz": lambda data, path: write_npz(np.savez, data, path),
    "compressed npz": lambda data, path: write_npz(np.savez_compressed, data, path),
}
PICKLES = [name for name in WRITERS if name.startswith(("zip", "legacy"))]


def write_npz(write, data, path):
    with open(path, "wb") as file:
        write(file, **data)


def assert_holds(rnn, module):
    """The layer has exactly the module's weights."""
    ours = safetensors.numpy.load(rnn.to_bytes())
    theirs = {key if "_l" in key else f"{key}_l0": value for key, value in module.state_dict().items()}
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        expected = value if value.dtype == torch.float64 else value.float()
        np.testing.assert_array_equal(ours[key], expected.numpy(), strict=True)
