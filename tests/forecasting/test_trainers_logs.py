"""Logs as trainers and trackers write them, read with no pattern."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from foretrain import read_log
from foretrain.io import InputError

STEPS = np.arange(100, 1100, 100)
LOSSES = (3 + 20 / np.sqrt(STEPS)).round(4)
# For each trainer: its training line, and its validation line.
LINES = {
    "Megatron": (
        " [2025-01-01 10:00:00] iteration {step:8d}/{end:8d} | consumed samples: 512 | learning "
        "rate: 3.000000E-04 | lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 0.512 |",
        " validation loss at iteration {step} | lm loss value: {val:.6E} | lm loss PPL: 2.1E+01 |",
    ),
    "torchtitan": (
        "[rank0]:[titan] 2025-01-01 10:00:00,000 - root - INFO - \x1b[31mstep: {step:2}  "
        "\x1b[32mloss: {loss:7.4f}  \x1b[38;2;180;60;0mgrad_norm:  0.5120  \x1b[39m",
        "[titan] 2025-01-01 10:00:00,000 - root - INFO - validate step: {step:2}  loss: {val:7.4f}",
    ),
    "nanoGPT": (
        "iter {step}: loss {loss:.4f}, time 101.20ms, mfu 31.00%",
        "step {step}: train loss {loss:.4f}, val loss {val:.4f}",
    ),
    "build-nanogpt": (
        "step {step:5d} | loss: {loss:.6f} | lr 6.0000e-04 | norm: 0.5120 | dt: 350.00ms",
        "validation loss: {val:.4f}",
    ),
    "modded-nanogpt": (
        "step:{step}/{end} train_loss:{loss:.4f} train_time:1000ms step_avg:140.00ms",
        "step:{step}/{end} val_loss:{val:.4f} train_time:1000ms step_avg:140.00ms",
    ),
    "nanochat": (
        "step {step:05d}/{end:05d} (5.00%) | loss: {loss:.6f} | lrm: 1.00 | dt: 480.00ms",
        "Step {step:05d} | Validation bpb: {val:.4f}",
    ),
    "llm.c": (
        "step {step:4d}/{end} | loss {loss:7.6f} (+0.10z)| norm 0.5120 (-0.20z)| lr 6.00e-04 |",
        "val loss {val:f}",
    ),
    "llm.c's main.log": ("s:{step} trl:{loss:.4f} lr:0.000600 norm:0.51", "s:{step} tel:{val:.4f}"),
}


def series(log):
    return {task: rows.loss.tolist() for task, rows in log.all_losses.groupby("task")}


def printed(*lines):
    values = zip(STEPS, LOSSES, strict=True)
    return "Starting, with a loss scale of 1\n" + "".join(
        line.format(step=step, end=5000, loss=loss, val=loss + 0.1) + "\n"
        for step, loss in values
        for line in lines
    )


@pytest.mark.parametrize("trainer", LINES)
def test_a_trainers_console_output_gives_both_losses(trainer, tmp_path):
    (file := tmp_path / "slurm-1.out").write_text(printed(*LINES[trainer]))
    log = read_log(file)
    found, held_out = series(log), "val_bpb" if trainer == "nanochat" else "val_loss"
    np.testing.assert_allclose([found["train_loss"], found[held_out]], [LOSSES, LOSSES + 0.1])
    assert set(log.all_losses.step) == set(STEPS)
    assert list(log.planned_end.values()) == [5000] * ("{end" in LINES[trainer][0])


def test_a_line_that_is_being_written_is_left_out(tmp_path):
    (file := tmp_path / "train.log").write_text(printed(LINES["nanoGPT"][0]) + "iter 1100: loss 3.")
    assert series(read_log(file)) == {"train_loss": list(LOSSES)}


def test_a_pattern_with_no_step_takes_the_last_one(tmp_path):
    (file := tmp_path / "train.out").write_text(printed("at {step}", "held out: {loss}"))
    log = read_log(file, pattern=[r"at (?P<step>\d+)", r"held out: (?P<val_loss>\S+)"])
    assert log.losses.step.tolist() == list(STEPS) and series(log) == {"val_loss": list(LOSSES)}


@pytest.mark.parametrize("name", ["log.txt", "metrics.log", "history"])
def test_json_lines_are_read_under_any_suffix(name, tmp_path):
    rows = pd.DataFrame({"step": STEPS, "val_loss": LOSSES, "rank": 0, "delta_ms": 0.5})
    rows.to_json(tmp_path / name, orient="records", lines=True)
    log = read_log(tmp_path / name)
    assert series(log) == {"val_loss": list(LOSSES)} and log.scores.empty


def test_a_long_table_of_names_and_values_is_read():
    wide = pd.DataFrame({"step": STEPS, "val_loss": LOSSES, "lr": 1 / STEPS})
    log = read_log(wide.melt("step", var_name="name"))
    assert series(log) == {"val_loss": list(LOSSES)} and len(log.settings.rates) == 1


def test_the_highest_parameter_groups_rate_is_the_runs():
    rates = {"lr/pg0": 1e-3 / STEPS, "lr/pg1": 1 / STEPS}
    log = read_log(pd.DataFrame({"step": STEPS, "val_loss": LOSSES, **rates}))
    np.testing.assert_allclose(*(each[1] for each in log.settings.rates.values()), 1 / STEPS)


def test_megatrons_harness_results_have_their_step_inside(tmp_path):
    for name, step, score in (("a", 100, 0.5), ("b", 200, 0.6)):
        results = {"results": {"piqa": {"acc,none": score}}, "config": {"model_args": ""}}
        results["config"]["model_args"] = f"load=/checkpoints/r,ckpt_step={step}"
        (tmp_path / f"results_{name}.json").write_text(json.dumps(results))
    assert read_log(tmp_path).scores.step.tolist() == [100, 200]


def test_an_mlflow_folder_is_read_by_run_name(tmp_path):
    (metrics := tmp_path / "0" / "ab12" / "metrics" / "val").mkdir(parents=True)
    (metrics.parents[1] / "meta.yaml").write_text("run_name: keen-owl\nlifecycle_stage: active\n")
    (metrics / "loss").write_text(printed("{step}000 {loss} {step}").partition("\n")[2])
    log = read_log(tmp_path)
    assert series(log) == {"val/loss": list(LOSSES)} and set(log.losses.run) == {"keen-owl"}


def test_without_wandb_its_file_gets_advice(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    (file := tmp_path / "run-ab12.wandb").write_bytes(b":W&B")
    with pytest.raises(InputError, match="Install the wandb package"):
        read_log(file)


TRACKERS = {
    "mlflow": (
        "mlflow.set_tracking_uri('./mlruns'); mlflow.start_run(run_name='keen-owl')",
        "mlflow.log_metric('val/loss', loss, step=step)",
    ),
    "wandb": (
        "wandb.init(mode='offline', name='keen-owl')",
        "wandb.log({'val/loss': loss, 'note': 'x' * 9000}, step=step)",  # Past a block's end.
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracker", TRACKERS)
def test_what_the_real_tracker_writes_is_read(tracker, tmp_path):
    pytest.importorskip(tracker)
    if os.geteuid() or subprocess.call(["unshare", "--net", "true"]):
        pytest.skip("keeping a tracker offline needs root and a network namespace")
    start, record = TRACKERS[tracker]
    values = f"zip({STEPS.tolist()}, {LOSSES.tolist()})"
    script = f"import {tracker}; {start}\nfor step, loss in {values}: {record}"
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "_"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    environment = os.environ | quiet | {"MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(tmp_path)}
    subprocess.run(
        [*offline, sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True
    )
    log = read_log(tmp_path / {"mlflow": "mlruns"}.get(tracker, tracker))
    assert series(log) == {"val/loss": list(LOSSES)} and set(log.losses.run) == {"keen-owl"}
