"""The predictor of a named law.

Resampling shows how far noise moves the curve, but cannot see that the formula is wrong. So the
interval also holds that of the predictor with a prior, which allows for a misfit and for the
table's own back-test. The further the law lies from it, the wider the interval.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fitting.laws.problem import Problem
from fitting.predict.posterior import Posterior
from fitting.predict.track_record import OwnBacktest
from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.tables.runs import Runs, as_variables

LEVEL = 0.8
_REFITS = 200
_BLOCK = 2048
_STEP = 1e-5


def level_factor(level: float) -> float:
    """The width at `level` over the width at 80%, for errors with exponential tails."""
    return float(np.log1p(-level) / np.log1p(-LEVEL))


def scatter(residuals: Floats, free: int) -> float:
    """What 80% of residuals stay within. A fit passes through `free` runs, which do not count."""
    rest = np.sort(np.abs(residuals))[free:]
    return float(np.quantile(rest, LEVEL)) if len(rest) else 0.0


def _effects(problem: Problem, x: Floats, params: Floats, tokens: Floats, variables: Any) -> Floats:
    """The factor by which the law's variables move the loss, from their typical values."""
    own, typical = (
        problem.loss(x, params, tokens, v) for v in (variables, problem.typical_variables)
    )
    with np.errstate(all="ignore"):
        return np.where((own > 0) & (typical > 0) & np.isfinite(own / typical), own / typical, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """Widths are in ln(loss). `refits` (resamples, coefficients) are bootstrap fits of its own, so
    that predictions do not depend on how the user resamples the coefficients. `posterior` has the
    same runs, without what the law makes of their variables."""

    problem: Problem
    scatter: float
    refits: Floats
    x: Floats
    posterior: Posterior

    @classmethod
    def of(
        cls, problem: Problem, x: Floats, fit_posterior: Callable[[Runs], Posterior]
    ) -> "Calibration":
        runs, noise = problem.runs, scatter(problem.residuals(x), problem.free)
        refits = problem.resample(x, _REFITS, "bootstrap", seed=0).x
        effects = _effects(problem, x, runs.params, runs.tokens, runs.variables)
        plain = dataclasses.replace(
            runs, loss=runs.loss / effects, unique_tokens=None, variables={}, labels={}, mixture=()
        )
        return cls(problem, noise, refits, x, fit_posterior(plain))

    @functools.cached_property
    def backtest(self) -> OwnBacktest | None:
        known = self.posterior
        fit_posterior = functools.partial(
            Posterior.unchecked, prior=known.prior, kind=known.kind, chance=known.chance
        )

        def refit(runs: Runs) -> Calibration:
            problem = dataclasses.replace(self.problem, runs=runs)
            return Calibration.of(problem, problem.best().x[0], fit_posterior)

        return OwnBacktest.of(self.runs, np.ones(len(self.runs), bool), refit, self.problem.free)

    @property
    def backtest_widening(self) -> float:
        return self.posterior.backtest_widening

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
        width = self._noise_width(params, tokens, variables) * level_factor(level)
        loss, spread = self.loss(params, tokens, variables), np.exp(np.minimum(width, 100))
        effects = _effects(self.problem, self.x, params, tokens, variables)
        low, high = self.posterior.interval(params, tokens, None, flops, level)
        return np.minimum(loss / spread, low * effects), np.maximum(loss * spread, high * effects)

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
