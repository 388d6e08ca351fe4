"""The law of a loss curve, fitted to the start of one run.

    log loss(t) = level + slope * (progress(t) ** -exponent - 1) / exponent + excess(t)

Progress adds up the learning rate. The excess is what the steps' noise adds to the loss: it follows
a power of the rate with a lag, and a cool-down removes it. That is the idea of the Multi-Power Law
(Luo et al., arXiv 2503.12811). Ours has no unit of step or loss, and its excess grows as a power
of the peak rate that is well below 1.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from fitting.stats.evidence import Average
from loss_curves import smoothing
from loss_curves.constants import Constants
from loss_curves.schedules.schedule import Schedule

USUAL_PEAK = 1e-3
_PEAK_POWER = 0.4  # From the one public sweep of the peak rate alone.
_PROGRESS_POWER = 0.9
_LAG_TAIL = 0.7
_KNOTS = 160
_EXPONENTS, _EXPONENT_SPREAD = np.linspace(0.05, 1.25, 13)[:, None], 0.15
_USUAL_SLOPE = 0.07  # And its spread. It matters only to a very short or noisy log.
# An image classifier's cool-down gained four times what the law says, with no sign of it before.
_LOWEST_USUAL_LOSS, _AT_A_LOW_LOSS, _IN_EPOCHS = 2.5, 3, 6


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One run's log loss, without spikes."""

    run: str
    step: np.ndarray
    log_loss: np.ndarray
    schedule: Schedule
    peak: float = USUAL_PEAK  # The rate that the excess is worked out for.
    size: float = 0.0  # As `reading` gives it. The excess tends to grow with it.
    nats: float = 1.0  # Of a token, in one unit of the loss.
    repeats_data: bool = False

    @property
    def strangeness(self) -> float:
        """How much less is known of its cool-down than of a language model's in one epoch."""
        lower = _LOWEST_USUAL_LOSS / self.nats / np.exp(self.bins.log_loss[0])
        return float(np.clip(lower**3, 1, _AT_A_LOW_LOSS)) * _IN_EPOCHS**self.repeats_data

    @functools.cached_property
    def bins(self) -> smoothing.Bins:
        return smoothing.binned(self.step, self.log_loss, self.schedule.warmup)

    def until(self, step: float) -> "Curve":
        """At least the first value stays."""
        count = max(int(np.searchsorted(self.step, step * (1 + 1e-9), "right")), 1)
        return dataclasses.replace(self, step=self.step[:count], log_loss=self.log_loss[:count])


class Extrapolation(NamedTuple):
    """At each step that was asked for, in log loss."""

    log_loss: np.ndarray
    gain: np.ndarray  # The change since the latest step that is due to the rate,
    trend: np.ndarray  # and that which is due to progress.
    variance: np.ndarray  # From the scatter of the log.
    level: float  # At the latest step.
    slope: float  # The fall for each factor of e in progress.

    def at(self, steps: slice) -> "Extrapolation":
        log_loss, gain, trend, variance = (values[steps] for values in self[:4])
        return self._replace(log_loss=log_loss, gain=gain, trend=trend, variance=variance)


def extrapolate(curve: Curve, steps: np.ndarray, constants: Constants) -> Extrapolation:
    """A Bayesian line for each exponent, averaged over the exponents."""
    bins, count = curve.bins, len(curve.bins.step)
    horizon = max(curve.schedule.end, curve.step[-1], steps.max())
    knots, progress, excess = _response(
        curve.schedule, horizon, constants.rate_power, constants.lag
    )
    everywhere = np.r_[bins.step, steps]
    log_progress = np.log(np.interp(everywhere, knots, progress) + 1e-12)
    excess = np.interp(everywhere, knots, excess) * constants.excess
    excess *= (curve.peak / USUAL_PEAK) ** _PEAK_POWER
    falls = np.expm1(-_EXPONENTS * (log_progress - log_progress[0])) / _EXPONENTS

    age = np.log(bins.step[0] / bins.step)
    weights = 1 / ((constants.misfit + constants.early_misfit * age**2) ** 2 + bins.variance)
    y = bins.log_loss - excess[:count]
    mean = y @ weights / weights.sum()
    falls_off = falls - falls[:, :count] @ weights[:, None] / weights.sum()
    x, later = falls_off[:, :count], falls_off[:, count:]
    precision = x**2 @ weights + _USUAL_SLOPE**-2
    slope = np.maximum((x @ (weights * (y - mean)) + 1 / _USUAL_SLOPE) / precision, 0)
    cost = (y - mean - slope[:, None] * x) ** 2 @ weights + (slope / _USUAL_SLOPE - 1) ** 2
    cost += ((_EXPONENTS[:, 0] - constants.exponent) / _EXPONENT_SPREAD) ** 2
    shares = Average.by_evidence(-cost / 2, negligible=0).weights

    # How much the scatter moves the line. The law's own errors are allowed for elsewhere.
    influence = weights / weights.sum() + (shares / precision * later.T) @ (x * weights)
    unknown_slope = (shares @ later / (shares @ precision) / _USUAL_SLOPE) ** 2
    return Extrapolation(
        mean + shares * slope @ later + excess[count:],
        excess[count:] - excess[0],
        shares * slope @ falls[:, count:],
        influence**2 @ bins.variance + unknown_slope,
        float(mean + shares * slope @ x[:, 0] + excess[0]),
        float(shares @ slope),
    )


@functools.lru_cache(maxsize=4096)
def _response(
    schedule: Schedule, horizon: float, power: float, lag: float
) -> tuple[np.ndarray, ...]:
    """Steps, and at each the progress, and the excess as a share of that of a steady peak rate."""
    # Knots crowd where the rate changes, and early on.
    fine = np.union1d(horizon * np.linspace(0, 1, 200) ** 2, schedule.step)
    change = np.cumsum(np.abs(np.diff(schedule.at(fine), prepend=schedule.rate[0])))
    length = fine / horizon + np.log1p(500 * fine / horizon) / 6 + change / max(change[-1], 1e-300)
    knots = np.interp(np.linspace(0, length[-1], _KNOTS), length, fine)
    rate = schedule.at((knots[1:] + knots[:-1]) / 2) / schedule.peak
    strides = np.diff(knots) / horizon * rate**_PROGRESS_POWER + 1e-15
    progress = np.cumsum(strides)
    since = np.maximum(progress[:, None] - (progress - strides), 0) / progress[:, None]
    excess = (1 - (1 + since / lag) ** -_LAG_TAIL) @ np.diff(rate**power, prepend=0)
    return knots, np.r_[0, progress], np.r_[0, excess]
