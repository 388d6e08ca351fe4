"""Plans by the law alone, so that SciPy can find the same optima."""

import json

import numpy as np
import pytest
from scipy import optimize

import fitting


@pytest.fixture(scope="module")
def law(ladder):
    return fitting.fit(ladder, law="chinchilla", resamples=0)


def best_size(cost):
    found = optimize.minimize_scalar(lambda x: cost(np.exp(x)), bounds=(19, 26), method="bounded")
    return np.exp(found.x)


@pytest.mark.parametrize(
    ("limit", "params"),
    [
        ({"max_params": 5e8}, 5e8),
        ({"params": 9e9}, 9e9),
        ({"tokens_per_param": 600}, 1e22**0.5 / 60),
    ],
)
def test_a_constraint_is_met_and_priced_against_the_free_optimum(law, limit, params):
    plan, free = law.plan(1e22, **limit), law.plan(1e22)
    assert (plan.params, plan.flops) == pytest.approx((params, 1e22))
    assert 6 * plan.params * plan.tokens == pytest.approx(1e22) and free.constraints is None
    assert (
        plan.constraints.extra_loss == pytest.approx(plan.loss - free.loss)
        and plan.loss > free.loss
    )
    assert plan.constraints.matching_flops == pytest.approx(
        law.plan(loss=plan.loss).flops, rel=1e-3
    )
    assert law.plan(loss=plan.loss, **limit).flops == pytest.approx(1e22, rel=1e-3)


def test_a_cap_that_does_not_bind_costs_nothing(law):
    plan = law.plan(1e22, max_params=1e12)
    assert plan.params == pytest.approx(law.plan(1e22).params, rel=1e-4)
    assert plan.constraints.compute_ratio == pytest.approx(1, abs=1e-3)


def test_serving_minimises_training_plus_inference(law):
    def tokens(params):
        return np.exp(optimize.brentq(lambda x: law.loss(params, np.exp(x)) - 2.3, 10, 60))

    params = best_size(
        lambda n: 6 * n * tokens(n) + 2 * n * 1e13 if law.loss(n, 1e25) < 2.3 else 1e40
    )
    plan, free = law.plan(loss=2.3, serve_tokens=1e13), law.plan(loss=2.3)
    assert plan.params == pytest.approx(params, rel=0.01) and plan.params < free.params / 2
    assert (
        plan.flops == pytest.approx(6 * plan.params * plan.tokens) and plan.flops_low < plan.flops
    )
    saving = plan.total_flops / (free.flops + 2 * free.params * 1e13)
    assert plan.constraints.total_ratio == pytest.approx(saving, rel=0.01) and saving < 1

    budgeted = law.plan(plan.total_flops, serve_tokens=1e13)
    assert (budgeted.params, budgeted.loss) == pytest.approx((plan.params, 2.3), rel=1e-3)


def test_constraints_that_fix_the_run_say_what_is_left_unspent(law):
    plan = law.plan(1e22, max_params=1e9, tokens_per_param=20)
    assert (plan.params, plan.tokens, plan.flops) == pytest.approx((1e9, 2e10, 1.2e20))
    assert "1.20% of the budget" in " ".join(plan.warnings)
    assert not law.plan(loss=1.9, params=1e7).reachable


def test_the_command_shows_the_cost(foretrain, runs_csv):
    command = ["plan", runs_csv, "--flops", "1e22", "--resamples", 0, "--serve-tokens", "2T"]
    plan = json.loads(foretrain(*command, "--json").out)
    assert 6 * plan["params"] * plan["tokens"] + 2 * plan["params"] * 2e12 == pytest.approx(1e22)
    assert f"costs {plan['constraints']['extra_loss']:.2g} in loss" in foretrain(*command).out
    for options, message in (
        (["--params", "100B"], "nothing to train on"),
        (["--params", "1B", "--max-params", "2B"], "fixes the size"),
        (["--tokens-per-param", "-1"], "positive"),
    ):
        result = foretrain(*command, *options)
        assert result.status == 2 and message in result.err
