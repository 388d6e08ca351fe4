"""The law's errors: how large they are, how runs share them, and what finished runs say of them.

They are a Gaussian process over runs. Each finished run is forecast from the same share of its
steps, and the errors that this makes correct the running one, as far as the two are alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loss_curves.constants import Constants
from loss_curves.law import Curve, Extrapolation, extrapolate
from loss_curves.smoothing import level_at

_SHAPE_AT = np.linspace(0.25, 1, 8)
_LENGTH, _WARMUP = 1, 2  # Among the traits.
_STAGES = 13  # At which the finished runs' errors are taken.
_MOST_RUNS = 48  # The most alike.
_LEAST_KINSHIP = 0.1
# Another family's errors would mislead. A history counts from nothing to fully as its nearest run's
# kinship goes between these.
_TRUSTED_KINSHIP = (0.35, 0.7)
_MOST_SCATTER = 0.005  # Beyond it a loss is a batch's, and its level is what is forecast.
# How many errors the constants count for, when a family's own show larger ones.
_PRIOR_ERRORS = 4
_SIZE_TREND = 0.4  # The errors' slope in size that is to be expected, over the errors themselves.
_MEDIAN_SQUARE = 0.455  # Of a normal deviate.


class Cases(NamedTuple):
    """Forecasts of some runs at some steps."""

    traits: np.ndarray  # (runs, traits), as `traits_of` gives them.
    changes: np.ndarray  # (runs, steps, 2): the gain and the trend.
    variance: np.ndarray  # (runs, steps), which no run shares.
    size: np.ndarray  # (runs,)

    @classmethod
    def of(cls, curves: Sequence[Curve], fits: Sequence[Extrapolation]) -> "Cases":
        pairs = list(zip(curves, fits, strict=True))
        return cls(
            np.array([traits_of(*pair) for pair in pairs]),
            np.array([np.column_stack([fit.gain, fit.trend]) for fit in fits]),
            np.array([f.variance + min(c.bins.scatter, _MOST_SCATTER) ** 2 for c, f in pairs]),
            np.array([curve.size for curve in curves]),
        )

    def joined(self, other: "Cases") -> "Cases":
        return Cases(*map(np.concatenate, zip(self, other, strict=True)))

    def with_warmup_as_share(self) -> "Cases":
        traits = self.traits.copy()
        traits[:, _WARMUP] -= traits[:, _LENGTH]
        return self._replace(traits=traits)

    def take(self, runs: np.ndarray) -> "Cases":
        return Cases(*(array[runs] for array in self))


class Outlook(NamedTuple):
    log_loss: np.ndarray  # (steps,)
    deviation: np.ndarray  # (steps,)
    backtest_error: float  # Of the latest level, forecast from half of the steps seen.
    leans_on: dict[str, float]  # The finished runs' shares in the correction of the end.


def traits_of(curve: Curve, fit: Extrapolation) -> np.ndarray:
    schedule = curve.schedule
    shape = schedule.at(_SHAPE_AT * schedule.end) / schedule.peak / np.sqrt(len(_SHAPE_AT))
    sizes = [curve.peak, schedule.end, schedule.warmup + 1e-3 * schedule.end, fit.slope + 0.005]
    return np.r_[np.log(sizes), fit.level, shape]


def likeness(one: np.ndarray, other: np.ndarray, c: Constants) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of traits: how far they are kin, and the share of errors that they share."""
    units = [c.rate_distance, c.length_distance, c.warmup_distance, c.slope_distance]
    units += [c.level_distance, *[c.shape_distance] * len(_SHAPE_AT)]
    apart = np.linalg.norm((one[:, None] - other) / units, axis=-1)
    # A smoother kernel for twins would carry a trend in the errors on past the largest size.
    kinship, twins = np.exp(-apart / c.kin_reach), np.exp(-apart)
    return kinship, c.kin_share * kinship + (1 - c.kin_share) * c.twin_share * twins


def covariance(cases: Cases, c: Constants, has_trend: bool = False) -> np.ndarray:
    """(steps, runs, runs)."""
    shared = likeness(cases.traits, cases.traits, c)[1]
    np.fill_diagonal(shared, 1)
    # A ladder's errors may have a trend in size. It is counted from the first run's.
    size = _SIZE_TREND * (cases.size - cases.size[0]) * has_trend
    shared += np.outer(size, size)
    errors = np.swapaxes(cases.changes * [c.gain_error, c.trend_error], 0, 1)
    own = (cases.variance.T + c.least_error**2)[..., None] * np.eye(len(shared))
    return errors @ np.swapaxes(errors, 1, 2) * shared + own


def backtests(
    finished: Sequence[Curve], seen: float, stages: np.ndarray, constants: Constants
) -> tuple[Cases, np.ndarray]:
    """From the share `seen` of each run, and the errors (runs, stages) at later shares of it."""
    cut = [curve.until(seen * curve.step[-1]) for curve in finished]
    steps = [stages * curve.step[-1] for curve in finished]
    fits = [extrapolate(*pair, constants) for pair in zip(cut, steps, strict=True)]
    truth = [level_at(c.step, c.log_loss, at) for c, at in zip(finished, steps, strict=True)]
    return Cases.of(cut, fits), np.array(truth) - [fit.log_loss for fit in fits]


