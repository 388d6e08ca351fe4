import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from foretrain import training
from launch.config_files import load_config
from scaling_study import list_runs

pytestmark = pytest.mark.xdist_group("study")


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def study(foretrain, small_study):
    return lambda workdir, *options: foretrain(
        "study", *small_study, "--workdir", workdir, "--workers", 1, *options
    )


@pytest.fixture(scope="module")
def sealed(study, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sealed")
    result = study(workdir, "--until", "prediction")
    assert result.status == 0 and "predicted" in result.out and "observed" not in result.out
    return workdir


@pytest.fixture
def copy(sealed, tmp_path):
    return shutil.copytree(sealed, tmp_path / "copy")


def test_the_prediction_is_sealed_before_any_target_trains(sealed, foretrain):
    assert not list(sealed.glob("runs/target*")) and not (sealed / "result.json").exists()
    assert "we predict" in (sealed / "report.html").read_text()
    runs = pd.read_csv(sealed / "runs.csv")
    assert len(runs) == runs.seed.nunique() == 6
    np.testing.assert_allclose(runs.flops, runs.budget, rtol=0.15)

    (target,) = json.loads((sealed / "prediction.json").read_text())["targets"]
    sizes = ["--params", target["params"], "--tokens", target["tokens"]]
    again = json.loads(
        foretrain("predict", sealed / "runs.csv", *sizes, "--resamples", 0, "--json").out
    )
    assert again["predictions"][0]["loss"] == pytest.approx(target["predicted"])


def test_going_on_trains_only_the_targets_and_keeps_the_seal(study, copy):
    before = {p: p.read_bytes() for p in [copy / "prediction.json", *copy.glob("runs/*/*.json*")]}
    result = study(copy)
    (target,) = json.loads((copy / "result.json").read_text())["targets"]
    assert target["flops_ratio"] > 15 and target["low"] < target["predicted"] < target["high"]
    assert f"{target['observed']:.4f}" in result.out.splitlines()[-1]
    assert all(path.read_bytes() == content for path, content in before.items())
    page = (copy / "report.html").read_text()
    assert f"{target['observed']:.4f}" in page and not re.search(r'(src|href)="(?!data:|#)', page)

    (copy / "prediction.json").unlink()
    result = study(copy)
    assert result.status == 2 and "would be no prediction" in result.err


def test_a_run_that_diverges_is_recorded_and_left_out(study, copy, monkeypatch):
    def diverge(*_, **__):
        raise training.DivergedError(7)

    (copy / "prediction.json").unlink()
    shutil.rmtree(victim := min((copy / "runs").iterdir()))
    monkeypatch.setattr(training, "train", diverge)
    assert study(copy, "--until", "prediction").status == 0
    prediction = json.loads((copy / "prediction.json").read_text())
    assert prediction["diverged"] == [victim.name] and prediction["fit"]["runs"] == 5
    assert pd.read_csv(copy / "runs.csv").diverged_at.dropna().tolist() == [7]


def test_workers_give_the_same_ladder(study, sealed, tmp_path):
    assert study(tmp_path, "--until", "prediction", "--workers", 2).status == 0
    np.testing.assert_allclose(
        *(pd.read_csv(f / "runs.csv").loss for f in (tmp_path, sealed)), rtol=1e-4
    )


def test_a_target_cannot_train_before_the_seal(study, tmp_path):
    result = study(tmp_path, "--run", 6)
    assert result.status == 2 and "no sealed prediction" in result.err


def test_a_changed_study_is_refused(study, sealed):
    result = study(sealed, "--config.seed=9")
    assert result.status == 2 and "seed was 0" in result.err


def test_the_demo_reaches_25_times_a_ladder_of_one_and_a_half_decades():
    flops = pd.DataFrame(list_runs(load_config("demo"))["runs"]).groupby("stage").flops
    assert flops.min()["targets"] >= 25 * flops.max()["ladder"]
    assert flops.max()["ladder"] >= 10**1.5 * flops.min()["ladder"]
    assert flops.sum()["ladder"] < flops.sum()["targets"] / 5


def test_the_demo_goes_on_with_a_folder_of_the_earlier_demo(sealed, small_study, foretrain):
    result = foretrain("demo", "--workdir", sealed, "--until=prediction", *small_study[2:])
    assert result.status == 0, result.err


def test_cooldowns_branch_from_one_run_of_each_size(study, logged, tmp_path):
    options = ["--config.study.branches=true", "--config.optimiser.cooldown=0.3"]
    assert study(tmp_path, "--until", "prediction", *options).status == 0
    runs, cost = pd.read_csv(tmp_path / "runs.csv"), read(tmp_path / "prediction.json")["cost"]
    assert "too narrow" in (tmp_path / "report.html").read_text()
    assert len(runs) == 6 and runs.seed.nunique() == cost["ladder"]["runs"] == 2
    assert sum(stage["flops"] for stage in cost.values()) < 0.75 * runs.flops.sum()

    _, branch, trunk = (
        tmp_path / "runs" / n for n in runs.sort_values(["params", "flops"]).run[:3]
    )
    first = logged(branch, "step")[0]
    assert first > 1 and logged(branch)[0] == logged(trunk)[first - 1]
    assert logged(branch, "learning_rate")[-1] < logged(trunk, "learning_rate")[first] / 2


def test_a_plan_becomes_a_config_that_trains(foretrain, sealed, tmp_path):
    out = tmp_path / "planned.py"
    command = ["plan", sealed / "runs.csv", "--flops", "2e8", "--max-tokens", 3000, "--json"]
    command += ["--pin", "alpha=0.5", "--pin", "beta=0.4", "--resamples", 0, "--write-config", out]
    plan, config = json.loads(foretrain(*command).out), load_config(out)
    assert config.optimiser.name == "adamw" and config.data.validation_jets == 512  # The study's.
    trained = foretrain("train", "--config", out, "--workdir", tmp_path / "run", "--json")
    summary = json.loads(trained.out)
    assert summary["params"] == pytest.approx(plan["params"], rel=0.45)
    assert 0.6 * plan["tokens"] < summary["examples"] <= plan["tokens"] + config.batch_size / 2

    again = foretrain(*command)
    assert again.status == 2 and "a new file" in again.err
