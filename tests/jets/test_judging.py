"""Folds, stored scores, other samples, and inputs that a tagger did not train on."""

import json

import awkward
import numpy as np
import pytest
import uproot
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import particlevit_jax
from particlevit_jax import metrics

pytestmark = pytest.mark.xdist_group("judging")

DESCRIPTION = """files = "a.parquet"
unit = "MeV"
length_unit = "cm"
event = "event_number"
keep = ["jet_pt", "c_pt[1]"]
[particles]
pt = "c_pt"
eta = "c_eta"
phi = "c_phi"
energy = "c_e"
d0 = "c_d0 / 10"
d0_error = "c_err / 10"
dz = 0
dz_error = 0
[classes]
QCD = "truth == 0"
quark = "truth == 1"
"""


@pytest.fixture(scope="module")
def folded(branches, released, foretrain, tmp_path_factory):
    home = tmp_path_factory.mktemp("folded")
    awkward.to_parquet(awkward.Array(branches), home / "a.parquet")
    (home / "jets.toml").write_text(DESCRIPTION)
    command = ["finetune", released, "--data", home / "jets.toml", "--workdir", home / "run"]
    result = foretrain(*command, "--config.steps=4", "--folds", 2, "--compare", "jet_pt", "--json")
    assert result.status == 0, result.err
    return home, json.loads(result.out), command


def changed(home, old, new):
    (home / "other.toml").write_text(DESCRIPTION.replace(old, new))
    return home / "other.toml"


def test_each_jet_is_scored_by_the_fold_that_did_not_train_on_it(folded, foretrain):
    home, results, command = folded
    assert (
        foretrain("score", home / "run", home / "jets.toml", "--out", home / "s.root").status == 0
    )
    scores = uproot.open(home / "s.root")["scores"].arrays(library="np")
    jets = particlevit_jax.read_jets(home / "jets.toml")
    for fold in (0, 1):
        own = scores["event"] % 2 == fold
        tagger = particlevit_jax.load(home / "run" / "folds" / str(fold))
        np.testing.assert_allclose(
            scores["probabilities"][own], tagger.probabilities(jets)[own], atol=1e-5
        )
    np.testing.assert_array_equal(scores["c_pt_1"], jets.kept["c_pt[1]"])
    classed = jets.labels >= 0
    assert results["jets"]["test"] == classed.sum()
    ours, stored = (
        roc_auc_score(jets.labels[classed], x[classed])
        for x in (scores["probabilities"][:, 1], scores["jet_pt"])
    )
    assert (results["auc"], results["stored_scores"][0]["auc"]) == pytest.approx(
        (ours, stored), abs=1e-4
    )
    assert "quark, by jet_pt" in (home / "run" / "report.html").read_text()
    assert "started with --folds 2" in foretrain(*command).err


def test_evaluate_matches_classes_by_name_and_trains_nothing(folded, foretrain):
    home, results, _ = folded
    classes = 'QCD = "truth == 0"\nquark = "truth == 1"'
    other = changed(home, classes, 'Quark = "truth == 1"\ntau = "truth == 2"\nqcd = "truth == 0"')
    command = ["jets", "evaluate", home / "run", other, "--workdir"]
    found = json.loads(foretrain(*command, home / "judged", "--json").out)
    assert (found["auc"], found["r50"]) == pytest.approx((results["auc"], results["r50"]), abs=1e-4)
    assert "none of its classes" in found["notes"][0]
    assert "already holds" in foretrain(*command, home / "run").err
    command[2] = home / "run" / "folds" / "0"
    assert "trained on some of these jets" in foretrain(*command, home / "judged").err


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("", "", ""),
        ('length_unit = "cm"', "", "d0_error is typically 0.002, against 0.02"),
        ('d0 = "c_d0 / 10"', "d0 = 0", "with the particles' d0, which these jets lack"),
        ("dz = 0", 'dz = "c_d0"', "without the particles' dz"),
    ],
)
def test_inputs_unlike_the_training_s_are_named(folded, foretrain, old, new, warning):
    home = folded[0]
    said = foretrain("score", home / "run", changed(home, old, new), "--out", home / "s.npz").err
    assert warning in " ".join(said.split()) and ("Warning" in said) == bool(warning)


def test_test_jets_without_a_class_are_refused_before_training(folded, foretrain, tmp_path):
    home, _, command = folded
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.parquet").symlink_to(home / "a.parquet")
    text = DESCRIPTION.replace("a.parquet", "*.parquet").replace('length_unit = "cm"', "")
    (tmp_path / "a.toml").write_text(text.replace("== 1", "== 1 and not file('test.parquet')"))
    backbone = home / "run" / "folds" / "0"
    result = foretrain(
        command[0], backbone, "--data", tmp_path / "a.toml", "--workdir", tmp_path / "run"
    )
    assert "lack the class quark" in result.err and not (tmp_path / "run" / "run.json").exists()


def test_weights_that_cancel_give_a_weaker_limit_than_no_jet_at_all():
    passes = np.arange(1000) < 100
    weights = np.where(passes & (np.arange(1000) % 2 == 0), -1.0, 1.0)
    cancelled, none = (
        metrics.passing(passes, weights),
        metrics.passing(~np.ones(1000, bool), weights),
    )
    assert cancelled.is_limit and cancelled.share > 1.28 * 10 / 900 > 4 * none.share
    assert metrics.passing(passes, weights + 1e-9).is_limit


@pytest.mark.parametrize("passed", [1, 3, 50])
def test_a_share_s_interval_is_clopper_and_pearson_s(passed):
    share, error, _ = metrics.passing(np.arange(200) < passed, np.ones(200))
    exact = binomtest(passed, 200).proportion_ci(0.6826)
    assert metrics.interval(share, error) == pytest.approx(tuple(exact), rel=1e-3)
