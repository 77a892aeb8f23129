"""A state dict gives the whole layer or an error, whatever was done to its keys."""

import io
import json
import random
import warnings

import graphs
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import unpad
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from writers import PICKLES, WRITERS, assert_holds

X = torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))


def old_weight_norm(module, name, dim):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(module, name, dim)


def pruned_norm(module, name):
    prune.l1_unstructured(old_weight_norm(module, name, 0), f"{name}_g", 0.3)
    module._forward_pre_hooks.move_to_end(next(reversed(module._forward_pre_hooks)), last=False)


COMPUTED = {
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.4),
    "pruned norm": pruned_norm,
    **{f"old norm, dim {d}": lambda module, name, d=d: old_weight_norm(module, name, d) for d in [0, 1, None]},
    **{f"norm, dim {d}": lambda module, name, d=d: parametrizations.weight_norm(module, name, d) for d in [0, 1, None]},
}


def trained(module):
    """With every parameter changed, so that a norm's `g` is no longer the norm of its `v`."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    return module


def assert_computes(rnn, module):
    np.testing.assert_allclose(rnn(X.numpy())[0], module(X)[0].detach(), atol=1e-5)


def tensors(state):
    return {key: value.detach().contiguous().clone() for key, value in state.items()}


def ways_to_load(state, name=None):
    checkpoint = io.BytesIO()
    torch.save(state, checkpoint)
    yield lambda: unpad.Rnn.from_state_dict(state, name or "")
    yield lambda: unpad.Rnn.from_bytes(checkpoint.getvalue(), name)
    yield lambda: unpad.Rnn.from_bytes(safetensors.torch.save(tensors(state)), name)


@pytest.mark.parametrize("way", COMPUTED)
@pytest.mark.parametrize("part", ["bias", "_l1", "_reverse", ""])
def test_computed_weights_are_computed(way, part):
    torch.manual_seed(0)
    module = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)
    for name, parameter in list(module.named_parameters()):
        if part in name and not (way.endswith("dim 1") and parameter.ndim == 1):
            COMPUTED[way](module, name)
    layers = [load() for load in ways_to_load(nn.ModuleDict({"rnn": trained(module)}).state_dict())]
    assert_computes(layers[0], module)
    assert len({rnn.to_bytes() for rnn in layers}) == 1


def test_pruned_biases_count():
    module = nn.RNN(1, 1, nonlinearity="relu")
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    prune.identity(prune.identity(module, "bias_ih_l0"), "bias_hh_l0")
    assert unpad.Rnn.from_state_dict(module.state_dict(), nonlinearity="relu")([[1.0]])[0].item() == 3


def test_a_normalised_top_layer_counts():
    module = nn.LSTM(2, 3, 2, bias=False)
    for name in ["weight_ih_l1", "weight_hh_l1"]:
        parametrizations.weight_norm(module, name)
    rnn = unpad.Rnn.from_state_dict(trained(module).state_dict())
    assert rnn.num_layers == 2
    np.testing.assert_allclose(rnn(X[..., :2])[0], module(X[..., :2])[0].detach(), atol=1e-5)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_mask_of_booleans(path, writer):
    module = prune.l1_unstructured(nn.GRU(3, 4), "weight_hh_l0", 0.5)
    state = module.state_dict()
    WRITERS[writer](state | {"weight_hh_l0_mask": state["weight_hh_l0_mask"].bool()}, path)
    assert_computes(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("writer", PICKLES)
def test_a_whole_module_with_stale_and_plain_attributes(path, writer):
    module = nn.GRU(3, 4)
    for name in ["bias_ih_l0", "bias_hh_l0"]:
        value = getattr(module, name).detach()
        delattr(module, name)
        setattr(module, name, value)
    trained(old_weight_norm(prune.l1_unstructured(module, "weight_ih_l0", 0.5), "weight_hh_l0", 0))
    WRITERS[writer](module, path)
    assert_computes(unpad.Rnn.load(path), module)


@pytest.mark.parametrize("holder", ["rnns.0.module.", "rnns.0."])
@pytest.mark.parametrize("keeps_dropped", [False, True])
def test_weight_drop_gives_the_raw_weights(holder, keeps_dropped):
    module = nn.LSTM(3, 4)
    state = {f"rnns.0.module.{key}": value for key, value in module.state_dict().items()}
    raw = state[f"{holder}weight_hh_l0_raw"] = state.pop("rnns.0.module.weight_hh_l0")
    if keeps_dropped:
        state["rnns.0.module.weight_hh_l0"] = nn.functional.dropout(raw)
    for load in [*ways_to_load(state), *ways_to_load(state, "rnns.0")]:
        assert_holds(load(), module)


@pytest.mark.parametrize("key", ["drop.weight_hh_l0_raw", "other.weight_hh_l0_raw", "drop.rnn.lora_A.weight_hh_l0"])
def test_an_array_that_may_replace_a_weight_is_refused(key):
    state = {f"drop.rnn.{name}": value for name, value in nn.LSTM(3, 4).state_dict().items()}
    for load in ways_to_load(state | {key: torch.ones(16, 4)}, "drop.rnn"):
        with pytest.raises(ValueError, match=f"{key} may change drop.rnn.weight_hh_l0"):
            load()


def test_tied_weights_that_safetensors_left_out_are_missed(path):
    module = nn.GRU(4, 4, 2, bias=False)
    module.weight_ih_l1, module.weight_hh_l1 = module.weight_ih_l0, module.weight_hh_l0
    safetensors.torch.save_model(module, str(path))
    with pytest.raises(ValueError, match="weight_ih_l1: it was left out"):
        unpad.Rnn.load(path)

    module = nn.GRU(3, 4)
    safetensors.torch.save_model(nn.ModuleDict({"rnn": module, "same": module}), str(path))
    assert_holds(unpad.Rnn.load(path), module)


def unknown_function(module):
    for name in ["bias_ih_l0", "bias_hh_l0"]:
        parametrize.register_parametrization(module, name, nn.Tanh())
    return module.state_dict()


def plus(**extra):
    return lambda module: module.state_dict() | extra


REFUSED = [
    ("parametrizations.bias_ih_l0.original", unknown_function),
    ("weight_hh_l0.original", lambda module: parametrizations.orthogonal(module, "weight_hh_l0").state_dict()),
    ("weight_hh_l0.0._u", lambda module: parametrizations.spectral_norm(module, "weight_hh_l0").state_dict()),
    ("weight_hh_l0_u", lambda module: nn.utils.spectral_norm(module, "weight_hh_l0").state_dict()),
    ("weight_ch_l0", plus(weight_ch_l0=torch.ones(12))),
    ("weight_hh_l0_mask", plus(weight_hh_l0_mask=torch.eye(12, 4))),
    ("weight_hh_l0_v", plus(weight_hh_l0_v=torch.ones(12, 4), weight_hh_l0_g=torch.ones(12, 1))),
    ("weight_ih_l1_g", plus(weight_ih_l1_v=torch.ones(12, 4), weight_ih_l1_g=torch.ones(12, 4))),
    ("weight_ih_scale_l0", plus(weight_ih_scale_l0=torch.ones(12), weight_ih_zero_point_l0=torch.zeros(12))),
]


@pytest.mark.parametrize(("key", "change"), REFUSED)
def test_what_the_file_does_not_determine_is_refused_by_name(key, change):
    for load in ways_to_load(change(nn.GRU(3, 4))):
        with pytest.raises(ValueError, match=key):
            load()


def test_biases_as_lists_or_numbers_are_not_passed_over(path):
    state = nn.GRU(3, 4).state_dict()
    torch.save({key: value.tolist() if "bias" in key else value for key, value in state.items()}, path)
    with pytest.raises(ValueError, match="bias_ih_l0: it is neither a tensor"):
        unpad.Rnn.load(path)
    with pytest.raises(ValueError, match="bias_ih_l0 has shape"):
        unpad.Rnn.from_state_dict({key: 0.5 if "bias" in key else value for key, value in state.items()})


@pytest.mark.parametrize(
    "change", [torch.Tensor.to_sparse, lambda value: value.to("meta"), lambda value: value.to(torch.float8_e4m3fn)]
)
def test_a_tensor_that_is_no_plain_array_is_refused_by_name(change):
    state = nn.GRU(3, 4).state_dict()
    with pytest.raises(TypeError, match="bias_hh_l0 is not a dense tensor"):
        unpad.Rnn.from_state_dict(state | {"bias_hh_l0": change(state["bias_hh_l0"])})


CHANGES = [
    *[
        f"rnn.{{}}{suffix}"
        for suffix in ["_old", "_orig", "_mask", "_g", "_v", "_u", "_raw", ".weight", ".0", "x", " "]
    ],
    *["rnn.old_{}", "rnn._{}", "rnn.inner.{}", "rnn.module.{}", "rnn.parametrizations.{}.original", "rnn/{}", "rnn_{}"],
    *["{}", "other.{}", "other.{}_old", "other.parametrizations.{}.original", "module.rnn.{}", "other.{}_raw"],
]
RENAMES = [
    *[change.format for change in CHANGES],
    lambda key: f"rnn.{key.upper()}",
    lambda key: f"rnn.{key.replace('_l', '_l0')}",
    lambda key: f"rnn.{key.replace('weight', 'w').replace('bias', 'b')}",
    lambda key: f"other.{key.replace('_reverse', '_backward').replace('_l', '_layer')}",
]


def test_any_subset_of_keys_renamed_wrapped_or_moved_gives_the_same_layer_or_an_error():
    rng, loaded, refused = random.Random(0), 0, 0
    for _ in range(1000):
        options = {"num_layers": rng.randint(1, 3), "bias": rng.random() < 0.7, "bidirectional": rng.random() < 0.5}
        module = rng.choice([nn.GRU, nn.LSTM, lambda *sizes, **more: nn.LSTM(*sizes, proj_size=1, **more)])
        state = module(3, 2, **options).state_dict()
        expected = unpad.Rnn.from_state_dict(state).to_bytes()
        # The subsets whose loss would leave a valid smaller stack matter most.
        word = rng.choice(["bias", "_reverse", f"_l{options['num_layers'] - 1}", "_l0", "", None])
        chosen = [key for key in state if (rng.random() < 0.3 if word is None else word in key)]
        renames = rng.sample(RENAMES, rng.choice([1, 1, 2]))
        names = {key: rng.choice(renames)(key) if key in chosen else f"rnn.{key}" for key in state}
        changed = {names[key]: value for key, value in state.items()}
        load = rng.choice(list(ways_to_load(changed, rng.choice([None, "rnn", "other"]))))
        try:
            assert load().to_bytes() == expected, names
            loaded += 1
        except ValueError:
            refused += 1
    assert loaded > 50 and refused > 100


def test_what_only_mentions_a_layer_is_passed_over(path):
    module = nn.GRU(3, 4, 2, bias=False)
    state = nn.ModuleDict({"rnn": module}).state_dict()
    others = {
        "optimiser": {"state": {key: {"step": torch.tensor(1), "exp_avg": value} for key, value in state.items()}},
        "average": {key.replace(".", ""): value for key, value in state.items()},
        "importance": {f"{key.replace('.', '_')}_fisher": value for key, value in state.items()},
        "masks": {f"{key}_mask": value > 0 for key, value in state.items()},
        "head": {"bias_hh_gain": torch.ones(5)},
        "weight_hh_dropout": 0.5,
    }
    torch.save({"model": state, **others}, path)
    assert_holds(unpad.Rnn.load(path), module)
    assert_holds(unpad.Rnn.from_state_dict({"model": state, **others}), module)


def test_the_arrays_of_a_saved_quantised_layer_are_a_state_dict():
    rnn = unpad.Rnn.from_bytes(graphs.quantised(per_column=True)[0].SerializeToString())
    twin = unpad.Rnn.from_state_dict(safetensors.numpy.load(rnn.to_bytes()))
    np.testing.assert_array_equal(twin(X)[0], rnn(X)[0])


class Sharded:
    """Layer 0 of a stack and a whole cell in the first shard, and layer 1 in the second."""

    def __init__(self, folder, write=safetensors.torch.save_file, names="model-0000{}-of-00002.safetensors"):
        self.model = nn.ModuleDict({"rnn": nn.LSTM(3, 4, 2), "cell": nn.GRUCell(3, 4)})
        self.first, self.second = folder / names.format(1), folder / names.format(2)
        self.index = folder / "model.safetensors.index.json"
        state = self.model.state_dict()
        self.places = {key: (self.second if "_l1" in key else self.first).name for key in state}
        for shard in [self.first, self.second]:
            write({key: value for key, value in state.items() if self.places[key] == shard.name}, shard)
        self.index.write_text(json.dumps({"metadata": {}, "weight_map": self.places}))


@pytest.mark.parametrize("write", [safetensors.torch.save_file, torch.save])
def test_the_index_or_any_shard_gives_the_whole_stack(tmp_path, write):
    files = Sharded(tmp_path, write, "part {}")
    assert [(layer.name, layer.num_layers) for layer in unpad.list_layers(files.index)] == [("cell", 1), ("rnn", 2)]
    with files.first.open("rb") as opened:
        for source in [files.index, files.first, opened]:
            assert_holds(unpad.Rnn.load(source, "rnn"), files.model.rnn)
    assert_holds(unpad.Rnn.load(files.second), files.model.rnn)


@pytest.mark.parametrize("name", ["index.json", "model-index.json"])
def test_an_index_under_another_name(tmp_path, name):
    files = Sharded(tmp_path, names="part {}")
    files.index.rename(tmp_path / name)
    (tmp_path / "a_file_index.json").write_text(json.dumps([files.first.name]))
    assert_holds(unpad.Rnn.load(files.first, "rnn"), files.model.rnn)


def test_an_index_saved_on_windows(tmp_path):
    files = Sharded(tmp_path)
    files.index.write_text(json.dumps({"weight_map": files.places}, indent=2), "utf-8-sig", newline="\r\n")
    assert_holds(unpad.Rnn.load(files.index, "rnn"), files.model.rnn)


def test_shards_without_an_index_are_found_by_their_names(tmp_path):
    files = Sharded(tmp_path)
    files.index.unlink()
    assert_holds(unpad.Rnn.load(files.first, "rnn"), files.model.rnn)


def test_shards_in_a_hub_cache(tmp_path):
    for folder in ["snapshot", "blobs"]:
        (tmp_path / folder).mkdir()
    files = Sharded(tmp_path / "snapshot")
    for number, file in enumerate([files.first, files.second, files.index]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    for source in [files.first, files.index]:
        assert_holds(unpad.Rnn.load(source, "rnn"), files.model.rnn)


def test_a_missing_shard_spoils_only_its_own_stacks(tmp_path):
    files = Sharded(tmp_path)
    files.second.unlink()
    for source in [files.first, files.index]:
        assert_holds(unpad.Rnn.load(source, "cell"), files.model.cell)
        with pytest.raises(FileNotFoundError, match=f"{files.second.name}, which {files.index.name} lists"):
            unpad.Rnn.load(source, "rnn")


def test_a_broken_index_is_named(tmp_path):
    files = Sharded(tmp_path)
    whole = files.index.read_text()
    for text, cause in [
        (whole[:20], files.index.name),
        (whole.replace(files.second.name, "../secret"), "outside the model's folder"),
        (whole.replace("bias_hh_l1", "bias_hh_l2"), "weight_ih_l2 is missing"),
    ]:
        files.index.write_text(text)
        with pytest.raises(ValueError, match=cause):
            unpad.Rnn.load(files.first, "rnn")
    with pytest.raises(ValueError, match="Load it by its path"):
        unpad.Rnn.from_bytes(whole.encode(), "rnn")
