"""Experts, repeats, mixtures and any other column, on tables from known laws."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import fitting
from foretrain.io import InputError

WORTH = np.array([1.0, 3.0, 0.5])  # Of the domains.
DOMAINS = ["w_web", "w_code", "w_books"]


def law(params, tokens):
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


def grid(seed=0, count=60):
    random = np.random.default_rng(seed)
    params = np.resize(np.geomspace(2e7, 6e8, 5), count)
    tokens = params * np.resize([5, 15, 45, 135], count)
    return pd.DataFrame({"params": params, "tokens": tokens}), random


def noisy(table, loss, random):
    return table.assign(loss=loss * np.exp(0.002 * random.normal(size=len(table))))


def routed(params, tokens, experts):
    return law(params * experts**0.3, tokens)


def mixed(params, tokens, weights):
    return law(params, tokens * (np.sqrt(weights) @ WORTH / 3) ** 2)


@pytest.fixture(scope="module")
def experts():
    table, random = grid()
    table["experts"] = random.choice([1, 4, 16, 64], len(table))
    table["total_params"] = table.params * (1 + table.experts) / 2
    return noisy(table, routed(table.params, table.tokens, table.experts), random)


@pytest.fixture(scope="module")
def with_experts(experts):
    return fitting.fit(experts, using="experts", resamples=0)


@pytest.fixture(scope="module")
def mixtures():
    table, random = grid(count=80)
    table[DOMAINS] = random.dirichlet([2, 2, 2], len(table))
    return noisy(table, mixed(table.params, table.tokens, table[DOMAINS].to_numpy()), random)


@pytest.fixture(scope="module")
def swarm():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.dirichlet([1, 1, 1], 60), columns=DOMAINS)
    return table.assign(loss_web=3 - 0.2 * table.w_web**0.5, loss_code=2 - 0.4 * table.w_code**0.5)


def test_a_variable_carries_to_a_larger_run(with_experts):
    counts = np.array([1, 8, 64])
    found = with_experts.predict(3e9, 1e11, variables={"Experts": counts})
    truth = routed(3e9, 1e11, counts)
    np.testing.assert_allclose(found.loss, truth, rtol=0.01)
    assert np.all((found.low < truth) & (truth < found.high))
    assert all(np.median(np.abs(test.errors)) < 0.02 for test in with_experts.backtests[:2])


def test_a_value_beyond_those_tried_is_less_sure_and_a_missing_one_is_refused(with_experts):
    near, far = (with_experts.predict(6e8, 2e10, variables={"experts": n}) for n in (64, 4096))
    assert far.high / far.low > 1.02 * near.high / near.low and "No run has" in far.warnings[0]
    for given, message in (
        ({}, "--set experts="),
        ({"expert": 4}, "no such"),
        (["experts=0"], "above"),
    ):
        with pytest.raises(InputError, match=message):
            with_experts.predict(6e8, 2e10, variables=given)


def test_active_and_total_parameters_need_no_flag(experts):
    table = experts.drop(columns="experts").rename(columns={"params": "active_params"})
    found = fitting.fit(table.rename(columns={"total_params": "params"}), resamples=0)
    told = found.predict(1e9, 3e10, variables={"total_params": "8.5B"})
    assert told.flops == 6 * 1e9 * 3e10
    assert told.loss == pytest.approx(routed(1e9, 3e10, 16), rel=0.01)
    untold = found.predict(1e9, 3e10)
    assert untold.low < routed(1e9, 3e10, 64) < routed(1e9, 3e10, 4) < untold.high


def test_a_total_that_only_adds_the_embeddings_is_no_variable(experts):
    table = experts[["params", "tokens", "loss"]].assign(total_params=experts.params + 2e7)
    assert not fitting.read_runs(table, params_column="params").variables


def test_a_plan_chooses_the_experts_within_a_total(with_experts):
    plan = with_experts.plan(1e21, max_total_params="20B")

    def best(count):
        sizes = np.geomspace(1e8, 20e9 / (1 + count) * 2, 400)
        return routed(sizes, 1e21 / 6 / sizes, count).min()

    assert plan.variables["total_params"] <= 20.001e9 and plan.gain.obvious == "experts = 1"
    reached = routed(plan.params, plan.tokens, plan.variables["experts"])
    assert reached < 1.005 * min(map(best, (1, 4, 16, 64)))
    assert plan.gain.low < 1 - reached / best(1) < plan.gain.high
    assert all("experts" in run.variables for run in plan.next_runs)
    assert with_experts.plan(loss=2.3, ranges=["experts=1:8"]).variables["experts"] == 8


def test_an_effect_is_a_multiplier_on_compute(with_experts):
    (effect,) = with_experts.effects(6e8, 2e10)
    typical = with_experts.runs.typical_variables["experts"]

    def gap(factor):
        return routed(6e8 * factor**0.5, 2e10 * factor**0.5, typical) - routed(6e8, 2e10, 64)

    assert effect.multiplier[0, -1] == pytest.approx(optimize.brentq(gap, 0.1, 100), rel=0.15)


def test_a_category_is_read_in_any_case_and_an_unknown_one_is_refused(foretrain, tmp_path):
    table, random = grid()
    table["norm"] = random.choice(["<b>pre", "Post", "post"], len(table))
    table = noisy(
        table, law(table.params, table.tokens) * np.where(table.norm == "<b>pre", 1, 1.03), random
    )
    table.to_csv(runs := tmp_path / "runs.csv", index=False)
    (at := tmp_path / "at.csv").write_text("params;tokens;Norm\n1e9;3e10;POST\n1e9;3e10;<b>pre\n")
    told = foretrain(
        "predict", runs, "--with", "norm", "--at", at, "--json", "--report", tmp_path / "r.html"
    )
    post, pre = json.loads(told.out)["predictions"]
    assert post["loss"] / pre["loss"] == pytest.approx(1.03, abs=0.005)
    assert pre["variables"] == {"norm": "<b>pre"}
    page = (tmp_path / "r.html").read_text()
    assert "What each variable is worth" in page and "<b>pre" not in page
    told = foretrain(
        "predict", runs, "--with", "norm", "--params", "1B", "--tokens", "30B", "--set", "norm=both"
    )
    assert told.status == 2 and "No run has norm = 'both'" in told.err


def test_an_unused_column_is_named_and_widens_the_interval(experts):
    named, hidden = (
        fitting.fit(experts[["params", "tokens", "loss", *more]], resamples=0).predict(6e8, 2e10)
        for more in (["experts"], [])
    )
    assert (
        "--with experts" in named.warnings[0] and named.high - named.low > hidden.high - hidden.low
    )


def test_results_shapes_and_noise_are_not_taken_for_variables():
    table, random = grid()
    table = noisy(table, law(table.params, table.tokens), random)
    others = {"width": table.params**0.4, "hellaswag": 1 / table.loss, "seed": np.arange(60) % 7}
    plain, found = (
        fitting.fit(each, resamples=0).predict(3e9, 1e11)
        for each in (table, table.assign(**others))
    )
    assert (found.low, found.loss, found.warnings) == (plain.low, plain.loss, plain.warnings)
    noise = fitting.fit(table.assign(noise=random.random(60)), using="noise", resamples=0)
    moved = noise.predict(3e9, 1e11, variables={"noise": 0.9}).loss - plain.loss
    assert abs(moved) < (plain.high - plain.low) / 5


def test_repeats_are_learnt_from_a_column_of_epochs_and_planned():
    table, random = grid()
    table["epochs"] = random.choice([1, 2, 4, 8, 16], len(table))

    def repeated(params, tokens, epochs):  # Worth far less than was published.
        return law(params, tokens / epochs * (1 + 3 * -np.expm1((1 - epochs) / 3)))

    found = fitting.fit(
        noisy(table, repeated(table.params, table.tokens, table.epochs), random), resamples=0
    )
    told = found.predict(1e9, 4e10, variables={"epochs": 16})
    assert told.loss == pytest.approx(repeated(1e9, 4e10, 16), rel=0.015) and not told.diverged
    plan = found.plan(1e21, unique_tokens="10B")
    assert 1 < plan.variables["epochs"] <= 16.01 and plan.gain.obvious == "one epoch"
    assert found.plan(1e21, unique_tokens="10B", max_epochs=2).tokens <= 2.001e10


def test_a_law_of_repeats_takes_the_published_constants_if_no_run_repeats():
    table, random = grid()
    table = noisy(table, law(table.params, table.tokens), random).assign(unique_tokens=table.tokens)
    found = fitting.fit(table, law="data-constrained", resamples=0)
    assert found.law.R_D == 15.4 and "Muennighoff" in found.runs.notes[-1]


def test_a_plan_finds_the_best_mixture_and_keeps_to_each_domains_data(mixtures):
    found = fitting.fit(mixtures, mixture="w_*", resamples=0)
    plan = found.plan(1e21)
    weights = np.array(list(plan.mixture.values()))
    # The true optimum has more code than any run, and a plan stays within what was tried.
    code = mixtures.w_code.max()
    best = mixed(plan.params, plan.tokens, np.array([0.8 * (1 - code), code, 0.2 * (1 - code)]))
    assert mixed(
        plan.params, plan.tokens, weights
    ) < 1.002 * best and weights.sum() == pytest.approx(1)
    scarce = found.plan(1e21, domain_tokens={"code": "2B"})
    assert scarce.mixture["w_code"] * scarce.tokens == pytest.approx(8e9, rel=0.01)
    assert "--mixture 'w_*'" in fitting.fit(mixtures, resamples=0).warnings[0]


def test_a_swarm_orders_mixtures_and_gives_no_loss_at_another_size(swarm, foretrain, tmp_path):
    swarm[:40].to_csv(runs := tmp_path / "swarm.csv", index=False)
    swarm[40:].assign(params=7e9, tokens=1e12).to_csv(tmp_path / "at.csv", index=False)
    options = [
        runs,
        "--mixture",
        "W_*",
        "--loss-column",
        "loss_*",
        "--loss-weight",
        "loss_web=2",
        "--json",
    ]
    told = json.loads(foretrain("predict", *options, "--at", tmp_path / "at.csv").out)
    rows, truth = pd.DataFrame(told["predictions"]), (2 * swarm.loss_web + swarm.loss_code)[40:] / 3
    assert stats.spearmanr(rows.loss, truth)[0] > 0.95 and rows.params.max() < 7e9
    assert "cannot give a loss at another size" in told["warnings"][0]
    plan = json.loads(foretrain("plan", *options, "--report", tmp_path / "r.html").out)
    assert list(plan["mixture"].values()) == pytest.approx([0.5, 0.5, 0], abs=0.1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w_web": 0.9}, {}, "weights add up to"),
        ({}, {"mixture": "p_*"}, "matches no column"),
        ({}, {"using": "params"}, "is a size"),
        ({}, {"law": "tied"}, "has no place for"),
        ({"bits": ["8"] * 79 + ["1 6x"]}, {"using": "bits"}, "row 8"),
    ],
)
def test_a_bad_variable_is_named(mixtures, change, options, message):
    with pytest.raises(InputError, match=message):
        fitting.fit(mixtures.assign(**change), **{"mixture": "w_*"} | options)


def test_a_further_setting_is_tuned_beside_the_learning_rate():
    axes = {
        "params": [2e7, 8e7, 3e8],
        "lr": 1e-3 * 2.0 ** np.arange(-2, 3),
        "wd": [0.01, 0.04, 0.16, 0.64],
        "clip": ["on", "off"],
    }
    table = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)

    def best(params, lr):
        return 0.1 * (params / 1e8) ** -0.3 * (lr / 1e-3) ** -0.5

    excess = (
        0.01 * np.log(table.lr / 1e-3) ** 2
        + 0.003 * np.log(table.wd / best(table.params, table.lr)) ** 2
    )
    loss = law(table.params, 20 * table.params) * np.exp(excess + 0.005 * (table["clip"] == "off"))
    table = noisy(table.assign(tokens=20 * table.params), loss, np.random.default_rng(0))
    found = fitting.tune(table, params=2e9, tokens=4e10, using=["wd", "clip"])
    low, high = found.further["wd"].interval
    assert low < best(2e9, found.lr) < high < 8 * low and found.further["clip"].interval == ("on",)
    assert found.to_dict()["variables"]["wd"] == pytest.approx(best(2e9, found.lr), rel=0.25)


def test_real_repeats_are_predicted_to_the_documented_error(reference_data):
    table = pd.read_csv(reference_data / "runs" / "datablations_repeated.csv")
    share = table.flops / table.flops.max()
    found = fitting.fit(table[share <= 1.02 / 30], resamples=0).predict_table(table[share > 1 / 3])
    assert np.mean(np.abs(found.loss / table.loss[share > 1 / 3] - 1)) < 0.01
