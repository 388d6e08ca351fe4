"""From a description to a tagger and its outputs: weights, features and kept columns."""

import json

import awkward
import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import uproot
from scipy.special import softmax
from scipy.stats import ks_2samp
from sklearn.metrics import log_loss, roc_auc_score, roc_curve

import particlevit_jax
from foretrain.io import InputError
from foretrain.io.weights import Weights
from foretrain.training.task import network
from particlevit_jax import Jets, ParticleViTFamily, finetuning, task, weighting
from particlevit_jax.evaluation import judging
from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.kinematics import pt_and_mass

pytestmark = pytest.mark.xdist_group("own tagger")

DESCRIPTION = """files = "*.parquet"
unit = "MeV"
select = "jet_pt > 100e3"
weight = "w * 1e-7"
keep = ["event_number", "jet_pt"]
particles = { pt = "c_pt", eta = "c_eta", phi = "c_phi", energy = "c_e" }
features = { hint = "1e4 * (truth + c_d0)", q = "c_q" }
classes = { "<b>$quark" = "truth == 1", QCD = "truth == 0" }
"""


@pytest.fixture(scope="module")
def data(branches, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for split in ("train", "val", "test"):
        awkward.to_parquet(awkward.Array(branches), folder / f"{split}.parquet")
    (folder / "jets.toml").write_text(DESCRIPTION)
    (folder / "test.toml").write_text(DESCRIPTION.replace("*.parquet", "test.parquet"))
    return folder


@pytest.fixture(scope="module")
def tuned(data, released, foretrain):
    command = ["finetune", released, "--data", data / "jets.toml", "--workdir", data / "run"]
    result = foretrain(*command, "--config.steps=6", "--working-points", "0.7,90%", "--json")
    assert result.status == 0 and "in no class" in result.err, result.err
    return data / "run", json.loads(result.out), command


def config_for(data, checkpoint):
    config = finetuning.default_config()
    stored = ParticleViTFamily().read(checkpoint).config["model"]
    config.model.update({key: stored[key] for key in ("width", "depth", "heads", "classes")})
    config.data.update(path=str(data), flips=False)
    config.init_from = str(checkpoint)
    return config


def test_the_figures_are_weighted_and_named(tuned, data):
    run, results, _ = tuned
    jets = particlevit_jax.read_jets(data / "test.toml")
    jets, tagger = jets.take(np.flatnonzero(jets.labels >= 0)), particlevit_jax.load(run)
    assert tagger.class_names == results["class_names"] == ["<b>$quark", "QCD"]
    assert results["background"] == "QCD" and results["features"] == ["hint", "q"]
    truth, scores = jets.labels == 0, tagger.probabilities(jets)[:, 0]
    weighted = {"sample_weight": jets.weights}
    assert results["auc"] == pytest.approx(roc_auc_score(truth, scores, **weighted), abs=1e-4)
    (seed,), loss = results["seeds"], log_loss(truth, scores, **weighted)
    assert (results["loss"], seed["val_loss"]) == pytest.approx((loss, loss), abs=1e-4)
    passed, signal, cuts = roc_curve(truth, scores, drop_intermediate=False, **weighted)
    point, first = seed["signals"]["<b>$quark"]["rejections"][1], np.argmax(signal > 0.9)
    assert (point["value"], point["threshold"]) == pytest.approx((1 / passed[first], cuts[first]))

    profile = results["profiles"]["jet_pt"]
    lowest = ~truth & (jets.kept["jet_pt"] < profile["edges"][1])
    share = np.average(scores[lowest] >= cuts[first], weights=jets.weights[lowest])
    assert profile["cuts"][1]["background_passing"][0]["share"] == pytest.approx(share)
    page = (run / "report.html").read_text()
    assert "Rejection against jet_pt" in page and "sculpts" in page and "R90" in page
    assert "<b>$quark" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--against", "jet_eta"), "no variable jet_eta"),
        (("--reweight", "jet_p"), "Did you mean jet_pt"),
        (("--working-points", "80"), "between 0 and 1"),
        (("--background", "gluon"), "1 (QCD)"),
    ],
)
def test_a_bad_question_is_refused_before_training(tuned, foretrain, tmp_path, options, message):
    result = foretrain(*tuned[2][:-1], tmp_path, *options)
    assert result.status == 2 and message in result.err and not list(tmp_path.iterdir())


