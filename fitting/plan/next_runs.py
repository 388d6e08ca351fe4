"""Which further small runs would narrow a plan most for their cost.

The predictor is taken as normal, so the gain from a run is known before its loss is.
"""

import dataclasses
from typing import Any

import numpy as np

from fitting.laws.frontier import Frontier
from fitting.predict.calibration import Calibration
from fitting.predict.posterior import Posterior
from fitting.stats.arrays import Floats
from fitting.tables.runs import UNIQUE_TOKENS, Runs
from fitting.tables.variables import as_shown

_COUNT = 3
# A suggested run may cost this many times the largest fitted run, but only this share of the plan.
_TIMES_THE_LARGEST, _SHARE_OF_PLAN = 4, 0.03


@dataclasses.dataclass(frozen=True)
class NextRun:
    """The narrowings are the shares of the uncertainty, in the planned loss and in the best size,
    that this run and those listed before it would remove. They count only what runs can settle."""

    params: float
    tokens: float
    flops: float
    loss_narrowing: float
    size_narrowing: float
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)


def _candidates(runs: Runs, frontier: Frontier, most: float) -> Floats:
    """(2, candidates): sizes and amounts of data."""
    # Nothing smaller or shorter than the table's runs: that is where laws stop holding.
    axes = [
        np.unique([float(f"{v:.2g}") for v in np.geomspace(seen.min(), 4 * seen.max(), 33)])
        for seen in (runs.params, runs.tokens)
    ]
    sizes, data = grid = np.reshape(np.meshgrid(*axes), (2, -1))
    # Nor a balance of data to size far from those tried, unless all the runs share one.
    low, middle, high = np.quantile(runs.tokens / runs.params, [0.1, 0.5, 0.9])
    balanced = (data / sizes >= min(low, middle / 5)) & (data / sizes <= max(high, middle * 5))
    affordable = frontier.factor * sizes * data <= most
    return grid[:, balanced & affordable & (data <= frontier.max_tokens)]


def _variables(runs: Runs, frontier: Frontier, data: Floats, tokens: float) -> dict[str, Floats]:
    """For the candidates, and then three times the plan's. Every other candidate has the plan's
    too, and the rest those of one of the runs. Each has as many epochs as the plan."""
    count, found = len(data), {}
    rows = np.random.default_rng(0).integers(len(runs), size=count)
    for name, planned in frontier.variables.items():
        if name == UNIQUE_TOKENS:
            own = data * planned / tokens
        else:
            own = np.where(np.arange(count) % 2, runs.variables[name][rows], planned)
        found[name] = np.r_[own, [planned] * 3]
    return found


def suggest_runs(
    predictor: Posterior | Calibration, frontier: Frontier, params: float, tokens: float
) -> tuple[NextRun, ...]:
    most = min(
        _TIMES_THE_LARGEST * predictor.runs.flops.max(),
        _SHARE_OF_PLAN * frontier.factor * params * tokens,
    )
    sizes, data = _candidates(predictor.runs, frontier, most)
    costs, count = frontier.factor * sizes * data, len(sizes)
    # The best size is as uncertain as the slope of the loss along the planned budget.
    shifts = np.array([1, 1.1, 1 / 1.1])
    answers = np.pad([[1, 0, 0], [0, 1, -1]], ((0, 0), (count, 0)))
    variables = _variables(predictor.runs, frontier, data, tokens)
    covariance, noise = predictor.covariance(
        np.append(sizes, params * shifts), np.append(data, tokens / shifts), variables
    )
    if not covariance.any():  # Every coefficient is pinned.
        return ()

    def variances() -> Floats:
        return np.sum(answers @ covariance * answers, axis=1).clip(1e-300)

    before, suggestions = variances(), []
    open_ = np.ones(count, dtype=bool)
    for _ in range(min(_COUNT, count)):
        surprise = (noise + np.diag(covariance))[:count]
        gain = ((covariance[:count] @ answers.T) ** 2 / before).sum(axis=1) / surprise
        # Any run takes some effort. Without that charge the tiniest would always win.
        best = np.where(open_, gain / (costs + most / 10), -1).argmax()
        open_[best] = False
        covariance = covariance - np.outer(covariance[best], covariance[best]) / surprise[best]
        narrowings = (1 - np.sqrt(variances() / before)).clip(0, 1)
        own = {name: values[best] for name, values in variables.items()}
        shown = as_shown(predictor.runs, own, sizes[best], data[best])
        size, tokens, cost, of_loss, of_size = map(
            float, (sizes[best], data[best], costs[best], *narrowings)
        )
        suggestions.append(NextRun(size, tokens, cost, of_loss, of_size, shown))
    return tuple(suggestions)
