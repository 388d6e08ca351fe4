"""The learning rate above which runs diverge, and how it moves with scale.

    P(diverged) = sigmoid((ln lr - a - b ln N - c ln D - d ln batch) / softness)

Points are as for the response surface.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy

from fitting.stats.arrays import Floats
from fitting.stats.laplace import Bernoulli, Laplace, Normal, fit_laplace
from fitting.tables.sweeps import Trials
from fitting.tune.response_surface import TuningPrior


def _features(size: Any, data: Any, batch: Any) -> Floats:
    return np.stack(np.broadcast_arrays(1.0, size, data, batch), axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Divergence:
    fit: Laplace
    softness: float

    @classmethod
    def of(cls, trials: Trials, origin: Floats, prior: TuningPrior) -> "Divergence | None":
        """None if no run diverged."""
        if not trials.diverged.any():
            return None
        judged = trials.diverged | np.isfinite(trials.loss)
        size, data, rate, batch = trials.logs[:, judged] - origin[:, None]
        features = _features(size, data, batch)

        def log_odds(x: Floats) -> tuple[Floats, Floats]:
            return (rate - features @ x) / prior.softness, -features / prior.softness

        normal = Normal(*np.transpose(prior.divergence))
        return cls(
            fit_laplace(log_odds, Bernoulli(trials.diverged[judged]), normal), prior.softness
        )

    def rate(self, size: Any, data: Any, batch: Any) -> Floats:
        """Where half of the runs diverge."""
        return _features(size, data, batch) @ self.fit.x

    def risk(self, points: Any) -> Floats:
        """The probability of diverging, over the posterior, by the probit approximation."""
        size, data, rate, batch = points
        features = _features(size, data, batch)
        variance = np.sum(features @ self.fit.covariance * features, axis=-1)
        softness = np.sqrt(self.softness**2 + np.pi * variance / 8)
        return scipy.special.expit((rate - features @ self.fit.x) / softness)
