"""The law's errors: how large they are, how runs share them, and what finished runs say of them.

    error(run) = gain x f(run) + trend x g(run) + noise

The gain and the trend are the changes that the law forecasts, and f and g are Gaussian processes
over runs. Each finished run is forecast from the same share of its steps, and the errors that this
makes correct the running one, as far as the two are similar. Arrays have a leading axis of steps.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitting.stats import gaussian_process as gp
from fitting.stats.arrays import Floats, Inputs
from fitting.stats.intervals import NORMAL_80
from loss_curves.constants import Constants
from loss_curves.law import Curve, Extrapolation, extrapolate
from loss_curves.smoothing import level_at

_SHAPE_AT = np.linspace(0.25, 1, 8)  # The shares of a run at which schedules are compared.
_STAGES = 13  # At which the finished runs' errors are taken.
_SAME_SHARE = 0.03  # In the logarithm of the share of a run that has been seen.
_MOST_RUNS = 48  # The most similar.
_LEAST_SIMILARITY = 0.1
# Another family's errors would mislead. A history counts from nothing to fully as its nearest run's
# similarity goes between these.
_TRUSTED_SIMILARITY = (0.35, 0.7)
_MOST_SCATTER = 0.005  # Beyond it a loss is a batch's, and its level is what is forecast.
# How many errors the constants count for, when a family's own show larger ones.
_PRIOR_ERRORS = 4
_SIZE_TREND = 0.4  # The errors' slope in size that is to be expected, over the errors themselves.
# A new size brings other changes, of which a history knows nothing. It leaves this of the variance.
_SAME_SIZE, _LEFT_AT_A_NEW_SIZE = 0.1, 0.4
_SHORTEST_BACKTEST = 0.4  # In log steps.
_MEDIAN_SQUARE = 0.455  # Of a normal deviate.


class Outlook(NamedTuple):
    log_loss: Floats  # (steps,)
    deviation: Floats  # (steps,)
    backtest_error: float  # Of the latest level, forecast from half of the steps seen.
    leans_on: dict[str, float]  # The finished runs' shares in the correction of the end.


class Similar(NamedTuple):
    """The finished runs that are similar to some running ones, whose inputs are `running`."""

    running: Inputs
    runs: list[str]
    inputs: Inputs
    errors: Floats  # (stages, runs)
    trust: float


def inputs_of(curves: Sequence[Curve], fits: Sequence[Extrapolation]) -> Inputs:
    """Each is (runs,), but the `gain`, the `trend` and the `scatter`, which are (steps, runs)."""

    def of_one(curve: Curve, fit: Extrapolation) -> dict[str, Floats | float]:
        schedule = curve.schedule
        shape = schedule.at(_SHAPE_AT * schedule.end) / schedule.peak
        return {
            "run": id(curve),
            "size": curve.size,
            "peak": np.log(curve.peak),
            "steps": np.log(schedule.end),
            "warmup": np.log(schedule.warmup + 1e-3 * schedule.end),
            "slope": np.log(fit.slope + 0.005),
            "level": fit.level,
            **{f"shape_{index}": share for index, share in enumerate(shape)},
            "gain": fit.gain * curve.strangeness,
            "trend": fit.trend,
            "scatter": fit.variance + min(curve.bins.scatter, _MOST_SCATTER) ** 2,
        }

    rows = list(map(of_one, curves, fits))
    return {name: np.array([row[name] for row in rows]).T for name in rows[0]}


def _distance(a: Inputs, b: Inputs, constants: Constants) -> Floats:
    names = ("peak", "steps", "warmup", "slope", "level")
    lengths = {name: getattr(constants, f"{name}_length") for name in names}
    of_shape = constants.shape_length * np.sqrt(len(_SHAPE_AT))
    return gp.distance(a, b, lengths | {f"shape_{i}": of_shape for i in range(len(_SHAPE_AT))})


def kernel(constants: Constants, size: float | None = None) -> gp.Kernel:
    """With a `size`, the errors may also have a trend in size, which is counted from there."""

    def correlation(a: Inputs, b: Inputs) -> Floats:
        apart, share = _distance(a, b, constants), constants.similar_share
        # A smoother kernel for twins would carry a trend in the errors on past the largest size.
        twins = constants.twin_share * np.exp(-apart)
        shared = share * np.exp(-apart / constants.similar_length) + (1 - share) * twins
        by_size = 0 if size is None else _SIZE_TREND**2 * (a["size"] - size) * (b["size"] - size)
        return np.where(a["run"] == b["run"], 1, shared) + by_size

    return [
        gp.Term(correlation, lambda at: constants.gain_error * at["gain"]),
        gp.Term(correlation, lambda at: constants.trend_error * at["trend"]),
    ]


def noise_variance(at: Inputs, constants: Constants) -> Floats:
    return at["scatter"] + constants.least_error**2


def variance_of(at: Inputs, constants: Constants) -> Floats:
    """(steps, runs): of the errors, with no history."""
    return gp.prior_variance(kernel(constants), at) + noise_variance(at, constants)


def process_of(
    inputs: Inputs, errors: Floats, constants: Constants, size: float | None = None
) -> gp.GaussianProcess:
    noise = noise_variance(inputs, constants)
    return gp.GaussianProcess.of(kernel(constants, size), inputs, noise).given(errors)


def backtests(
    finished: Sequence[Curve], seen: float, stages: Floats, constants: Constants
) -> tuple[Inputs, Floats]:
    """From the share `seen` of each run, and the errors (stages, runs) at later shares of it."""
    cut = [curve.until(seen * curve.step[-1]) for curve in finished]
    steps = [stages * curve.step[-1] for curve in finished]
    fits = [extrapolate(*pair, constants) for pair in zip(cut, steps, strict=True)]
    truth = [level_at(c.step, c.log_loss, at) for c, at in zip(finished, steps, strict=True)]
    inputs = {**inputs_of(cut, fits), "run": np.array(list(map(id, finished)))}
    return inputs, np.subtract(truth, [fit.log_loss for fit in fits]).T


@dataclasses.dataclass(frozen=True)
class History:
    """Finished runs. Running ones that are about as far along share their back-tests."""

    finished: Sequence[Curve]
    _done: dict[int, tuple[list[str], Inputs, Floats]] = dataclasses.field(default_factory=dict)

    def backtests(self, seen: float, constants: Constants) -> tuple[list[str], Inputs, Floats]:
        """The runs that were past their warm-up at the share `seen`, and their back-tests."""
        if (key := round(np.log(seen) / _SAME_SHARE)) not in self._done:
            usable = [
                curve
                for curve in self.finished
                if np.sum(curve.until(seen * curve.step[-1]).step >= curve.schedule.warmup) > 1
            ]
            stages = np.linspace(seen, 1, _STAGES)
            found = backtests(usable, seen, stages, constants) if usable else ({}, np.empty(0))
            self._done[key] = [curve.run for curve in usable], *found
        return self._done[key]


def outlook(curve: Curve, steps: Floats, history: History, constants: Constants) -> Outlook:
    end = max(curve.schedule.end, curve.step[-1])
    stages = np.linspace(curve.step[-1] / end, 1, _STAGES)
    # Together, since the law's grid follows the farthest step.
    whole = extrapolate(curve, np.r_[stages * end, steps], constants)
    staged, fit = whole.at(slice(_STAGES)), whole.at(slice(_STAGES, None))
    log_loss, variance = fit.log_loss, variance_of(inputs_of([curve], [fit]), constants)[:, 0]
    error, unexplained = _own_backtest(curve, fit.level, steps, constants)
    scale, leans_on = np.ones(len(steps)), {}

    def at_steps(values: Floats) -> Floats:
        return np.interp(steps / end, stages, values)

    if similar := _similar(
        inputs_of([curve], [staged]), history, stages[0], slice(None), constants
    ):
        own, runs, inputs, errors, trust = similar
        process = process_of(inputs, errors, constants, curve.size)
        before = variance_of(own, constants)[:, 0]
        after = (process.variance(own) + noise_variance(own, constants))[:, 0]
        # In deviations, so that it follows a sudden cool-down between two stages.
        shift = trust * process.mean(own)[:, 0] / np.sqrt(before)
        log_loss = log_loss + at_steps(shift) * np.sqrt(variance)
        left = 1 - trust * (2 - trust) * at_steps(1 - after / before)
        if abs(curve.size - inputs["size"]).min() > _SAME_SIZE:
            left = np.maximum(left, _LEFT_AT_A_NEW_SIZE)
        variance, unexplained = left * variance, left * unexplained
        # The median passes over a stray run.
        misses, variances = process.leave_one_out()
        typical = np.median(misses**2 / variances, axis=1) / _MEDIAN_SQUARE
        count = trust * len(runs)
        # Twins make a history's errors look smaller than a new run's are, so it never narrows this.
        scale = np.maximum((_PRIOR_ERRORS + count * at_steps(typical)) / (_PRIOR_ERRORS + count), 1)
        shares = np.abs(process.weights(own)[-1, 0])
        leans_on = dict(zip(runs, (shares / max(shares.sum(), 1e-300)).tolist(), strict=True))
    return Outlook(log_loss, np.sqrt(variance * scale + unexplained), error, leans_on)


def correlations(
    curves: Sequence[Curve], ends: Floats, history: History, constants: Constants
) -> Floats:
    """Between the errors at the runs' ends. A history takes away much of what they share."""
    fits = [extrapolate(c, end[None], constants) for c, end in zip(curves, ends, strict=True)]
    own, seen = inputs_of(curves, fits), np.median([curve.step[-1] for curve in curves] / ends)
    if similar := _similar(own, history, float(seen), slice(-1, None), constants):
        process = process_of(similar.inputs, similar.errors, constants)
        covariance = process.covariance(similar.running, np.ones(1))
    else:
        (covariance,) = gp.prior_covariance(kernel(constants), own, own)
    covariance += np.diag(noise_variance(own, constants)[0])
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def _similar(
    own: Inputs, history: History, seen: float, stages: slice, constants: Constants
) -> Similar | None:
    runs, inputs, errors = history.backtests(seen, constants)
    if not runs:
        return None

    def similarity(view: tuple[Inputs, ...]) -> Floats:
        apart = _distance(gp.as_rows(view[0]), view[1], constants)
        return np.exp(-apart.min(axis=0) / constants.similar_length)

    # Some families keep the steps of their warm-up, and others its share of the run.
    as_share = tuple({**at, "warmup": at["warmup"] - at["steps"]} for at in (own, inputs))
    own, inputs = max((own, inputs), as_share, key=lambda view: np.median(similarity(view)))
    similarities = similarity((own, inputs))
    if not (trust := float(np.interp(similarities.max(), _TRUSTED_SIMILARITY, (0, 1)))):
        return None
    chosen = np.argsort(-similarities, kind="stable")[:_MOST_RUNS]
    chosen = chosen[similarities[chosen] >= _LEAST_SIMILARITY]
    inputs = {
        name: values[stages, chosen] if values.ndim > 1 else values[chosen]
        for name, values in inputs.items()
    }
    return Similar(own, [runs[k] for k in chosen], inputs, errors[stages, chosen], trust)


def _own_backtest(
    curve: Curve, level: float, steps: Floats, constants: Constants
) -> tuple[float, Floats]:
    """The error of the latest level, and the variance that it adds at `steps`.

    What lies outside the back-test's own band is taken to go on growing, in log steps.
    """
    later = curve.step[curve.step > curve.schedule.warmup]
    if len(later) < 4:
        later = curve.step[-4:]
    if len(later) < 4:
        return np.nan, 0 * steps
    half, now = curve.until(max(curve.step[-1] / 2, later[max(len(later) // 3, 2)])), curve.step[-1]
    fit = extrapolate(half, curve.bins.step[:1], constants)
    error = float(fit.log_loss[0] - level)
    usual = variance_of(inputs_of([half], [fit]), constants).item() + curve.bins.variance[0]
    growth = np.log(steps / now) / max(np.log(now / half.step[-1]), _SHORTEST_BACKTEST)
    return error, max(error**2 - NORMAL_80**2 * usual, 0) * growth**2
