"""The model behind a prediction.

    ln(loss) = law(N, D) + misfit(N, D) + transient(N, D) + noise

The law's coefficients have a normal prior. The misfit and the transient are Gaussian processes, and
the noise follows Student's t. The inputs are `log_params`, `log_tokens`, and the `excess` of
ln(loss) that a pilot fit expects. Like ln(loss) here, all are measured from the best runs. The
pilot also gives `on_plateau`, from 0 for a run that has left the plateau to 1.

Further variables add two processes: their linear `effects`, and what those leave at a `position`.
"""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from fitting.predict.priors import Hyperparameters, Prior
from fitting.stats.arrays import Array, Floats, Inputs
from fitting.stats.gaussian_process import GaussianProcess, Kernel, Term, dot, matern
from fitting.stats.intervals import DEGREES_OF_FREEDOM
from fitting.stats.laplace import Gaussian, Normal, fit_laplace, student_weights

_EM_ROUNDS = 3
_LARGE_EFFECT, _AWAY = 0.05, 0.4  # In ln(loss), and in position.
# In ln(loss), for each factor of e by which repeated data is discounted: some runs then overfit.
MISS_BY_DISCOUNT = 0.15
_LEAST_NOISE = 0.2  # On a plateau, as a share of the noise below it.


def coupled_law(x: Array, at: Inputs) -> tuple[Array, Array]:
    """The logarithm of E + (a^(1/k) + b^(1/k))^k, and its Jacobian (…, points, 6).

    a = A / N^alpha and b = B / D^beta, so k = 1 is the Chinchilla law. A smaller k sharpens the
    IsoFLOP curves without steepening the frontier, which that law cannot do.

    `x` holds ln(loss) at the origin; the logits of E's share of the loss there, and of the size
    term's share of the rest; ln sqrt(alpha beta); ln(alpha / beta); and ln k.
    """
    xp = x.__array_namespace__()
    level, floor, balance, exponent, tilt, coupling = x

    def log_share(logit: Array) -> Array:
        return -xp.logaddexp(0, -logit)

    k = xp.exp(coupling)
    by_size = xp.exp(exponent + tilt / 2) * at["log_params"]
    by_data = xp.exp(exponent - tilt / 2) * at["log_tokens"]
    size_term = log_share(balance) - by_size / k
    both = xp.logaddexp(size_term, log_share(-balance) - by_data / k)
    reducible = log_share(-floor) + k * both
    total = xp.logaddexp(log_share(floor), reducible)

    rest, of_size = xp.exp(reducible - total), xp.exp(size_term - both)
    by_size, by_data = of_size * by_size, (1 - of_size) * by_data
    slopes = (
        xp.ones_like(total),
        xp.exp(log_share(-floor)) - rest,
        rest * k * (of_size - xp.exp(log_share(balance))),
        -rest * (by_size + by_data),
        -rest * (by_size - by_data) / 2,
        rest * (k * both + by_size + by_data),
    )
    return level + total, xp.stack(slopes, axis=-1)


def capped_law(x: Array, at: Inputs) -> tuple[Array, Array]:
    """The logarithm of (U^-s + P^-s)^(-1/s), and its Jacobian (…, points, 8).

    U is the coupled law, and P is a plateau above it. A curve steepens as it leaves a plateau,
    which U alone cannot do. s = 2 gives the envelope of Rosenfeld et al. (2019).

    `x` holds U's coefficients, ln P and ln s.
    """
    xp = x.__array_namespace__()
    (uncapped, slopes), plateau, s = coupled_law(x[:-2], at), x[-2], xp.exp(x[-1])
    capped = -xp.logaddexp(-s * uncapped, -s * plateau) / s
    share = xp.exp(s * (capped - uncapped))
    own = xp.stack([1 - share, share * uncapped + (1 - share) * plateau - capped], axis=-1)
    return capped, xp.concat([share[..., None] * slopes, own], axis=-1)


