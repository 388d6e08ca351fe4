"""Turns histories of any length and spacing into a fixed number of tokens.

Every feature is a continuous function of the scores and of the steps as fractions of the last
one. So the unit of `step` cannot matter, and rounding a log barely moves its forecast.
"""

from typing import Any, NamedTuple

import numpy as np

from foretrain.logs.histories import Histories

# Differences are measured in this unit, about the scatter between two evaluations.
UNIT = 0.02
# Where the history is summarised, as fractions of the last step.
KNOTS = np.array([0.03, 0.12, 0.25, 0.45, 0.65, 0.85, 1.0])
# Trends weigh an observation by its elapsed fraction to these powers: long to short memory.
MEMORIES = (0.7, 2.0, 5.0)
LEVEL_KNOTS = np.linspace(0, 1, 11)
SUMMARY_SIZE, CONTEXT_SIZE, TOKEN_SIZE = 19, 27, 4
LONGEST_RATIO = 100  # A farther target gets this one's forecast: training stops well short of it.


class Features(NamedTuple):
    level: np.ndarray  # (series,) the recent score, from which the change is predicted
    summary: np.ndarray  # (series, SUMMARY_SIZE) trends and noise of the series itself
    context: np.ndarray  # (series, CONTEXT_SIZE) the same, of the run's tasks
    tokens: np.ndarray  # (series, knots, TOKEN_SIZE)


def ordered_quantiles(median: Any, distances: Any) -> list[Any]:
    """Five quantiles that cannot cross, from the positive `distances` (..., 4) between them."""
    below, above = median - distances[..., 1], median + distances[..., 2]
    return [below - distances[..., 0], below, median, above, above + distances[..., 3]]


def describe(histories: Histories) -> Features:
    elapsed, value = histories.elapsed, np.clip(histories.value, 0, 1)
    level = histories.mean(value, elapsed**4)
    change = (value - level[histories.series]) / UNIT
    trends = [_trend(histories, change, elapsed**memory) for memory in MEMORIES]
    roughness, evidence = _roughness(histories, change)
    gain = -histories.mean(change, (elapsed + 0.01) ** -0.5)
    # Scores seldom truly fall, so falls measure noise even where there are only two points.
    fall = np.maximum(-np.diff(change, prepend=0), 0)
    fall[histories.first] = 0
    fall = 3 * histories.mean(fall, elapsed)
    latest = change[histories.last]
    shared = np.arcsinh(
        np.stack([*(t[0] for t in trends), trends[1][3], roughness, fall, gain, latest], 1)
    )
    summary = np.column_stack(
        [
            shared,
            *(np.arcsinh(column) for trend in trends for column in trend[1:3]),
            np.arcsinh(histories.mean(change**3, elapsed) / (1 + roughness) ** 3),
            4 * level - 2,
            np.log(level * (1 - level) + 0.005) + 2,
            np.minimum(np.log1p(evidence), 4) - 1.5,
            np.sqrt(elapsed[histories.first]),
        ]
    )
    return Features(
        level.astype(np.float32),
        summary.astype(np.float32),
        _context(histories.run, shared, level, gain).astype(np.float32),
        _tokens(histories, change, level).astype(np.float32),
    )


def _trend(histories: Histories, change: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """A weighted line in log step: slope, mean, how well the slope is known, and scatter."""
    x = np.log(histories.elapsed + 0.01)
    mean_x, mean = histories.mean(x, weights), histories.mean(change, weights)
    x, change = x - mean_x[histories.series], change - mean[histories.series]
    leverage = histories.total(weights * x * x)
    # The constant pulls a slope that rests on almost nothing toward zero.
    slope = histories.total(weights * x * change) / (leverage + 0.05)
    scatter = np.sqrt(histories.mean((change - slope[histories.series] * x) ** 2, weights))
    return [slope, mean, np.sqrt(np.minimum(leverage, 10)), 3 * scatter]


def _roughness(histories: Histories, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far points lie from the line through their neighbours, and the weight behind that."""
    x = np.log(histories.elapsed)
    before, after = x - np.roll(x, 1), np.roll(x, -1) - x
    inner = np.ones(len(x), bool)
    inner[histories.first] = inner[histories.last] = False
    share = np.divide(before, before + after, out=np.zeros_like(x), where=inner & (before > 0))
    line = (1 - share) * np.roll(change, 1) + share * np.roll(change, -1)
    weights = inner * histories.elapsed
    evidence = histories.total(weights)
    return 3 * histories.total(weights * np.abs(change - line)) / (evidence + 0.01), evidence


def _hats(position: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position's two nearest knots and its share in each, both (2, positions)."""
    place = np.interp(position, knots, np.arange(len(knots)))
    lower = np.minimum(place.astype(int), len(knots) - 2)
    return np.stack([lower, lower + 1]), np.stack([lower + 1 - place, place - lower])


def _tokens(histories: Histories, change: np.ndarray, level: np.ndarray) -> np.ndarray:
    knot, share = _hats(histories.elapsed, KNOTS)
    cell = (histories.series * len(KNOTS) + knot).ravel()

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell, values.ravel(), len(histories) * len(KNOTS)).reshape(
            -1, len(KNOTS)
        )

    weight = total(share)
    # A knot with few observations near it falls back on the interpolated curve.
    curve = (histories.at(np.arange(len(histories))[:, None], KNOTS) - level[:, None]) / UNIT
    mean = (total(share * change) + 0.5 * curve) / (weight + 0.5)
    spread = total(share * np.abs(change - mean.ravel()[cell].reshape(2, -1))) / (weight + 0.5)
    rise = np.diff(mean, axis=1, prepend=mean[:, :1])
    return np.stack(
        [
            np.arcsinh(mean),
            np.arcsinh(rise),
            np.arcsinh(2 * spread),
            np.minimum(np.log1p(weight), 3),
        ],
        axis=-1,
    )


def _context(
    run: np.ndarray, shared: np.ndarray, level: np.ndarray, gain: np.ndarray
) -> np.ndarray:
    """Averages over the run's other tasks: all, those that learn, and those at a like level."""
    values = np.column_stack([shared, np.ones(len(run))])

    def totals(group: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sums over each series' group, without the series itself."""
        weighted = (weights[..., None] * values).reshape(-1, values.shape[1])
        sums = np.stack([np.bincount(group.ravel(), column) for column in weighted.T], axis=1)
        return sums[group] - weights[..., None] * values

    def average(others: np.ndarray) -> np.ndarray:
        weight = np.maximum(others[:, -1:], 0)
        return np.column_stack([others[:, :-1], weight]) / (weight + 1)

    knot, share = _hats(level, LEVEL_KNOTS)
    alike = (share[..., None] * totals(run * len(LEVEL_KNOTS) + knot, share)).sum(0)
    everyone = totals(run, np.ones(len(run)))
    learners = totals(run, np.clip(gain / 2, 0, 1) ** 2)
    return np.column_stack([average(everyone), average(learners), average(alike)])
