"""Abrupt changes in a log loss, and what came of each: a spike, a step, or neither as yet."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from fitting.stats.outliers import DIVERGED
from loss_curves.smoothing import scatter_of

SPIKE, STEP, OPEN, STUCK = "spike", "step", "open", "stuck"
_MOST_BLOCKS = 200  # A denser log is judged by the medians of as many.
_LEAST_RISE, _LEAST_FALL = 0.015, 0.03  # A cool-down's last evaluations fall by a few percent.
_DEVIATIONS = 6
_NEIGHBOURS = 11
_LOOKBACK = 0.5  # In log steps, for the trend.
_SETTLED = 5  # Blocks after a jump, before it is judged.
_LONGEST_SPIKE = 0.3  # As a share of the steps before it.
_LONGEST_DIP = 3  # Blocks.
BLOWN_UP = 0.4
_WHOLE_FACTOR = 0.01


class Jump(NamedTuple):
    kind: str  # OPEN is too recent to judge, or recovering. STUCK is a rise that is neither.
    first: int  # The index of its first value,
    stop: int  # and of the first after it.
    size: float  # In log loss.


class Blocks(NamedTuple):
    starts: np.ndarray  # Indices, and one more for the end.
    time: np.ndarray  # In log steps.
    level: np.ndarray
    scatter: float

    @classmethod
    def of(cls, step: np.ndarray, log_loss: np.ndarray) -> "Blocks":
        size = -(-len(step) // _MOST_BLOCKS)
        starts = np.arange(len(step) % size, len(step) + 1, size)
        time, level = (
            np.median(values[starts[0] :].reshape(-1, size), axis=1)
            for values in (np.log(step), log_loss)
        )
        return cls(starts, time, level, scatter_of(np.exp(time), level))


def find_jumps(step: np.ndarray, log_loss: np.ndarray) -> Iterator[Jump]:
    blocks, done = Blocks.of(step, log_loss), 0
    if len(blocks.time) < _SETTLED:
        return
    gaps, changes = np.diff(blocks.time) + 1e-12, np.diff(blocks.level)
    # The median of slopes that steadily flatten is the middle one, so a smooth curve has no jump.
    usual = scipy.ndimage.median_filter(changes / gaps, _NEIGHBOURS, mode="mirror")
    sizes = changes - usual * gaps
    nearby = scipy.ndimage.median_filter(np.abs(sizes), 2 * _NEIGHBOURS - 1, mode="mirror")
    noise = _DEVIATIONS * np.maximum(1.5 * nearby, 1.4 * blocks.scatter)
    rises = np.minimum(sizes, changes) > np.maximum(noise, _LEAST_RISE)
    falls = -sizes > np.maximum(np.maximum(noise, _LEAST_FALL), -2 * usual * gaps)
    falls[:2] = False  # A run's first values fall in any way.
    usable = np.ones(len(blocks.time), bool)  # On the present level, and in no spike.
    for at in (np.flatnonzero(rises | falls) + 1).tolist():
        if at <= done:
            continue
        kind, stop, size = _outcome(blocks, at, *_before(blocks, at, usable))
        if kind != SPIKE and rises[at - 1] and (dip := dip_before(blocks.level, at)) > done:
            usable[dip:at] = False
            yield Jump(SPIKE, int(blocks.starts[dip]), int(blocks.starts[at]), -size)
            continue
        usable[slice(at) if kind == STEP else slice(at, stop)], done = False, stop
        yield Jump(kind, _first_value(log_loss, blocks, at, size), int(blocks.starts[stop]), size)


def dip_before(level: np.ndarray, at: int) -> int:
    """Where the dip began that the rise `at` only ends, or 0. A steep curve hides its fall."""
    after = level[at : at + _SETTLED]
    if len(after) < _LONGEST_DIP or np.median(after[1:]) > after[0] - _LEAST_RISE / 3:
        return 0
    starts = range(at - 1, max(at - 1 - _LONGEST_DIP, 0), -1)
    return next((start for start in starts if level[start - 1] > after[0]), 0)


def _before(blocks: Blocks, at: int, usable: np.ndarray) -> tuple[float, float]:
    """The level and the slope just before a jump."""
    time, level = (values[:at][usable[:at]] for values in (blocks.time, blocks.level))
    time = time - blocks.time[at - 1]
    first = max(min(int(np.searchsorted(time, -_LOOKBACK)), len(time) - 3), 0)
    time, level = time[first:], level[first:]
    if len(time) < 2:
        return float(level[-1]), 0.0
    slope = min(scipy.stats.theilslopes(level, _flattening(time)).slope, 0)
    return float(np.median((level - slope * _flattening(time))[-3:])), slope


def _flattening(time: np.ndarray) -> np.ndarray:
    """What a loss is nearly linear in: its slope flattens as the square root of the steps."""
    return -2 * np.expm1(-time / 2)


def _outcome(blocks: Blocks, at: int, level: float, slope: float) -> tuple[str, int, float]:
    """The jump's kind, the first block that is not part of it, and its size."""
    time = blocks.time[at:] - blocks.time[at - 1]
    change, trend = blocks.level[at:] - level, slope * _flattening(time)
    off = change - trend
    sign = np.sign(blocks.level[at] - blocks.level[at - 1])
    height = np.maximum.accumulate(sign * off)
    in_time = (time < np.log1p(_LONGEST_SPIKE)) | (np.arange(len(time)) <= _SETTLED)
    is_near = np.abs(off) < DIVERGED + np.abs(trend)  # A dip may run straight into a spike.
    if (back := in_time & is_near & (sign * off < np.minimum(height / 4, DIVERGED))).any():
        stop, left = int(back.argmax()), np.r_[sign * off, np.inf]
        while left[stop] > _LEAST_RISE and left[stop + 1] < 0.8 * left[stop]:  # Its tail.
            stop += 1
        return SPIKE, at + stop, float(sign * height[stop])
    end, size = len(blocks.time), float(np.median(off[:_SETTLED]))
    if len(time) < _SETTLED:
        return OPEN, end, size
    recovers = height[-1] - sign * off[-1] > max(height[-1] / 4, 3 * blocks.scatter)
    recovers &= sign * (off[len(off) // 2] - off[-1]) > abs(off[-1]) / 10
    if recovers and in_time[-1]:
        return OPEN, end, size
    if size < DIVERGED or _follows(trend[in_time], change[in_time], size):
        return STEP, at + 1, size
    is_long = len(time) >= 2 * _SETTLED or size > BLOWN_UP
    return STUCK if is_long else OPEN, end, size


def _follows(trend: np.ndarray, change: np.ndarray, size: float) -> bool:
    """Whether a far higher loss goes on falling as before, which one that blew up does not."""
    if not np.ptp(trend):
        return False
    fit = scipy.stats.linregress(trend, change)
    # Summing over accumulated batches, in place of averaging, multiplies by a whole number.
    is_whole = abs(size - np.log(np.round(np.exp(min(size, 10))))) < _WHOLE_FACTOR
    is_falling = fit.slope > 3 * fit.stderr or is_whole
    return bool(is_falling and 0.4 - 2 * fit.stderr < fit.slope < 2 + 2 * fit.stderr)


def _first_value(log_loss: np.ndarray, blocks: Blocks, at: int, size: float) -> int:
    """Where the values of the two blocks around a jump split best."""
    start, stop = blocks.starts[at - 1], blocks.starts[at + 1]
    middle = (blocks.level[at - 1] + blocks.level[at]) / 2
    after = np.sign((log_loss[start:stop] - middle) * size)
    return int(start + np.cumsum(after[:-1]).argmin() + 1)
