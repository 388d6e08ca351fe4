import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import Matern

import fitting
from fitting.predict import model, priors
from foretrain.io import InputError


def fitted(table, **options):
    return fitting.fit(table, resamples=0, **options)


@pytest.fixture(scope="module")
def coupled(ladder):
    """A ladder with sharp IsoFLOP curves, as well-tuned ones have, and its true loss."""

    def loss(params, tokens):
        return 1.5 + ((params / 1e8) ** -0.5 + (tokens / 2e9) ** -0.5) ** 0.5 * 1.3

    noise = np.random.default_rng(0).lognormal(0, 0.001, len(ladder))
    return ladder.assign(loss=noise * loss(ladder.params, ladder.tokens)), loss


@pytest.mark.parametrize(("law", "coefficients"), [(model.coupled_law, 6), (model.capped_law, 8)])
def test_the_laws_jacobian_is_the_automatic_derivative(law, coefficients):
    random = np.random.default_rng(0)
    x, (params, tokens) = random.normal(0, 1, coefficients), random.normal(0, 3, (2, 20))
    inputs = {"log_params": params, "log_tokens": tokens}
    with jax.enable_x64(True):
        slopes = jax.jacfwd(lambda x: law(x, inputs)[0])(x)
    np.testing.assert_allclose(law(x, inputs)[1], slopes, atol=1e-12)


def test_the_mode_and_the_evidence_are_those_of_a_gaussian_process(ladder, monkeypatch):
    monkeypatch.setattr(model, "_EM_ROUNDS", 1)  # Normal noise.
    sizes = np.log([ladder.params / 6e8, ladder.tokens / 3e10])
    inputs = {"log_params": sizes[0], "log_tokens": sizes[1], "excess": np.zeros(49)}
    inputs["on_plateau"] = np.zeros(49)
    log_losses, prior = np.log(ladder.loss / ladder.loss.min()).to_numpy(), priors.shipped_prior()
    setting = priors.Hyperparameters.of((prior.language, 1, 0.003, 0, 0.01, 0))
    found = model.LossModel.fit(setting, prior, inputs, log_losses)
    runs = stats.multivariate_normal(
        cov=0.01**2 * Matern(6, nu=1.5)(sizes.T) + 0.003**2 * np.eye(49)
    )
    mean, deviation = setting.law_mean[0], setting.law_deviation[0]

    def log_joint(x):
        misses = log_losses - model.capped_law(x, inputs)[0]
        return runs.logpdf(misses) + stats.norm.logpdf(x, mean, deviation).sum()

    best = optimize.minimize(lambda x: -log_joint(x), mean)
    np.testing.assert_allclose(found.x[0], best.x, atol=0.01)
    laplace = -best.fun + np.linalg.slogdet(2 * np.pi * found.x_covariance[0])[1] / 2
    assert found.log_evidence[0] == pytest.approx(laplace, abs=0.01)


