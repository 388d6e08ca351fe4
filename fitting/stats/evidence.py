"""Bayesian model averaging: settings of the hyperparameters, weighted by marginal likelihood."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fitting.stats.arrays import Floats


class Average(NamedTuple):
    """`weights` are those of the `kept` settings, and add up to 1."""

    kept: NDArray[np.intp]
    weights: Floats
    log_evidence: float  # Of all the settings together.

    @classmethod
    def by_evidence(cls, log_joint: Floats, negligible: float = 1e-4) -> Self:
        """`log_joint` is each setting's log evidence plus its log prior probability."""
        log_joint = np.nan_to_num(log_joint, nan=-1e300)
        total = np.logaddexp.reduce(log_joint)
        weights = np.exp(log_joint - total)
        kept = np.flatnonzero(weights >= negligible)
        return cls(kept, weights[kept] / weights[kept].sum(), float(total))

    def disagreement(self, means: Floats) -> Floats:
        """(points, points): the covariance of the kept settings' `means` (settings, points)."""
        apart = means - self.weights @ means
        return (self.weights * apart.T) @ apart
