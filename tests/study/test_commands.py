"""A study of a trainer that is not ours."""

import json
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest

import foretrain
from foretrain.io import InputError
from scaling_study.trainers import processes

TRAINER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("pretend_trainer.py"))])
COMMAND = f"{TRAINER} params={{params}} steps={{steps}} seed={{seed}} out={{out}}"
SIZES = "".join(f"[[sizes]]\nwidth = {k}\nparams = {4e6 * 2**k}\n" for k in range(10))
STUDY = ["study", "--workdir", "my study", "--json"]


def law(params, tokens):
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


@pytest.fixture
def ladder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faults").mkdir()

    def write(more="", lines="rounds = 0\nslices = 3", sizes=SIZES, command=COMMAND):
        head = f"command = {json.dumps(command + more)}\n" * bool(command)
        head += "tokens_per_step = 65536\nbudget = 1e19\ntargets = [1e20]\n"
        Path("ladder.toml").write_text(f"{head}{lines}\n{sizes}")
        config = foretrain.load_config("ladder.toml")
        config.study.resamples = 0
        return config

    return write


def names(config, stage="ladder"):
    return [job.name for job in foretrain.open_study(config, "my study").jobs(stage)]


def started():
    return [line.split()[0] for line in Path("starts").read_text().splitlines()]


def test_a_command_is_tuned_trained_sealed_and_reported(ladder, foretrain):
    ladder(" lr={lr} prints=1", lines="")
    told = foretrain(*STUDY)
    assert told.status == 0, told.err
    (target,) = json.loads(told.out)["targets"]
    assert target["inside"] and abs(target["error"]) < 0.015
    assert target["observed"] == pytest.approx(law(target["params"], target["tokens"]), rel=0.01)
    sealed = json.loads(Path("my study/prediction.json").read_text())
    spent = sum(stage["flops"] for stage in sealed["cost"].values())
    assert 0.8e19 < spent < 1.001e19 and "round_2" in sealed["cost"]
    assert pd.read_csv("my study/runs.csv").learning_rate.between(8e-4, 5e-3).all()
    assert "pretend_trainer.py" in Path("my study/report.html").read_text()
    assert len(set(started())) == len(started())

    planned = foretrain("plan", "my study", "--flops", "1e21", "--write-config", "planned.py")
    assert "pretend_trainer.py params=" in planned.err and not Path("planned.py").exists()


def test_a_crash_is_tried_again_a_nan_is_recorded_and_a_short_run_is_not_finished(ladder):
    config = ladder()
    runs = dict(zip(names(config)[:4], ("crash once", "nan", "crash", "short"), strict=True))
    for name, fault in runs.items():
        Path("faults", name).write_text(fault)
    once, nan, crash, short = runs
    with pytest.raises(InputError, match=r"stopped short|status 1.*CUDA out of memory"):
        foretrain.run_study(config, "my study")
    assert [started().count(name) for name in runs] == [2, 1, 2, 2]
    assert not any(Path("my study/runs", name, "summary.json").exists() for name in (crash, short))

    before = len(started())
    for name in (crash, short):
        Path("faults", name).unlink()
    assert foretrain.run_study(config, "my study", until="prediction")["diverged"] == [nan]
    assert sorted(started()[before:]) == sorted([crash, short]) and once in started()


def test_one_of_several_losses_is_named_without_training_again(ladder):
    with pytest.raises(InputError, match=r'several losses.*loss = "NAME"'):
        foretrain.run_study(ladder(" two=1"), "my study")
    config = ladder(" two=1", 'rounds = 0\nslices = 3\nloss = "val_loss_web"')
    assert foretrain.run_study(config, "my study", until="prediction")["targets"][0]["low"] > 2
    assert len(set(started())) == len(started())
    with pytest.raises(InputError, match="another config"):
        foretrain.open_study(ladder(" two=2"), "my study")


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_a_study_that_stops_takes_its_children_with_it(ladder, kill, start, wait_for):
    for name in names(ladder()):
        Path("faults", name).write_text("hang")
    study = start(*STUDY, "--workers", 1)
    wait_for(lambda: Path("starts").exists() and started())
    child = Path("/proc", Path("starts").read_text().split()[1], "cmdline")
    assert child.read_bytes()
    study.send_signal(kill)
    study.wait()
    wait_for(lambda: not child.exists() or not child.read_bytes(), seconds=10)
    assert len(started()) == 1 and not list(Path("my study").glob("runs/*/summary.json"))


