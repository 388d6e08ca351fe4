import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize

import fitting


@pytest.mark.parametrize("law", [None, "chinchilla"])
def test_intervals_hold_a_new_run_about_four_times_in_five(ladder, true_loss, law):
    random, held = np.random.default_rng(1), []
    params, tokens = np.array([3e8, 1e9, 1.5e9]), np.array([3e10, 1e10, 2e10])
    for _ in range(20):
        loss = true_loss(ladder.params, ladder.tokens) * random.lognormal(0, 0.003, len(ladder))
        fit = fitting.fit(ladder.params, ladder.tokens, loss, law=law, resamples=0)
        low, high = fit.predictor.interval(params, tokens, tokens, 6 * params * tokens, 0.8)
        new = true_loss(params, tokens) * random.lognormal(0, 0.003, (50, 3))
        held.append((low < new) & (new < high))
    assert 0.7 < np.mean(held) < 0.93


def test_intervals_widen_with_distance(fit):
    params = np.geomspace(1e9, 1e12, 4)
    found = fit.predict(params, 20 * params)
    assert np.all(np.diff(found.high / found.low) > 0)
    assert found.backtested and "far beyond" in found.warnings[0]
    assert fit.predict(1e9, 2e10, level=0.95).high > found.high[0]


def test_a_law_that_bends_gets_a_wider_interval_than_noise_alone_gives(ladder):
    bent = ladder.assign(
        loss=ladder.loss * (1 + 0.05 * np.sin(np.log(ladder.params * ladder.tokens) / 1.5))
    )
    widths = [
        fitting.fit(t, law="chinchilla", resamples=0).predict(5e9, 1e11) for t in (ladder, bent)
    ]
    assert np.log(widths[1].high / widths[1].low) > 2 * np.log(widths[0].high / widths[0].low)


def test_a_small_table_gets_a_wider_interval_and_is_told(ladder, fit):
    whole = fit.predict(1e10, 2e11)
    for law in (None, "chinchilla"):
        found = fitting.fit(ladder.iloc[::6], law=law, resamples=0).predict(1e10, 2e11)
        assert not found.backtested and "leans on the prior" in found.warnings[0]
        assert found.high / found.low > whole.high / whole.low


def test_a_backtest_never_sees_what_it_predicts(ladder, fit):
    largest = ladder.index >= 42
    moved = fitting.fit(ladder.assign(loss=ladder.loss.mask(largest, 1.0)), resamples=0)
    assert len(fit.backtests) >= 4
    for test, other in zip(fit.backtests, moved.backtests, strict=True):
        np.testing.assert_array_equal(test.prediction.high, other.prediction.high)
        assert test.fit.runs.flops.max() < test.held_out.flops.min()


def test_predictions_at_a_table_keep_its_order(foretrain, runs_csv, fit, tmp_path):
    (tmp_path / "at.csv").write_text("N;D\n7B;1,5T\n210M;4B\n")
    rows = json.loads(foretrain("predict", runs_csv, "--at", tmp_path / "at.csv", "--json").out)
    expected = fit.predict([7e9, 2.1e8], [1.5e12, 4e9]).loss
    assert [row["loss"] for row in rows["predictions"]] == pytest.approx(expected)


@pytest.mark.parametrize("law", [None, "tied"])
def test_a_plan_is_the_minimum_at_its_budget(ladder, law):
    def at_budget(params):
        return fit.predict(params, 1e22 / 6 / params).loss

    fit = fitting.fit(ladder, law=law, resamples=0)
    plan = fit.plan(1e22)
    best = optimize.minimize_scalar(lambda x: at_budget(np.exp(x)), bounds=(15, 30))
    assert plan.params == pytest.approx(np.exp(best.x), rel=1e-3)
    assert at_budget(np.array(plan.params_range)) == pytest.approx(1.01 * plan.loss, rel=1e-4)
    assert plan.params_as_good[0] < plan.params < plan.params_as_good[1] and not plan.warnings
    assert plan.next_runs and all(run.flops < 1e22 / 10 for run in plan.next_runs)


def test_a_wanted_loss_inverts_a_budget_or_is_out_of_reach(fit):
    plan = fit.plan(loss=fit.plan(1e22).loss, accelerator="a100", utilisation=0.5)
    assert plan.flops == pytest.approx(1e22, rel=1e-3) and plan.flops_low < 1e22 < plan.flops_high
    assert plan.hours == pytest.approx(1e22 / (312e12 * 0.5 * 3600), rel=1e-3)
    assert fit.plan(hours=plan.hours, accelerator=312e12, utilisation=0.5).loss == pytest.approx(
        plan.loss
    )
    beyond = fit.plan(loss=1.0)
    assert not beyond.reachable and beyond.flops is None and "out of reach" in beyond.warnings[0]


