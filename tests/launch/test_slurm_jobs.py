"""Against a real Slurm, which slurm_cluster.sh starts on loopback."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from launch import distributed

pytestmark = pytest.mark.xdist_group("slurm")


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


def test_two_processes_save_on_the_warning_and_are_requeued(
    cluster, smallest_run, logged, wait_for, tmp_path
):
    (tmp_path / "site.toml").write_text("""setup = ["A='set up'", 'echo "$A" >> trace']""")
    workdir = tmp_path / "it's a run"
    command = ["train", *smallest_run, "--config.steps=240", "--workdir", workdir]
    options = ["--processes-per-node", 2, "--time", 30, "--site", "site.toml"]
    job = submit(cluster, tmp_path, *options, "--", *command)["run"]
    wait_for(lambda: logged(workdir))
    cluster("scancel", "--signal=TERM", f"{job}.0")  # What Slurm sends near the time limit.

    output = drain(cluster, tmp_path)
    assert re.search(r"Restarts=1 .*ExitCode=0:0", cluster("scontrol", "show", "job", job)), output
    record = json.loads((workdir / "run.json").read_text())
    assert record["processes"] == 2 and f"saved at step {record['resumed_from']}." in output
    assert logged(workdir, "step") == list(range(1, 241))
    assert (tmp_path / "trace").read_text() == "set up\n" * 2


def test_a_study_goes_out_as_an_array_and_only_a_failed_run_is_repeated(
    cluster, foretrain, small_study, tmp_path
):
    for number in range(4):  # Here, since every job takes long to start.
        foretrain("study", *small_study, "--workdir", tmp_path / "study", "--run", number)
    failing = "[[ $SLURM_ARRAY_TASK_ID != 4 ]]"
    (tmp_path / "site.toml").write_text(f'setup = ["{failing}"]\narray_limit = 2')
    command = ["--", "study", *small_study, "--workdir", "study"]
    jobs = submit(cluster, tmp_path, "--site", "site.toml", *command)
    assert list(jobs) == ["ladder", "fit", "targets", "report"]
    assert "1 run(s)" in drain(cluster, tmp_path)
    assert not list(tmp_path.glob("study/runs/target*"))

    assert "--array=4-4 " in cluster(
        *distributed.THIS_FORETRAIN, "launch", "slurm", "--print", *command, cwd=tmp_path
    )
    submit(cluster, tmp_path, *command)
    output = drain(cluster, tmp_path)
    assert (tmp_path / "study" / "report.html").exists(), output
    (target,) = json.loads((tmp_path / "study" / "result.json").read_text())["targets"]
    assert 1 < target["observed"] < 1.8
