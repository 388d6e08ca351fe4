import json

import h5py
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import particlevit_jax
from particlevit_jax import Jets, checkpoints
from particlevit_jax.evaluation import published
from particlevit_jax.jets.feed.splits import Splits

pytestmark = pytest.mark.xdist_group("fine-tuning")


@pytest.fixture(scope="module")
def data(random_jets, write_h5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jets")
    for seed, split in enumerate(("train", "val", "test")):
        write_h5(folder / f"{split}.h5", random_jets(300, seed=seed))
    return folder


@pytest.fixture(scope="module")
def finetune(foretrain, released):
    def run(data, workdir, *options):
        short = ["--config.steps=16", "--config.evaluation.every=8", "--json"]
        result = foretrain(
            "finetune", released, "--data", data, "--workdir", workdir, *short, *options
        )
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def stop_drawing(monkeypatch):
    """Later reports are still built and written, but Matplotlib does not render their plots."""
    return lambda: monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_figures_are_of_the_test_jets_which_choose_nothing(
    finetune, data, foretrain, tmp_path, stop_drawing
):
    results = finetune(data, tmp_path / "a", "--seeds", 2)
    assert (
        foretrain("score", tmp_path / "a", data / "test.h5", "--out", tmp_path / "s.npz").status
        == 0
    )
    scores = np.load(tmp_path / "s.npz")["probabilities"]
    labels = particlevit_jax.read_jets(data / "test.h5").labels
    aucs = [seed["auc"] for seed in results["seeds"]]
    assert scores.shape == (300, 2) and aucs[0] == pytest.approx(
        roc_auc_score(labels, scores[:, 1]), abs=1e-3
    )
    assert (results["auc"], results["spread"]["auc"]) == pytest.approx(
        (np.mean(aucs), np.std(aucs, ddof=1))
    )
    assert "OmniLearned-m" not in (tmp_path / "a" / "report.html").read_text()
    stop_drawing()
    assert finetune(data, tmp_path / "a", "--seeds", 2) == results

    with h5py.File(data / "test.h5", "r+") as file:
        file["pid"][:] = 1 - labels
    assert finetune(data, tmp_path / "b")["auc"] == pytest.approx(1 - aucs[0])


def test_the_backbone_is_kept_or_for_the_control_is_not(
    finetune, data, random_weights, tmp_path, stop_drawing
):
    def moved(workdir):
        name = "blocks.0.up.kernel"
        return np.abs(
            checkpoints.ParticleViTWeights().read(workdir).params[name]
            - random_weights.params[name]
        ).max()

    results = finetune(data / "train.h5", tmp_path / "tuned")
    assert sum(results["jets"].values()) == 300 and results["jets"]["test"] == 30
    stop_drawing()
    assert finetune(data / "train.h5", tmp_path / "scratch", "--from-scratch")["backbone"] is None
    assert 0 < moved(tmp_path / "tuned") < 0.05 < moved(tmp_path / "scratch")


def test_jets_of_one_class_are_refused(foretrain, released, random_jets, write_h5, tmp_path):
    path = write_h5(tmp_path / "a.h5", random_jets(50, label=1))
    result = foretrain("finetune", released, "--data", path, "--workdir", tmp_path / "run")
    assert result.status == 2 and "two classes" in result.err


@pytest.mark.parametrize(
    ("longest", "tested", "expected"),
    [(120, 404_000, "top"), (10, 404_000, None), (120, 300_000, None)],
)
def test_only_the_whole_benchmark_meets_the_published_table(longest, tested, expected):
    survey = Jets(np.ones((longest, 9)), np.array([longest]), np.zeros(1))
    labels = (np.arange(tested) < 202_086).astype(int)
    assert published.benchmark_of(Splits({}, {}, survey), labels) == expected


@pytest.mark.parametrize("name", ["jets-small", "jets-base"])
def test_a_shipped_backbone_tags_jets_and_says_what_it_saw(name):
    jets = particlevit_jax.read_jets(particlevit_jax.jets.sample.folder() / "test.npz")
    jets, tagger = jets.take(np.arange(0, len(jets), 40)), particlevit_jax.load(name)
    assert np.mean(tagger(jets).argmax(axis=1) == jets.labels) > 0.45  # Of six classes.
    assert "foretrain jets simulate" in checkpoints.ParticleViTWeights().read(name).card
