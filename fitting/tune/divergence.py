"""The rate above which runs diverge, and how it moves with scale. Points are as in `bowls`."""

import dataclasses
from typing import Any

import numpy as np

from fitting.stats.arrays import Floats
from fitting.tables.sweeps import Trials

# Means and deviations: ln(cliff / best rate) at the origin, and its powers of N, D and the batch.
_BELIEFS = np.array([(1.2, 1.0), (-0.6, 0.25), (0.0, 0.15), (0.25, 0.25)]).T
_SOFTNESS = 0.2  # In ln(rate): the odds of diverging grow by e over this much.
_MOST_STEPS, _SETTLED = 200, 1e-6


def _terms(size: Any, data: Any, batch: Any) -> Floats:
    return np.stack(np.broadcast_arrays(1.0, size, data, batch), axis=-1)


def _logistic(x: Floats) -> Floats:
    return (1 + np.tanh(x / 2)) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Cliff:
    """A logistic regression with a prior, in the Laplace approximation."""

    x: Floats
    covariance: Floats

    @classmethod
    def of(cls, trials: Trials, origin: Floats) -> "Cliff | None":
        """None if no run diverged."""
        if not trials.diverged.any():
            return None
        judged = trials.diverged | np.isfinite(trials.loss)
        size, data, rate, batch = trials.logs[:, judged] - origin[:, None]
        terms, (mean, deviation) = _terms(size, data, batch) / _SOFTNESS, _BELIEFS
        x = mean
        for _ in range(_MOST_STEPS):
            risks = _logistic(rate / _SOFTNESS - terms @ x)
            curvature = (terms.T * risks * (1 - risks)) @ terms + np.diag(deviation**-2)
            pull = terms.T @ (risks - trials.diverged[judged]) - (x - mean) / deviation**2
            step = np.linalg.solve(curvature, pull)
            x = x + step / max(1, np.abs(step).max() / _SOFTNESS)
            if step @ pull < _SETTLED:
                break
        return cls(x, np.linalg.inv(curvature))

    def rate(self, size: Any, data: Any, batch: Any) -> Floats:
        """Where half of the runs diverge."""
        return _terms(size, data, batch) @ self.x

    def risk(self, points: Any) -> Floats:
        """The probability of diverging, which allows for the doubt about where the cliff is."""
        size, data, rate, batch = points
        terms = _terms(size, data, batch)
        doubt = np.sum(terms @ self.covariance * terms, axis=-1)
        return _logistic((rate - terms @ self.x) / np.sqrt(_SOFTNESS**2 + np.pi * doubt / 8))
