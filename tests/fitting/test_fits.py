import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import fitting
from foretrain.io import InputError


def test_every_reference_table_reaches_scipys_optimum(reference_data):
    tables = json.loads((reference_data / "runs" / "reference.json").read_text())["tables"]
    for name, expected in tables.items():
        fit = fitting.fit(reference_data / "runs" / f"{name}.csv", resamples=0)
        assert fit.objective <= expected["objective"] * (1 + 1e-6), name
        assert fit.status == fitting.Status.CONVERGED, name


def test_the_command_reaches_the_published_objective(reference_data, foretrain):
    result = foretrain("fit", reference_data / "runs" / "chinchilla_epoch.csv", "--json")
    found = json.loads(result.out)
    assert found["objective"] == pytest.approx(1.018274e-3, rel=1e-6) and found["runs"] == 240
    assert found["intervals"]["alpha"][0] < 0.3473 < found["intervals"]["alpha"][1]


def test_the_data_constrained_law_reproduces_its_paper(reference_data):
    path = reference_data / "runs" / "datablations_repeated.csv"
    runs = fitting.read_runs(path, where="in_published_fit = 1")
    held = dict(zip("ABE", np.exp([6.255414, 7.3049974, 0.6254804]), strict=True))
    held |= {"alpha": 0.3526596, "beta": 0.3526596}
    theirs = held | {"R_D": 15.387756, "R_N": 5.309743}
    published = fitting.fit(runs, law="data-constrained", pin=theirs, resamples=0)
    assert len(runs) == 182 and published.objective == pytest.approx(0.01582594, rel=1e-6)
    assert published.r_squared == pytest.approx(0.7722, abs=1e-4)
    refitted = fitting.fit(runs, law="data-constrained", pin=held, resamples=0)
    assert refitted.objective <= published.objective * (1 + 1e-6)
    assert any("data-constrained" in text for text in fitting.fit(path, resamples=0).warnings)


