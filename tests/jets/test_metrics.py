import numpy as np
import pytest
from sklearn import metrics as oracle

from foretrain.io import InputError
from particlevit_jax import metrics


@pytest.mark.parametrize("decimals", [1, 2, 8])
@pytest.mark.parametrize("seed", range(4))
def test_agreement_with_scikit_learn_with_and_without_ties(seed, decimals):
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=2000)
    scores = np.round(random.normal(0.4 + 0.2 * labels, 0.2), decimals)
    found = metrics.tagging(labels, scores)
    background, signal, _ = oracle.roc_curve(labels, scores, drop_intermediate=False)
    assert found.accuracy == oracle.accuracy_score(labels, scores > 0.5)
    assert found.auc == pytest.approx(oracle.roc_auc_score(labels, scores), abs=1e-12)
    assert found.r50 == pytest.approx(1 / background[np.argmax(signal > 0.5)])
    assert found.r30 == pytest.approx(1 / background[np.argmax(signal > 0.3)])
    np.testing.assert_allclose(metrics.roc(labels, scores), (background, signal))


def test_many_classes_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.ones(4), 500)
    labels = (probabilities.cumsum(axis=1) < random.random((500, 1))).sum(axis=1)
    expected = oracle.roc_auc_score(labels, probabilities, multi_class="ovo")
    assert metrics.one_versus_one_auc(labels, probabilities) == pytest.approx(expected)


def test_the_counting_error_is_the_scatter_of_the_background():
    random, labels = np.random.default_rng(0), np.repeat([1, 0], [500, 4000])
    signal = random.normal(2, 1, 500)
    draws = [
        metrics.tagging(labels, np.append(signal, random.normal(size=4000))) for _ in range(300)
    ]
    assert np.mean([d.r50_error for d in draws]) == pytest.approx(
        np.std([d.r50 for d in draws]), rel=0.15
    )


def test_a_lower_limit_when_no_background_survives():
    found = metrics.tagging(np.repeat([0, 1], 230), np.arange(460))
    assert found.r30_is_limit and found.r30_error is None
    assert found.r30 == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("labels", "scores", "message"),
    [([1, 1], [0, 1], "both 0"), ([0, 1], [0.5], "shape"), ([0, 1], [0, np.nan], "jet 1 is NaN")],
)
def test_bad_input(labels, scores, message):
    with pytest.raises(InputError, match=message):
        metrics.tagging(labels, scores)


def test_lorentznets_published_figures(reference_data):
    table = np.load(reference_data / "jets" / "qg_lorentznet_scores.npy")
    found = metrics.tagging(table[:, 0], table[:, 2])
    expected = (0.84424, 0.916135, 43.159258, 112.866817)
    assert (found.accuracy, found.auc, found.r50, found.r30) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("efficiency", [0.1, 0.7, 0.995])
def test_weighted_figures_agree_with_scikit_learn_at_any_working_point(efficiency):
    random = np.random.default_rng(1)
    labels, weights = random.integers(2, size=3000), 1e-9 * random.lognormal(0, 1, 3000)
    scores = np.round(random.normal(0.4 + 0.1 * labels, 0.2), 3)
    found, weighted = metrics.tagging(labels, scores, weights=weights), {"sample_weight": weights}
    assert found.auc == pytest.approx(oracle.roc_auc_score(labels, scores, **weighted))
    assert found.accuracy == pytest.approx(oracle.accuracy_score(labels, scores > 0.5, **weighted))
    passed, signal, cuts = oracle.roc_curve(labels, scores, drop_intermediate=False, **weighted)
    point = metrics.rejection(labels, scores, efficiency, weights)
    first = np.argmax(signal > efficiency)
    assert (point.value, point.threshold) == pytest.approx((1 / passed[first], cuts[first]))


def test_the_weighted_error_is_the_scatter_of_the_background_with_negative_weights_too():
    random, labels = np.random.default_rng(0), np.repeat([1, 0], [200, 3000])
    signal, draws = random.normal(1.5, 1, 200), []
    for _ in range(300):
        weights = np.append(np.ones(200), random.choice([3, 1, -1], 3000, p=[0.2, 0.7, 0.1]))
        scores = np.append(signal, random.normal(size=3000))
        draws.append(metrics.rejection(labels, scores, 0.7, weights))
    scatter = np.std([draw.value for draw in draws])
    assert np.mean([draw.error for draw in draws]) == pytest.approx(scatter, rel=0.12)


def test_each_class_is_ranked_against_the_background_alone():
    random = np.random.default_rng(0)
    p = random.dirichlet(np.ones(3), 900)
    labels = (p.cumsum(axis=1) < random.random((900, 1))).sum(axis=1)
    found = metrics.class_rejections(labels, p, 0.6, background=1)
    pair = labels != 0
    passed, signal, _ = oracle.roc_curve(
        labels[pair] == 2, p[pair, 2] / (p[pair, 2] + p[pair, 1]), drop_intermediate=False
    )
    assert list(found) == [0, 2]
    assert found[2].value == pytest.approx(1 / passed[np.argmax(signal > 0.6)])
    with pytest.raises(InputError, match="between 0 and 1"):
        metrics.class_rejections(labels, p, 60)
