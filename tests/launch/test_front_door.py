"""`import foretrain`: its calls give what the commands give, and little is imported."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import foretrain as package
from foretrain import InputError

HEAVY = {"jax", "flax", "optax", "matplotlib"}
TARGET = {"params": "7B", "tokens": "140B"}


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch, unpack):
    unpack("a88ae9d")
    pd.read_csv("ladder.csv").rename(columns={"loss": "mine"}).to_csv("mine.csv", index=False)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_importing_it_loads_nothing_heavy_and_every_name_is_there():
    assert not imported("-c", "import foretrain") & {*HEAVY, "numpy", "pandas"}
    assert all(callable(getattr(package, name)) for name in package.__all__[1:])
    assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "perdict")


def test_the_version(foretrain):
    assert foretrain("--version").out == f"foretrain {package.__version__}\n" != "foretrain 0.1.0\n"


def test_small_questions_need_no_jax():
    questions = """inspect ladder.csv
predict ladder.csv --params 7B --tokens 140B
compare optimisers.csv --by recipe --flops 6e11
forecast sample --until 8k --to 20k
forecast curves.csv --on loss --until 5k --to 20k"""
    script = f"""from launch import cli
for question in {questions!r}.splitlines():
    assert cli.app(question.split(), standalone_mode=False) is None"""
    assert not imported("-c", script) & HEAVY


def test_statistics_leave_the_gpu_and_the_other_cores_alone(foretrain, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    foretrain("dry-run", "--help")
    assert not os.environ
    foretrain("fit", "--help")
    assert os.environ == {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("verb", "table", "options"),
    [
        ("fit", "mine.csv", {"loss_column": "mine", "where": "params < 500M", "resamples": "0"}),
        ("predict", "mine.csv", {"loss_column": "mine", "level": "90%", **TARGET}),
        ("predict", "ladder.csv", {"at": "mine.csv", "metric": "accuracy"}),
        ("plan", "ladder.csv", {"flops": "1e22", "max_tokens": "100B", "where": "params < 500M"}),
        ("plan", "sweep.csv", {"flops": "1e21", "lr_column": "lr"}),
        ("compare", "optimisers.csv", {"by": "recipe", "flops": "600G"}),
        ("tune", "rates.csv", {"where": "recipe = muon", "params": "57k", "tokens": "178k"}),
    ],
)
def test_a_call_takes_what_its_command_takes(foretrain, verb, table, options):
    printed = json.loads(foretrain(verb, table, *flags(options), "--json").out)
    returned = json.loads(json.dumps(getattr(package, verb)(table, **options).to_dict()))
    returned.pop("warnings")  # The command adds those of the law.
    assert returned.items() <= printed.items()


@pytest.mark.parametrize(
    ("call", "command", "more"),
    [
        ("forecast_loss", ["forecast", "--on=loss"], {}),
        ("rank", ["rank"], {"risk": "10%"}),
        ("watch", ["watch", "--once"], {"tolerance": "2%", "prediction": "2.6"}),
    ],
)
def test_a_call_reads_a_log_as_its_command_does(foretrain, call, command, more):
    options = {"to": "20k", "until": "5k"} | more
    printed = json.loads(foretrain(*command, "curves.csv", *flags(options), "--json").out)
    returned = getattr(package, call)("curves.csv", **options).table
    expected = pd.DataFrame(printed.get("runs") or printed["forecasts"])
    pd.testing.assert_frame_equal(returned, expected, check_dtype=False)


def test_backtest_and_inspect_take_reading_options():
    assert package.backtest("mine.csv", loss_column="mine")[0].reach == 3
    assert package.inspect("mine.csv", loss_column="mine").form == "runs"
    assert package.inspect("curves.csv", until="5k").form == "log"


def test_an_option_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="either"):
        package.predict("ladder.csv", params="7B")
    with pytest.raises(InputError, match="until"):
        package.forecast(package.read_log("sample"), "20k", until="5k")
    with pytest.raises(InputError, match="where"):
        package.plan(package.read_runs("ladder.csv"), flops=1e22, where="params < 1B")
