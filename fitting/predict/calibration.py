"""The predictor of a named law, whose interval is learnt from back-tests within the table.

Resampling shows how far noise moves the curve, but cannot see that the formula is wrong. Refitting
on the cheaper runs and predicting the larger ones can.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitting.laws.problem import Problem
from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.tables.runs import Runs, as_variables, count_distinct, decades_beyond

# Both were set for a coverage of 80% on seven published sources. On others it is far lower.
# A part of a table predicts worse than the whole, so its errors are scaled down.
ERROR_FACTOR = 0.75
# The back-test error of a typical table, for one that is too small to have its own.
DEFAULT_ERROR = 0.04

LEVEL = 0.8
_REACHES = (3, 10, 30, 100, 300, 1000)
_BACKTESTS = 3
_MIN_RUNS, _MIN_SIZES, _MIN_ERRORS = 8, 3, 3
_REFITS = 200
_BLOCK = 2048
_STEP = 1e-5


def growth(decades: Floats) -> Floats:
    return np.sqrt(1 + decades)


def level_factor(level: float) -> float:
    """The width at `level` over the width at 80%, for errors with exponential tails."""
    return float(np.log1p(-level) / np.log1p(-LEVEL))


def smaller_parts(problem: Problem) -> dict[float, NDArray[np.bool_]]:
    """For each reach, the runs that are that many times cheaper than the largest, if enough are."""
    runs, parts = problem.runs, dict[float, NDArray[np.bool_]]()
    for reach in _REACHES:
        part = runs.flops <= 1.02 * runs.flops.max() / reach  # Budgets are met only roughly.
        enough = part.sum() >= max(_MIN_RUNS, problem.free + 1)
        is_new = all(part.sum() != other.sum() for other in parts.values())
        if enough and is_new and count_distinct(runs.params[part]) >= _MIN_SIZES:
            parts[reach] = part
    return parts


def _backtest_error(problem: Problem) -> float | None:
    """The error that 80% of the back-tests' predictions stay within, once distance is removed."""
    runs, parts = problem.runs, list(smaller_parts(problem).values())[:_BACKTESTS]
    if sum((~part).sum() for part in parts) < _MIN_ERRORS:
        return None
    errors = []
    for part, x in zip(parts, problem.solve(np.array(parts), problem.starts).x, strict=True):
        decades = decades_beyond(runs.select(part), runs.params, runs.tokens, runs.flops)
        errors.append((np.abs(problem.residuals(x)) / growth(decades))[~part])
    pooled = np.concatenate(errors)
    error = float(np.quantile(pooled, min(1, LEVEL * (1 + 1 / len(pooled)))))
    return error if np.isfinite(error) else None


def scatter(residuals: Floats, free: int) -> float:
    """What 80% of residuals stay within. A fit passes through `free` runs, which do not count."""
    rest = np.sort(np.abs(residuals))[free:]
    return float(np.quantile(rest, LEVEL)) if len(rest) else 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """Widths are in ln(loss). `refits` (resamples, coefficients) are bootstrap fits of its own, so
    that predictions do not depend on how the user resamples the coefficients."""

    problem: Problem
    backtest_error: float | None
    scatter: float
    refits: Floats
    x: Floats

    @classmethod
    def of(cls, problem: Problem, x: Floats) -> "Calibration":
        noise = scatter(problem.residuals(x), problem.free)
        refits = problem.resample(x, _REFITS, "bootstrap", seed=0).x
        return cls(problem, _backtest_error(problem), noise, refits, x)

    @property
    def name(self) -> str:
        return f"{self.problem.law.name} law"

    @property
    def runs(self) -> Runs:
        return self.problem.runs

    def loss(self, params: Floats, tokens: Floats, variables: Any = None) -> Floats:
        return self.problem.loss(self.x, params, tokens, variables)

    def interval(
        self, params: Floats, tokens: Floats, variables: Any, flops: Floats, level: float
    ) -> tuple[Floats, Floats]:
        decades = decades_beyond(self.runs, params, tokens, flops)
        error = DEFAULT_ERROR if self.backtest_error is None else ERROR_FACTOR * self.backtest_error
        width = np.maximum(error * growth(decades), self._noise_width(params, tokens, variables))
        spread = np.exp(np.minimum(width * level_factor(level), 100))
        loss = self.loss(params, tokens, variables)
        return loss / spread, loss * spread

    def covariance(self, params: Floats, tokens: Floats, variables: Any) -> tuple[Floats, Floats]:
        """That of the law linearised about the fit, which counts only noise."""
        runs, noise = self.runs, max(self.scatter / intervals.NORMAL_80, 1e-6) ** 2
        known = self._gradients(runs.params, runs.tokens, runs.variables)
        scale = np.linalg.norm(known, axis=0) + 1e-12
        known, asked = known / scale, self._gradients(params, tokens, variables) / scale
        precision = known.T @ known + 1e-10 * np.eye(len(scale))
        return noise * asked @ np.linalg.solve(precision, asked.T), np.full(len(asked), noise)

    def _gradients(self, params: Floats, tokens: Floats, variables: Any) -> Floats:
        """(runs, free coefficients) of ln(loss), by differences that stay inside the bounds."""
        problem, x = self.problem, self.x
        lower, upper = problem.law.bounds(problem.pins)
        steps = np.diag(_STEP * (1 + np.abs(x)))[lower < upper]
        above, below = np.minimum(x + steps, upper), np.maximum(x - steps, lower)
        ends = [problem.loss(end.T[..., None], params, tokens, variables) for end in (above, below)]
        with np.errstate(all="ignore"):
            slopes = np.log(ends[0] / ends[1]).T / (above - below).sum(axis=1)
        return np.where(np.isfinite(slopes), slopes, 0)

    def _noise_width(self, params: Floats, tokens: Floats, variables: Any) -> Floats:
        """The half-width if the law were exact: the curve's uncertainty and one run's scatter."""
        given, bands = as_variables(variables), []
        flat = np.reshape(
            np.broadcast_arrays(params, tokens, *given.values()), (2 + len(given), -1)
        )
        for size, data, *values in np.array_split(flat, 1 + flat.shape[1] // _BLOCK, axis=1):
            own = dict(zip(given, values, strict=True))
            with np.errstate(all="ignore"):
                curves = np.log(self.problem.loss(self.refits.T[..., None], size, data, own))
            curves = np.nan_to_num(curves, nan=-100, posinf=100, neginf=-100)
            bands.append(np.ptp(intervals.of_draws(curves, LEVEL), axis=0) / 2)
        return np.hypot(np.concatenate(bands), self.scatter).reshape(np.shape(params))
