"""What a ladder is worth before it is spent."""

import dataclasses
from typing import Any

import numpy as np

from fitting.plan.ladders import expected_half_width, imagined
from scaling_study.design import refinement
from scaling_study.design.runs import Design

_LEAST_SPAN, _LEAST_SIZES = 10, 3  # A factor in compute, and a count.
_SHORT = 250  # Steps. Shorter runs fall off the law.
_TESTED_REACH = 100


def worth_of(design: Design) -> dict[str, Any]:
    """The `expected` half-width of the sealed interval, by the prior, and `warnings`."""
    grid, study = design.grid, design.settings
    cells, targets = [*grid.cells] * study.repeats, design.target_cells()
    kind = study.prior if study.prior != "none" else ""
    kind = kind or (None if design.trainer.unit == "tokens" else "general")
    if study.narrow and study.rounds and study.budget:
        spent = sum(cell.budget for cell in cells) + sum(run.flops for run in design.tuning())
        first = imagined(grid.as_runs(cells), kind)
        more = refinement.narrowing_runs(
            grid, study, first, targets, study.budget - spent, study.rounds
        )
        cells += [refinement.cell_of(run) for run in more]
    ladder, target = grid.as_runs(cells), grid.as_runs(targets)
    sizes = {name: 2**0.5 * getattr(ladder, name) for name in ("params", "tokens")}
    twice = dataclasses.replace(ladder, flops=2 * ladder.flops, **sizes)
    widths = [expected_half_width(imagined(runs, kind), target) for runs in (ladder, twice)]

    warnings, span = [], ladder.flops.max() / ladder.flops.min()
    if (
        span < _LEAST_SPAN
        or len(set(ladder.params)) < _LEAST_SIZES
        or np.ptp(np.log(ladder.params)) < 1
    ):
        warnings.append(
            f"The ladder spans too little: {len(set(ladder.params))} sizes within a factor of "
            f"{ladder.params.max() / ladder.params.min():.2g}, and {span:.3g} times in compute. "
            "Add smaller and larger sizes, or raise the budget."
        )
    if short := [cell for cell in cells if grid.steps(cell) < _SHORT]:
        warnings.append(
            f"{len(short)} of {len(cells)} runs are too short, down to "
            f"{min(map(grid.steps, short))} steps. Under about {_SHORT}, runs fall off the law. "
            "Lower the batch size, add smaller sizes, or raise the budget."
        )
    if (reach := target.flops.max() / ladder.flops.max()) > 1.5 * _TESTED_REACH:
        warnings.append(
            f"The target is {reach:,.0f} times the ladder's largest run, and intervals are tested "
            f"up to {_TESTED_REACH} times. Raise the budget."
        )
    expected = dict(zip(("half_width", "half_width_at_twice_the_budget"), widths, strict=True))
    return {"expected": expected, "warnings": warnings}