def kernel(settings: Hyperparameters, prior: Prior, largest_excess: float) -> Kernel:
    def transient(at: Inputs) -> Floats:
        """A cube leaves the level, slope and bend at the best runs to the law."""
        share = -np.expm1(-at["excess"].clip(0, max(largest_excess, 0)))
        return settings.transient * (share / prior.transient_share) ** 3

    def interaction(at: Inputs) -> Floats:
        """What a parabola leaves of an effect grows with the effect. At the best runs' values
        there is none, or it would stand in for the misfit."""
        away = np.minimum(np.linalg.norm(at["position"], axis=0) / _AWAY, 1)
        own = settings.interaction * away * (1 + np.abs(at["effect"]) / _LARGE_EFFECT)
        return own + MISS_BY_DISCOUNT * at["discount"]

    lengths = {"log_params": prior.misfit_length, "log_tokens": prior.misfit_length}
    smooth = matern(None, **lengths)
    terms = [Term(smooth, lambda _: settings.misfit), Term(smooth, transient)]
    if settings.interaction.any():
        terms.append(Term(dot("effects"), lambda _: np.ones_like(settings.misfit)))
        terms.append(Term(matern("position", **lengths), interaction))
    return terms


def noise_variance(settings: Hyperparameters, at: Inputs) -> Floats:
    """Runs far above the best are short, over-trained or badly tuned, and count for less.

    Runs on a plateau agree with each other, however well they were trained.
    """
    growth = 1 + settings.noise_growth * (at["excess"].clip(0) + np.abs(at.get("effect", 0)))
    own = settings.noise * growth * (1 - at["on_plateau"]).clip(_LEAST_NOISE)
    return own**2 + (MISS_BY_DISCOUNT / 2 * at.get("discount", 0)) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class LossModel:
    """The posterior under each setting of the hyperparameters, which is every array's first axis.

    Attributes:
      x, x_covariance: The law's coefficients, in the Laplace approximation.
      process: Given the runs' residuals about the law.
    """

    settings: Hyperparameters
    x: Floats
    x_covariance: Floats
    log_evidence: Floats
    process: GaussianProcess

    @classmethod
    def fit(
        cls, settings: Hyperparameters, prior: Prior, inputs: Inputs, log_losses: Floats
    ) -> Self:
        terms = kernel(settings, prior, inputs["excess"].max())
        law = functools.partial(capped_law, at=inputs)
        priors = list(map(Normal, settings.law_mean, settings.law_deviation))
        variances = noise_variance(settings, inputs)
        x, weights = settings.law_mean, np.ones_like(variances)
        for _ in range(_EM_ROUNDS):
            process = GaussianProcess.of(terms, inputs, noise := variances / weights)
            fits = [
                fit_laplace(law, Gaussian(log_losses, whitener), normal, start)
                for whitener, normal, start in zip(process.whitener, priors, x, strict=True)
            ]
            x, x_covariance, log_occam_factor = map(np.array, zip(*fits, strict=True))
            process = process.given(log_losses - law(x.T[..., None])[0])
            of_weights = DEGREES_OF_FREEDOM / 2 * np.sum(np.log(weights) - weights + 1, axis=1)
            log_evidence = process.log_evidence + log_occam_factor + of_weights
            # Each run's noise is this share of its miss when it is left out.
            misses, miss_variances = process.leave_one_out()
            share = noise / miss_variances
            weights = student_weights(((share * misses) ** 2 + noise * (1 - share)) / variances)
        return cls(settings, x, x_covariance, log_evidence, process)

    def select(self, kept: Any) -> Self:
        settings = self.settings.select(kept)
        x, covariance, evidence = self.x[kept], self.x_covariance[kept], self.log_evidence[kept]
        return type(self)(settings, x, covariance, evidence, self.process.select(kept))

    def mean(self, at: Inputs) -> Floats:
        return self._law(at)[0] + self.process.mean(at)

    def variance(self, at: Inputs) -> Floats:
        """Of a new run, noise included."""
        of_the_law = np.sum(self._law_factor(at) ** 2, axis=2)
        return of_the_law + self.process.variance(at) + noise_variance(self.settings, at)

    def covariance(self, at: Inputs, shares: Floats) -> Floats:
        """(points, points), without noise: the average over the settings, in these `shares`."""
        factor = np.hstack(list(self._law_factor(at) * np.sqrt(shares)[:, None, None]))
        return factor @ factor.T + self.process.covariance(at, shares)

    def _law(self, at: Inputs) -> tuple[Floats, Floats]:
        return capped_law(self.x.T[..., None], at)

    def _law_factor(self, at: Inputs) -> Floats:
        """A square root of the coefficients' part of the covariance. Near the runs, the process
        makes up for a change in the law."""
        undone = self.process.weights(at) @ self._law(self.process.inputs)[1]
        return (self._law(at)[1] - undone) @ np.linalg.cholesky(self.x_covariance)
