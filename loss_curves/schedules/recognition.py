"""The decay that a run's logged rates lie on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from foretrain.io.numbers import step_text
from loss_curves.schedules.descriptions import decay_in_words
from loss_curves.schedules.schedule import DECAYS, EXPONENTIAL, INVERSE_SQRT, Schedule

_MISFIT = 0.01  # Of the fall so far.
_LEAST_FALL = 5  # In units of the last digit.
_USUAL = ("linear", "cosine", "sqrt")
_RARE = 2  # How many times as well any other shape must fit.


class Candidate(NamedTuple):
    shape: str
    start: float
    peak: float
    final: float
    rates: np.ndarray  # At the logged steps.


def recognised(so_far: Schedule, end: float) -> tuple[str, Schedule] | None:
    """The decay to `end`, in words and as a schedule."""
    first, top = np.flatnonzero(so_far.rate >= so_far.peak * (1 - 1e-6))[[0, -1]]
    if top + 3 >= len(so_far.step):
        return None
    later = np.unique(np.linspace(top + 1, len(so_far.step) - 1, 200).astype(int))
    step, rate = so_far.step[later], so_far.rate[later] / so_far.peak
    digit, fall = _last_digit(so_far.rate[later]) / so_far.peak, 1 - rate.min()
    if digit * _LEAST_FALL > fall:
        digit = 0.0
    # The decay began between two logged steps, or earlier if rounding hides its start.
    hidden = max(so_far.step[first], so_far.step[top] - np.ptp(step) * np.sqrt(2 * digit / fall))
    earliest = min(so_far.step[top - 1] * (top > 2), hidden)
    starts = np.r_[np.linspace(earliest, step[0], 81)[:-1], so_far.step[first]]
    fitting = [
        each
        for each in _candidates(step, rate, starts, end)
        if 0.995 - digit < each.peak < 1.2 + 2 * (top <= 2 and each.shape == INVERSE_SQRT)
        and np.abs(each.rates - rate).max() <= _MISFIT * fall + digit
    ]
    if not fitting:
        return None
    shape, start, peak, final, _ = min(
        fitting, key=lambda c: np.linalg.norm(c.rates - rate) * _RARE ** (c.shape not in _USUAL)
    )
    found = Schedule.shaped(end, 0, start, shape, final / peak).with_peak(peak * so_far.peak)
    share = found.rate[-1] / found.peak
    return f"{decay_in_words(shape)} to {share:.0%} of the peak at step {step_text(end)}", found


def _last_digit(rates: np.ndarray) -> float:
    """What the last printed digit of the highest rates is worth."""
    highest = rates[rates >= 10 ** np.floor(np.log10(max(rates.max(), 1e-300)))]
    digits = 10 ** (np.floor(np.log10(max(rates.max(), 1e-300))) - np.arange(1, 7))
    is_whole = np.abs((counts := highest / digits[:, None]) - counts.round()) < 1e-3
    return float(digits[is_whole.all(axis=1)].max(initial=0)) if len(highest) else 0.0


def _candidates(
    step: np.ndarray, rate: np.ndarray, starts: np.ndarray, end: float
) -> Iterator[Candidate]:
    for start in starts:
        u = (step - start) / (end - start)
        for shape in _USUAL:
            left = DECAYS[shape](u)
            (final, fall), *_ = np.linalg.lstsq(np.column_stack([u**0, left]), rate)
            if final < 0:
                final, fall = 0.0, left @ rate / (left @ left)
            yield Candidate(shape, start, final + fall, final, final + fall * left)
        if rate.min() > 0:
            slope, level = np.polyfit(u, np.log(rate), 1)
            peak, final = np.exp([level, level + slope])
            yield Candidate(EXPONENTIAL, start, peak, final, np.exp(level + slope * u))
        if start > 0:
            peak = np.mean(rate * np.sqrt(step / start))
            yield Candidate(INVERSE_SQRT, start, peak, 0.0, peak * np.sqrt(start / step))
