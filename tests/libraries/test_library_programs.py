"""Whole programs, as the libraries' users write them."""

import runpy
from pathlib import Path

from library_case import engine_calls
from test_docs import program
from torch.testing import assert_close
from unpad.torch import accelerate, accelerated

ROOT = Path(__file__).parents[2]


def test_the_manuals_page_runs(tmp_path):
    script = tmp_path / "page.py"
    script.write_text(program((ROOT / "docs/libraries.md").read_text("utf-8")), "utf-8")
    assert "" in accelerated(runpy.run_path(str(script))["agent"].policy)


def test_an_agent_learns_the_same_and_saves_an_ordinary_file(tmp_path):
    from sb3_contrib import RecurrentPPO

    def trained(convert):
        options = {"n_steps": 64, "batch_size": 32, "n_epochs": 2, "policy_kwargs": {"lstm_hidden_size": 16}}
        agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu", **options)
        convert(agent.policy)
        return agent.learn(128)

    theirs = trained(lambda _: None)
    trained(accelerate).save(tmp_path / "agent")
    loaded = RecurrentPPO.load(tmp_path / "agent", device="cpu")
    assert not accelerated(loaded.policy)
    assert_close(loaded.policy.state_dict(), theirs.policy.state_dict(), rtol=1e-3, atol=1e-4)


def test_deepar_needs_no_adapter(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    from libraries import forecaster

    model, call = forecaster(hidden_size=8, rnn_layers=2, dropout=0.0)
    expected = call()
    assert "rnn" in accelerated(accelerate(model))
    assert_close(call(), expected, rtol=1e-3, atol=1e-5)
    assert engine_calls(model, lambda _: call()) == 2


def test_dien(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    from libraries import clicks

    model, call = clicks("AGRU")
    expected = call()
    accelerate(model)
    assert_close(call(), expected, rtol=1e-3, atol=1e-6)
    assert engine_calls(model, lambda _: call()) == 2
