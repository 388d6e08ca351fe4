"""The probability that each of several uncertain outcomes is the best."""

import numpy as np
from numpy.typing import ArrayLike

from fitting.stats.arrays import Floats
from fitting.stats.intervals import DEGREES_OF_FREEDOM
from fitting.stats.threads import one_thread

_MOST_VALUES = 2_000_000  # Draws times outcomes.


@one_thread()
def probability_of_being_best(
    merit: Floats,
    scales: Floats,
    correlation: ArrayLike = 0,
    best: int = 1,
    risks: Floats | None = None,
) -> Floats:
    """Of being among the `best` highest, by draws from a multivariate Student's t about `merit`.

    `correlation` is a matrix, or one number for every pair. `risks` are the probabilities that
    each fails outright.
    """
    random, draws = np.random.default_rng(0), min(max(_MOST_VALUES // len(merit), 200), 20_000)
    order = np.lexsort((scales, merit))  # So that the order of the outcomes does not matter.
    errors = random.standard_normal((draws, len(merit)))
    if (correlation := np.asarray(correlation)).ndim:
        errors = errors @ np.linalg.cholesky(correlation[np.ix_(order, order)]).T
    else:
        errors *= np.sqrt(1 - correlation)
        errors += np.sqrt(correlation) * random.standard_normal((draws, 1))
    errors *= np.sqrt(DEGREES_OF_FREEDOM / random.chisquare(DEGREES_OF_FREEDOM, (draws, 1)))
    errors *= np.maximum(scales[order], 1e-9)  # The floor breaks ties fairly.
    if risks is not None and risks.any():
        errors[random.random(errors.shape) < risks[order]] = -np.inf
    winners = np.argpartition(-merit[order] - errors, best - 1, axis=1)[:, :best]
    return np.bincount(order[winners].ravel(), minlength=len(merit)) / draws
