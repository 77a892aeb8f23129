"""Each option of each adapted module gives the library's results and gradients, from whole sequences on the engine."""

import itertools
from unittest import mock

import pytest
import torch
from library_case import (
    TEXTS,
    assert_alike,
    attended,
    characters,
    engine_calls,
    policy,
    python_layer,
    rollouts,
    runoff,
    speech,
    twin,
)
from torch.testing import assert_close
from unpad.torch import _dispatch, accelerate, accelerated, explain

pytestmark = pytest.mark.filterwarnings("error:unpad.torch.scan")


def each(*options):
    return pytest.mark.parametrize("options", options, ids=str)


def assert_served(case, calls):
    """In training and in evaluation."""
    model, run = case
    ours = twin(model)
    reasons = []
    for is_training in (True, False):
        model.train(is_training)
        ours.train(is_training)
        with mock.patch.object(_dispatch, "OBSERVERS", [lambda _, reason: reasons.append(reason)]):
            assert_alike(ours, model, run)
    assert set(reasons) == {None}
    assert engine_calls(ours, run) == calls


@each(
    {},
    {"n_lstm_layers": 2, "lstm_kwargs": {"bias": False}},
    {"share_features_extractor": False},
    {"steps": 1},
    {"starts": 0.0},
    {"starts": 1.0},
    {"shared_lstm": True, "enable_critic_lstm": False},
    {"enable_critic_lstm": False},
)
def test_a_policy_runs_across_episode_starts(options):
    assert_served(policy(**options), 4 if options.get("enable_critic_lstm", True) else 2)


@pytest.mark.parametrize(("kind", "python_based"), list(itertools.product(["LSTM", "GRU"], [False, True])))
@each(
    {},
    {"is_stored": False},
    {"num_layers": 2, "bias": False},
    {"rate": 0.0},
    {"rate": 1.0},
    {"batch": (9,)},
    {"batch": (2, 3, 5)},
    {"batch": (3, 1)},
    {"recurrent_backend": "auto"},
    {"is_recurrent": False, "batch": (5,)},
)
def test_episodes_start_from_their_stored_state(kind, python_based, options):
    assert_served(rollouts(kind, python_based=python_based, **options), 1)


@each(
    {"bidirectional": True, "num_layers": 2},
    {"bidirectional": True, "kind": "GRU"},
    {"proj_size": 3},
    {"in_keys": [("a", "x"), "h", "c"], "out_keys": [("a", "x"), ("next", "h"), "c"]},
)
def test_the_options_that_only_some_torchrl_modules_have(options):
    assert_served(rollouts(**options), 1)


def test_a_torchrl_module_takes_plain_tensors_and_lazy_stacks():
    from tensordict import TensorDict, lazy_stack

    model, _ = rollouts("GRU", default_recurrent_mode=True)
    x, is_init = torch.randn(3, 9, 4), torch.rand(3, 9, 1) < 0.3

    def run(model):
        stack = lazy_stack([TensorDict(x=x[row], is_init=is_init[row], batch_size=[9]) for row in range(3)])
        return [model(x=x, is_init=is_init), model(stack)["y"], stack[1]["next", "recurrent_state"]], []

    assert_alike(twin(model), model, run)


def test_a_torchrl_module_writes_to_a_part_of_a_tensordict():
    from tensordict import TensorDict

    model, _ = rollouts("GRU", default_recurrent_mode=True)
    x, is_init = torch.randn(3, 9, 4), torch.rand(3, 9, 1) < 0.3

    def run(model):
        whole = TensorDict(x=x, is_init=is_init, y=torch.ones(3, 9, 7), next={"reward": x}, batch_size=[3, 9])
        model(whole._get_sub_tensordict(slice(1, 3)))
        return whole.to_dict(), []

    with torch.no_grad():
        assert_alike(twin(model), model, run)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@each({}, {"has_state": False, "batch_first": False}, {"num_layers": 3, "bias": False})
def test_torchrls_layers_in_python(kind, options):
    assert_served(python_layer(kind, **options), 1)


EMBEDDING = {"type": "fc", "hiddens": [6, 4], "activation": "tanh", "dropout": 0.2}


@each(
    {},
    {"initial_forget_bias": 3, "output_dropout": 0.4, "output_activation": "softplus"},
    {"statics_embedding": EMBEDDING, "dynamics_embedding": EMBEDDING},
    {"head": "cmal", "n_distributions": 2},
    {"head": "gmm", "n_distributions": 2, "hidden_size": 33},
)
def test_the_entity_aware_lstm(options):
    assert_served(runoff(**options), 1)


