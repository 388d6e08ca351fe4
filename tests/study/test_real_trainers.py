"""Short runs of trainers that we did not write, through their own commands."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import uproot

import foretrain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainers")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "hugging_face" / "ladder.toml"

DATA = """
inputs:
  x: {length: null, vars: [[a, null], [b, null]]}
labels: {type: simple, value: [is_signal, is_background]}
weights: null
"""
NETWORK = """
import torch

def get_model(data_config, width):
    layers = [torch.nn.Linear(2, width), torch.nn.GELU(), torch.nn.Linear(width, 2)]
    return torch.nn.Sequential(torch.nn.Flatten(), *layers), {}
"""
WEAVER = """
command = '''{weaver} -i jets.root -c data.yaml -n network.py -o width {{width}} -m {{out}}/net \\
    --num-epochs 1 --steps-per-epoch {{steps}} --steps-per-epoch-val 10 --batch-size {{batch}} \\
    --start-lr 1e-2 --optimizer adamW --lr-scheduler none --gpus "" --num-workers 0 --in-memory'''
tokens_per_step = 32
budget = 5e8
targets = [1e10]
sizes = [{{width = 8, params = 42}}, {{width = 16, params = 82}}, {{width = 32, params = 162}}]
"""


def cheapest(config, workdir, count=2):
    study = foretrain.open_study(config, workdir)
    for job in sorted(study.jobs(next(iter(study.stages))), key=lambda job: job.flops)[:count]:
        study.train_run(job.name)
        yield study.workdir / job.folder, job, job.outcome(study.workdir)


def test_weaver_is_driven_through_its_own_command(tmp_path):
    pytest.importorskip("weaver")
    random = np.random.default_rng(0)
    signal = random.random(8000) < 0.5
    columns = {name: (random.normal(size=8000) + signal).astype("f4") for name in "ab"}
    columns |= {"is_signal": signal.astype("i4"), "is_background": (~signal).astype("i4")}
    with uproot.recreate(tmp_path / "jets.root") as file:
        file.mktree("jets", {name: values.dtype for name, values in columns.items()}).extend(
            columns
        )
    ladder = WEAVER.format(weaver=shlex.quote(str(Path(sys.executable).with_name("weaver"))))
    for name, text in (("data.yaml", DATA), ("network.py", NETWORK), ("ladder.toml", ladder)):
        (tmp_path / name).write_text(text)
    for home, _, outcome in cheapest(
        foretrain.load_config(tmp_path / "ladder.toml"), tmp_path / "study"
    ):
        printed = re.findall(r"Eval AvgLoss: ([\d.]+)", (home / "output.log").read_text())
        assert outcome["val_loss"] == float(printed[-1])


def test_the_hugging_face_example_trains_and_its_folders_are_a_table(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    losses = []
    for home, job, outcome in cheapest(foretrain.load_config(EXAMPLE), tmp_path):
        state = json.loads((home / "out" / "trainer_state.json").read_text())
        assert outcome["val_loss"] == pytest.approx(state["log_history"][-1]["eval_loss"])
        assert state["num_input_tokens_seen"] == job.tokens
        losses.append(outcome["val_loss"])
    assert sorted(foretrain.collect(tmp_path / "runs").frame.loss) == pytest.approx(sorted(losses))
