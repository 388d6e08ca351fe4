import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import fitting
from fitting.compare.gaps import Gap, GapPrior
from fitting.compare.pairs import pair_up

TARGET = {"params": 3e9, "tokens": 6e10}
OPTIONS = ["--by", "recipe", "--params", "3B", "--tokens", "60B"]
PARAMS = np.repeat(np.geomspace(3e7, 6e8, 5), 3).round(-5)
TOKENS = PARAMS * np.tile([10, 20, 40], 5)


def make_table(losses, seed=0, noise=0.0005):
    """Runs of one cell share an error of 0.5%, ten times what sets them apart."""
    random = np.random.default_rng(seed)
    shared = random.lognormal(0, 0.005, len(PARAMS))
    cells = pd.DataFrame({"params": PARAMS, "tokens": TOKENS})
    return pd.concat(
        cells.assign(
            recipe=name, loss=loss(PARAMS, TOKENS) * random.lognormal(0, noise, 15) * shared
        )
        for name, loss in losses.items()
    ).reset_index(drop=True)


@pytest.fixture(scope="module")
def losses(true_loss):
    """The fast recipe is the plain one with twice the compute."""
    return {
        "plain": true_loss,
        "fast": lambda params, tokens: true_loss(2**0.5 * params, 2**0.5 * tokens),
        "bad": lambda params, tokens: 1.02 * true_loss(params, tokens),
    }


@pytest.fixture(scope="module")
def table(losses):
    return make_table(losses)


@pytest.fixture(scope="module")
def compared(table):
    return fitting.compare(table, "recipe", **TARGET)


@pytest.fixture
def command(foretrain, tmp_path):
    def run(table, *options):
        table.to_csv(path := tmp_path / "runs.csv", index=False)
        return foretrain("compare", path, *options)

    return run


def test_the_difference_is_right_and_far_narrower_than_either_loss(compared, losses):
    assert [each.recipe for each in compared.recipes] == ["fast", "plain", "bad"]
    assert compared.decided and not compared.next_runs and compared["fast"].probability_best > 0.99
    for name in ("fast", "bad"):
        own, truth = compared[name], losses[name](**TARGET) - losses["plain"](**TARGET)
        assert own.difference == pytest.approx(truth, rel=0.2) and own.crossing_flops is None
        assert own.difference_low < own.difference < own.difference_high
        assert own.difference_high - own.difference_low < (own.high - own.low) / 3
        assert own.loss == pytest.approx(compared["plain"].loss + own.difference)
    assert compared["fast"].compute_multiplier == pytest.approx(2, rel=0.2)
    assert compared["bad"].compute_multiplier < compared["plain"].compute_multiplier == 1


def test_the_interval_of_the_gap_covers_new_runs(losses, true_loss):
    covered = []
    for seed in range(40):
        recipes = fitting.read_recipes(make_table(losses, seed, noise=0.003), "recipe").ladders
        gap = Gap.of(pair_up(recipes["bad"], recipes["plain"], true_loss), GapPrior())
        mean, deviation = gap.predict(np.log([[3e9], [6e10]]))
        new = np.log(1.02) + np.random.default_rng([seed, 1]).normal(0, 0.003 * 2**0.5)
        covered.append(abs(new - mean) < 1.2816 * deviation)
    assert 0.6 <= np.mean(covered) <= 0.95


def test_the_command_prints_the_same_whatever_the_order_and_case(table, compared, command):
    shuffled = table.sample(frac=1, random_state=0)
    shuffled.loc[[20, 25], "recipe"] = [" FAST ", "\N{FULLWIDTH LATIN SMALL LETTER F}ast"]
    answer = json.loads(command(shuffled, *OPTIONS, "--baseline", "Plain", "--json").out)
    for ours, theirs in zip(answer["recipes"], compared.recipes, strict=True):
        for key in ("loss", "low", "high", "difference", "difference_low", "difference_high"):
            assert ours[key] == pytest.approx(getattr(theirs, key), rel=0.01)
    assert "tokenisers" not in str(answer["warnings"])  # Nothing here suggests that they differ.
    assert sum(each["probability_best"] for each in answer["recipes"]) == pytest.approx(1)


def test_curves_that_cross_say_at_what_budget(true_loss):
    def steeper(params, tokens):
        return 1.6 + (true_loss(params, tokens) - 1.7) * 1.1

    comparison = fitting.compare(make_table({"a": true_loss, "b": steeper}), "recipe", **TARGET)
    size = optimize.brentq(lambda n: steeper(n, 20 * n) - true_loss(n, 20 * n), 1e7, 1e11)
    assert comparison.best == "b" and comparison["b"].leads_after_crossing
    assert comparison["b"].crossing_flops == pytest.approx(120 * size**2, rel=0.5)


def test_runs_that_cannot_decide_name_runs_that_then_do(true_loss):
    def better(params, tokens):
        return 0.994 * true_loss(params, tokens)

    table = make_table({"a": true_loss, "b": better}, noise=0).groupby("recipe").head(1)
    before = fitting.compare(table, "recipe", **TARGET)
    (run,) = before.next_runs
    assert not before.decided and 0.5 < before["b"].probability_best < 0.9
    assert run.chance >= 0.5 and 2 * run.repeats * run.flops < before.flops / 10
    added = [(run.params, run.tokens, "a", true_loss(run.params, run.tokens))]
    added.append((run.params, run.tokens, "b", better(run.params, run.tokens)))
    more = pd.concat([table, pd.DataFrame(added * run.repeats, columns=table.columns)])
    assert fitting.compare(more, "recipe", **TARGET).decided


