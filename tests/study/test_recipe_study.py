"""A study of two recipes. They differ in their rate, so both use the code that others compile."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from foretrain.io import InputError
from launch.config_files import load_config
from scaling_study import Study, list_runs
from scaling_study.design.runs import Design
from scaling_study.recipes.variants import variant_configs

pytestmark = pytest.mark.xdist_group("study")
PARALLEL = f"{Path(__file__).parents[2] / 'examples' / 'another_block.py'}:Parallel"
VARIANTS = ({"name": "slow", "optimiser.learning_rate": 1e-4}, {"name": "fast"})


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def study(foretrain, small_study):
    options = [*small_study, f"--config.study.variants={VARIANTS}", "--workers", 1]
    options.append("--config.study.targets=((12,1,1,5e8),)")
    return lambda workdir, *more: foretrain("study", *options, "--workdir", workdir, *more)


@pytest.fixture(scope="module")
def sealed(study, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("recipes")
    assert "no sealed prediction" in study(workdir, "--run", 12).err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Study, "write_report", lambda _: None)  # Other tests read those pages.
        result = study(workdir, "--until", "prediction")
        assert result.status == 0 and "minus slow" in result.out, result.err
    return workdir


@pytest.fixture
def copy(sealed, tmp_path):
    return shutil.copytree(sealed, tmp_path / "copy")


def test_the_seal_holds_the_difference_of_runs_that_share_seeds(sealed, foretrain):
    assert not list(sealed.glob("variants/*/runs/target*"))
    runs = pd.read_csv(sealed / "runs.csv")
    assert len(runs) == 12 and (runs.groupby("run")[["seed", "tokens"]].nunique() == 1).all(
        axis=None
    )
    assert runs.groupby("recipe").learning_rate.max().idxmin() == "slow"

    (target,) = read(sealed / "prediction.json")["targets"]
    size = ["--params", target["params"], "--tokens", target["tokens"]]
    again = json.loads(
        foretrain("compare", sealed / "runs.csv", "--by", "recipe", *size, "--json").out
    )
    for key in ("difference", "difference_low", "difference_high"):
        assert [r[key] for r in again["recipes"]] == pytest.approx(
            [r[key] for r in target["recipes"]]
        )


def test_the_result_sets_the_observed_difference_beside_the_seal(study, copy, monkeypatch):
    monkeypatch.setattr(Study, "write_report", lambda _: None)
    before, result = (copy / "prediction.json").read_bytes(), study(copy)
    (target,) = read(copy / "result.json")["targets"]
    slow, fast = (
        read(copy / "variants" / name / "result.json")["targets"][0]["observed"]
        for name in ("slow", "fast")
    )
    judged = next(each for each in target["recipes"] if each["recipe"] == "fast")
    assert judged["observed_difference"] == fast - slow < 0 and target["observed_best"] == "fast"
    assert f"{fast - slow:+.4f}" in result.out
    assert f"{fast - slow:+.4f}" in (copy / "report.html").read_text()
    assert (copy / "prediction.json").read_bytes() == before

    (copy / "prediction.json").unlink()
    assert "would be no prediction" in study(copy).err


def test_a_variant_cannot_be_sealed_again_or_changed(study, copy, foretrain, small_study):
    changed = (VARIANTS[0] | {"optimiser.learning_rate": 0.1}, VARIANTS[1])
    assert "learning_rate was" in study(copy, f"--config.study.variants={changed}").err
    assert (
        "started with the variants" in study(copy, f"--config.study.variants={VARIANTS[::-1]}").err
    )
    assert "several recipes" in foretrain("study", *small_study, "--workdir", copy).err
    (copy / "variants" / "fast" / "prediction.json").unlink()
    result = study(copy)
    assert result.status == 2 and "not the prediction that was sealed" in result.err


def test_the_example_tunes_each_optimiser_and_numbers_every_run_once(foretrain, tmp_path):
    runs = pd.DataFrame(list_runs(load_config("jets_optimisers"))["runs"])
    assert runs.number.tolist() == list(range(len(runs)))
    own = (
        runs.assign(recipe=runs.run.str.partition("/")[0]).groupby(["stage", "recipe"]).flops.sum()
    )
    assert list(own.unstack().index) == ["ladder", "targets", "tuning"]
    assert own.unstack().adamw.equals(own.unstack().muon)

    command = ["study", "--config", "jets_optimisers", "--workdir", tmp_path / "study"]
    lines = foretrain("launch", "slurm", "--print", "--", *command).out.splitlines()
    assert [line.partition("=")[0] for line in lines] == [
        "tuning",
        "ladder",
        "fit",
        "targets",
        "report",
    ]


def test_a_variant_may_be_another_block_with_keys_of_its_own():
    variants = ({"name": "serial"}, {"name": "parallel", "family": PARALLEL, "model.ffn_gain": 0.5})
    configs = variant_configs(load_config("jets_demo", {"study.variants": variants}))
    assert configs["parallel"].model.ffn_gain == 0.5 and "ffn_gain" not in configs["serial"].model
    assert Design(configs["parallel"], stand_in=True).trainer.task.model.__name__ == "ParallelViT"


@pytest.mark.slow
def test_two_blocks_train_in_workers_and_one_run_trains_alone(study, tmp_path):
    variants = ({"name": "serial"}, {"name": "parallel", "family": PARALLEL, "batch_size": 32})
    option = f"--config.study.variants={variants}"
    assert study(tmp_path, option, "--run", "parallel/w8-d1-h1_c3e07_r0").status == 0
    assert len(list(tmp_path.glob("variants/*/runs/*"))) == 1
    result = study(tmp_path, option, "--workers", 2)
    assert result.status == 0, result.err
    (target,) = read(tmp_path / "result.json")["targets"]
    assert all(each["observed"] < 2 for each in target["recipes"])
    assert "ParallelViT" in (tmp_path / "variants" / "parallel" / "study.json").read_text()
    assert (tmp_path / "variants" / "serial" / "report.html").exists()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("muon", "must list 2 to 16"),
        ({"optimiser.name": "muon"}, "Give each a name"),
        ({"name": "../b"}, "Give each a name"),
        ({"name": "A"}, "the same name"),
        ({"name": "b", "optimiser.nmae": "muon"}, "Did you mean optimiser.name"),
        ({"name": "b", "optimiser.name": "moun"}, "Did you mean muon"),
        ({"name": "b", "batch_size": "many"}, "a value like 64"),
        ({"name": "b", "seed": 1}, "share their seeds"),
        ({"name": "b", "study.repeats": 1}, "share their seeds"),
    ],
)
def test_a_variant_that_cannot_work_is_refused(second, message):
    with pytest.raises(InputError, match=message):
        list_runs(load_config("jets_demo", {"study.variants": ({"name": "a"}, second)}))
