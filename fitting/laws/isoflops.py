"""IsoFLOP parabolas: the best size at each budget, found without assuming a law."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from fitting.tables.runs import Runs, count_distinct

# Runs within this factor of each other in FLOPs share a budget.
_BUDGET_SPAN = 1.15
_MIN_SIZES = 3


@dataclasses.dataclass(frozen=True)
class Parabola:
    """ln(loss) = ln(`loss`) + `curvature` x ln(size / `params`)^2, at one budget."""

    flops: float
    params: float
    loss: float
    curvature: float


@dataclasses.dataclass(frozen=True)
class IsoFlops:
    """The parabolas, and the power of compute that their best sizes grow with."""

    parabolas: tuple[Parabola, ...]
    params_exponent: float


def find_budgets(runs: Runs) -> list[NDArray[np.intp]]:
    """The positions of the runs at each budget. Empty unless most runs belong to one."""
    order = np.argsort(runs.flops, kind="stable")
    flops = runs.flops[order]
    free, budgets = np.ones(len(runs), dtype=bool), []
    ends = np.searchsorted(flops, flops * _BUDGET_SPAN, side="right")
    counts = ends - np.arange(len(runs))
    # The fullest windows go first, so that a stray run never splits a budget. Thin ones are chance.
    fewest = counts.max() / 3
    for first in np.argsort(-counts, kind="stable"):
        if counts[first] >= fewest and free[first] and free[ends[first] - 1]:
            members = order[first : ends[first]]
            if count_distinct(runs.params[members]) >= _MIN_SIZES:
                free[first : ends[first]] = False
                budgets.append(members)
    if len(budgets) < 2 or free.mean() > 0.5:
        return []
    return sorted(budgets, key=lambda members: runs.flops[members[0]])


def fit_isoflops(runs: Runs) -> IsoFlops | None:
    """None unless two budgets, a factor of two apart, have their minimum among their sizes."""
    parabolas = []
    for members in find_budgets(runs):
        size = np.log(runs.params[members])
        bend, slope, height = np.polyfit(size - size.mean(), np.log(runs.loss[members]), 2)
        if bend <= 0:
            continue
        best = size.mean() - slope / (2 * bend)
        if size.min() <= best <= size.max():
            flops, loss = np.median(runs.flops[members]), np.exp(height - slope**2 / (4 * bend))
            parabolas.append(Parabola(float(flops), float(np.exp(best)), float(loss), float(bend)))
    if not parabolas or parabolas[-1].flops < 2 * parabolas[0].flops:
        return None
    flops, params = np.log([(parabola.flops, parabola.params) for parabola in parabolas]).T
    return IsoFlops(tuple(parabolas), float(np.polyfit(flops, params, 1)[0]))
