"""A logged loss without its spikes, and in a few bins."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_BINS = 14
_EARLIEST = 0.1  # Of the steps seen. Before it, the loss does not follow the law yet.
_SPIKE_DEVIATIONS = 4
_NOISY, _LEAST_SPIKE = 0.0025, 0.005  # In log loss.
# A rise is no spike once it has lasted for this many values and this share of the steps.
_LASTING_VALUES, _LASTING_SHARE = 3, 0.1


class Bins(NamedTuple):
    """From the latest back."""

    step: np.ndarray
    log_loss: np.ndarray
    variance: np.ndarray  # From the scatter of the logged values.
    scatter: float  # Of one value.


def scatter_of(step: np.ndarray, log_loss: np.ndarray) -> float:
    """From how far the later values lie off the line through their neighbours."""
    first = max(min(len(step) // 2, len(step) - 14), 0)
    x, y = np.log(step[first:]), log_loss[first:]
    if len(x) < 5:
        return 0.0
    share = (x[1:-1] - x[:-2]) / np.maximum(x[2:] - x[:-2], 1e-300)
    off = y[1:-1] - (1 - share) * y[:-2] - share * y[2:]
    # Curvature moves them all one way, and noise does not. Each spike spoils three of them.
    return float(1.8 * np.quantile(np.abs(off - np.median(off)), 0.35))


def level_at(step: np.ndarray, log_loss: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The log loss. In a noisy log, the median of the values within 1% of the run."""
    reach, level = 0.01 * step[-1], np.interp(wanted, step, log_loss)
    if scatter_of(step, log_loss) > _NOISY:
        spans = np.searchsorted(step, [wanted - reach, wanted + reach]).T
        for index, (first, last) in enumerate(spans):
            if last - first > 2:
                level[index] = np.median(log_loss[first:last])
    return level


def above_best(step: np.ndarray, log_loss: np.ndarray) -> tuple[np.ndarray, float]:
    """Each value less the lowest level held before it, and the most that noise explains."""
    window = int(np.clip(len(step) // 20, 3, 101))
    level = pd.Series(log_loss).rolling(window, min_periods=1).median().to_numpy(copy=True)
    level[0] = log_loss[:2].max()  # One value is no level.
    level[1:2] = level[0]
    best = np.r_[np.inf, np.minimum.accumulate(level)[:-1]]
    return log_loss - best, _SPIKE_DEVIATIONS * scatter_of(step, log_loss)


def lasting_rise(step: np.ndarray, above: np.ndarray) -> int | None:
    """The index from which every value is `above`, if that is too long for a spike."""
    first = int(np.flatnonzero(~above)[-1]) + 1
    if len(step) - first < _LASTING_VALUES or step[first] > (1 - _LASTING_SHARE) * step[-1]:
        return None
    return first


def spikes(step: np.ndarray, log_loss: np.ndarray) -> np.ndarray:
    excess, limit = above_best(step, log_loss)
    above = excess > max(_LEAST_SPIKE, limit)
    if (first := lasting_rise(step, above)) is not None:
        above[first:] = False
    # On a steep curve, a small spike is still below the level of a few values ago.
    return above | (np.diff(log_loss, prepend=log_loss[0]) > max(_LEAST_SPIKE, 1.5 * limit))


def binned(step: np.ndarray, log_loss: np.ndarray, warmup: float) -> Bins:
    """Medians, in bins that narrow toward the latest step. The warm-up counts only if it must."""
    first = min(int(np.searchsorted(step, max(warmup, _EARLIEST * step[-1]))), len(step) - 2)
    step, log_loss = step[max(first, 0) :], log_loss[max(first, 0) :]
    scatter = scatter_of(step, log_loss)
    age = (np.log(step[-1] / step) / -np.log(_EARLIEST)) ** 0.7
    edges = np.flatnonzero(np.diff(np.minimum(age * _BINS, _BINS - 1).astype(int))) + 1
    starts, stops = np.r_[0, edges][::-1], np.r_[edges, len(step)][::-1]
    medians = [np.median(log_loss[start:stop]) for start, stop in zip(starts, stops, strict=True)]
    middles = (step[(starts + stops - 1) // 2] + step[(starts + stops) // 2]) / 2
    return Bins(middles, np.array(medians), 1.5 * scatter**2 / (stops - starts), scatter)
