"""Recurrent networks on batches of sequences of different lengths, without computing padding.

This is the NumPy interface. `unpad.torch`, which must be imported by name, is the one for PyTorch.
"""

from . import _native
from ._batch import PackedSequence, Ragged
from ._embedding import embedding
from ._files import LayerInfo, list_layers
from ._packing import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    to_list,
    to_packed,
    to_padded,
    to_ragged,
    unpack_sequence,
    unpad_sequence,
)
from ._reversal import reverse_sequence
from ._rnn import EmbeddedRnn, Plan, Rnn
from ._sequence_rnn import SequenceRnn, SequenceRnnResult, bidirectional_sequence_rnn
from ._settings import bf16_level, get_num_threads, set_num_threads, simd_level
from ._streams import Streams

__version__ = _native.VERSION

__all__ = [
    "EmbeddedRnn",
    "LayerInfo",
    "PackedSequence",
    "Plan",
    "Ragged",
    "Rnn",
    "SequenceRnn",
    "SequenceRnnResult",
    "Streams",
    "bf16_level",
    "bidirectional_sequence_rnn",
    "embedding",
    "get_num_threads",
    "list_layers",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "reverse_sequence",
    "set_num_threads",
    "simd_level",
    "to_list",
    "to_packed",
    "to_padded",
    "to_ragged",
    "unpack_sequence",
    "unpad_sequence",
]