def test_runs_side_by_side_have_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr(processes, "visible_gpus", lambda: ["4", "5", "6"])
    held, most = [], []

    def use(count):
        with processes.gpus_of_its_own(count) as environment:
            held.extend(own := environment["CUDA_VISIBLE_DEVICES"].split(","))
            time.sleep(0.05)
            most.append(len(held) if len(own) == count and len(set(held)) == len(held) else 99)
            for gpu in own:
                held.remove(gpu)

    threads = [threading.Thread(target=use, args=[count]) for count in (2, 1, 2, 3, 1)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(most) == 5 and max(most) == 3


@pytest.mark.parametrize("template", ["{x}", '"{x}"', "'{x}'", '"a\'s {x}"'])
def test_a_value_stays_one_argument(template):
    value = 'it\'s "$(touch no)" `x` \\ *'
    said = subprocess.check_output(
        ["bash", "-c", processes.filled(f"printf %s {template}", {"x": value})], text=True
    )
    assert said == "a's " * ("a's" in template) + value


def test_without_a_command_it_lists_the_runs_and_waits_for_their_folders(ladder, wait_for):
    config, table = (
        ladder(lines="rounds = 0\nslices = 3\ntuning = []", command=""),
        Path("my study/next_runs.csv"),
    )

    def schedule():
        wait_for(table.exists)
        for row in pd.read_csv(table).to_dict("records"):
            Path(row["out"]).mkdir(parents=True)
            subprocess.run(processes.filled(COMMAND, row), shell=True, check=True)

    threading.Thread(target=schedule, daemon=True).start()
    assert foretrain.run_study(config, "my study", until="prediction")["targets"]
    assert not table.exists()


def test_two_commands_are_compared(ladder):
    variants = '[[variants]]\nname = "old"\n[[variants]]\nname = "new"\nfactor = 0.98\n'
    config = ladder(" factor={factor}", "rounds = 0\nslices = 3\nfactor = 1", SIZES + variants)
    (target,) = foretrain.run_study(config, "my study")["targets"]
    assert target["best"] == target["observed_best"] == "new"


def test_a_key_that_differs_at_one_size_is_a_variable(ladder):
    sizes = "".join(
        f"[[sizes]]\nexperts = {n}\nparams = {4e6 * 3**k}\n" for k in range(6) for n in (1, 16)
    )
    (target,) = foretrain.run_study(
        ladder(" experts={experts}", "rounds = 1\nslices = 3", sizes), "my study"
    )["targets"]
    assert target["settings"]["experts"] == 16 and abs(target["error"]) < 0.02


def test_print_gives_the_ladders_worth_and_warns_before_it_is_spent(ladder, foretrain):
    assert foretrain("study", "--init").status == 0 and foretrain("study", "--init").status == 2
    good = json.loads(foretrain("study", "--print", "--json").out)
    width, at_twice = good["expected"].values()
    assert 0.003 < at_twice < width < 0.06 and not any("short" in w for w in good["warnings"])
    ladder(sizes="[[sizes]]\nparams = 5e9\n[[sizes]]\nparams = 6e9")
    told = foretrain("study", "--print")
    assert "spans too little" in told.err and "too short" in told.err


def test_slurm_gets_an_array_for_each_kind_of_size(ladder, foretrain):
    ladder(
        lines='rounds = 0\nslices = 3\ngpus = 1\ntime = "1:00:00"',
        sizes=SIZES.replace("width = 4\n", 'width = 4\ngpus = 4\ntime = "8:00:00"\n'),
    )
    lines = foretrain("launch", "slurm", "--print", "--", *STUDY).out.splitlines()
    small, large, fit = (
        next(x for x in lines if x.startswith(f"{name}=")) for name in ("ladder", "ladder_1", "fit")
    )
    assert "--gpus-per-node=1" in small and "--time=1:00:00" in small
    assert "--gpus-per-node=4" in large and "--time=8:00:00" in large
    assert "afterany:${ladder%%;*}:${ladder_1%%;*}" in fit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"more": " {widht}"}, "Did you mean width"),
        ({"lines": "budgett = 3"}, "budgett is no key"),
        ({"lines": 'min_steps = "1,500"'}, "min_steps: '1,500' could be 1.5 or 1500"),
        ({"lines": "seed = ["}, "Write it as TOML"),
        ({"sizes": "[[sizes]]\nparams = 1e6\n[[sizes]]\nwidth = 3"}, "params of size 2 is missing"),
        ({"command": "train {params}"}, "needs {steps}"),
    ],
)
def test_a_slip_in_the_file_is_named(ladder, options, message):
    with pytest.raises(InputError, match=message):
        ladder(**options)
