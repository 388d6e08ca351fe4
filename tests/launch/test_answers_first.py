import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest

from launch import cli

ROOT = Path(__file__).parents[2]
RUNS, RECIPES = ROOT / "examples/quartet/runs.csv", ROOT / "docs/recipes"
EARLY = ["sample", "--until", 8000, "--to", 40000]
LOSS = [*EARLY, "--on", "loss", "--schedule", "constant"]


@pytest.mark.parametrize(
    "command",
    [
        ["predict", RUNS, "--params", "7B", "--tokens", "500B"],
        ["plan", RUNS, "--flops", 1e22],
        ["compare", RECIPES / "runs.csv", "--by", "recipe", "--flops", 6e11],
        [
            "tune",
            RECIPES / "sweep.csv",
            "--where",
            "recipe = muon",
            "--params",
            3e3,
            "--tokens",
            1e5,
        ],
        ["forecast", *EARLY],
        ["forecast", *LOSS],
        ["rank", *LOSS],
    ],
    ids=lambda command: command[0],
)
def test_the_first_line_is_the_answer_with_its_interval(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["foretrain", *map(str, command)])
    monkeypatch.setattr(sys, "stderr", sys.stdout)  # As a terminal has them.
    with pytest.raises(SystemExit):
        cli.main()
    said = capsys.readouterr().out
    assert re.fullmatch(r"[\w-]+,? .* \(80% interval \S+ to \S+\).*\.", said.splitlines()[0])
    assert "Took " in said and not re.search(r"\(s\)|q10|_low|Warning", said)


def test_three_warnings_are_shown_and_what_was_left_out_is_counted(foretrain, tmp_path):
    table = pd.read_csv(RUNS).assign(lr=1e-3)
    table.loc[3, "loss"], table.loc[5, "loss"] = None, 9.0
    table.to_csv(tmp_path / "runs.csv", index=False)
    command = ["predict", tmp_path / "runs.csv", "--params", "100B", "--tokens", "10B"]
    warnings = json.loads(foretrain(*command, "--json").out)["warnings"]
    short, whole = foretrain(*command).err, foretrain(*command, "--verbose").err
    assert short.count("Warning") == 3 < whole.count("Warning") == len(warnings)
    assert "Left out 1" in short and f"--verbose shows {len(warnings) - 3} more" in short


@pytest.mark.parametrize("indent", [None, 2])
def test_a_trainer_state_in_place_of_a_table_is_called_that(foretrain, tmp_path, indent):
    state = {"epoch": 1, "log_history": [{"step": 1, "loss": 2.0}]}
    (tmp_path / "state.json").write_text(json.dumps(state, indent=indent))
    assert "is a Trainer state" in foretrain("plan", tmp_path / "state.json", "--flops", 1e9).err


@pytest.mark.parametrize("on", [[], LOSS[5:]])
def test_a_forecast_warns_from_ten_times_the_last_step(foretrain, on):
    for to, warns in ((80_000, False), (81_000, True)):
        assert ("horizon" in foretrain("forecast", *EARLY[:-1], to, *on).err) == warns


def test_help_groups_every_command_and_gives_flags_no_type(foretrain):
    listed = foretrain("--help").out
    assert "Follow runs in progress" in listed and "─ Commands" not in listed
    assert "<bool>" not in listed + foretrain("jets", "inspect", "--help").out
