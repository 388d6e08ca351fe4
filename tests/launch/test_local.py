import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.xdist_group("two processes")  # They share their compiled code.
TWO = ("launch", "local", "--processes", 2, "--")


def children(process):
    path = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    if not path.exists():
        pytest.skip("needs /proc to find the processes")
    return [int(pid) for pid in path.read_text().split()]


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("jets_tiny", ["data.validation_jets=600"]),
        pytest.param(
            "neuneu_tiny", ["data.validation=0.01", "model.depth=1"], marks=pytest.mark.slow
        ),
    ],
)
def test_two_processes_give_the_losses_of_one(config, settings, foretrain, start, logged, tmp_path):
    options = [f"--config.{setting}" for setting in ("steps=20", *settings)]
    command = ["train", "--config", config, *options, "--json", "--workdir"]
    two = start(*TWO, *command, workdir := tmp_path / """it's "two" $HOME""")
    out, err = two.communicate(timeout=600)
    assert two.returncode == 0, err
    one = json.loads(foretrain(*command, tmp_path / "one").out)
    assert json.loads(out)["val_loss"] == pytest.approx(one["val_loss"], abs=1e-4)
    np.testing.assert_allclose(logged(workdir), logged(tmp_path / "one"), atol=1e-4)
    assert json.loads((workdir / "run.json").read_text())["processes"] == 2


def test_sigterm_to_one_saves_all_and_a_death_stops_all(
    foretrain, smallest_run, start, logged, wait_for, tmp_path
):
    command = ["train", *smallest_run, "--config.steps=600", "--workdir", tmp_path]
    job = start(*TWO, *command)
    wait_for(lambda: logged(tmp_path) or job.poll() is not None)
    os.kill(children(job)[1], signal.SIGTERM)
    assert job.wait(300) == 143, job.stderr.read()
    saved = len(logged(tmp_path))
    assert (tmp_path / "checkpoints" / str(saved)).is_dir()

    job = start(*TWO, *command)
    wait_for(lambda: len(logged(tmp_path)) > saved or job.poll() is not None)
    assert json.loads((tmp_path / "run.json").read_text())["resumed_from"] == saved
    survivor, victim = children(job)
    os.kill(victim, signal.SIGKILL)
    assert job.wait(300) not in (0, 143) and not is_running(survivor)

    assert foretrain(*command).status == 0  # On one host.
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["processes"] == 1 and record["resumed_from"] >= saved
    assert logged(tmp_path, "step") == list(range(1, 601))


def test_no_process_outlives_a_killed_launcher(start, wait_for, tmp_path):
    job = start(*TWO, "train", "--config", "neuneu_tiny", "--workdir", tmp_path)
    wait_for(lambda: len(children(job)) == 2)
    orphans = children(job)
    job.kill()
    wait_for(lambda: not any(map(is_running, orphans)))
    assert not (tmp_path / "summary.json").exists()


def test_print_runs_nothing_and_keeps_arguments_whole(foretrain, tmp_path):
    command = ["train", "--config", "jets_tiny", "--workdir", str(tmp_path / "a 'b' \"c\"; $d")]
    lines = foretrain(
        "launch", "local", "--processes", 3, "--print", "--", *command
    ).out.splitlines()
    assert [shlex.split(line)[-6:-1] for line in lines[:-1]] == [command] * 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "--config", "jets_tiny"], "--workdir"),
        (["train", "--config", "jets_tiny", "--workdir", "x", "--steps=3"], "not an option"),
    ],
)
def test_a_slip_in_the_command_shows_before_anything_starts(foretrain, command, message):
    result = foretrain(*TWO, *command)
    assert result.status == 2 and message in result.err


def test_too_few_accelerators_stop_the_job(foretrain, monkeypatch, tmp_path):
    monkeypatch.setenv("FORETRAIN_DEVICES", "64")
    result = foretrain("train", "--config", "jets_tiny", "--workdir", tmp_path)
    assert result.status == 2 and "given 64 accelerators" in result.err
