"""The paper's study in miniature, on small files in the OmniLearned layout: every stage trains."""

import json
import re

import h5py
import numpy as np
import pandas as pd
import pytest

import particlevit_jax
from particlevit_jax.jets import sample
from particlevit_jax.jets.download import PRETRAINING_SETS
from scaling_study import forecasts

pytestmark = pytest.mark.xdist_group("chain")
STUDY = ["study", "--config", "jets_paper:rehearsal", "--workdir", "my study", "--workers", 1]
STUDY += ["--config.study.resamples=50", "--config.study.forecaster_steps=40"]


def write_corpus(root):
    jets, first = particlevit_jax.read_jets(sample.folder() / "val.npz"), 0
    jets = jets.take(np.random.default_rng(0).permutation(len(jets)))
    for name in (*PRETRAINING_SETS, "top", "qg"):
        for split, count in (("train", 700), ("val", 100), ("test", 600)):
            part, first = jets.take(np.arange(first, first + count)), first + count
            labels = {"top": part.labels == 0, "qg": part.labels == 4}.get(name, 35 * part.labels)
            (folder := root / name / split).mkdir(parents=True)
            with h5py.File(folder / f"{name}.h5", "w") as file:
                file["data"] = part.padded(15)[..., : {"top": 4, "qg": 5}.get(name, 9)]
                file["pid"] = labels.astype(int)


@pytest.fixture(scope="module")
def finished(foretrain, tmp_path_factory):
    home = tmp_path_factory.mktemp("chain")
    write_corpus(home / "omnilearned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(
            "particlevit_jax.evaluation.report.write_report", lambda *_: None
        )  # Ten pages, unread.
        assert "not finished" in foretrain(*STUDY, "--run", 12).err  # The ladder needs the rate.
        result = foretrain(*STUDY)
        assert result.status == 0, result.err
    return home / "my study"


def read(path):
    return json.loads(path.read_text())


def test_the_ladder_takes_its_rates_from_the_tuned_rule(finished):
    rule, runs = (
        read(finished / "prediction.json")["tuning"]["rule"],
        pd.read_csv(finished / "runs.csv"),
    )
    expected = rule["rate"] * (runs.width / rule["width"]) ** rule["width_power"]
    expected *= (runs.tokens / rule["jets"]) ** rule["jets_power"]
    np.testing.assert_allclose(runs.learning_rate, expected, rtol=0.02)
    assert len(runs) == 6 + len(read(finished / "decisions" / "round_1.json")["runs"])


def test_the_seal_holds_the_physics_that_plan_gives_from_the_table(finished, foretrain):
    (sealed,), (judged,) = (
        read(finished / f"{n}.json")["targets"] for n in ("prediction", "result")
    )
    assert {"top_loss", "top_auc", "qg_loss", "qg_auc", "qg_r50"} <= sealed["tagging"].keys()
    tagger = read(finished / "taggers" / f"qg_{sealed['run']}" / "metrics.json")
    assert judged["tagging"]["qg_r50"].items() >= sealed["tagging"]["qg_r50"].items()
    assert judged["tagging"]["qg_r50"]["observed"] == tagger["r50"]

    sizes = ["--params", sealed["params"], "--tokens", sealed["tokens"], "--metric", "qg_r50"]
    sizes += ["--resamples", 0]
    (again,) = json.loads(foretrain("predict", finished / "runs.csv", *sizes, "--json").out)[
        "predictions"
    ]
    assert again["metric"] == pytest.approx(sealed["tagging"]["qg_r50"]["predicted"], rel=1e-4)


def test_the_target_is_watched_against_the_seal(finished, foretrain):
    (target,) = read(finished / "result.json")["targets"]
    run, look = finished / "runs" / target["run"], target["watch"]
    assert look["low"] < look["forecast"] < look["high"]
    assert look["low"] < read(run / "summary.json")["val_loss"] < look["high"]
    assert look["step"] == pytest.approx(read(run / "summary.json")["steps"] / 5, rel=0.1)
    assert look["verdict"] in (run / "watch.html").read_text()
    assert "on track?" in (finished / "report.html").read_text()
    told = foretrain("watch", run, "--prediction", finished, "--once", "--json")
    (row,) = json.loads(told.out)["runs"]
    assert row["predicted"] == pytest.approx(target["predicted"])


def test_the_target_is_forecast_at_a_fifth_from_its_own_folder(finished, foretrain):
    (target,) = read(finished / "result.json")["targets"]
    run = finished / "runs" / target["run"]
    record, steps = read(run / forecasts.FORECAST), read(run / "summary.json")["steps"]
    assert record["step"] == record["written_at_step"] == pytest.approx(steps / 5, rel=0.1)
    assert len(target["forecasts"]) == 7
    assert read(finished / "result.json")["forecast_errors"].keys() == {"last", "shipped", "ladder"}

    for method, model in (("shipped", "neuneu-small"), ("ladder", finished / "forecaster")):
        told = foretrain("forecast", run, "--until", record["step"], "--model", model, "--json")
        medians = {row["task"]: row["q50"] for row in json.loads(told.out)["forecasts"]}
        assert medians == pytest.approx(
            {t: s[method]["median"] for t, s in record["series"].items()}
        )


def test_a_runs_loss_vector_averages_to_its_validation_loss(finished):
    (run,) = finished.glob("runs/target_*")
    summary = read(run / "summary.json")
    losses = np.load(run / f"step{summary['steps']}" / "jet_losses.npy")
    assert losses.shape == (256,) and losses.mean() == pytest.approx(summary["val_loss"], rel=1e-5)


def test_the_report_shows_every_stage_and_its_cost(finished):
    page, cost = (finished / "report.html").read_text(), read(finished / "prediction.json")["cost"]
    assert len(re.findall("<img", page)) == len(list(finished.glob("figures/*.svg"))) == 6
    assert "Target taggers" in page and "not a public benchmark" in page
    stored = sum(
        path.stat().st_size for path in finished.glob("runs/tuning_*/**/*") if path.is_file()
    )
    assert cost["tuning"]["bytes"] == stored and 0 < cost["tuning"]["hours"] < 1
