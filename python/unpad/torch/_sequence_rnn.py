"""Android's bidirectional sequence RNN, on CUDA tensors."""

from typing import Any

from torch import Tensor

from .. import _native
from .._sequence_rnn import SequenceRnnResult, _activation_code
from . import _cuda, _layouts


def bidirectional_sequence_rnn(
    input: Tensor,
    fw_weights: Tensor,
    fw_recurrent_weights: Tensor,
    fw_bias: Tensor,
    fw_hidden_state: Tensor | None,
    bw_weights: Tensor,
    bw_recurrent_weights: Tensor,
    bw_bias: Tensor,
    bw_hidden_state: Tensor | None,
    aux_input: Tensor | None = None,
    fw_aux_weights: Tensor | None = None,
    bw_aux_weights: Tensor | None = None,
    activation: str | int | None = "tanh",
    time_major: bool = False,
    merge_outputs: bool = False,
    parallel_linking: bool = False,
    lengths: Any = None,
) -> SequenceRnnResult:
    """`unpad.bidirectional_sequence_rnn` for CUDA tensors, in and out. It needs `set_cuda_enabled(True)`.

    It has no gradient, and PyTorch has no such operation to stand in, so a call that is not served is an error.
    """
    fw, bw = (fw_weights, fw_recurrent_weights, fw_bias), (bw_weights, bw_recurrent_weights, bw_bias)
    aux_weights, states = (fw_aux_weights, bw_aux_weights), (fw_hidden_state, bw_hidden_state)
    if not _cuda.serves(input, aux_input, *fw, *bw, *aux_weights, *states):
        raise RuntimeError(
            "this takes plain CUDA tensors that need no gradient, eagerly, after unpad.torch.set_cuda_enabled(True). "
            "On the CPU, use unpad.bidirectional_sequence_rnn."
        )
    if input.dim() != 3:
        raise ValueError(f"input has shape {list(input.shape)}, but must have rank 3.")
    if any(weight is None for weight in (*fw, *bw)):
        raise ValueError("each direction needs its weights, recurrent weights and bias, but one of them is None.")
    layout = _layouts.of_sequence_rnn(input, lengths, time_major)
    fw_output, bw_output, fw_state, bw_state = _cuda.run_loops(
        "bidirectional_sequence_rnn",
        _native.cuda_sequence_rnn,
        input.device,
        [(fw, fw_aux_weights), (bw, bw_aux_weights)],
        (_activation_code(activation), bool(parallel_linking), bool(merge_outputs)),
        (input, aux_input),
        layout,
        [None if state is None else state.float() for state in states],
    )
    return SequenceRnnResult(fw_output, bw_output, fw_state.to(input.dtype), bw_state.to(input.dtype))
