"""What a study decides, on made-up losses. Nothing here trains."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from launch.config_files import load_config
from scaling_study import list_runs
from scaling_study.design import refinement, tuning
from scaling_study.design.grid import Cell
from scaling_study.design.runs import Design


def designed(**settings):
    overrides = {f"study.{key}": value for key, value in settings.items()}
    return Design(load_config("jets_reference", overrides), stand_in=True)


@pytest.mark.parametrize("budget", [3.5e12, 7.7e13, 1e15])
def test_the_grid_spends_most_of_its_budget_and_no_more(budget):
    design = designed(budget=budget, max_jets=10**10)
    runs = design.tuning() + design.ladder(design.first_rule)
    assert 0.55 * budget < sum(run.flops for run in runs) < 0.81 * budget
    assert design.grid.budgets[-1] / design.grid.budgets[0] == pytest.approx(102, abs=1)
    assert all(run.config.steps >= 250 for run in runs)


def test_the_reference_and_the_papers_study_reach_100_times_their_ladders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, decades in (("jets_reference", 2), ("jets_paper", 3)):
        runs = pd.DataFrame(list_runs(load_config(name))["runs"])
        ladder, targets = (runs[runs.stage == stage] for stage in ("ladder", "targets"))
        assert len(targets) == 5 and targets.flops.max() >= 100 * ladder.flops.max()
        assert ladder.flops.max() >= 10**decades * ladder.flops.min()
    assert 130 <= len(ladder) <= 142 and ladder.flops.max() < 1e19 and ladder.tokens.max() < 1.06e9
    assert not list(tmp_path.iterdir())


def test_the_papers_study_prints_a_slurm_job_for_every_stage(foretrain, tmp_path):
    command = ["study", "--config", "jets_paper", "--workdir", tmp_path / "study"]
    lines = foretrain("launch", "slurm", "--print", "--", *command).out.splitlines()
    stages = "tuning ladder round_1 round_2 taggers forecaster fit targets target_taggers report"
    assert [line.partition("=")[0] for line in lines] == stages.split()
    assert "--dependency=afterok:${fit%%;*}" in lines[-3] and not (tmp_path / "study").exists()


def test_a_study_that_simulates_does_so_in_a_job_and_not_on_the_login_node(foretrain, tmp_path):
    command = ["study", "--config", "jets_reference", "--workdir", tmp_path, "--until", "design"]
    (line,) = foretrain("launch", "slurm", "--print", "--", *command).out.splitlines()
    assert line.startswith("design=")


def test_the_law_chooses_a_targets_size_within_the_jets_that_there_are():
    def loss(params, jets):
        return 1 + 6 / params**0.5 + 9 / jets**0.35

    for most in (10**6, 10**9):
        design = designed(targets=(1e13,), max_jets=most)
        (cell,), grid = design.target_cells(loss), design.grid
        rivals = [c for size in grid.sizes if 10**4 < grid.data(c := Cell(size, 1e13)) <= most]
        assert cell == min(rivals, key=lambda c: loss(grid.params(c.size), grid.data(c)))


START = tuning.Rule(0.012, 16, 65_536, -0.6, -0.3)


def trials(truth, noise, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"cell": f"{width} {jets}", "width": width, "jets": jets, "rate": rate}
        | {
            "loss": math.exp(
                0.01 * math.log(rate / truth(width, jets)) ** 2 + random.normal(0, noise)
            )
        }
        for width, jets in ((8, 30_000), (8, 400_000), (32, 10_000), (32, 100_000))
        for rate in START(width, jets) * np.array([0.25, 0.5, 1, 2, 4])
    ]


@pytest.mark.parametrize("seed", range(3))
def test_tuning_finds_the_level_and_moves_the_powers_toward_the_truth(seed):
    truth = tuning.Rule(0.02, 16, 65_536, -0.8, -0.15)
    tuned = tuning.tune(START, trials(truth, 0.001, seed), "jets")
    rule = tuning.Rule.read(tuned["rule"], "jets")
    assert rule.rate == pytest.approx(0.02, rel=0.1) and not tuned["warnings"]
    assert -0.85 < rule.width_power < -0.68 and -0.22 < rule.data_power < -0.1


def test_tuning_passes_over_diverged_trials_and_warns_at_its_edge():
    rows = trials(tuning.Rule(0.2, 16, 65_536, -0.6, -0.3), 0)
    rows[1]["loss"] = None
    tuned = json.loads(json.dumps(tuning.tune(START, rows, "jets"), allow_nan=False))
    assert len(tuned["warnings"]) == 4 and tuned["rule"]["rate"] == pytest.approx(0.048, rel=0.01)


def test_a_round_widens_an_open_slice_and_repeats_a_noisy_cell():
    design = designed(per_slice=4, repeats=2, jets_per_parameter=15)
    grid, study = design.grid, design.settings
    top, noisy = grid.budgets[-1], grid.cells[7]
    losses = {}
    for budget in grid.budgets:
        cells = [cell for cell in grid.cells if cell.budget == budget]
        for place, cell in enumerate(cells):
            losses[cell] = [1 + 0.05 * abs(place - (len(cells) - 1 if budget == top else 1))] * 2
    losses[noisy] = [losses[noisy][0] * 0.99, losses[noisy][0] * 1.01]
    wider = grid.sizes[grid.sizes.index(cells[-1].size) + 1]

    added = refinement.further_runs(grid, study, losses, {}, math.inf)
    assert [tuple(run.values()) for run in added] == [
        (wider, top, 0, "edge"),
        (wider, top, 1, "edge"),
        (*noisy, 2, "noise"),
    ]
    assert refinement.further_runs(grid, study, losses, {}, 0.99 * top) == added[2:]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("budgets=1e9,2e9", "Set the other"),
        ("budget=1e6", "Raise config.study.budget"),
        ("targets=()", "nothing to predict"),
        ("targets=1e30", "No size can spend"),
        ("targets=((16,2,3,1e12),)", "divisor"),
        ("sizes=16,24", "(width, depth, heads)"),
        ("branches=true", "cooldown"),
        ("tuning=0.5,1", "three factors"),
        ("save_ladder=false", "save_ladder"),
    ],
)
def test_a_design_that_cannot_work_is_refused(foretrain, option, message):
    result = foretrain("study", "--config", "jets_reference", "--print", f"--config.study.{option}")
    assert result.status == 2 and message in result.err