@pytest.mark.parametrize(
    ("objective", "loss"), [("huber", "huber"), ("squares", "linear"), ("soft-l1", "soft_l1")]
)
def test_objectives_agree_with_scipy(ladder, objective, loss):
    def residuals(x):
        law = x[2] + np.exp(x[0]) / ladder.params ** x[3] + np.exp(x[1]) / ladder.tokens ** x[4]
        return np.log(law / ladder.loss)

    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "max_nfev": 5000}
    expected = optimize.least_squares(
        residuals, [6, 7.3, 1.7, 0.34, 0.33], loss=loss, f_scale=1e-3, **tight
    )
    fit = fitting.fit(ladder, objective=objective, resamples=0)
    assert fit.objective == pytest.approx(expected.cost, rel=1e-6)
    assert fit.law.alpha == pytest.approx(expected.x[3], abs=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_an_exact_law_is_recovered_in_any_units_with_no_start(seed):
    random = np.random.default_rng(seed)
    (alpha, beta), scale = random.uniform(0.06, 0.8, 2), 10 ** random.uniform(-2, 2)
    size, data = 10 ** random.uniform(-1.5, 1.5, (2, 40))
    loss = scale * (random.uniform(0, 2) + size**-alpha + random.uniform(0.3, 3) * data**-beta)
    units = 10 ** random.uniform(3, 12, 2)
    law = fitting.fit(size * units[0], data * units[1], loss, resamples=0).law
    assert (law.alpha, law.beta) == pytest.approx((alpha, beta), abs=1e-5)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("pin", [{"E": 1.5}, {"alpha": 0.3}, {"A": 300.0}, {"B": 900.0, "E": 0.0}])
def test_any_coefficient_can_be_pinned(ladder, fit, pin):
    pinned = fitting.fit(ladder, pin=pin, resamples=0)
    law = pinned.law
    assert {name: law[name] for name in pin} == pytest.approx(pin)
    assert pinned.objective > fit.objective
    assert pinned.loss(1e9, 1e10) == pytest.approx(
        law.E + law.A / 1e9**law.alpha + law.B / 1e10**law.beta
    )


def test_a_law_of_ones_own_gets_the_same_treatment(ladder, runs_csv, foretrain, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import fitting\n"
        "def mine(params, tokens, A, B, E, k):\n    return E + A / params**k + B / tokens**k\n"
        "law = fitting.Law(mine, A=(1, 1e6), B=(1, 1e6), E=(0, 5), k=(0, 2))\n"
    )
    asked = ("predict", runs_csv, "--params", "10B", "--tokens", "200B", "--json", "--law")
    mine, tied = (json.loads(foretrain(*asked, law).out) for law in (path, "tied"))
    assert mine["law"]["k"] == pytest.approx(tied["law"]["beta"], rel=1e-4) and mine["backtested"]
    assert (mine["predictor"], tied["predictor"]) == ("mine law", "tied law")
    assert mine["predictions"][0] == pytest.approx(tied["predictions"][0], rel=1e-3)


def test_the_papers_subsamples_are_about_half_as_wide(ladder):
    widths = [
        np.ptp(fitting.fit(ladder, objective="squares", resampling=way).intervals["alpha"])
        for way in ("subsample", "bootstrap")
    ]
    assert 0.35 < widths[0] / widths[1] < 0.65


def test_a_floor_of_zero_gets_an_upper_limit(ladder):
    noise = np.random.default_rng(1).lognormal(0, 0.002, len(ladder))
    loss = noise * (2 / ladder.params**0.23 + 2.7 / ladder.tokens**0.06)
    fit = fitting.fit(ladder.params, ladder.tokens, loss, resamples=200)
    assert not fit.floor_resolved and 0 < fit.floor_limit < loss.min()
    assert any("upper limit" in text for text in fit.warnings)


def test_isoflop_parabolas_agree_with_the_law(fit):
    assert fit.isoflops.params_exponent == pytest.approx(0.33 / 0.67, abs=0.03)
    assert fit.derived.params_exponent == pytest.approx(0.33 / 0.67, abs=0.03)
    assert fit.derived.A_at_pivot == pytest.approx(fit.law.A / fit.pivot[0] ** fit.law.alpha)
    assert not fit.warnings


SPOILT = {
    "Outlying runs.*run-11": lambda t: t.assign(loss=t.loss.mask(t.index == 11, 9.0)),
    "misfits": lambda t: t.assign(loss=t.loss * (1 + 0.1 * np.sin(7 * np.log(t.params)))),
    "Too few model sizes": lambda t: t.assign(params=np.resize([1e8, 1e9], len(t))),
    "move together": lambda t: t.assign(tokens=20 * t.params),
    "alpha is on its bound": lambda t: t.assign(loss=2 + 900 / t.tokens**0.3 + 1e-11 * t.params),
    "best-per-cell": lambda t: pd.concat([t, t.assign(loss=1.2 * t.loss)]),
}


@pytest.mark.parametrize("warning", SPOILT)
def test_warnings(ladder, warning):
    warnings = fitting.fit(SPOILT[warning](ladder), resamples=0).warnings
    assert pd.Series(warnings, dtype=str).str.contains(warning).any(), warnings


def test_fewer_runs_than_coefficients_are_refused(ladder):
    with pytest.raises(InputError, match="4 runs cannot fix the law's 5"):
        fitting.fit(ladder.head(4))


def decay(x, time, value):
    return x[0] * jnp.exp(-x[1] * time) - value


@pytest.mark.parametrize("lanes", [False, True])
def test_the_solver_takes_any_problem_and_one_failure_spoils_no_other(lanes, monkeypatch):
    monkeypatch.setattr("fitting.stats.batched._in_lanes", lambda _: lanes)  # As on an accelerator.
    time, random = np.linspace(0, 2, 12), np.random.default_rng(0)
    values = 3 * np.exp(-random.uniform(0.5, 3, (20, 1)) * time) + random.normal(0, 0.05, (20, 12))
    values[7, 3] = np.nan
    solution = fitting.solve(
        decay,
        np.tile([1.0, 2.0], (20, 1)),  # On a bound.
        weights=np.ones(12),
        data={"value": values},
        shared={"time": time},
        upper=[9, 2],
        loss="squares",
    )
    assert np.flatnonzero(solution.status).tolist() == [7]
    for x, value in zip(np.delete(solution.x, 7, 0), np.delete(values, 7, 0), strict=True):
        expected = optimize.least_squares(
            lambda x, value=value: x[0] * np.exp(-x[1] * time) - value, [1, 1], bounds=(0, [9, 2])
        )
        np.testing.assert_allclose(x, expected.x, atol=1e-4)


def test_refits_sharded_over_devices_are_the_same(fit, runs_csv):
    command = [sys.executable, "-m", "launch", "fit", runs_csv, "--resamples", "200", "--json"]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    assert json.loads(output)["intervals"]["beta"] == pytest.approx(fit.intervals["beta"], rel=1e-4)


def test_resamples_too_small_to_fix_the_law_are_not_chased():
    params, tokens = np.repeat([1e3, 2e3], 3), np.array([2, 4, 8, 1, 2, 4]) * 1e3
    fit = fitting.fit(params, tokens, [1.76, 1.7, 1.61, 1.78, 1.71, 1.66], resamples=100)
    assert np.quantile(fit.refits.iterations, 0.9) <= 80 and np.isfinite(fit.refits.objective).all()
