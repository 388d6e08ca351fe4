"""The shipped forecaster, on invented runs that it never saw."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import neuneu_jax
from fitting.stats.best import probability_of_being_best
from foretrain.io import InputError
from foretrain.logs import sample
from neuneu_jax.evaluation import baselines
from neuneu_jax.forecasting import ranking
from neuneu_jax.forecasting.forecasts import COLUMNS


def log_of(accuracy, steps=None, run="r", task="t"):
    steps = 100 * np.arange(1, len(accuracy) + 1) if steps is None else steps
    return pd.DataFrame({"run": run, "task": task, "step": steps, "accuracy": accuracy})


@pytest.mark.parametrize("count", [1, 2, 3, 40, 3000])
def test_quantiles_are_ordered_in_range_and_free_of_the_unit(count):
    random = np.random.default_rng(count)
    steps = np.cumsum(random.exponential(size=count))
    shapes = [np.zeros(count), np.ones(count), random.random(count), 0.9 * steps / steps[-1]]
    log = pd.concat([log_of(shape, steps, task=f"t{k}") for k, shape in enumerate(shapes)])
    ends = steps[-1] * np.array([1.001, 5, 1e6])
    found = neuneu_jax.forecast(log, ends).table[COLUMNS].to_numpy()
    assert np.all(np.diff(found) >= 0) and found.min() >= 0 and found.max() <= 1
    scaled = log.assign(step=log.step * 4_194_304).sample(frac=1, random_state=0)
    again = neuneu_jax.forecast(scaled, ends * 4_194_304).table.sort_values(["task", "step"])
    np.testing.assert_allclose(again[COLUMNS], found, atol=1e-5)


def test_the_shipped_forecaster_in_numpy_gives_the_networks_answers():
    log, steps = neuneu_jax.read_log("sample", until=8000), np.geomspace(8001, 1e7, 12)
    network = neuneu_jax.load(family=neuneu_jax.NeuNeuFamily)
    assert type(network) is not type(neuneu_jax.load())
    expected = neuneu_jax.forecast(log, steps, model=network).table[COLUMNS]
    np.testing.assert_allclose(neuneu_jax.forecast(log, steps).table[COLUMNS], expected, atol=1e-6)


def test_it_beats_last_value_on_the_embedded_sweep_and_the_figures_are_right():
    result = neuneu_jax.evaluate("sample")
    summary = result.summary()
    assert list(summary.index) == ["model", "mean", "last", "logistic", "bnsl", "lcpfn"]
    assert summary.mae["logistic"] < summary.mae["model"] < 0.7 * summary.mae["last"]
    assert summary.mae["lcpfn"] < summary.mae["last"] and not result.warnings

    truth = sample.table().accuracy.to_numpy().reshape(8, 6, 40)  # Nine of forty are shown.
    errors = np.abs(truth[..., 9:] - truth[..., 8:9])
    assert summary.mae["last"] == pytest.approx(errors.mean())
    by_task = result.mae_by("task")["last"][list(sample.TASKS)]
    np.testing.assert_allclose(by_task, errors.mean(axis=(0, 2)))
    taus = [stats.somersd(truth[:, task, -1], truth[:, task, 8]).statistic for task in range(6)]
    assert summary.ranking["last"] == pytest.approx((1 + np.mean(taus)) / 2, abs=0.005)


def test_scoring_a_model_on_its_training_runs_is_flagged():
    seen = neuneu_jax.load().config["trained_on"][0]
    result = neuneu_jax.evaluate(log_of(np.linspace(0.3, 0.5, 10), run=seen), baselines=())
    assert "flatter" in result.warnings[0]


def test_the_logistic_is_scipys():
    def law(x, a, k, middle, b):
        return b + a / (1 + np.exp(-k * (x - middle)))

    rows = sample.table().query("task == 'reading'")
    x, y = np.log(rows.val_loss.to_numpy() + 1e-8), rows.accuracy.to_numpy()
    bounds = ([-2, -100, -10, 0], [2, 100, 10, 1])
    expected, _ = optimize.curve_fit(
        law, x, y, [np.ptp(y), -1, np.median(x), y.min()], bounds=bounds
    )
    (found,) = baselines.fit_logistic([rows.val_loss.to_numpy()], [y])
    np.testing.assert_allclose(law(x, *found), law(x, *expected), atol=1e-4)


def test_bnsl_continues_a_power_law():
    log = log_of(0.8 - 0.5 * np.arange(1, 101) ** -0.4)
    assert neuneu_jax.evaluate(log, baselines=["bnsl"]).summary().mae["bnsl"] < 2e-3


@pytest.mark.parametrize(
    ("log", "to", "warning"),
    [
        (log_of([0.4, 0.5]), 1000, "history is short"),
        (log_of([0.25, 0.26, 0.24, 0.25], task="mmlu"), 1000, "Still at chance"),
        (log_of([0.4, 0.5, 0.55]), 1e5, "beyond what was tested"),
    ],
)
def test_it_warns_and_still_forecasts(log, to, warning):
    found = neuneu_jax.forecast(log, to)
    assert len(found.table) == 1 and [warning in text for text in found.warnings] == [True]


def test_one_bad_series_does_not_stop_the_others():
    good, late = log_of([0.4, 0.5, 0.6]), log_of([0.4, 0.5], [100, 5000], task="late")
    wild = log_of([0.4, -0.5, 0.6], task="wild")
    found = neuneu_jax.forecast(pd.concat([good, late, wild]), 1000)
    assert found.table.task.tolist() == ["t"]
    assert re.search("wild.*out of range.*late.*in the past", " ".join(found.warnings))
    for log, message in ((late, "late.*in the past"), (wild, "wild.*out of range")):
        with pytest.raises(InputError, match=message):
            neuneu_jax.forecast(log, 1000)


def test_names_come_back_as_given_in_the_order_asked(foretrain, tmp_path):
    names = ["007", "NA", r"<b>$\oops$</b>"]
    log = pd.concat([log_of([0.4, 0.5, 0.6], run=name, task=name) for name in names])
    log.to_csv(tmp_path / "log.csv", index=False)
    asked = pd.DataFrame({"run": names[::-1], "task": names[::-1], "step": [900, 1500, 400]})
    asked.to_csv(tmp_path / "at.csv", index=False)
    files = [
        "--at",
        tmp_path / "at.csv",
        "--out",
        tmp_path / "out.csv",
        "--report",
        tmp_path / "a.html",
    ]
    assert foretrain("forecast", tmp_path / "log.csv", *files).status == 0
    found = pd.read_csv(
        tmp_path / "out.csv", dtype={"run": str, "task": str}, keep_default_na=False
    )
    assert list(found) == [*asked, *COLUMNS] and found[list(asked)].equals(asked)
    assert "<b>$" not in (page := (tmp_path / "a.html").read_text()) and "&lt;b&gt;" in page
    assert (
        foretrain(
            "forecast", tmp_path / "log.csv", "--to", 900, "--out", tmp_path / "log.csv"
        ).status
        == 2
    )


@pytest.mark.parametrize("correlations", [0.0, 0.6, [[1, 0.6], [0.6, 1]]])
def test_the_chance_of_winning_is_that_of_the_difference(correlations):
    shared, spread = np.min(correlations), np.array([2.0, 1.0]) / stats.t(4).ppf(0.9)
    expected = stats.t(4).cdf(1 / np.sqrt(spread @ spread - 2 * shared * spread.prod()))
    found = probability_of_being_best(np.array([1.0, 0.0]), spread, correlations)
    assert found == pytest.approx([expected, 1 - expected], abs=0.01)


def test_asking_again_and_again_spends_no_more_than_the_risk():
    """Runs are random walks, so that the probabilities at each look are the true ones."""
    random, lost = np.random.default_rng(0), []
    walks = np.cumsum(random.normal(size=(400, 20, 5)), axis=1)
    futures = random.normal(size=(1000, 5))
    for walk in walks:
        stopped = np.zeros(5, bool)
        for look, now in enumerate(walk[:-1]):
            winners = np.argmax(now + np.sqrt(19 - look) * futures, axis=1)
            chances = np.bincount(winners, minlength=5) / len(futures)
            stopped |= ranking.verdicts(chances, np.ones(5, bool), 0.1, 1) == "stop"
        lost.append(stopped[walk[-1].argmax()])
    assert 0.02 < np.mean(lost) <= 0.1


def test_rank_keeps_the_leader_stops_the_laggard_and_waits_on_the_rest(foretrain, tmp_path):
    curve = 0.02 * np.log(np.arange(1, 11))
    levels = {"leader": 0.8, "a": 0.55, "b": 0.549, "laggard": 0.2}
    pd.concat([log_of(level + curve, run=run) for run, level in levels.items()]).to_csv(
        tmp_path / "log.csv"
    )
    rows = json.loads(
        foretrain("rank", tmp_path / "log.csv", "--to", 5000, "--best", 2, "--json").out
    )["runs"]
    assert [row["verdict"] for row in rows] == [
        "keep",
        "too early to say",
        "too early to say",
        "stop",
    ]
    assert sum(row["probability"] for row in rows) == pytest.approx(2)


def test_runs_at_chance_are_ranked_on_their_loss_to_their_own_ends():
    steps = 100.0 * np.arange(1, 21)
    laws = {"short": lambda x: 2.0 + 9 * x**-0.4, "long": lambda x: 2.1 + 9 * x**-0.4}
    log = pd.concat(
        [
            log_of([0.25] * 20, steps, run, "mmlu").assign(val_loss=law(steps))
            for run, law in laws.items()
        ]
    )
    ends = pd.DataFrame({"run": ["short", "long"], "step": [2500, 20_000]})
    undecided = neuneu_jax.rank(log, at=ends)
    assert (
        set(undecided.table.verdict) == {"too early to say"}
        and "--on loss" in undecided.warnings[-1]
    )
    table = neuneu_jax.rank(log, at=ends, on="loss", schedule="constant:warmup=0").table
    assert table.run.tolist() == ["long", "short"] and table.verdict.tolist() == ["keep", "stop"]
    np.testing.assert_allclose(
        table.forecast, [laws["long"](20_000), laws["short"](2500)], rtol=5e-3
    )