@pytest.mark.parametrize("spike", [1.02, 3])
def test_a_spoilt_largest_run_is_left_out_and_named(table, compared, spike):
    spoilt = table.assign(run=[f"run-{i}" for i in table.index])
    spoilt.loc[29, "loss"] *= spike
    comparison = fitting.compare(spoilt, "recipe", **TARGET)
    assert comparison["fast"].difference == pytest.approx(compared["fast"].difference, abs=0.004)
    assert "run-29" in comparison.warnings[-1]


def test_other_settings_and_seeds_of_a_cell_are_merged(table, compared):
    swept = pd.concat(
        [table.assign(lr=0.01), table[:20].assign(lr=0.1, loss=table.loss[:20] + 0.1)]
    )
    swept = pd.concat(swept.assign(seed=k, loss=swept.loss + 0.01 * k) for k in (-1, 0, 1))
    ladder = fitting.read_recipes(swept, "recipe").ladders["fast"]
    np.testing.assert_allclose(np.sort(ladder.runs.loss), np.sort(table.loss[15:30]))
    assert set(ladder.repeats) == {3}


def test_recipes_of_other_sizes_and_costs_are_compared_at_equal_compute(table, true_loss):
    plain = table[table.recipe == "plain"].assign(loss=true_loss(PARAMS, TOKENS))
    sparse = plain.assign(
        recipe="sparse", params=1.3 * PARAMS, loss=true_loss(1.3 * PARAMS, TOKENS)
    )
    both = pd.concat([plain, sparse]).eval(
        "flops = params * tokens * (6 - 3 * (recipe == 'sparse'))"
    )
    comparison = fitting.compare(both, "recipe", flops=1e21)
    own = comparison["sparse"]
    assert 3 * own.params * own.tokens == pytest.approx(1e21)
    assert own.compute_multiplier == pytest.approx(2, rel=0.1) and "moved" in comparison.warnings[0]


def test_a_gap_that_slopes_with_size_cannot_run_away_with_a_budget(true_loss):
    def tilted(params, tokens):
        return 1.2 * true_loss(params, tokens) * (tokens / params / 20) ** 0.08

    table = make_table({"a": true_loss, "b": tilted})
    a, b = fitting.compare(table, "recipe", flops=1e22).recipes
    assert a.recipe == "a" and a.params < b.params < 2.01 * a.params


@pytest.mark.parametrize("unit", [1, 100])
def test_a_score_needs_no_loss_and_higher_wins(table, command, unit):
    scores = table.assign(core=unit * (1.3 - table.loss / 3)).drop(columns="loss")
    answer = json.loads(command(scores, *OPTIONS, "--metric", "core", "--json").out)
    best = answer["recipes"][0]
    assert (answer["better"], best["recipe"]) == (
        "higher",
        "fast",
    ) and scores.core.min() < 0.1 * unit
    assert 0.01 * unit < best["difference"] < 0.04 * unit and best["low"] < best["loss"] < unit
    assert best["compute_multiplier"] > 1 and "tokenisers" not in str(answer["warnings"])


def test_a_tie_is_said_and_names_stay_text(table, command, tmp_path):
    twins = pd.concat(table[:15].assign(recipe=name, vocab=name) for name in ("$a_$", "<b>x</b>"))
    result = command(twins, *OPTIONS, "--report", page := tmp_path / "page.html")
    assert "cannot decide" in result.out and "cheapest runs" in result.out
    assert "differ in 'vocab'" in result.err
    assert "<b>x" not in page.read_text() and "&lt;b&gt;x" in page.read_text()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t, [*OPTIONS, "--baseline", "plian"], "Did you mean plain?"),
        (lambda t: t, ["--by", "recipes", "--flops", "1e21"], "Did you mean recipe?"),
        (lambda t: t, OPTIONS[:4], "--params and --tokens"),
        (lambda t: t, [*OPTIONS, "--better", "higher"], "describes a --metric"),
        (lambda t: t.rename(columns={"loss": "core"}), OPTIONS, "name it with --metric"),
        (lambda t: t[:15], OPTIONS, "1 value of"),
        (lambda t: t.assign(recipe=t.recipe.mask(t.index == 3)), OPTIONS, "row 5, column 'recipe'"),
        (lambda t: t.assign(x=t.index % 2 + 1), [*OPTIONS, "--metric", "x"], "--better higher"),
    ],
)
def test_bad_input_is_refused(table, command, change, options, message):
    result = command(change(table), *options)
    assert result.status == 2 and message in result.err


@pytest.fixture(scope="module")
def muon(reference_data):
    table = pd.read_csv(reference_data / "recipes" / "fantastic_optimisers.csv")
    small = table[table.recipe.isin(["adamw", "muon"]) & (table.flops < 1.41e20)]
    return fitting.compare(small, "recipe", params=1.208e9, tokens=1.933e11)["muon"]


def test_muons_lead_fades_as_it_really_did(muon):
    assert -0.01 < muon.difference_low < -0.0039 < muon.difference_high


@pytest.mark.xfail(strict=True, reason="It ends at +0.0003, since seed noise may not shrink.")
def test_the_interval_of_muons_lead_excludes_zero(muon):
    assert muon.difference_high < 0
