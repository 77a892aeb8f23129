"""sb3-contrib's recurrent policies, which step their LSTM in Python whenever a batch holds an episode's start."""

from typing import Any

import torch
from torch import Tensor, nn

from .adapter import Adapter, Declined, Draw, layer_obstacle, require_cpu, require_no_dropout


def _process_sequence(
    _policy: Any, features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
) -> Any:
    """`features` and `episode_starts` have a row for each step, one sequence after another."""
    require_cpu(features)
    require_no_dropout(lstm)
    if reason := _lstm_obstacle(lstm):
        raise Declined(reason)
    batch = lstm_states[0].shape[1]
    starts = episode_starts.reshape(batch, -1).t()
    reset = starts != 0
    if starts.requires_grad or (starts != reset).any():
        raise Declined("episode_starts is not a constant of zeros and ones")
    y, state = lstm(features.reshape(batch, -1, lstm.input_size).transpose(0, 1), lstm_states, reset=reset)
    return y.transpose(0, 1).flatten(0, 1), state


def _lstm_obstacle(lstm: nn.LSTM) -> str | None:
    if reason := layer_obstacle("LSTM", lstm):
        return reason
    return "its LSTM is bidirectional or batch first" if lstm.bidirectional or lstm.batch_first else None


def _probe(policy: Any, draw: Draw) -> object:
    lstm = policy.lstm_actor
    state = tuple(draw(lstm.num_layers, 3, width) for width in (lstm.proj_size or lstm.hidden_size, lstm.hidden_size))
    features = draw(12, lstm.input_size)
    starts = features.new_tensor([1, 0, 0, 0, 0, 0, 1, 1, 0, 1, 0, 0])
    return [policy._process_sequence(features, state, each, lstm) for each in (starts, torch.zeros_like(starts))]


ADAPTERS = {
    "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy": Adapter(
        "_process_sequence", _process_sequence, _probe, lambda policy: _lstm_obstacle(policy.lstm_actor)
    )
}
