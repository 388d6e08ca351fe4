"""The committed records of the reference study, and its released targets."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import fitting
import particlevit_jax
from particlevit_jax.jets import sample

DOCS = Path(__file__).parents[2] / "docs"
NAMES = [f"jets-reference-{size}" for size in ("s", "m", "b", "l", "xl")]


def read(name):
    return json.loads((DOCS / "study" / name).read_text())


def digest(name):
    return hashlib.sha256((DOCS / "study" / name).read_bytes()).hexdigest()


def test_the_seal_is_unbroken_and_reaches_100_times_two_decades_of_runs():
    prediction, result = read("prediction.json"), read("result.json")
    assert prediction["table_sha256"] == digest("runs.csv")
    assert result["prediction_sha256"] == digest("prediction.json")
    flops = pd.read_csv(DOCS / "study" / "runs.csv").flops
    assert result["targets"][-1]["flops"] >= 100 * flops.max() >= 100 * 100 * flops.min()


def test_the_table_alone_gives_the_sealed_prediction():
    sealed = pd.DataFrame(read("prediction.json")["targets"])
    fit = fitting.fit(DOCS / "study" / "runs.csv", law="chinchilla", resamples=0)
    again = fit.predict(sealed.params, sealed.tokens, sealed.flops)
    np.testing.assert_allclose(again.loss, sealed.predicted, rtol=1e-4)


@pytest.fixture(scope="module")
def by_the_prior():
    targets = pd.DataFrame(read("result.json")["targets"])
    fit = fitting.fit(DOCS / "study" / "runs.csv", resamples=0)
    return fit.predict(targets.params, targets.tokens, targets.flops), targets.observed


def test_the_priors_intervals_hold_the_targets_too(by_the_prior):
    found, observed = by_the_prior
    assert np.all((found.low < observed) & (observed < found.high))
    assert found.predictor == "general prior"


@pytest.mark.xfail(strict=True, reason="Real fields fall further than our simulated jets: -7%.")
def test_the_prior_predicts_the_targets_closely_and_narrowly(by_the_prior):
    found, observed = by_the_prior
    np.testing.assert_allclose(found.loss, observed, rtol=0.02)
    assert np.all(found.high / found.low < 1.1)


def test_the_manual_quotes_the_result():
    page = (DOCS / "evidence.md").read_text().replace("\N{MINUS SIGN}", "-")
    for name, target in zip(NAMES, read("result.json")["targets"], strict=True):
        (row,) = (line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        quoted = "{predicted:.4f} | {low:.3f} to {high:.3f} | {observed:.4f} | {error:+.1%}"
        assert quoted.format(**target) in row


@pytest.mark.parametrize("place", [0, -1])
def test_a_released_target_has_its_loss_on_other_jets(place):
    target, tagger = read("result.json")["targets"][place], particlevit_jax.load(NAMES[place])
    jets = particlevit_jax.read_jets(sample.folder() / "val.npz").take(np.arange(0, 21_000, 5))
    loss = log_loss(jets.labels, tagger.probabilities(jets))
    assert loss == pytest.approx(target["observed"], abs=0.04)  # Three standard errors.


def test_every_target_is_released_by_name():
    for name, target in zip(NAMES, read("result.json")["targets"], strict=True):
        assert particlevit_jax.load(name).architecture.parameter_count == target["params"]
