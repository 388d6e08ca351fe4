"""The statistical core, against scikit-learn and SciPy."""

import numpy as np
import pytest
import threadpoolctl
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct, Matern
from sklearn.linear_model import LogisticRegression

import fitting
from fitting.stats import gaussian_process as gp
from fitting.stats import intervals, laplace
from fitting.stats.best import probability_of_being_best
from fitting.stats.evidence import Average
from fitting.stats.threads import one_thread
from foretrain.io import InputError


def named(points):
    return dict(zip("abc", points.T, strict=True))


def test_the_process_is_scikit_learns_under_each_setting():
    random, amplitudes = np.random.default_rng(0), np.array([[0.5], [2.0]])
    seen, asked, values = random.normal(size=(30, 3)), random.normal(size=(5, 3)), random.random(30)
    kernel = [
        gp.Term(gp.matern(a=1, b=2, c=3), lambda _: amplitudes),
        gp.Term(gp.linear(*"abc"), lambda _: np.ones((2, 1))),
    ]
    ours = gp.GaussianProcess.of(kernel, named(seen), np.full((2, 30), 0.1)).given(values)
    for setting, (amplitude,) in enumerate(amplitudes):
        same = amplitude**2 * Matern([1, 2, 3], nu=1.5) + DotProduct(1e-9)
        theirs = GaussianProcessRegressor(same, alpha=0.1, optimizer=None)
        left_out = values[0] - theirs.fit(seen[1:], values[1:]).predict(seen[:1])[0]
        mean, covariance = theirs.fit(seen, values).predict(asked, return_cov=True)
        np.testing.assert_allclose(ours.mean(named(asked))[setting], mean)
        np.testing.assert_allclose(ours.variance(named(asked))[setting], covariance.diagonal())
        np.testing.assert_allclose(ours.covariance(named(asked), np.eye(2)[setting]), covariance)
        assert ours.log_evidence[setting] == pytest.approx(theirs.log_marginal_likelihood_value_)
        assert ours.leave_one_out()[0][setting, 0] == pytest.approx(left_out)


def test_the_laplace_fit_is_a_logistic_regression():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 3))
    outcomes = features @ [1, -2, 0] > random.logistic(size=200)
    prior = laplace.Normal(np.zeros(3), np.full(3, 0.5))
    found = laplace.fit_laplace(
        lambda x: (features @ x, features), laplace.Bernoulli(outcomes), prior
    )
    theirs = LogisticRegression(C=0.25, fit_intercept=False, tol=1e-10).fit(features, outcomes)
    np.testing.assert_allclose(found.x, theirs.coef_[0], atol=1e-4)


@pytest.mark.parametrize("level", [0.01, 0.8, 0.999])
def test_a_mixtures_interval_has_its_probability(level):
    centres, scales = np.array([[0.3], [-1], [2]]), np.array([[1], [2], [0.1]])
    weights = Average.by_evidence(np.log([5, 3, 2])).weights
    ends = intervals.of_mixture(weights, centres, scales, level)
    below = [0.5, 0.3, 0.2] @ stats.t.cdf(ends.T, 4, centres, scales)
    np.testing.assert_allclose(below, [(1 - level) / 2, (1 + level) / 2], atol=1e-6)


def test_equal_outcomes_share_the_best_places():
    found = probability_of_being_best(np.zeros(5), np.ones(5), 0.5, best=2)
    assert found == pytest.approx([0.4] * 5, abs=0.015)


def test_small_solves_use_one_thread():
    with threadpoolctl.threadpool_limits(2), one_thread():
        pools = threadpoolctl.threadpool_info()
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}


def test_a_new_variable_is_a_column_and_an_argument_of_the_law(ladder, true_loss):
    def law(params, tokens, E, A, B, gain, *, experts):
        return E + A / (params * experts**gain) ** 0.34 + B / tokens**0.33

    experts = np.resize([1, 4, 16], len(ladder))
    table = ladder.assign(
        experts=experts, loss=true_loss(ladder.params * experts**0.3, ladder.tokens)
    )
    ranges = {"E": (0, 3), "A": (10, 1e4), "B": (10, 1e4), "gain": (0, 1)}
    found = fitting.fit(table, law=fitting.Law(law, **ranges), resamples=0)
    predicted = found.predict(1e9, 2e10, variables={"experts": 64}).loss
    assert predicted == pytest.approx(true_loss(1e9 * 64**0.3, 2e10), rel=1e-4)
    with pytest.raises(InputError, match="experts"):
        found.predict(1e9, 2e10)
