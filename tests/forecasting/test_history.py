"""Forecasts of scores that read finished runs, on invented sweeps."""

import json

import numpy as np
import pandas as pd
import pytest

import neuneu_jax
from foretrain.io import InputError
from loss_curves.targets import COLUMNS

TIME = np.arange(1, 41) / 40


@pytest.fixture(scope="module")
def family():
    """Its tasks dip or take off late, which no run's own start could show."""
    random, rows = np.random.default_rng(0), []
    late = {"dip": -0.06, "jump": 0.15, "flat": 0.0}
    for size in range(8):
        for task, change in late.items():
            curve = (
                0.45 + 0.01 * size + 0.02 * np.log(TIME) + change * np.clip(2 * TIME - 0.6, 0, 1)
            )
            columns = {"run": f"m{size}", "task": task, "params": 2**size, "step": 1e4 * TIME}
            rows.append(pd.DataFrame(columns | {"accuracy": random.normal(curve, 0.004)}))
    table = pd.concat(rows, ignore_index=True)
    own = table[table.run == "m4"]
    return own[own.step <= 2000], own[own.step > 2000], table[table.run != "m4"]


def error(found, future):
    return np.abs(found.table.q50.to_numpy() - future.accuracy.to_numpy()).mean()


def test_siblings_show_what_the_run_cannot_and_unlike_ones_do_little_harm(family):
    early, future, history = family
    alone, found = (neuneu_jax.forecast(early, at=future, history=h) for h in (None, history))
    assert error(found, future) < 0.5 * error(alone, future)
    assert set(found.leans_on.earlier_run[:2]) == {"m3", "m5"}
    assert found.leans_on.weight.sum() == pytest.approx(1, abs=0.03)
    unlike = history.assign(accuracy=np.random.default_rng(0).uniform(0.7, 1, len(history)))
    assert error(neuneu_jax.forecast(early, at=future, history=unlike), future) < 1.15 * error(
        alone, future
    )


def test_order_and_units_do_not_matter_and_a_task_without_siblings_goes_alone(family):
    early, _, history = family
    history = history[history.task != "flat"]
    found = neuneu_jax.forecast(early, 10_000, history=history)
    shuffled = history.sample(frac=1, random_state=0)
    again = neuneu_jax.forecast(
        early.assign(step=early.step * 7), 70_000, history=shuffled.assign(step=shuffled.step * 7)
    )
    np.testing.assert_allclose(again.table[COLUMNS], found.table[COLUMNS], atol=1e-5)
    assert found.table.iloc[2].equals(neuneu_jax.forecast(early, 10_000).table.iloc[2])
    assert "lacks them: flat" in found.warnings[-1]


def test_the_run_is_not_its_own_history(family):
    early, future, history = family
    found = neuneu_jax.forecast(early, 10_000, history=pd.concat([history, early, future]))
    assert "m4" not in set(found.leans_on.earlier_run) and "log itself: m4" in found.warnings[-1]
    with pytest.raises(InputError, match="no other sound run"):
        neuneu_jax.forecast(early, 10_000, history=pd.concat([early, future]))


def test_a_user_trains_and_uses_their_own(family, foretrain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family[0].to_csv("log.csv")
    family[2].to_csv("old.csv")
    short = ["--config.steps=10", "--config.data.episodes=300", "--config.batch_size=8"]
    command = ["train", "--config", "neuneu_siblings", "--workdir", "own"]
    assert foretrain(*command, "--config.data.path=old.csv", *short).status == 0
    command = ["forecast", "log.csv", "--to", "10k", "--history", "old.csv", "--json"]
    own = json.loads(foretrain(*command, "--history-model", "own", "--report", "f.html").out)
    assert own["forecasts"] != json.loads(foretrain(*command).out)["forecasts"]
    assert own["leans_on"][0]["earlier_run"] in (tmp_path / "f.html").read_text()
    assert "--history-model" in foretrain(*command, "--model", "own").err