@pytest.mark.parametrize("kind", ["LiGRU", "SLiGRU"])
@each(
    {},
    {"nonlinearity": "tanh", "has_state": True, "bias": False},
    {"nonlinearity": "sin", "dropout": 0.3, "shape": (3, 3, 5)},
    {"nonlinearity": "leaky_relu", "shape": (3, 8, 2, 3)},
    {"num_layers": 2, "bidirectional": True, "dropout": 0.3, "has_state": True},
    {"shape": (2, 1, 5), "nonlinearity": "tanh"},
)
def test_light_grus(kind, options):
    assert_served(speech(kind, **options), 3 * options.get("num_layers", 1))


@each(
    {"normalization": "layernorm"},
    {"kind": "SLiGRU", "ff_normalization": "layernorm", "recurrent_elementwise_affine": True},
)
def test_the_normalisations_of_light_grus(options):
    assert_served(speech(**options), 3)


@pytest.mark.parametrize("kind", ["AUGRU", "AGRU"])
@each({}, {"bias": False}, {"has_state": True}, {"lengths": (1,)})
def test_grus_with_attention(kind, options):
    assert_served(attended(kind, **options), 1)


@pytest.mark.parametrize("is_forward", [True, False])
@each(
    {},
    {"fine_tune": True, "layers": 2},
    {"fine_tune": True, "lm": {"dropout": 0.3, "nout": 3}, "chars_per_chunk": 16},
    {"fine_tune": True, "lm": {"recurrent_type": "GRU"}},
    {"with_whitespace": False, "tokenized_lm": False, "is_lower": True},
)
@pytest.mark.filterwarnings("ignore:dropout option adds")
def test_character_language_models(is_forward, options):
    assert_served(characters(is_forward, **options), 3 if "chars_per_chunk" in options else 1)


def test_a_language_model_skips_padding_only_where_nobody_sees_it():
    model, run = characters()
    ours = twin(model)
    with mock.patch.object(_dispatch, "run", wraps=_dispatch.run) as spy:
        run(ours)
    assert spy.call_args.args[1].lengths.tolist() == [len(" ".join(words)) + 2 for words in TEXTS]
    assert_close(*[each.lm.get_representation(["a", "a few more"], "\n", " ") for each in (ours, model)])


@pytest.mark.parametrize("is_forward", [True, False])
def test_a_sentence_that_ends_in_white_space_gets_flairs_outputs_for_the_padding(is_forward):
    model, run = characters(is_forward, texts=[["a", " ", "\n"], *TEXTS], tokenized_lm=False)
    assert_alike(twin(model), model, run)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (policy, {"starts": 0.5}, "zeros and ones"),
        (policy, {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5}}, "dropout"),
        (rollouts, {"num_layers": 2, "dropout": 0.5}, "dropout"),
        (rollouts, {"num_layers": 2, "dropout": 0.5, "python_based": True}, "dropout"),
        (python_layer, {"mask": torch.eye(5) == 0}, "mask"),
        (characters, {"layers": 2, "lm": {"dropout": 0.5}, "fine_tune": True}, "dropout"),
    ],
)
def test_a_call_that_is_not_served_runs_the_librarys_code(make, options, reason):
    model, run = make(**options)
    model.train()
    ours = twin(model)
    assert_alike(ours, model, run)
    with explain(ours) as report:
        run(ours)
    assert reason in str(report)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (policy, {"lstm_kwargs": {"batch_first": True}}, "batch first"),
        (rollouts, {"recurrent_backend": "triton"}, "recurrent_backend"),
        (python_layer, {"proj_size": 3}, "probe of its forward raised"),
    ],
)
def test_an_option_that_is_not_served_leaves_the_module(make, options, reason):
    model, _ = make(**options)
    with pytest.warns(UserWarning, match=f"the model is not accelerated: .*{reason}"):
        assert "" not in accelerated(accelerate(model))


@pytest.mark.parametrize("make", [policy, rollouts, python_layer, runoff, speech, attended])
def test_autocast(make):
    model, run = make()
    # oneDNN has no bf16 LSTM on a CPU without AVX-512, where PyTorch calls it all the same.
    with torch.autocast("cpu"), torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        # As from any of unpad's layers, a policy's state comes back in the dtype that it was given in.
        assert_close(run(twin(model))[0], run(model)[0], rtol=0.1, atol=0.1, check_dtype=make is not policy)


def test_a_malformed_call_raises_what_the_library_raises():
    from tensordict import TensorDict

    with pytest.raises(NotImplementedError, match="only supports packed"):
        twin(attended()[0])(torch.zeros(2, 3, 4))
    with pytest.raises(ValueError, match="x_s"):
        twin(runoff()[0])({"x_d": {key: torch.zeros(3, 9, 1) for key in "ab"}})
    module = twin(rollouts(default_recurrent_mode=True)[0])
    with pytest.raises(KeyError, match="is_init"):
        module(TensorDict(x=torch.zeros(2, 3, 4), batch_size=[2, 3]))