def outlook(
    curve: Curve, steps: np.ndarray, finished: Sequence[Curve], constants: Constants
) -> Outlook:
    end = max(curve.schedule.end, curve.step[-1])
    stages = np.linspace(curve.step[-1] / end, 1, _STAGES)
    fit = extrapolate(curve, np.r_[stages * end, steps], constants)
    own = Cases.of([curve], [fit])
    variance = covariance(own, constants)[:, 0, 0]
    error, surprise = _own_backtest(curve, fit.level, constants)
    correction, leans_on = np.zeros(len(steps)), {}
    surprises, count = np.full(len(steps), surprise), 1.0

    own, runs, cases, errors, trust = _kin(own, finished, stages[0], stages, constants)
    if runs:
        staged = own._replace(changes=own.changes[:, :_STAGES], variance=own.variance[:, :_STAGES])
        joint = covariance(staged.joined(cases), constants, has_trend=True)
        among, between = joint[:, 1:, 1:], joint[:, 1:, 0]
        inverse = np.linalg.inv(among)
        weights, scaled = (np.einsum("sij,sj->si", inverse, v) for v in (between, errors.T))
        explained = trust * (2 - trust) * np.sum(weights * between, axis=1) / joint[:, 0, 0]
        # In deviations, so that it follows a sudden cool-down between two stages.
        shift = trust * np.sum(weights * errors.T, axis=1) / np.sqrt(joint[:, 0, 0])
        correction = np.interp(steps / end, stages, shift) * np.sqrt(variance[_STAGES:])
        variance[_STAGES:] *= 1 - np.interp(steps / end, stages, explained)
        # Each one's squared error given the rest. The median passes over a stray run.
        squares = scaled**2 / np.diagonal(inverse, axis1=1, axis2=2)
        typical = np.median(squares, axis=1) / _MEDIAN_SQUARE
        surprises += trust * len(runs) * np.interp(steps / end, stages, typical)
        count += trust * len(runs)
        shares = np.abs(weights[-1]) / max(np.abs(weights[-1]).sum(), 1e-300)
        leans_on = {runs[k]: float(shares[k]) for k in np.argsort(-shares, kind="stable")}
    # Twins make a history's errors look smaller than a new run's are, so it never narrows this.
    scale = np.maximum((_PRIOR_ERRORS + surprises) / (_PRIOR_ERRORS + count), 1)
    deviation = np.sqrt(variance[_STAGES:] * scale)
    return Outlook(fit.log_loss[_STAGES:] + correction, deviation, error, leans_on)


def correlations(
    curves: Sequence[Curve], ends: np.ndarray, finished: Sequence[Curve], constants: Constants
) -> np.ndarray:
    """Between the errors at the runs' ends. A history takes away much of what they share."""
    fits = [extrapolate(c, end[None], constants) for c, end in zip(curves, ends, strict=True)]
    own, count = Cases.of(curves, fits), len(curves)
    seen = float(np.median([curve.step[-1] for curve in curves] / ends))
    own, runs, cases, _, _ = _kin(own, finished, seen, np.ones(1), constants)
    joint = covariance(own.joined(cases) if runs else own, constants)[0]
    between = joint[count:, :count]
    joint = joint[:count, :count] - between.T @ np.linalg.solve(joint[count:, count:], between)
    return joint / np.sqrt(np.outer(joint.diagonal(), joint.diagonal()))


def _kin(
    own: Cases, finished: Sequence[Curve], seen: float, stages: np.ndarray, constants: Constants
) -> tuple[Cases, list[str], Cases, np.ndarray, float]:
    """`own`, the finished runs that are like it, their back-tests, and how far to trust them."""
    usable = [
        c for c in finished if np.sum(c.until(seen * c.step[-1]).step >= c.schedule.warmup) > 1
    ]
    if not usable:
        return own, [], own, np.empty(0), 0.0
    cases, errors = backtests(usable, seen, stages, constants)
    # Some families keep the steps of their warm-up, and others its share of the run.
    views = [(own, cases), (own.with_warmup_as_share(), cases.with_warmup_as_share())]
    kinships = [likeness(a.traits, b.traits, constants)[0].max(axis=0) for a, b in views]
    nearer = int(np.median(kinships[1]) > np.median(kinships[0]))
    (own, cases), kinship = views[nearer], kinships[nearer]
    chosen = np.argsort(-kinship, kind="stable")[:_MOST_RUNS]
    trust = float(np.interp(kinship.max(), _TRUSTED_KINSHIP, (0, 1)))
    chosen = chosen[(kinship[chosen] >= _LEAST_KINSHIP) & (trust > 0)]
    return own, [usable[k].run for k in chosen], cases.take(chosen), errors[chosen], trust


def _own_backtest(curve: Curve, level: float, constants: Constants) -> tuple[float, float]:
    """The error, and its square in deviations. A curve that the law fits badly shows it here."""
    half = curve.until(curve.step[-1] / 2)
    if np.sum(half.step > curve.schedule.warmup) < 3:
        half = curve.until(curve.step[max(len(curve.step) - 2, 0)])
    if len(half.step) < 3:
        return np.nan, 1.0
    fit = extrapolate(half, curve.bins.step[:1], constants)
    error = float(fit.log_loss[0] - level)
    return error, error**2 / covariance(Cases.of([half], [fit]), constants).item()
