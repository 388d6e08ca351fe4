"""The one rule that says that a run has diverged."""

import numpy as np

from fitting.stats.arrays import Floats, Mask

DIVERGED = 0.1  # In ln(loss).


def noise_limit(residuals: Floats) -> float:
    """The most that noise explains: six deviations, estimated from the median absolute residual."""
    return float(6 * 1.4826 * np.median(np.abs(residuals)))


def has_diverged(excess: Floats, limit: float = 0.0) -> Mask:
    """Whether each loss is 10% above what it should be, and more than the noise `limit` above.

    `excess` is in ln(loss), and infinite where the loss was not finite. Each question knows what
    a loss should be: that of a law, of a repeat, of a lower learning rate, or the run's own best.
    """
    return excess > max(DIVERGED, limit)
