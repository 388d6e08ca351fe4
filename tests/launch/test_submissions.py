"""What reaches sbatch and gcloud, which stand-ins on the PATH record."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launch import slurm, tpu

AWKWARD = """gs://bucket/a b/it's "so" $(touch x); `y`"""
TRAIN = ["train", "--config", "jets_tiny", "--workdir", AWKWARD]
QUEUED = ["--accelerator-type", "v5litepod-16", "--runtime-version", "v2-alpha-tpuv5-lite"]
POD = ["launch", "tpu", "--name", "pod", "--zone", "us-west4-a"]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a program on the PATH. Returns a function that lists the calls to it so far."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tpu, "_POLL_SECONDS", 0)
    monkeypatch.chdir(tmp_path)

    def install(name, behaviour=""):
        (log := tmp_path / f"{name}.calls").touch()
        (tmp_path / name).write_text(
            f"#!{sys.executable} -S\nimport json, os, sys\n"
            f"print(json.dumps(sys.argv[1:]), file=open({str(log)!r}, 'a'), flush=True)\n"
            f"count = len(open({str(log)!r}).readlines())\n{behaviour}\n"
        )
        (tmp_path / name).chmod(0o755)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    return install


def test_printed_lines_submit_what_the_command_does(foretrain, stand_in, small_study, tmp_path):
    calls = stand_in("sbatch", "print(f'{(count - 1) % 4 + 1};cluster')")
    site = 'setup = ["module load cuda", "echo \'$A\'"]\nsbatch = ["--comment=a b"]\n'
    site += 'command = ["apptainer", "exec", "my image.sif", "foretrain"]\narray_limit = 3\n'
    Path("site.toml").write_text(site + 'cpu_partition = "cpu"\naccount = "theirs"')
    options = ["launch", "slurm", "--nodes", 2, "--gpus-per-node", 4, "--time", "1-00:00:00"]
    options += ["--partition", "gpu", "--account", "ours", "--site", "site.toml"]
    command = ["--", "study", *small_study, "--workdir", "it's $here"]

    printed = foretrain(*options, "--print", *command).out
    assert not calls() and not Path("it's $here").exists()
    subprocess.run(["bash", "-ec", printed], check=True)
    assert foretrain(*options, *command).status == 0
    assert calls()[:4] == calls()[4:]

    ladder, fit, targets, report = calls()[:4]
    expected = {"--nodes=2", "--gpus-per-node=4", "--account=ours", "--comment=a b", "--requeue"}
    assert expected | {"--array=0-5%3", "--signal=TERM@300"} <= set(ladder)
    assert ladder[ladder.index(str(slurm.SCRIPT)) + 1 :] == [
        "module load cuda\necho '$A'",
        *("apptainer", "exec", "my image.sif", "foretrain", *command[1:]),
    ]
    assert {"--dependency=afterany:1", "--partition=cpu", "--until=prediction"} <= set(fit)
    assert {"--dependency=afterok:2", "--array=6-6%3"} <= set(targets)
    assert "--dependency=afterany:3" in report and "--gpus-per-node=4" not in report
    assert "--comment=a b" not in fit


def test_cpu_jobs_get_their_own_options_or_those_that_ask_for_no_gpu():
    shared = slurm.Site(sbatch=["--qos=high", "--gres=gpu:8", "--mem-per-gpu=9G"])
    assert shared.for_cpu_jobs().sbatch == ["--qos=high"]
    apart = slurm.Site(sbatch=["-Cgpu"], cpu_partition="cpu", cpu_sbatch=["-Ccpu"]).for_cpu_jobs()
    assert (apart.partition, apart.sbatch) == ("cpu", ["-Ccpu"])


@pytest.mark.parametrize(
    ("limit", "warning"),
    [("30", 180), ("30:00", 180), ("0:30:00", 180), ("0-1", 300), ("0-0:10", 60), ("2", None)],
)
def test_the_warning_comes_in_time_for_every_way_to_write_the_limit(limit, warning):
    signals = [o for o in slurm.Resources(time=limit).options() if o.startswith("--signal")]
    assert signals == ([f"--signal=TERM@{warning}"] if warning else [])


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("setups = []", [], "Did you mean setup?"),
        ('setup = "module load"', [], "a list of strings"),
        ('sbatch = ["qos=high"]', [], "no sbatch option"),
        ("module load cuda", [], "Give TOML"),
        pytest.param("a = " + "[" * 5000, [], "Give TOML", id="nested"),
        ("", ["--time", "4h"], "4:00:00"),
        ("", ["--partition", "none"], "invalid partition"),
    ],
)
def test_bad_slurm_settings_get_a_message(foretrain, stand_in, site, options, message):
    stand_in("sbatch", "sys.exit('invalid partition')")
    Path("site.toml").write_text(site)
    result = foretrain("launch", "slurm", "--site", "site.toml", *options, "--", *TRAIN)
    assert result.status == 2 and message in result.err


