"""What each release stored, and what it promised. The `make_*.py` scripts made the fixtures."""

import functools
import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import fitting
import neuneu_jax
import particlevit_jax
from foretrain.training.config import flatten
from launch import cli, experiments
from launch.config_files import load_config
from launch.study import Study, run_study, write_planned_config

each_release = pytest.mark.parametrize("release", ["2813548", "a88ae9d"])


@pytest.fixture
def stored(unpack):
    return unpack("2813548")


def lines_of(release, kind):
    lines = (Path(__file__).parent / release / "surface.txt").read_text().splitlines()
    return [words[1:] for words in map(str.split, lines) if words[0] == kind]


@each_release
def test_every_name_takes_its_arguments_in_their_order(release):
    for path, *arguments in lines_of(release, "python"):
        module, name = path.split(":")
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if arguments := [name for name in arguments if not name.startswith("_")]:
            now = inspect.signature(value).parameters
            assert set(arguments) <= set(now), path
            by_place = [n for n, p in now.items() if n != "self" and p.kind != p.KEYWORD_ONLY]
            kept = [name for name in arguments if name in by_place]
            assert by_place[: len(kept)] == kept, path


@each_release
def test_every_command_takes_its_flags(release):
    for path, *flags in lines_of(release, "command"):
        command = typer.main.get_command(cli.app)
        for word in filter(None, path.split(":")):
            command = command.commands[word]
        assert set(flags) <= {o for p in command.params for o in p.opts + p.secondary_opts}, path


@each_release
def test_shipped_and_copied_configs_keep_their_keys_and_agree(release, unpack):
    unpack(release)
    for name, *keys in lines_of(release, "config"):
        copied = flatten(load_config(f"configs/{name}.py").to_dict())
        assert set(keys) <= set(copied) and copied == flatten(load_config(name).to_dict()), name


@pytest.mark.parametrize("name", ["jets_tiny", "neuneu_tiny"])
def test_a_stopped_run_resumes_to_the_same_losses_and_weights(stored, logged, name):
    experiments.train(load_config(f"configs/{name}.py", stored["runs"][name]), name)
    assert json.loads(Path(name, "run.json").read_text())["resumed_from"] == 20
    np.testing.assert_allclose(logged(Path(name)), stored["losses"][name], rtol=2e-3)
    ours, theirs = (experiments.read_checkpoint(path).params for path in (name, f"{name}-weights"))
    np.testing.assert_allclose(ours["head.kernel"], theirs["head.kernel"], atol=2e-3)


def test_released_weights_give_their_fixed_outputs(stored):
    fixed = np.load("parity.npz")
    logits = particlevit_jax.load("jets_tiny-weights")(fixed["particles"])
    np.testing.assert_allclose(logits, fixed["logits"], atol=1e-5)
    inputs = (fixed[name] for name in ("probabilities", "accuracies", "gaps"))
    quantiles = neuneu_jax.load("neuneu_tiny-weights").model(*inputs)
    np.testing.assert_allclose(quantiles, fixed["quantiles"], atol=1e-5)


def test_a_sealed_study_finishes_against_its_own_seal(stored, foretrain):
    config, seal = (
        load_config("configs/jets_demo.py", stored["study"]),
        Path("study/prediction.json"),
    )
    before, study = seal.read_bytes(), Study(config, "study")
    before_the_seal = [job for stage in list(study.stages)[:-2] for job in study.jobs(stage)]
    assert len(before_the_seal) == 25 and all(job.outcome(study.workdir) for job in before_the_seal)

    (target,), (sealed,) = (
        run_study(config, "study", workers=1)["targets"],
        json.loads(before)["targets"],
    )
    assert seal.read_bytes() == before and target["predicted"] == sealed["predicted"]
    assert target["observed"] < 1.7 and target["forecasts"]
    assert target["tagging"]["qg_auc"].items() > sealed["tagging"]["qg_auc"].items()
    assert f"{sealed['predicted']:.4f}" in Path("study/report.html").read_text()

    plan = fitting.fit("study/runs.csv", resamples=0).plan(1e9)
    write_planned_config(plan, "study", "planned.py")
    assert load_config("planned.py").data.validation_jets == 512


def test_the_released_fork_still_trains_and_no_longer_loads_as_the_stock_model(stored, monkeypatch):
    short = ["--config.steps=2", "--config.model.depth=1", "--config.data.validation_jets=64"]
    monkeypatch.setattr(sys, "argv", ["another_block.py", "run", *short])
    runpy.run_path("examples/another_block.py", run_name="__main__")
    with pytest.raises(ValueError, match=r"made by 'another_block:Olmo2ViT'.*--config"):
        particlevit_jax.load("run")


def test_a_described_tagger_gives_its_stored_scores(unpack, foretrain):
    unpack("a88ae9d")
    assert foretrain("score", "tagger", "jets.toml", "--out", "again.npz").status == 0
    before, now = np.load("scores.npz"), np.load("again.npz")
    assert set(before) <= set(now) and list(now["event_number"]) == list(before["event_number"])
    np.testing.assert_allclose(now["probabilities"], before["probabilities"], atol=1e-5)


def test_a_sealed_study_of_recipes_finishes_against_its_own_seal(unpack, foretrain):
    options, seal = unpack("a88ae9d")["study"], Path("study/prediction.json")
    before = seal.read_bytes()
    command = ["study", "--config=configs/jets_demo.py", "--workdir=study", "--workers=1", "--json"]
    result = foretrain(*command, *options)
    assert result.status == 0 and seal.read_bytes() == before, result.err
    (target,), (sealed,) = json.loads(result.out)["targets"], json.loads(before)["targets"]
    assert target["observed_best"] == "fast"
    for judged, predicted in zip(target["recipes"], sealed["recipes"], strict=True):
        assert judged.items() > predicted.items()
