"""PyTorch's recurrent modules, embedding and packing functions, on unpad's engine.

`accelerate(model)` converts the modules of an existing model.
"""

from torch.nn.utils.rnn import PackedSequence

from . import _threads
from ._cells import GRUCell, LSTMCell, RNNCell
from ._classes import new_accelerated
from ._convert import accelerate, accelerated, restore
from ._cuda import cuda_paths, set_cuda_enabled
from ._embedding import Embedding
from ._explain import explain
from ._frozen import freeze, unfreeze
from ._layers import GRU, LSTM, RNN
from ._packing import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    reverse_sequence,
    unpack_sequence,
    unpad_sequence,
)
from ._scan import capture, scan
from ._sequence_rnn import bidirectional_sequence_rnn

_threads.borrow()

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "PackedSequence",
    "RNNCell",
    "accelerate",
    "accelerated",
    "bidirectional_sequence_rnn",
    "capture",
    "cuda_paths",
    "explain",
    "freeze",
    "new_accelerated",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "restore",
    "reverse_sequence",
    "scan",
    "set_cuda_enabled",
    "unfreeze",
    "unpack_sequence",
    "unpad_sequence",
]