REMOTE_SHELL = """
if 'ssh' in sys.argv:
    os.execvp('bash', ['bash', '-c', sys.argv[-1].removeprefix('--command=')])
"""
ON_A_WORKER = "assert os.environ['FORETRAIN_COORDINATOR'] == 'tpu'"


@pytest.mark.parametrize("way", ["command", "printed", "script"])
def test_arguments_reach_a_tpu_worker_intact(foretrain, stand_in, way):
    gcloud, worker = stand_in("gcloud", REMOTE_SHELL), stand_in("foretrain", ON_A_WORKER)
    if way == "command":
        assert foretrain(*POD, "--setup", "touch ready", "--", *TRAIN).status == 0
        assert Path("ready").exists()
    elif way == "printed":
        subprocess.run(["bash", "-ec", foretrain(*POD, "--print", "--", *TRAIN).out], check=True)
    else:
        script = slurm.SCRIPT.with_name("tpu.sh")
        subprocess.run(["bash", script, "pod", "us-west4-a", "foretrain", *TRAIN], check=True)
    assert worker() == [TRAIN] and not Path("x").exists()
    assert (
        " ".join(gcloud()[0][:-1]) == "compute tpus tpu-vm ssh pod --zone=us-west4-a --worker=all"
    )


def test_a_repeated_connection_starts_no_second_copy(foretrain, stand_in):
    lost_then_repeated = """
import subprocess, time
line = sys.argv[-1].removeprefix('--command=')
first = subprocess.Popen(['bash', '-c', line])
while not os.path.getsize('foretrain.calls'): time.sleep(0.01)
first.kill()
open('finish', 'w')
sys.exit(subprocess.call(['bash', '-c', line]) and subprocess.call(['bash', '-c', line]))
"""
    stand_in("gcloud", lost_then_repeated)
    worker = stand_in("foretrain", "while not os.path.exists('finish'): pass\nsys.exit(3)")
    assert foretrain(*POD, "--", *TRAIN).status == 3 and len(worker()) == 1


def test_ctrl_c_has_the_workers_save_and_stop(stand_in, start, wait_for):
    stand_in("gcloud", REMOTE_SHELL)
    save = "lambda *_: (time.sleep(0.5), open('saved', 'w'), sys.exit(143))"
    saves = f"import signal, time\nsignal.signal(15, {save})"
    stand_in("foretrain", f"{saves}\nopen('ready', 'w')\ntime.sleep(60)")
    launcher = start(*POD, "--", *TRAIN, start_new_session=True)
    wait_for(Path("ready").exists)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(30) == 143 and Path("saved").exists()


def scripted(*steps):
    """A gcloud that expects these verbs in turn, and answers each with its output and status."""
    return (
        f"verb, output, status = {steps!r}[count - 1]\n"
        "assert sys.argv[4] == verb\nprint(output)\nsys.exit(status)"
    )


def test_a_preempted_spot_slice_is_requested_again(foretrain, stand_in):
    absent, create, active = ("describe", "", 1), ("create", "", 0), ("describe", "ACTIVE", 0)
    waiting, lost = ("describe", "WAITING_FOR_RESOURCES", 0), ("describe", "SUSPENDED", 0)
    steps = (absent, create, waiting, active, ("ssh", "", 255), active, lost, lost)
    steps += (("delete", "", 0), absent, create, active, ("ssh", "", 0))
    calls = stand_in("gcloud", scripted(*steps))
    result = foretrain(*POD, *QUEUED, "--spot", "--", *TRAIN)
    assert result.status == 0 and "billed until" in result.err
    assert [call[3] for call in calls()] == [step[0] for step in steps]
    assert {"--spot", "--node-id=pod"} <= set(calls()[1])
    assert calls()[-1][2] == "tpu-vm" and "--worker=all" in calls()[-1]


def test_every_slice_starts_at_once_and_any_failure_is_the_command_s(foretrain, stand_in):
    """Each connection waits for the other, as the hosts of a run do."""
    answers = """
import time
if sys.argv[4] == 'describe': sys.exit(print('ACTIVE') if os.path.exists('made') else 1)
open('made' if sys.argv[4] == 'create' else sys.argv[5], 'w')
for _ in range(3000 * (sys.argv[4] == 'ssh')):
    if os.path.exists('pod-0') and os.path.exists('pod-1'): sys.exit(7 * (sys.argv[5] == 'pod-0'))
    time.sleep(0.01)
"""
    calls = stand_in("gcloud", answers)
    assert foretrain(*POD, *QUEUED, "--slices", 2, "--", *TRAIN).status == 7
    assert {"--node-count=2", "--node-prefix=pod"} <= set(calls()[1])
    assert all(call[2] == "tpu-vm" and "--worker=all" in call for call in calls()[-2:])


def test_a_run_that_fails_by_itself_is_not_repeated(foretrain, stand_in):
    active = ("describe", "ACTIVE", 0)
    calls = stand_in("gcloud", scripted(active, ("ssh", "", 2), *[active] * 4))
    assert foretrain(*POD, *QUEUED, "--spot", "--", *TRAIN).status == 2
    assert [call[3] for call in calls()].count("ssh") == 1
