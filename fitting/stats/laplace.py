"""The Laplace approximation: a normal about the posterior's mode, for any mean function.

The curvature is Gauss-Newton's, so the mean function needs only its first derivatives.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from fitting.stats.arrays import Floats, Mask
from fitting.stats.intervals import DEGREES_OF_FREEDOM
from fitting.stats.threads import one_thread

# From coefficients to the means (observed,) and their Jacobian (observed, coefficients).
MeanFunction = Callable[[Floats], tuple[Floats, Floats]]


class Normal(NamedTuple):
    """A prior on the coefficients, each independent of the others."""

    mean: Floats
    deviation: Floats


class Gaussian(NamedTuple):
    """Values with normal errors.

    `whitener` is the inverse of their deviations, or of the Cholesky factor of their covariance.
    """

    values: Floats
    whitener: Floats

    def residuals(self, mean: Floats, jacobian: Floats) -> tuple[Floats, Floats]:
        """Whose squares add up to -2 ln(likelihood), but for a constant. With their Jacobian."""
        if self.whitener.ndim == 1:
            return self.whitener * (mean - self.values), self.whitener[:, None] * jacobian
        return self.whitener @ (mean - self.values), self.whitener @ jacobian

    def information(self, mean: Floats, jacobian: Floats) -> Floats:
        whitened = self.residuals(mean, jacobian)[1]
        return whitened.T @ whitened


class Bernoulli(NamedTuple):
    """Outcomes whose log-odds are the mean function: a logistic regression."""

    outcomes: Mask

    def residuals(self, mean: Floats, jacobian: Floats) -> tuple[Floats, Floats]:
        """The deviance residuals, and their Jacobian."""
        signs = np.where(self.outcomes, 1, -1)
        residuals = np.sqrt(-2 * scipy.special.log_expit(signs * mean) + 1e-300)
        slopes = -signs * scipy.special.expit(-signs * mean) / residuals
        return residuals, slopes[:, None] * jacobian

    def information(self, mean: Floats, jacobian: Floats) -> Floats:
        probability = scipy.special.expit(mean)
        return (jacobian.T * probability * (1 - probability)) @ jacobian


class Laplace(NamedTuple):
    """The evidence is the likelihood at `x`, times the Occam factor (MacKay 2003, chapter 28)."""

    x: Floats
    covariance: Floats
    log_occam_factor: float


@one_thread()
def fit_laplace(
    function: MeanFunction,
    likelihood: Gaussian | Bernoulli,
    prior: Normal,
    start: Floats | None = None,
) -> Laplace:
    """Finds the mode by Levenberg-Marquardt, from `start` or else from the prior's mean."""
    identity = np.eye(len(prior.mean))

    # In the prior's deviations, z, no coefficient dwarfs another.
    @functools.lru_cache(1)  # SciPy asks for the residuals and for their Jacobian in turn.
    def evaluate(*z: float) -> tuple[Floats, Floats]:
        residuals, jacobian = likelihood.residuals(*function(prior.mean + prior.deviation * z))
        return np.concatenate([residuals, z]), np.vstack([jacobian * prior.deviation, identity])

    z, *_ = scipy.optimize.leastsq(
        lambda z: evaluate(*z)[0],
        (np.zeros_like(prior.mean) if start is None else start - prior.mean) / prior.deviation,
        Dfun=lambda z: evaluate(*z)[1],
        diag=identity.diagonal(),
        factor=1,  # The first step stays near, where the function is roughly linear.
        full_output=True,
    )
    x, scales = prior.mean + prior.deviation * z, np.outer(prior.deviation, prior.deviation)
    precision = identity + likelihood.information(*function(x)) * scales
    log_occam_factor = -(z @ z + np.linalg.slogdet(precision)[1]) / 2
    return Laplace(x, np.linalg.inv(precision) * scales, float(log_occam_factor))


def student_weights(squares: Floats) -> Floats:
    """Student's t as a normal with a weight on each value: the E step of EM.

    `squares` are the expected squares of the errors, in units of the t's scale.
    """
    return (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squares)
