"""The two worked forks go through the whole chain, from their own files."""

import json
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import particlevit_jax
from foretrain.io import InputError
from foretrain.training import find_family
from launch.config_files import load_config
from particlevit_jax.jets import sample

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOCK, BYTES = EXAMPLES / "another_block.py", EXAMPLES / "byte_model.py"
# The byte model with a task of its own, in a file beside it.
PROBED = """
from byte_model import Bytes, get_config as base
from foretrain.training import Downstream

class Probes(Downstream):
    tasks, figures, models = {"zen": "the <zen> of text"}, {"loss": "Loss"}, 4

    def evaluate(self, task, checkpoint, config, workdir):
        import numpy as np
        Probed().score(checkpoint, __file__, workdir / "losses.npz")
        return {"loss": np.load(workdir / "losses.npz")["losses"].mean()}

class Probed(Bytes):
    def downstream(self, config):
        return Probes()

def get_config():
    config = base()
    config.family = Probed
    return config
"""


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def succeeds(foretrain):
    def run(*arguments):
        result = foretrain(*arguments)
        assert result.status == 0, result.err
        return result.out

    return run


def test_the_forks_are_short():
    assert len(BLOCK.read_text().splitlines()) < 50 and len(BYTES.read_text().splitlines()) < 150


def test_another_block_is_studied_exported_loaded_tuned_and_scored(
    succeeds, foretrain, small_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fork = ("--config", BLOCK)
    succeeds(
        "study",
        *fork,
        *small_study[2:],
        "--config.model.ffn_gain=0.5",
        "--workdir",
        "s",
        "--workers",
        1,
    )
    (target,) = read(tmp_path / "s" / "result.json")["targets"]
    run = tmp_path / "s" / "runs" / target["run"]
    assert target["params"] == read(run / "summary.json")["params"]
    assert "ParallelViT, a fork" in (tmp_path / "s" / "report.html").read_text()

    jets = particlevit_jax.read_jets(sample.folder() / "val.npz").take(np.arange(0, 21_000, 20))
    np.savez("jets.npz", **sample.encode(jets, "abcdef"))
    succeeds("export", run, *fork, "--out", "weights")
    succeeds("score", "weights", "jets.npz", *fork, "--out", "scores.npz")
    tagger = particlevit_jax.load("weights", load_config(BLOCK))
    probabilities = np.load("scores.npz")["probabilities"]
    np.testing.assert_allclose(tagger.probabilities(jets), probabilities, atol=0.02)
    loss = -np.log(probabilities[np.arange(len(jets)), jets.labels]).mean()
    assert tagger.architecture.ffn_gain == 0.5 and loss == pytest.approx(
        target["observed"], abs=0.05
    )

    tuning = ("--data", "jets.npz", "--workdir", "tagger", "--config.steps=2")
    for command in (
        ("export", run, "--out", "stock"),
        ("score", "weights", "jets.npz", "--out", "stock.npz"),
        ("finetune", "weights", *tuning),
        ("train", "--config", "jets_tiny", "--init-from", "weights", "--workdir", "stock"),
        ("study", *small_study, "--workdir", "s"),
    ):
        refused = foretrain(*command)
        assert refused.status == 2 and "ParallelViT" in refused.err and "--config" in refused.err
    succeeds("export", run, *fork, "--out", "graph", "--format", "onnx")
    session = onnxruntime.InferenceSession("graph/model.onnx", providers=["CPUExecutionProvider"])
    (exported,) = session.run(["probabilities"], {"particles": jets.padded(15)[:50]})
    np.testing.assert_allclose(exported, tagger.probabilities(jets)[:50], atol=1e-4)

    monkeypatch.setattr("particlevit_jax.evaluation.report.write_report", lambda *_: None)
    succeeds("finetune", "weights", *tuning, *fork, "--json")
    assert particlevit_jax.load("tagger", load_config(BLOCK)).architecture.ffn_gain == 0.5


def test_the_byte_model_is_studied_by_workers_exported_and_loaded(succeeds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(BYTES, tmp_path)
    Path("probed.py").write_text(PROBED)
    settings = {
        "data.path": Path(sysconfig.get_path("stdlib"), "email"),
        "model.context": 8,
        "batch_size": 128,
        "optimiser.name": "adamw",
    }
    fork = ["--config", "probed.py", *(f"--config.{k}={v}" for k, v in settings.items())]
    study = {"sizes": "((8,1,1),(12,1,1))", "budgets": "(1e8,2e8,4e8)", "targets": "(4e9,)"}
    study |= {"min_steps": 1, "tuning": "()", "resamples": 0, "evaluations": 10}
    study = [*fork, *(f"--config.study.{k}={v}" for k, v in study.items()), "--workdir", "s"]
    study += ["--config.study.forecaster_steps=20"]
    jobs = succeeds("launch", "slurm", "--print", "--", "study", *study).splitlines()
    assert [job.partition("=")[0] for job in jobs][:4] == [
        "ladder",
        "downstream",
        "forecaster",
        "fit",
    ]
    assert "attention" not in "".join(jobs)

    succeeds("study", *study, "--workers", 2)
    (target,), runs = read(tmp_path / "s" / "result.json")["targets"], pd.read_csv("s/runs.csv")
    assert target["observed"] < runs.loss.min() and runs.zen_loss.count() == 4
    assert target["downstream"]["zen_loss"]["observed"] < runs.zen_loss.min()
    page = Path("s/report.html").read_text()
    assert "&lt;zen&gt;" in page and " jet" not in page and len(target["forecasts"]) == 1

    succeeds("export", f"s/runs/{target['run']}", *fork[:2], "--out", "weights")
    logits = find_family("probed.py:Probed").load("weights")(np.array([list(b"import ")]))
    assert logits.shape == (1, 7, 256) and logits[0, -1, ord("e")] > logits[0, -1, 200]
    with pytest.raises(InputError, match="a bytes network"):
        particlevit_jax.load("weights")

    tuning = ("--data", Path(sysconfig.get_path("stdlib"), "json"), "--workdir", "tuned", "--json")
    tuned = json.loads(succeeds("finetune", "weights", *fork, *tuning, "--config.steps=2"))
    assert tuned["params"] == target["params"] and tuned["train_loss"] < 4
    succeeds(
        "plan",
        "s/runs.csv",
        "--flops",
        1e10,
        "--resamples",
        0,
        *fork[:2],
        "--write-config",
        "next.py",
    )
    sized = json.loads(succeeds("dry-run", "--config", "next.py", "--devices", 2, "--json"))
    assert sized["fits"] and sized["flops"] == pytest.approx(1e10, rel=0.5)