def test_the_prior_holds_where_the_chinchilla_law_bends_the_wrong_way(coupled, foretrain, tmp_path):
    table, loss = coupled
    found = fitted(table).predict(1e10, 2e11)
    assert found.low < loss(1e10, 2e11) < found.high < found.law_loss
    table.to_csv(tmp_path / "runs.csv")
    asked = ("predict", tmp_path / "runs.csv", "--params", "10B", "--tokens", "200B")
    said = foretrain(*asked).out
    assert "language prior" in said and "Chinchilla law" in said and "Back-test" in said
    for option in (("--law", "chinchilla"), ("--pin", "E=1.5")):
        by_law = json.loads(foretrain(*asked, *option, "--json").out)
        (row,), law = by_law["predictions"], by_law["law"]
        expected = law["E"] + law["A"] / 1e10 ** law["alpha"] + law["B"] / 2e11 ** law["beta"]
        assert by_law["predictor"] == "chinchilla law" and row["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("floor", [0, 0.3, 20])
def test_an_exact_law_outweighs_the_prior_wherever_its_floor_is(ladder, floor):
    def loss(params, tokens):
        return floor + 3 * (params / 1e8) ** -0.5 + 2 * (tokens / 2e9) ** -0.2

    found = fitted(ladder.assign(loss=loss(ladder.params, ladder.tokens))).predict(3e9, 1e11)
    assert found.loss == pytest.approx(loss(3e9, 1e11), rel=0.01)


def test_the_tables_units_choose_the_prior(ladder):
    others = (
        ladder.assign(flops=300 * ladder.params * ladder.tokens),
        ladder.assign(params=ladder.params / 1e4),
        ladder.assign(loss=ladder.loss / 100),
        ladder.rename(columns={"tokens": "jets"}),
    )
    assert [fitted(table).prior for table in (ladder, *others)] == ["language", *["general"] * 4]
    assert fitted(others[0], prior="Language").prior == "language"
    for options, message in (
        ({"prior": "genral"}, "general"),
        ({"prior": "general", "law": "tied"}, "alone"),
    ):
        with pytest.raises(InputError, match=message):
            fitted(ladder, **options)


def test_the_order_of_runs_and_the_units_do_not_matter(ladder, fit):
    other = ladder.assign(params=ladder.params * 7, loss=ladder.loss / 3).sample(
        frac=1, random_state=0
    )
    found, expected = fitted(other).predict(7e10, 2e11), fit.predict(1e10, 2e11)
    assert (3 * found.low, 3 * found.high) == pytest.approx((expected.low, expected.high), rel=1e-4)


@pytest.mark.parametrize(("row", "factor"), [(0, 2.5), (24, 1.3), (45, 1.2), (45, 4)])
def test_a_diverged_run_is_left_out_and_listed(ladder, row, factor):
    spoilt = fitted(ladder.assign(loss=ladder.loss.mask(ladder.index == row, ladder.loss * factor)))
    found, expected = spoilt.predict(5e9, 1e11), fitted(ladder.drop(row)).predict(5e9, 1e11)
    assert found.loss == pytest.approx(expected.loss) and len(spoilt.runs) == 49
    assert found.diverged == (f"run-{row}",) and f"run-{row} (" in found.warnings[-1]


def test_a_badly_tuned_run_counts_for_little(ladder, fit):
    spoilt = fitted(ladder.assign(loss=ladder.loss.mask(ladder.index == 45, ladder.loss * 1.05)))
    assert spoilt.predict(5e9, 1e11).loss == pytest.approx(fit.predict(5e9, 1e11).loss, rel=0.005)


def test_a_large_table_is_thinned(true_loss, monkeypatch):
    monkeypatch.setattr("fitting.predict.posterior.MOST_RUNS", 64)
    random = np.random.default_rng(0)
    params, tokens = 10 ** random.uniform((7, 9), (9, 11), (250, 2)).T
    loss = true_loss(params, tokens) * random.lognormal(0, 0.003, 250)
    predictor = fitting.fit(params, tokens, loss, resamples=0).predictor
    assert len(predictor.model.process.inputs["excess"]) == 64 and len(predictor.runs) == 250
    assert predictor.loss(3e9, 2e11) == pytest.approx(true_loss(3e9, 2e11), rel=0.01)


SPOILT = {
    "same learning rate": lambda t: t.assign(LR=3e-4),
    "back-test went badly.*too low": lambda t: t.assign(loss=t.loss * (1 + 0.04 * (t.index >= 42))),
    "far from the table's": lambda t: t.assign(tokens=t.tokens * 1e4),
}


@pytest.mark.parametrize("warning", SPOILT)
def test_what_makes_ladders_fail_is_warned_of(ladder, fit, warning):
    warnings = fitted(SPOILT[warning](ladder)).predict(5e9, 1e11).warnings
    assert pd.Series(warnings, dtype=str).str.contains(warning).any(), warnings
    assert not fit.predict(5e9, 1e11).warnings


def test_a_plan_says_when_the_table_cannot_tell_the_size(ladder, true_loss):
    line = ladder.assign(
        tokens=20 * ladder.params, loss=true_loss(ladder.params, 20 * ladder.params)
    )
    assert "cannot tell the best size" in fitted(line).plan(1e22).warnings[0]


def test_the_suggested_runs_narrow_the_loss_more_than_repeats_of_the_same_cost(coupled):
    table, loss = coupled
    table = table[["params", "tokens", "loss"]][:35]
    plan = fitted(table).plan(1e22)
    suggested = pd.DataFrame(map(dataclasses.asdict, plan.next_runs))
    costs = 6 * table.params * table.tokens
    repeats = table[costs.cumsum() <= suggested.flops.sum()]

    def variance(more):
        more = more.assign(loss=loss(more.params, more.tokens))[table.columns]
        predictor = fitted(pd.concat([table, more])).predictor
        return predictor.covariance(plan.params, plan.tokens, None)[0].item()

    assert variance(suggested) < variance(repeats)


def test_delphis_largest_run_and_olmos_plan(reference_data):
    runs = fitting.read_runs(reference_data / "runs" / "delphi.csv", where="split = isoflop")
    found = fitted(runs).predict(2.5e10, 6.28e11)
    assert found.loss == pytest.approx(2.3546, rel=0.015) and found.low < 2.3546 < found.high
    runs = fitting.read_runs(reference_data / "runs" / "olmo_ladder.csv", where="params < 1.5B")
    plan = fitted(runs).plan(1e23)
    assert 10 < plan.tokens / plan.params < 200


def test_coverage_on_tables_that_the_prior_has_not_seen(reference_data):
    stored = json.loads((Path(fitting.__file__).parent / "data" / "prior.json").read_text())
    assert not re.search("quartet|steplaw|misfitting", stored["tables"])
    columns = {"params_column": "N", "tokens_column": "D", "flops_column": "C"}
    tables = {
        "runs/quartet_bf16.csv": {},
        "sweeps/steplaw.csv": {},
        "runs/as-found/misfitting_spreadsheet_dense.csv": columns | {"loss_column": "C4 Eval Loss"},
    }
    held = [
        test.covered.mean()
        for name, options in tables.items()
        for test in fitted(reference_data / name, best_per_cell=True, **options).backtests
    ]
    assert len(held) > 8 and 0.7 < np.mean(held) < 0.92