def test_new_features_change_nothing_at_first_and_old_ones_stay(tuned, data, released):
    jets = particlevit_jax.read_jets(data / "test.toml")
    text = DESCRIPTION.replace("{ hint =", '{ e = "c_e", hint =')
    (data / "more.toml").write_text(text)
    for checkpoint, source in ((released, "jets.toml"), (tuned[0], "more.toml")):
        start = particlevit_jax.build_task(config_for(data / source, checkpoint))
        tagger = particlevit_jax.Tagger(Weights("", start.description, start.initial_params))
        assert network(start.model, start.architecture).size == start.architecture.parameter_count
        found = tagger(particlevit_jax.read_jets(data / source))[: len(jets)]
        np.testing.assert_allclose(found, particlevit_jax.load(checkpoint)(jets), atol=1e-5)
    assert np.abs(start.initial_params["embedding.features"]).any(axis=1).tolist() == [0, 1, 1]


def test_a_batchs_loss_is_the_weighted_cross_entropy(data, released):
    config, jets = (
        config_for(data / "jets.toml", released),
        particlevit_jax.read_jets(data / "test.toml"),
    )
    jets = jets.take(np.flatnonzero(jets.labels >= 0))
    config.batch_size = len(jets)
    start = particlevit_jax.build_task(config)
    model = network(start.model, start.architecture).bind(start.initial_params)
    sums = jax.jit(lambda b: start.loss(model, b))(start.batches(0, 0, 1))
    p = particlevit_jax.load(released).probabilities(jets)
    expected = log_loss(jets.labels, p, sample_weight=jets.weights, labels=range(5))
    assert sums["weight"] == len(jets) and sums["loss"] / len(jets) == pytest.approx(expected, 1e-4)


def spectra(size=6000):
    """Jets of one particle, whose classes differ in two kept variables and in number."""
    random = np.random.default_rng(0)
    labels = (random.random(size) < 0.3).astype(int)
    kept = {"x": random.normal(0.7 * labels, 1), "y": random.exponential(1 + labels)}
    particles = np.full((size, 9), 3, np.float32)
    return Jets(particles, np.ones(size, int), labels, random.uniform(1, 2, size), kept)


def test_reweighting_gives_the_classes_one_spectrum_and_one_total():
    jets, random = spectra(), np.random.default_rng(0)
    weights = weighting.weighting_for(Splits({"train": jets}, {}, jets), 2, ("x", "y"))(jets)
    assert np.bincount(jets.labels, weights) == pytest.approx([len(jets) / 2] * 2)
    drawn = jets.take(random.choice(len(jets), 50_000, p=weights / weights.sum()))
    for name in ("x", "y"):
        before, after = (
            ks_2samp(*(own.kept[name][own.labels == k] for k in (0, 1))).statistic
            for own in (jets, drawn)
        )
        assert before > 0.2 and after < 0.04


def test_classes_that_do_not_overlap_cannot_be_reweighted():
    jets = spectra()
    jets.kept["x"][:] = jets.labels
    with pytest.raises(InputError, match="do not overlap in x"):
        weighting.weighting_for(Splits({"train": jets}, {}, jets), 2, ("x",))


def test_the_jets_own_pt_and_mass(branches):
    px, py, pz = (branches[f"c_{name}"] / 1e3 for name in ("px", "py", "pz"))
    vectors = px, py, pz, np.sqrt(px**2 + py**2 + pz**2)
    x, y, z, energy = (np.asarray(awkward.sum(part, axis=1)) for part in vectors)
    found = pt_and_mass(particlevit_jax.from_four_vectors(*vectors))
    np.testing.assert_allclose(found["pt"], np.hypot(x, y), rtol=1e-5)
    np.testing.assert_allclose(found["mass"], np.sqrt(energy**2 - x**2 - y**2 - z**2), rtol=1e-4)


