"""Small models of each library, whose own code is the oracle. A maker returns a model and a function that runs one."""

import copy
import importlib.util
import os
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from unpad import _native
from unpad.torch import accelerate

if importlib.util.find_spec("deepctr_torch") is None:
    pytest.skip("the libraries are not installed: see `make test-libraries`", allow_module_level=True)

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", FLAIR_DEVICE="cpu")
# Importing the package itself would ask the network for its newest version.
sys.modules.setdefault("deepctr_torch", importlib.util.module_from_spec(importlib.util.find_spec("deepctr_torch")))


def normal(*shape):
    return torch.randn(*shape, requires_grad=True)


def policy(steps=6, starts=None, **options):
    from gymnasium import spaces
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
    from sb3_contrib.common.recurrent.type_aliases import RNNStates
    from stable_baselines3.common.utils import ConstantSchedule

    observed = spaces.Box(-1, 1, (4,), np.float32)
    model = RecurrentActorCriticPolicy(
        observed, spaces.Discrete(3), ConstantSchedule(0.1), lstm_hidden_size=7, **options
    )
    x, actions = normal(3 * steps, 4), torch.randint(3, (3 * steps,))
    starts = (torch.arange(3 * steps) % 4 == 0).float() if starts is None else torch.full((3 * steps,), starts)
    parts = [normal(options.get("n_lstm_layers", 1), 3, 7) for _ in range(4)]
    states = RNNStates(tuple(parts[:2]), tuple(parts[2:]))

    def run(model):
        results = model(x, states, starts, deterministic=True), model.evaluate_actions(x, actions, states, starts)
        return results, [x, *parts]

    return model, run


def rollouts(kind="LSTM", batch=(3, 9), is_stored=True, rate=0.3, is_recurrent=True, **options):
    from tensordict import TensorDict
    from torchrl import modules

    keys = {} if "in_keys" in options else {"in_key": "x", "out_key": "y"}
    model = getattr(modules, f"{kind}Module")(input_size=4, hidden_size=7, **keys, **options)
    count = options.get("num_layers", 1) * (2 if options.get("bidirectional") else 1)
    widths = [options.get("proj_size", 7), 7][: 2 if kind == "LSTM" else 1]
    inputs = [normal(*batch, 4), *[normal(*batch, count, width) for width in widths if is_stored]]
    entries = dict(zip(model.in_keys, inputs, strict=False), is_init=torch.rand(*batch, 1) < rate)

    def run(model):
        with modules.set_recurrent_mode(is_recurrent):
            return model(TensorDict(entries, batch_size=batch)).to_dict(), inputs

    return model, run


def python_layer(kind="LSTM", has_state=True, mask=None, **options):
    from torchrl import modules

    model, x = getattr(modules, kind)(4, 7, **options), normal(5, 5, 4)
    parts = [normal(model.num_layers, 5, 7) for _ in range(2 if kind == "LSTM" else 1) if has_state]
    state = (tuple(parts) if kind == "LSTM" else parts[0]) if parts else None
    return model, lambda model: (model(x, state, mask=mask), [x, *parts])


def runoff(**options):
    from neuralhydrology.modelzoo import get_model
    from neuralhydrology.utils.config import Config

    inputs = {"dynamic_inputs": list("ab"), "static_attributes": list("stu"), "seq_length": 9}
    head = {"head": "regression", "output_activation": "linear", "target_variables": ["q"], "predict_last_n": 1}
    model = get_model(Config({"model": "ealstm", "hidden_size": 7, **inputs, **head, **options}))
    data = {"x_d": {key: normal(3, 9, 1) for key in "ab"}, "x_s": normal(3, 3)}
    return model, lambda model: (model(data), [*data["x_d"].values(), data["x_s"]])


def speech(kind="LiGRU", shape=(3, 8, 5), has_state=False, **options):
    from speechbrain.nnet import RNN

    model, x = getattr(RNN, kind)(7, input_shape=shape, **options), normal(*shape)
    rows = model.num_layers * (2 if model.bidirectional else 1)
    state = [normal(rows, shape[0], 7)] if has_state else []
    # Another size of batch makes a layer draw new dropout masks.
    return model, lambda model: ([model(x, *state), model(x[:2]), model(x)], [x, *state])


def attended(kind="AUGRU", has_state=False, lengths=(2, 6, 1, 6), **options):
    from deepctr_torch.layers.sequence import DynamicGRU

    model = DynamicGRU(4, 7, gru_type=kind, **options)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    padded = [normal(6, len(lengths), 4), torch.rand(6, len(lengths), requires_grad=True)]
    state = [normal(len(lengths), 7)] if has_state else []

    def run(model):
        packed = [pack_padded_sequence(each, lengths, enforce_sorted=False) for each in padded]
        return tuple(model(*packed, *state)), [*padded, *state]

    return model, run


TEXTS = [["Short"], ["A", "rather", "longer", "one", ",", "with", "İ", "in", "it"], ["Two", "words"]]


def characters(is_forward=True, layers=1, lm=None, texts=TEXTS, **options):
    from flair.data import Dictionary, Sentence
    from flair.embeddings import FlairEmbeddings
    from flair.models import LanguageModel

    dictionary = Dictionary()
    for character in "\n abcdefghijklmnopqrstuvwxyz":
        dictionary.add_item(character)
    model = FlairEmbeddings(
        LanguageModel(dictionary, is_forward, 7, layers, 5, **{"dropout": 0, **(lm or {})}), **options
    )

    def run(model):
        sentences = model.embed([Sentence(text) for text in texts])
        return [token.get_embedding() for sentence in sentences for token in sentence], []

    return model, run


def _tensors(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(model, run):
    """The results, all gradients, the buffers, and where the random generator ends."""
    torch.manual_seed(1)
    results, inputs = run(model)
    outputs = [output for output in _tensors(results) if output.requires_grad]
    sources = [source for source in (*inputs, *model.parameters()) if source.requires_grad]
    loss = sum((output + 1).sin().sum() for output in outputs)
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True) if outputs else ()
    return results, gradients, dict(model.named_buffers()), torch.get_rng_state()


def assert_alike(ours, theirs, run, tolerance=2e-4):
    assert_close(outcome(ours, run), outcome(theirs, run), rtol=tolerance, atol=tolerance)


def twin(model):
    """An accelerated copy. A warning is an error."""
    # Flair's language models come out of a copy in evaluation mode.
    copied = copy.deepcopy(model)
    copied.train(model.training)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return accelerate(copied)


def engine_calls(model, run):
    """How often `run` reaches the engine, for a layer or a scan."""
    with (
        mock.patch.object(_native, "forward", wraps=_native.forward) as layers,
        mock.patch.object(_native, "scan_forward", wraps=_native.scan_forward) as scans,
    ):
        run(model)
    return layers.call_count + scans.call_count
