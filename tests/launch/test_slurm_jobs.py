"""Against a real Slurm, which slurm_cluster.sh starts on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from launch import distributed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]


@pytest.fixture(scope="module")
def cluster():
    """Runs a command where it can reach the cluster, and returns its output."""
    if missing := [
        p for p in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(p)
    ]:
        pytest.skip(f"Slurm is absent: there is no {missing[0]}")
    if os.geteuid() or subprocess.call(["unshare", "--net", "true"]):
        pytest.skip("starting Slurm needs root and a network namespace")
    script = Path(__file__).with_name("slurm_cluster.sh")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,  # Short, because it holds sockets.
        subprocess.Popen(["unshare", "--net", "bash", script, folder], **pipes) as daemons,
    ):
        ready = daemons.stdout.readline()
        assert ready == "ready\n", [log.read_text() for log in Path(folder).glob("*.log")]

        def run(*command, cwd=folder):
            inside = ["nsenter", "--net", f"--target={daemons.pid}", *map(str, command)]
            environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}
            return subprocess.check_output(inside, env=environment, cwd=cwd, text=True)

        yield run


def submit(cluster, folder, *arguments):
    output = cluster(*distributed.THIS_FORETRAIN, "launch", "slurm", *arguments, cwd=folder)
    return dict(re.findall(r"Submitted (\w+) as job (\d+)", output))


def drain(cluster, folder):
    """Waits for the queue to empty, and returns what the jobs printed."""
    deadline = time.monotonic() + 600
    while queue := cluster("squeue", "--noheader"):
        assert time.monotonic() < deadline, queue
        time.sleep(0.5)
    return "".join(path.read_text() for path in folder.glob("slurm-*.out"))


def test_two_nodes_save_on_the_warning_and_are_requeued(
    cluster, smallest_run, logged, wait_for, tmp_path
):
    (tmp_path / "site.toml").write_text("""setup = ["A='set up'", 'echo "$A" >> trace']""")
    workdir = tmp_path / "it's a run"
    command = ["train", *smallest_run, "--config.steps=240", "--workdir", workdir]
    options = ["--nodes", 2, "--time", 30, "--site", "site.toml"]
    job = submit(cluster, tmp_path, *options, "--", *command)["run"]
    wait_for(lambda: logged(workdir))
    cluster("scancel", "--signal=TERM", f"{job}.0")  # What Slurm sends near the time limit.

    output = drain(cluster, tmp_path)
    assert re.search(r"Restarts=1 .*ExitCode=0:0", cluster("scontrol", "show", "job", job)), output
    record = json.loads((workdir / "run.json").read_text())
    assert record["processes"] == 2 and f"saved at step {record['resumed_from']}." in output
    assert logged(workdir, "step") == list(range(1, 241))
    assert (tmp_path / "trace").read_text() == "set up\n" * 2


def test_a_study_requeues_only_its_preempted_task_and_repeats_only_its_failed_one(
    cluster, small_study, wait_for, tmp_path
):
    setup = [
        'echo "$SLURM_ARRAY_TASK_ID $SLURM_JOB_NODELIST" >> starts',
        "[[ $SLURM_ARRAY_TASK_ID != 3 || -e repaired ]]",
    ]
    (tmp_path / "site.toml").write_text(f"setup = {json.dumps(setup)}")
    command = ["--site", "site.toml", "--", "study", *small_study, "--workdir", "study"]
    command += ["--config.study.budgets=(3e7,6e7,1.2e9)", "--config.mesh.steps_per_dispatch=1"]
    jobs = submit(cluster, tmp_path, *command)
    assert list(jobs) == ["ladder", "fit", "targets", "report"]
    # The last task, whose job id is also the array's.
    wait_for(lambda: list(tmp_path.glob("study/runs/w12*c1.2e09*/run.json")))
    cluster("scancel", "--signal=TERM", f"{jobs['ladder']}_5.0")
    output = drain(cluster, tmp_path)
    assert "saved at step" in output and "not finished 1 run," in output
    starts = [line.split() for line in (tmp_path / "starts").read_text().splitlines()]
    assert sorted(start[0] for start in starts if len(start) == 2) == list("0123455")
    assert {start[-1] for start in starts} == {"node1", "node2"}
    assert not list(tmp_path.glob("study/runs/target*"))

    (tmp_path / "repaired").touch()
    printed = cluster(
        *distributed.THIS_FORETRAIN, "launch", "slurm", "--print", *command, cwd=tmp_path
    )
    assert "--array=3-3 " in printed
    submit(cluster, tmp_path, "--nodes", 2, *command)
    output = drain(cluster, tmp_path)
    assert (tmp_path / "study" / "report.html").exists(), output
    (target,) = json.loads((tmp_path / "study" / "result.json").read_text())["targets"]
    record = json.loads((tmp_path / "study" / "runs" / target["run"] / "run.json").read_text())
    assert 1 < target["observed"] < 1.8 and record["processes"] == 2


def test_a_study_of_a_command_runs_on_both_nodes(cluster, tmp_path):
    trainer = Path(__file__).parents[1] / "study" / "pretend_trainer.py"
    command = f"echo $SLURMD_NODENAME >> nodes; {sys.executable} {trainer} "
    command += "params={params} steps={steps} out={out}"
    sizes = [f"{{params = {4e6 * 4**k}, time = '{20 + 10 * (k > 1)}'}}" for k in range(5)]
    (tmp_path / "ladder.toml").write_text(
        f"command = {json.dumps(command)}\ntokens_per_step = 65536\nbudget = 1e19\n"
        f"targets = [1e20]\nslices = 3\nper_slice = 3\nrounds = 1\nsizes = [{', '.join(sizes)}]"
    )
    jobs = submit(cluster, tmp_path, "--", "study", "--workdir", "my study")
    assert list(jobs) == ["ladder", "ladder_1", "round_1", "fit", "targets", "report"]
    output = drain(cluster, tmp_path)
    assert (result := tmp_path / "my study" / "result.json").exists(), output
    assert abs(json.loads(result.read_text())["targets"][0]["error"]) < 0.02
    assert len(set((tmp_path / "nodes").read_text().split())) == 2
