"""Ordinary tables on which `compare` and `tune` could pick the wrong recipe or rate."""

import json

import numpy as np
import pandas as pd
import pytest

import fitting
from foretrain.io import InputError

TARGET = {"params": 7e9, "tokens": 1.4e11}
PARAMS = np.repeat(np.geomspace(3e7, 6e8, 5), 3).round(-5)


@pytest.fixture(scope="module")
def make_table(true_loss):
    """Muon's loss is `ratio` times AdamW's. `tries` has each recipe's runs of a cell."""

    def make(ratio=0.99, tries=(1, 1), noise=0.001, seed=0):
        cells = pd.DataFrame({"params": PARAMS, "tokens": PARAMS * np.tile([10, 20, 40], 5)})
        table = pd.concat(
            cells.assign(recipe=name, loss=factor * true_loss(cells.params, cells.tokens), k=k)
            for name, factor, count in zip(("adamw", "muon"), (1, ratio), tries, strict=True)
            for k in range(count)
        ).reset_index(drop=True)
        table["loss"] *= np.random.default_rng(seed).lognormal(0, noise, len(table))
        return table, table.pop("k")

    return make


def compare(table, **options):
    return fitting.compare(table, "recipe", **TARGET, **options)


FAILURES = {
    "no loss": lambda table, at: table.assign(loss=table.loss.mask(at)),
    "at chance": lambda table, at: table.assign(loss=table.loss.mask(at, 10.8)),
    "far worse": lambda table, at: table.assign(loss=table.loss * (1 + 0.15 * at)),
    "a little worse": lambda table, at: table.assign(loss=table.loss * (1 + 0.04 * at)),
    "marked": lambda table, at: table.assign(state=np.where(at, "Diverged", "finished")),
}


@pytest.mark.parametrize("baseline", ["adamw", "muon"])
@pytest.mark.parametrize("sizes", [1, 2])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_recipe_whose_largest_runs_failed_does_not_win(make_table, failure, sizes, baseline):
    table, _ = make_table()
    largest = (table.recipe == "muon") & (table.params >= np.unique(PARAMS)[-sizes])
    found = compare(FAILURES[failure](table, largest), baseline=baseline)
    assert found.best == "adamw" and found["muon"].probability_best < 0.5


def test_that_is_said_first(make_table, foretrain, tmp_path):
    table, _ = make_table()
    largest = (table.recipe == "muon") & (table.params > 2e8)
    FAILURES["no loss"](table, largest).to_csv(path := tmp_path / "runs.csv", index=False)
    asked = ("compare", path, "--by", "recipe", "--params", "7B", "--tokens", "140B")
    assert "The largest runs of muon failed" in foretrain(*asked).out
    answer = json.loads(foretrain(*asked, "--json").out)
    assert not answer["decided"] and "6 largest runs of muon" in answer["warnings"][0]
    assert answer["unstable"] == [{"recipe": "muon", "runs": 6, "params": np.unique(PARAMS)[-2]}]


def test_one_lost_run_and_runs_that_are_only_planned_are_no_instability(make_table):
    table, _ = make_table()
    for lost in (table.index == 27, table.params == PARAMS.max()):
        found = compare(table.assign(loss=table.loss.mask(lost)))
        assert found.best == "muon" and found.decided and not found.unstable


@pytest.mark.parametrize("name", ["max_update_norm", "warmup_time", "host_batch", "x"])
def test_a_setting_is_known_by_its_values_under_any_name(make_table, name):
    table, k = make_table(tries=(3, 3))
    table["loss"] *= 1 + np.where(table.recipe == "muon", 0.04, 0.003) * k
    found = compare(table.assign(**{name: 2.0**k}))
    assert found.best == "muon" and found.decided
    assert any(f"{name!r}, the best stands" in note for note in found.table.runs.notes)


@pytest.mark.parametrize("name", ["lr", "beta"])
def test_a_random_search_is_not_taken_for_repeats(make_table, name):
    table, _ = make_table(tries=(8, 8))
    drawn = np.random.default_rng(1).uniform(-1, 1, len(table))
    table["loss"] *= 1 + np.where(table.recipe == "muon", 0.08, 0.01) * drawn**2
    assert compare(table.assign(**{name: 1e-3 * 10**drawn})).best == "muon"


@pytest.mark.parametrize("name", ["random_state", "init", "x"])
def test_seeds_are_known_by_their_values_under_any_name(make_table, name):
    table, k = make_table(ratio=1, tries=(1, 8), noise=0.004)
    found = compare(table.assign(**{name: 100 + 7 * k}))
    assert not found.decided and abs(found["muon"].difference) < 0.008
    assert any(f"only in {name!r} for repeats" in note for note in found.table.runs.notes)


def test_a_column_that_could_be_either_is_asked_about_if_it_changes_the_winner(make_table):
    table, k = make_table(ratio=1.01, tries=(1, 2), noise=0)
    table["loss"] *= np.where(table.recipe == "muon", np.where(k, 0.975, 1.025), 1)
    table = table.assign(x=0.1 + k)[table.tokens == 20 * table.params]
    with pytest.raises(InputError, match="--setting or --repeat"):
        compare(table)
    assert (compare(table, setting="x").best, compare(table, repeat="x").best) == ("muon", "adamw")


def test_gaps_are_covered_where_seed_noise_does_not_shrink(make_table, true_loss):
    held = []
    for seed in range(12):
        found = compare(make_table(noise=0.004, seed=seed)[0])
        noise = np.random.default_rng([seed, 1]).lognormal(0, 0.004, (2, 200))
        new = true_loss(**TARGET) * (0.99 * noise[0] - noise[1])
        held.append((found["muon"].difference_low < new) & (new < found["muon"].difference_high))
    assert 0.65 < np.mean(held) < 0.92