def test_only_a_cut_that_follows_the_mass_sculpts_it():
    jets, options = spectra(), judging.Options(0, (0.5,), (), "y")
    ratios = []
    for name in ("x", "y"):
        logits = np.column_stack([0 * jets.labels, jets.kept[name]])
        test = judging.ScoredJets(["a", "b"], jets.labels, jets.weights, dict(jets.kept), logits)
        (cut,) = judging.dependence(test, options, jets.kept)["sculpting"]["cuts"]
        ratios.append(cut["divergence"] / cut["divergence_by_chance"])
    assert ratios[0] < 2 and ratios[1] > 30


def test_hidden_types_are_hidden_for_whole_jets(random_jets):
    config, jets = task.default_config(), random_jets(400)
    config.batch_size, config.data.hide_types = 400, 0.25
    batch = task.task_on(ParticleViTFamily(), config, Splits({"train": jets}, {}, jets)).batches(
        0, 0, 1
    )
    rows, slots = np.nonzero(batch["particles"][..., 2])
    hidden = pd.Series(batch["particles"][rows, slots, 4] == 3)
    shares = hidden.groupby([rows, batch["segments"][rows, slots]]).mean()
    assert set(shares) == {0, 1} and 0.18 < shares.mean() < 0.32


READERS = {
    ".npz": lambda path: dict(np.load(path)),
    ".parquet": lambda path: {k: np.stack(v) for k, v in pd.read_parquet(path).items()},
    ".root": lambda path: uproot.open(path)["scores"].arrays(library="np"),
}


@pytest.mark.parametrize("suffix", READERS)
def test_outputs_have_a_row_for_each_selected_jet(
    tuned, data, branches, foretrain, tmp_path, suffix, monkeypatch
):
    monkeypatch.setattr("particlevit_jax.jets.formats.SCAN_JETS", 100)
    tagger, jets = particlevit_jax.load(tuned[0]), particlevit_jax.read_jets(data / "test.toml")
    for command, column in (("score", "probabilities"), ("embed", "embeddings")):
        out = tmp_path / f"{command}{suffix}"
        for _ in range(2):  # It may replace its own.
            assert foretrain(command, tuned[0], data / "test.toml", "--out", out).status == 0
        found = READERS[suffix](out)
        chosen = branches["jet_pt"] > 100e3
        assert found["event_number"].tolist() == branches["event_number"][chosen].tolist()
        head = tagger.model.head if command == "embed" else np.log
        np.testing.assert_allclose(
            softmax(head(found[column]), 1), tagger.probabilities(jets), atol=1e-5
        )
    np.testing.assert_allclose(found["embeddings"], tagger.embed(jets), atol=1e-5)
    assert (
        "not a file of scores" in foretrain("score", tuned[0], data / "test.toml", "--out", out).err
    )


@pytest.mark.parametrize("suffix", READERS)
def test_recorded_data_and_an_empty_selection_are_scored(released, branches, tmp_path, suffix):
    recorded = {name: values for name, values in branches.items() if name not in ("truth", "w")}
    awkward.to_parquet(awkward.Array(recorded), tmp_path / "a.parquet")
    text = DESCRIPTION.replace("*.parquet", "a.parquet").replace("truth + ", "")
    for cut in (100e3, 1e9):
        (tmp_path / "a.toml").write_text(text.replace("100e3", str(cut)))
        count = particlevit_jax.score(released, tmp_path / "a.toml", out := tmp_path / f"s{suffix}")
        found = pd.read_parquet(out) if suffix == ".parquet" else READERS[suffix](out)
        assert count == len(found["probabilities"]) == (branches["jet_pt"] > cut).sum()


def test_a_model_needs_its_features_and_exports_with_them(tuned, data, foretrain, tmp_path):
    refused = foretrain("score", tuned[0], "sample", "--out", tmp_path / "s.npz")
    assert refused.status == 2 and "features hint, q" in refused.err
    assert foretrain("export", tuned[0], "--out", tmp_path, "--format", "onnx").status == 0
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    jets = particlevit_jax.read_jets(data / "test.toml")
    (found,) = session.run(["probabilities"], {"particles": jets.padded(12)})
    swapped = jets.with_features(["q", "hint"])
    np.testing.assert_allclose(
        found, particlevit_jax.load(tmp_path).probabilities(swapped), atol=1e-5
    )
