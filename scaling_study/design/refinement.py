"""Which runs to add to a ladder, once its losses are in."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from fitting.plan.ladders import most_informative
from fitting.predict.posterior import Posterior
from scaling_study.design.grid import Grid
from scaling_study.trainers.base import Cell

Losses = Mapping[Cell, Sequence[float]]  # Of each run of a cell; NaN if it diverged.
_BUDGETS = 12  # That a round chooses among.


def most_runs(grid: Grid, study: ConfigDict) -> int:
    """In one round. Slurm is asked for this many before any loss is known."""
    return len(grid.budgets) * (1 if study.narrow else study.repeats + 1)


def further_runs(
    grid: Grid, study: ConfigDict, losses: Losses, misfits: Mapping[Cell, float], spare: float
) -> list[dict[str, Any]]:
    """Runs that cost at most `spare` FLOPs, each with its size, budget, repeat and reason.

    `misfits` are the cells' distances from the law, which stand in for the scatter of a lone run.
    """
    wanted = [
        (wider, "edge")
        for edge, step in open_edges(grid, losses)
        if (wider := _neighbour(grid, edge, step))
        for _ in range(study.repeats)
    ]
    doubts = {cell: _doubt(values, misfits.get(cell, 0.0)) for cell, values in losses.items()}
    noisiest = sorted(doubts, key=lambda cell: -doubts[cell])[: len(grid.budgets)]
    wanted += [(cell, "noise") for cell in noisiest if doubts[cell] > study.noise]

    runs, repeats = [], collections.Counter({cell: len(values) for cell, values in losses.items()})
    for cell, reason in wanted:
        if cell.budget <= spare:
            runs.append(cell._asdict() | {"repeat": repeats[cell], "reason": reason})
            repeats[cell] += 1
            spare -= cell.budget
    return runs


def narrowing_runs(
    grid: Grid,
    study: ConfigDict,
    predictor: Posterior,
    targets: Sequence[Cell],
    spare: float,
    rounds: int = 1,
) -> list[dict[str, Any]]:
    """Those that narrow the targets' intervals most for `spare` FLOPs, without their repeats."""
    most = min(spare, min(cell.budget for cell in targets) / study.reach)
    budgets = np.geomspace(grid.budgets[0], max(most, grid.budgets[0]), _BUDGETS) / 1.005
    cells = [c for b in budgets for c in grid.candidates(float(f"{b:.3g}"))[: study.per_slice]]
    if not cells or spare <= 0:
        return []
    fitted = predictor.runs if predictor.runs.variables else None
    options, wanted = (grid.as_runs(each, fitted) for each in (cells, targets))
    chosen = most_informative(predictor, options, wanted, spare, rounds * most_runs(grid, study))
    return [cells[index]._asdict() | {"reason": "interval"} for index in chosen]


def cell_of(record: Mapping[str, Any]) -> Cell:
    return Cell(tuple(record["size"]), record["budget"])


def open_edges(grid: Grid, losses: Losses) -> list[tuple[Cell, int]]:
    """The best cell of each slice where it is the smallest (-1) or the largest (+1) tried."""
    edges = []
    for budget in grid.budgets:
        cells = sorted((c for c in losses if c.budget == budget), key=lambda c: grid.params(c.size))
        means = {c: np.nanmean(losses[c]) for c in cells if not np.isnan(losses[c]).all()}
        if len(means) > 1 and (best := min(means, key=means.__getitem__)) in (cells[0], cells[-1]):
            edges.append((best, -1 if best == cells[0] else 1))
    return edges


def _neighbour(grid: Grid, cell: Cell, step: int) -> Cell | None:
    place = grid.sizes.index(cell.size) + step
    if 0 <= place < len(grid.sizes) and grid.allows(wider := Cell(grid.sizes[place], cell.budget)):
        return wider
    return None


def _doubt(losses: Sequence[float], misfit: float) -> float:
    """The relative error of a cell's mean loss."""
    finite = [math.log(loss) for loss in losses if math.isfinite(loss)]
    return float(np.std(finite, ddof=1) / math.sqrt(len(finite))) if finite[1:] else abs(misfit)
