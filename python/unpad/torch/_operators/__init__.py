"""The layers and the packing functions as `torch.library` operators, for `torch.compile` and `torch.export`.

A trace records the composite operators `rnn`, `pack_padded` and `pad_packed`. Each comes apart into operators on the
engine, which have gradients, or else into standard operations: for ONNX, and off the CPU.
"""

from ._layers import run_layer
from ._library import is_recorded
from ._packing import pack_padded, pad_packed, reverse, unpad

__all__ = ["is_recorded", "pack_padded", "pad_packed", "reverse", "run_layer", "unpad"]
