"""Plateaus, error rates, repeated data, and what a table's own back-test adds to its intervals."""

import json

import numpy as np
import pandas as pd
import pytest

import fitting
from foretrain.io import InputError

SIZES = np.repeat(np.geomspace(1e4, 1e6, 5), 6), np.tile(np.geomspace(1e4, 3e6, 6), 5)
TARGET = 3e6, 1e7


def fitted(table, **options):
    return fitting.fit(table, resamples=0, **options)


def error_rate(params, tokens, chance=0.9):
    """Rosenfeld et al.'s envelope, which leaves chance and steepens."""
    uncapped = 0.05 + (params / 2e4) ** -0.5 + (tokens / 1e5) ** -0.55
    return chance * uncapped / np.hypot(uncapped, 1)


@pytest.fixture(scope="module")
def errors():
    noise = np.random.default_rng(0).lognormal(0, 0.005, 30)
    columns = {"params": SIZES[0], "images": SIZES[1], "error": error_rate(*SIZES) * noise}
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def steepening(ladder):
    """Its runs fall below the law, by 6% a decade, over their last two decades."""
    decades = np.log10(6 * ladder.params * ladder.tokens / 1e18).clip(0)
    table = ladder.assign(loss=ladder.loss * np.exp(-0.03 * decades**3), jets=ladder.tokens)
    return table[["params", "jets", "loss"]]


def width(answer):
    return np.log(answer.high / answer.low)


def test_a_curve_that_leaves_a_plateau_is_recognised_and_predicted(errors):
    found = fitted(errors, loss_column="error").predict(*TARGET)
    assert found.low < error_rate(*TARGET) < found.high
    assert found.loss == pytest.approx(error_rate(*TARGET), rel=0.05)
    assert sum(found.weights.values()) == pytest.approx(1) and found.weights["exact"] < 0.01


@pytest.mark.parametrize("unit", [1, 100])
def test_an_accuracy_is_predicted_as_one_minus_its_error_rate(errors, unit):
    expected = fitted(errors, loss_column="error", chance=0.9).predict(*TARGET)
    table = errors.assign(accuracy=unit * (1 - errors.error)).drop(columns="error")
    found = fitted(table, loss_column="accuracy", chance=0.1 * unit).predict(*TARGET)
    ours = np.array([found.loss, found.high, found.low]) / unit
    assert 1 - ours == pytest.approx([expected.loss, expected.low, expected.high], rel=1e-3)
    assert found.quantity == "accuracy"


def test_nothing_is_predicted_to_be_worse_than_chance(errors, foretrain, tmp_path):
    errors.to_csv(path := tmp_path / "runs.csv", index=False)
    asked = ("predict", path, "--loss-column", "error", "--params", 100, "--tokens", 100, "--json")
    for options, ceiling in (((), 1), (("--chance", 0.9), 0.9)):
        (row,) = json.loads(foretrain(*asked, *options).out)["predictions"]
        assert 0.8 < row["loss"] <= row["high"] <= ceiling
    assert "no run is better than the chance level" in foretrain(*asked, "--chance", 0.01).err


def test_a_table_with_one_amount_of_data_predicts_a_larger_model():
    params = np.geomspace(1e5, 3e7, 14)
    table = pd.DataFrame({"params": params, "images": 1e8, "error": error_rate(params, 1e8)})
    found = fitted(table, loss_column="error").predict(3e8, 1e8)
    assert found.low < error_rate(3e8, 1e8) < found.high and width(found) < 0.5


@pytest.mark.parametrize("law", [None, "chinchilla"])
def test_a_bad_backtest_widens_every_interval(ladder, steepening, law):
    usual = fitted(steepening.assign(loss=ladder.loss), law=law)
    bent = fitted(steepening, law=law)
    assert usual.predictor.backtest_widening < 0.005 < 0.05 < bent.predictor.backtest_widening
    assert width(bent.predict(5e9, 1e11)) > 3 * width(usual.predict(5e9, 1e11))
    assert width(bent.plan(1e22)) > 3 * width(usual.plan(1e22))


def test_it_widens_a_metric_and_a_comparison_too(steepening):
    fit = fitted(steepening.assign(rejection=9000 / steepening.loss**4))
    found = fit.predict(5e9, 1e11, metric="rejection")
    assert width(found.metric) > 4 * width(found) > 1
    both = pd.concat(steepening.assign(recipe=name) for name in "ab")
    compared = fitting.compare(both, "recipe", params=5e9, tokens=1e11)
    assert width(compared["a"]) == pytest.approx(width(found), rel=0.05)


def test_a_well_behaved_language_ladder_loses_nothing_by_it(fit):
    assert fit.predictor.backtest is not None and fit.predictor.backtest_widening == 0


def test_a_named_law_that_is_wrong_has_an_interval_that_holds(ladder, true_loss):
    found = fitted(ladder, pin={"E": 0}).predict(3e10, 6e11)
    assert found.loss < 0.95 * true_loss(3e10, 6e11) and true_loss(3e10, 6e11) < found.high


def test_repeated_data_counts_for_less_and_is_less_sure(ladder, fit):
    fresh = fit.predict(3e9, 6e11)
    found = fitted(ladder.assign(unique_tokens=ladder.tokens)).predict(
        3e9, 6e11, unique_tokens=1e10
    )
    # Equation 5 of Muennighoff et al. (2023), for 59 repeats.
    worth = 1e10 * (1 + 15.4 * (1 - np.exp(-59 / 15.4)))
    assert found.loss == pytest.approx(fit.predict(3e9, worth).loss) and found.loss > fresh.high
    assert width(found) > 2 * width(fresh) and "passes over its data 60 times" in found.warnings[-1]


def test_percentages_among_fractions_are_refused(errors):
    mixed = errors.assign(error=errors.error * np.where(errors.index % 3, 100, 1))
    with pytest.raises(InputError, match="one scale"):
        fitted(mixed, loss_column="error")


@pytest.mark.parametrize("name", ["tokens_trained", "Tokens consumed", "num_input_tokens_seen"])
def test_a_tokens_column_is_found_under_a_trainers_name(ladder, name):
    table = ladder.assign(flops=9 * ladder.params * ladder.tokens).rename(columns={"tokens": name})
    np.testing.assert_array_equal(fitting.read_runs(table).tokens, ladder.tokens)


def test_published_ladders_of_other_fields_are_covered(reference_data):
    """The shipped priors have seen these. benchmarks/backtest.py holds each source out."""
    held = []
    for name in ("jets_part", "jets_gn3", "regnet_imagenet", "speech_gslm", "vvs_vit_imagenet"):
        runs = fitting.read_runs(reference_data / "runs" / "other_fields" / f"{name}.csv")
        top = runs.select(runs.flops > runs.flops.max() / 3)
        predictor = fitted(runs.select(runs.flops <= runs.flops.max() / 10)).predictor
        low, high = predictor.interval(top.params, top.tokens, top.variables, top.flops, 0.8)
        held.append(np.mean((low < top.loss) & (top.loss < high)))
    assert min(held) >= 0.4 and np.mean(held) > 0.7
