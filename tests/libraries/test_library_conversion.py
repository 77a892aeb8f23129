"""What holds for every adapter: the probe, subclasses, hooks, pickles, `restore` and `explain`."""

import copy
import pickle
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from library_case import (
    assert_alike,
    attended,
    characters,
    engine_calls,
    outcome,
    policy,
    python_layer,
    rollouts,
    runoff,
    speech,
    twin,
)
from torch.testing import assert_close
from unpad.torch import accelerate, accelerated, explain, restore


class Adapted(NamedTuple):
    make: object
    name: str
    """Of the module that gets the adapter."""
    method: str
    """One whose work the adapter does."""
    part: str | None
    """A submodule that the library calls otherwise than the adapter does."""


CASES = {
    "sb3": Adapted(policy, "", "_process_sequence", "lstm_actor"),
    "torchrl": Adapted(rollouts, "", "_lstm", "lstm"),
    "torchrl-python": Adapted(lambda: rollouts("GRU", python_based=True), "", "_gru", "gru"),
    "torchrl-layer": Adapted(python_layer, "", "_lstm", None),
    "hydrology": Adapted(runoff, "", "_cell", "dynamic_gates"),
    "ligru": Adapted(lambda: speech(dropout=0.2), "rnn.0", "_ligru_cell", "rnn.0.u"),
    "sligru": Adapted(lambda: speech("SLiGRU"), "rnn.0", "_sligru_cell", "rnn.0.layer_norm"),
    "deepctr": Adapted(attended, "", "forward", "rnn"),
    "flair": Adapted(characters, "", "_add_embeddings_internal", "lm.rnn"),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def snapshot(model):
    plain = [{k: v for k, v in vars(each).items() if isinstance(v, int | float | str)} for each in model.modules()]
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    return plain, {name: (id(each), each.grad, each.tolist()) for name, each in tensors.items()}


def test_conversion_changes_nothing_but_classes_and_restore_changes_those_back(case):
    model, run = case.make()
    other, calls = copy.deepcopy(model), []
    classes = [type(module) for module in model.modules()]
    namespaces = [dict(vars(cls)) for cls in classes]
    model.get_submodule(case.name).register_forward_hook(lambda *_: calls.append(1))
    before, generator = snapshot(model), torch.get_rng_state()
    accelerate(model)
    assert case.name in accelerated(model)
    assert snapshot(model) == before and not calls
    assert torch.equal(torch.get_rng_state(), generator)
    assert [dict(vars(cls)) for cls in classes] == namespaces
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert [type(module) for module in restore(model).modules()] == classes
    assert not engine_calls(model, run)


def test_a_pickle_and_a_copy_are_accelerated(case):
    model, run = case.make()
    ours = twin(model)
    for copied in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert accelerated(copied).keys() == accelerated(ours).keys()
        assert_alike(copied, copy.deepcopy(model), run)
        assert engine_calls(copied, run) == engine_calls(ours, run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_conversion_works_in_any_mode_and_on_any_weights(case, mode):
    model, _ = case.make()
    model.requires_grad_(False).to(torch.bfloat16)
    next(model.parameters()).fill_(torch.nan)
    with mode():
        assert case.name in accelerated(accelerate(model))


def test_explain_says_that_the_engine_ran(case):
    model, run = case.make()
    ours = twin(model)
    with explain(ours) as report:
        found = outcome(ours, run)
    assert_close(found, outcome(model, run), rtol=2e-4, atol=2e-4)
    assert "the engine" in str(report)
    assert not any(words in str(report) for words in ("PyTorch", "by hand", "not accelerated", "never reached"))


def scaled(tensor):
    return tensor * 1.001


def with_other_gradient(tensor):
    return tensor + (tensor - tensor.detach())


def after_a_draw(tensor):
    return tensor + torch.rand(()).item()


@pytest.mark.parametrize("change", [scaled, with_other_gradient, after_a_draw])
@pytest.mark.parametrize("key", [key for key in CASES if key != "flair"])
def test_a_library_that_has_changed_is_left_with_a_warning(key, change):
    case = CASES[key]
    model, _ = case.make()
    cls = type(model.get_submodule(case.name))
    own = getattr(cls, case.method)

    def changed(*arguments, **options):
        results = own(*arguments, **options)
        return torch.utils._pytree.tree_map(lambda x: change(x) if x.is_floating_point() else x, results)

    generator = torch.get_rng_state()
    with (
        mock.patch.object(cls, case.method, staticmethod(changed) if key == "sb3" else changed),
        pytest.warns(UserWarning, match="is not accelerated: .* differs from unpad's on a small probe"),
    ):
        assert case.name not in accelerated(accelerate(model))
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_flair_that_reads_the_padding_is_left():
    model, _ = characters()
    own = type(model.lm).get_representation

    def changed(*arguments):
        return own(*arguments).flip(0)

    with mock.patch.object(type(model.lm), "get_representation", changed), pytest.warns(UserWarning, match="differs"):
        assert "" not in accelerated(accelerate(model))


def test_a_subclass_is_served_unless_it_overrides_what_is_replaced(case):
    model, _ = case.make()
    module = model.get_submodule(case.name)
    cls = type(module)
    module.__class__ = type("Extended", (cls,), {"more": lambda self: 1})
    assert accelerated(accelerate(model))[case.name].more() == 1
    restore(model)
    module.__class__ = type("Overriding", (cls,), {case.method: lambda *_: pytest.fail("it was called")})
    with pytest.warns(UserWarning, match=f"is not accelerated: it overrides {case.method}"):
        assert case.name not in accelerated(accelerate(model))


@pytest.mark.parametrize("key", [key for key, case in CASES.items() if case.part])
def test_a_hook_inside_the_loop_sees_the_calls_that_the_library_makes(key):
    model, run = CASES[key].make()
    ours, counts = twin(model), []
    for each in (ours, model):
        hook = mock.Mock(return_value=None)
        each.get_submodule(CASES[key].part).register_forward_hook(hook)
        run(each)
        counts.append(hook.call_count)
    assert counts[0] == counts[1] > 0
    with pytest.warns(UserWarning, match="has hooks"):
        accelerate(model)


@pytest.mark.parametrize("make", [python_layer, runoff, attended])
def test_torch_func_gets_the_librarys_code(make):
    model, run = make()

    def gradient(model):
        def loss(scale):
            return sum((each * scale).sum() for each in torch.utils._pytree.tree_leaves(run(model)[0]))

        return torch.func.grad(loss)(torch.ones(()))

    assert_close(gradient(twin(model)), gradient(model))


def test_a_light_gru_compiles_to_one_graph_and_exports():
    model, x = speech(shape=(2, 3, 5))[0].eval(), torch.randn(2, 3, 5)
    ours = twin(model)
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), model(x))
    assert_close(torch.export.export(ours, (x,)).module()(x), model(x))
