"""Central intervals: of Student's t, of a mixture of them, and of draws.

Errors of extrapolation have heavier tails than a normal's, so every model here uses one t.
"""

from typing import Any

import numpy as np
import scipy

from fitting.stats.arrays import Floats

DEGREES_OF_FREEDOM = 4
NORMAL_80 = 1.2816  # The half-width of a normal's 80% interval, in deviations.
_LEAST_DECADES = 0.3


def cdf(x: Floats) -> Floats:
    return scipy.special.stdtr(DEGREES_OF_FREEDOM, x)


def half_width(level: float) -> float:
    """In units of the t's scale."""
    return float(scipy.special.stdtrit(DEGREES_OF_FREEDOM, (1 + level) / 2))


def scale_of(deviation: Floats) -> Floats:
    """Of the t whose 80% interval is that of a normal."""
    return deviation * NORMAL_80 / half_width(0.8)


def unexpected_error(errors: Floats, half_widths: Floats, decades: Floats) -> float:
    """The root mean square of a back-test's `errors` beyond its intervals, per decade of reach."""
    unexpected = np.nan_to_num(errors**2 - half_widths**2, nan=1, posinf=1)
    return float(np.sqrt(max(np.mean(unexpected / decades.clip(_LEAST_DECADES) ** 2), 0)))


def of_draws(draws: Floats, level: float) -> Any:
    """(2, …): along the first axis."""
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)


def of_mixture(weights: Floats, centres: Floats, scales: Floats, level: float) -> Floats:
    """(2, points). `centres` and `scales` are (components, points)."""
    from scipy.optimize.elementwise import find_root

    def surplus(end: Floats, share: Floats, point: Any) -> Floats:
        standard = (end - centres[:, point]) / scales[:, point]
        return np.tensordot(weights, cdf(standard), 1) - share

    # The mixture's end lies among its components' ends.
    ends = centres + np.array([-1, 1])[:, None, None] * half_width(level) * scales
    bracket = (ends - scales / 100).min(axis=1), (ends + scales / 100).max(axis=1)
    shares, points = np.array([[1 - level], [1 + level]]) / 2, np.arange(centres.shape[1])
    return find_root(surplus, bracket, args=(shares, points), tolerances={"xatol": 1e-9}).x
