"""How sure a plan is of its size."""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

from fitting.laws.frontier import Frontier
from fitting.predict.calibration import Calibration
from fitting.predict.posterior import Posterior
from fitting.stats import intervals
from fitting.stats.arrays import Floats

_FURTHEST, _STEPS = 100, 80  # Sizes are compared up to this factor either way.
_WIDEST = 6  # The widest factor from the smallest likely best size to the largest.
_LEAST_SPREAD = 1.2  # Of tokens per parameter: a deviation below this factor is a single ratio.

Range = tuple[float, float]


def _span(sizes: Floats, holds: NDArray[np.bool_]) -> Range:
    """The unbroken stretch about the middle in which `holds`, and half a step more."""
    below, above = (np.cumprod(side).sum() for side in (holds[_STEPS - 1 :: -1], holds[_STEPS:]))
    edges = np.sqrt(np.append(sizes[0], sizes) * np.append(sizes, sizes[-1]))
    return float(edges[_STEPS - below]), float(edges[_STEPS + above + 1])


def size_ranges(
    predictor: Posterior | Calibration,
    frontier: Frontier,
    flops: float,
    params: float,
    level: float,
) -> tuple[Range, Range]:
    """Where the best size lies at `level`, and the sizes that may be no worse than `params`."""
    spread = params * np.geomspace(1 / _FURTHEST, _FURTHEST, 2 * _STEPS + 1)
    sizes = np.clip(spread, *frontier.size_limits(flops))
    tokens = frontier.tokens(flops, sizes)
    with np.errstate(all="ignore"):
        log_losses = np.log(frontier.loss(flops, sizes))
    covariance, _ = predictor.covariance(sizes, tokens, frontier.variables)
    others = np.delete(np.arange(len(sizes)), _STEPS)

    def no_worse_than(compared: NDArray[np.intp] | int) -> Range:
        variance = covariance[others, others] + covariance[compared, compared]
        deviation = np.sqrt(np.maximum(variance - 2 * covariance[others, compared], 0))
        return _span(
            sizes,
            log_losses[others] - log_losses[compared] <= intervals.half_width(level) * deviation,
        )

    if isinstance(predictor, Calibration):
        refits = functools.partial(predictor.problem.loss, predictor.refits.T[..., None])
        best = dataclasses.replace(frontier, surface=refits).params(flops)
        low, high = intervals.of_draws(best, level).tolist()
        return (low, high), no_worse_than(_STEPS)
    # The best size may lie as far out as the loss may still be falling.
    return no_worse_than(others + np.sign(_STEPS - others)), no_worse_than(_STEPS)


def size_warnings(
    predictor: Posterior | Calibration, frontier: Frontier, flops: float, params: float, best: Range
) -> list[str]:
    smallest, largest = map(float, frontier.size_limits(flops))
    if smallest == largest or params > frontier.max_params / 1.001:
        return []  # The user chose it.
    if smallest > 1 and params < 1.001 * smallest:
        free = dataclasses.replace(frontier, max_tokens=np.inf)
        return [
            "The cap on data decides the size: without it, the best run would use "
            f"{free.tokens(flops, free.params(flops)):.3g} tokens."
        ]
    if not 1.001 * smallest < params < largest / 1.001:
        return [
            "The law has no best size at this budget: it favours an extreme. Do not use this plan. "
            "Add runs that vary size and data separately."
        ]
    seen, planned = (
        predictor.runs.tokens / predictor.runs.params,
        frontier.tokens(flops, params) / params,
    )
    if np.log(seen).std() < np.log(_LEAST_SPREAD):
        reason = f"its runs all have about {np.median(seen):.3g} tokens per parameter"
    elif best[1] > _WIDEST * best[0]:
        reason = f"it may be anywhere from {best[0]:.2g} to {best[1]:.2g} parameters"
    elif not seen.min() <= planned <= seen.max():
        reason = (
            f"the plan has {planned:.3g} tokens per parameter, and its runs only "
            f"{seen.min():.3g} to {seen.max():.3g}"
        )
    else:
        return []
    return [
        f"The table cannot tell the best size: {reason}. Train the suggested runs, or some sizes "
        "on much more and much less data."
    ]
