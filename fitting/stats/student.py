"""Student's t with four degrees of freedom, whose distribution has a closed form."""

import numpy as np

from fitting.stats.arrays import Floats

_NORMAL_80 = 1.2816


def cdf(x: Floats) -> Floats:
    sine = x / np.sqrt(4 + x**2)
    return 0.5 + sine * (3 - sine**2) / 4


def half_width(level: float) -> float:
    """Of the central interval, in scales."""
    sine = 2 * np.sin(np.arcsin(level) / 3)
    return float(2 * sine / np.sqrt(1 - sine**2))


def scale_of(deviation: Floats) -> Floats:
    """Of the t whose 80% interval is that of a normal. Its tails are heavier."""
    return deviation * _NORMAL_80 / half_width(0.8)


def mixture_interval(weights: Floats, centres: Floats, scales: Floats, level: float) -> Floats:
    """(2, points): a mixture's central interval. `centres` and `scales` are (parts, points)."""
    ends = np.array([-1, 1])[:, None, None] * half_width(level) * scales + centres
    low, high = ends.min(axis=1), ends.max(axis=1)
    wanted = np.array([[1 - level], [1 + level]]) / 2
    for _ in range(30):
        middle = (low + high) / 2
        short = weights @ cdf((middle[:, None] - centres) / scales) < wanted
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return (low + high) / 2