def test_a_cap_on_data_and_the_tables_own_flops_are_respected(fit, ladder):
    capped = fit.plan(1e22, max_tokens=1e10)
    assert capped.tokens == pytest.approx(1e10, rel=1e-3) and capped.loss > fit.plan(1e22).loss
    costly = ladder.assign(flops=240 * ladder.params * ladder.tokens)
    jets = fitting.fit(costly, prior="language", resamples=0)
    assert jets.plan(40e22).params == pytest.approx(fit.plan(1e22).params, rel=1e-3)


@pytest.mark.parametrize(
    ("column", "truth"),
    [
        ("accuracy", lambda x: 0.25 + 0.7 / (1 + (x / 2.8) ** 6)),
        ("rejection", lambda x: 9000 / x**4),
    ],
)
def test_a_metric_follows_the_loss_through_its_link(fit, column, truth):
    assert np.all(np.diff(fit.link(column)(np.linspace(1.8, 5, 50))) <= 0)
    found = fit.predict(2e9, 4e10, metric=column)
    assert found.metric.value == pytest.approx(truth(found.loss), rel=0.03)
    assert found.metric.low < truth(found.high) < truth(found.low) < found.metric.high
    wanted = fit.plan(1e21, metric=column).metric.value
    assert fit.plan(metric=column, target=wanted).flops == pytest.approx(1e21, rel=1e-2)


def test_several_metrics_come_from_one_call(foretrain, runs_csv, fit):
    asked = (runs_csv, "--json", "--resamples", 0, "--metric", "accuracy", "--metric", "rejection")
    (row,) = json.loads(foretrain("predict", *asked, "--params", 2e9, "--tokens", 4e10).out)[
        "predictions"
    ]
    alone = fit.predict(2e9, 4e10, metric="rejection").metric
    assert row["metrics"]["rejection"]["high"] == pytest.approx(alone.high)
    assert row["metric"] == row["metrics"]["accuracy"]["value"]
    assert len(json.loads(foretrain("plan", *asked, "--flops", 1e21).out)["metrics"]) == 2
    assert "one --metric" in foretrain("plan", *asked, "--target", 0.8).err


@pytest.mark.parametrize("seed", range(12))
def test_a_flat_metric_stays_flat(ladder, seed):
    chance = np.random.default_rng(seed).normal(0.25, 0.01, len(ladder))
    link = fitting.fit(ladder.assign(accuracy=chance), law="tied", resamples=0).link("accuracy")
    curve = link(np.geomspace(1.8, 5, 200))
    assert np.abs(curve - 0.25).max() < 0.015 and np.abs(np.diff(curve)).max() < 2e-4
    assert "says little" in link.warnings[0]


@pytest.mark.parametrize(
    "command",
    [
        ["fit"],
        ["backtest"],
        ["predict", "--params", "7B", "--tokens", "140B", "--metric", "accuracy"],
        ["plan", "--loss", "2.2", "--metric", "rejection"],
    ],
)
def test_each_command_prints_and_gives_json(foretrain, runs_csv, command):
    assert foretrain(*command, runs_csv).out.count("\n") > 3
    assert json.loads(foretrain(*command, runs_csv, "--json").out)["runs"] == 49


def test_the_report_is_one_page_on_which_names_stay_text(ladder, tmp_path):
    table = ladder.assign(loss=ladder.loss.mask(ladder.index == 0, 9.0))
    table.loc[0, "run"] = r"<script>$\oops$"
    table.to_csv(tmp_path / "The ladder.csv", index=False)
    fit = fitting.fit(tmp_path / "The ladder.csv", resamples=100)
    fit.write_report(tmp_path / "page.html", plan=fit.plan(1e22), metric="accuracy")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "The ladder.csv" in page
    assert page.count("<figure") >= 6 and not re.search(r'(src|href)="(?!data:|#)', page)
    assert isinstance(fit.plot.contours(), Figure)


def test_an_accuracy_that_is_straight_in_the_loss_is_not_taken_to_level_off(ladder):
    fit = fitting.fit(ladder.assign(accuracy=0.9 - 0.1 * ladder["loss"]), law="tied", resamples=0)
    assert fit.link("accuracy")(1.9) == pytest.approx(0.71, abs=1e-3)
