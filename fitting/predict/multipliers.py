"""What each variable is worth: the change in loss, and the compute that would buy the same."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from fitting.predict.epochs import MOST_USEFUL_EPOCHS, most_epochs
from fitting.predict.posterior import Posterior
from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.tables.runs import UNIQUE_TOKENS, Runs, Variables

_POINTS = 25
_MORE = 0.1  # Of a domain.
_FACTORS = np.geomspace(1e-3, 1e3, 121)
MIXTURE = "10 points more of"


@dataclasses.dataclass(frozen=True)
class Effect:
    """Of one variable, against its typical value. Arrays are (3, values): expected, low and high.

    `multiplier` is the compute that the typical value would need to do as well, as a factor. It is
    None for runs of one size.
    """

    name: str
    values: list[Any]
    change: Floats  # As a share of the loss.
    multiplier: Floats | None

    def to_dict(self) -> dict[str, Any]:
        arrays = {"change": self.change, "multiplier": self.multiplier}
        columns = {"value": self.values} | {
            name + end: row.tolist()
            for name, array in arrays.items()
            if array is not None
            for end, row in zip(("", "_low", "_high"), array, strict=True)
        }
        rows = zip(*columns.values(), strict=True)
        return {"name": self.name, "values": [dict(zip(columns, r, strict=True)) for r in rows]}


def differences(
    predictor: Posterior, params: Any, tokens: Any, variables: Variables, level: float
) -> Floats:
    """(3, points - 1): ln(loss) less that of the first point, and the ends of its interval."""
    log_losses = np.log(predictor.loss(params, tokens, variables))
    covariance, _ = predictor.covariance(params, tokens, variables)
    variances = (covariance.diagonal() + covariance[0, 0] - 2 * covariance[0]).clip(0)
    change = log_losses - log_losses[0]
    # What holds of the loss beyond the runs holds of a difference in it too.
    beyond = predictor.share_unknown(np.max(params), np.max(tokens))
    reach = intervals.half_width(level) * np.sqrt(variances + (beyond * change) ** 2)
    return np.array([change, change - reach, change + reach])[:, 1:]


def as_multipliers(
    predictor: Posterior, params: float, tokens: float, variables: Variables, changes: Floats
) -> Floats:
    """The factors on a run's compute, shared by size and data, that change ln(loss) as much."""
    growth = np.sqrt(_FACTORS)
    curve = np.log(predictor.loss(params * growth, tokens * growth, variables))
    curve = np.minimum.accumulate(curve - curve[len(curve) // 2])
    return np.exp(np.interp(-changes, -curve, np.log(_FACTORS)))[[0, 2, 1]]


def _trials(runs: Runs, tokens: float) -> Iterator[tuple[str, list[Any], dict[str, Floats]]]:
    """A name, the values to show, and the variables that they mean."""
    typical = runs.typical_variables
    for name in (name for name in runs.further_variables if name not in runs.mixture):
        values = np.unique(runs.variables[name])
        if len(values) > _POINTS and name not in runs.labels:
            values = np.quantile(values, np.linspace(0, 1, _POINTS))
        shown = (
            [runs.labels[name][int(v)] for v in values] if name in runs.labels else values.tolist()
        )
        yield name, shown, {name: values}
    if most_epochs(runs) > 1.03:
        epochs = np.geomspace(1, min(most_epochs(runs), MOST_USEFUL_EPOCHS), _POINTS)
        yield "epochs", epochs.tolist(), {UNIQUE_TOKENS: tokens / epochs}
    if runs.mixture:
        usual = np.array([typical[name] for name in runs.mixture])
        more = (usual + _MORE / (1 - usual - _MORE).clip(0.01) * np.eye(len(usual))).T
        yield MIXTURE, list(runs.mixture), dict(zip(runs.mixture, more / more.sum(0), strict=True))


def effects_at(predictor: Posterior, params: float, tokens: float, level: float) -> list[Effect]:
    runs, found = predictor.runs, []
    typical = runs.typical_variables | {UNIQUE_TOKENS: tokens}
    for name, shown, varied in _trials(runs, tokens):
        variables = typical | {key: np.r_[typical[key], own] for key, own in varied.items()}
        changes = differences(predictor, params, tokens, variables, level)
        fresh = typical | {UNIQUE_TOKENS: 1e3 * tokens}
        worth = None if runs.is_swarm else as_multipliers(predictor, params, tokens, fresh, changes)
        found.append(Effect(name, shown, np.expm1(changes), worth))
    return found
