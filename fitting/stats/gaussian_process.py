"""Gaussian-process regression over named inputs (Rasmussen and Williams 2006, chapter 2).

A kernel is a sum of terms, each amplitude(a) x correlation(a, b) x amplitude(b). Amplitudes have a
leading axis, so one process holds many settings of its hyperparameters, which share the work.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from fitting.stats.arrays import Floats, Inputs
from fitting.stats.threads import one_thread

Correlation = Callable[[Inputs, Inputs], Any]  # Element by element, with broadcasting.


class Term(NamedTuple):
    correlation: Correlation
    amplitude: Callable[[Inputs], Floats]  # (settings, points)


Kernel = Sequence[Term]


def distance(a: Inputs, b: Inputs, lengths: Mapping[str, float]) -> Floats:
    """Euclidean, over the inputs that have a length scale."""
    return np.sqrt(sum(((a[name] - b[name]) / length) ** 2 for name, length in lengths.items()))


def dot(name: str) -> Correlation:
    """Of an input that is (features, points)."""

    def correlation(a: Inputs, b: Inputs) -> Floats:
        left, right = a[name], b[name]
        return left[..., 0].T @ right if left.ndim > right.ndim else np.sum(left * right, axis=0)

    return correlation


def matern(vector: str | None = None, **lengths: float) -> Correlation:
    """Matérn 3/2. `vector` names a further input of (features, points), whose lengths are 1."""

    def correlation(a: Inputs, b: Inputs) -> Floats:
        scaled = np.sqrt(3) * distance(a, b, lengths)
        if vector:
            squares = np.sum(a[vector] ** 2, axis=0) + np.sum(b[vector] ** 2, axis=0)
            scaled = np.sqrt(scaled**2 + 3 * (squares - 2 * dot(vector)(a, b)).clip(0))
        return (1 + scaled) * np.exp(-scaled)

    return correlation


def exponential(**lengths: float) -> Correlation:
    return lambda a, b: np.exp(-distance(a, b, lengths))


def linear(*names: str, of: Callable[[Floats], Floats] = np.positive) -> Correlation:
    """The dot product of a function of these inputs."""
    return lambda a, b: sum(of(a[name]) * of(b[name]) for name in names)


def constant(a: Inputs, b: Inputs) -> Floats:
    return np.ones(np.broadcast(*(next(iter(side.values())) for side in (a, b))).shape)


def as_rows(inputs: Inputs) -> Inputs:
    """So that they broadcast against other inputs, to a matrix."""
    return {name: values[..., None] for name, values in inputs.items()}


def _factors(kernel: Kernel, a: Inputs, b: Inputs) -> list[tuple[Floats, Floats, Floats]]:
    """Each term's amplitudes at `a`, correlations (a, b), and amplitudes at `b`."""
    matrices = {each: each(as_rows(a), b) for each in {term.correlation for term in kernel}}
    return [(amplitude(a), matrices[each], amplitude(b)) for each, amplitude in kernel]


def prior_covariance(kernel: Kernel, a: Inputs, b: Inputs) -> Any:
    """(settings, a, b)."""
    return sum(
        left[..., None] * matrix * right[:, None] for left, matrix, right in _factors(kernel, a, b)
    )


def prior_variance(kernel: Kernel, at: Inputs) -> Any:
    """(settings, points)."""
    return sum(amplitude(at) ** 2 * correlation(at, at) for correlation, amplitude in kernel)


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianProcess:
    """Its prior mean is zero. K is the covariance of the observed values, noise included.

    Attributes:
      whitener: (settings, observed, observed): the inverse of K's Cholesky factor.
      whitened: (settings, observed): the values, times that.
      coefficients: (settings, observed): the values, times the inverse of K.
    """

    kernel: Kernel
    inputs: Inputs
    whitener: Floats
    whitened: Floats
    coefficients: Floats

    @classmethod
    @one_thread()
    def of(cls, kernel: Kernel, inputs: Inputs, noise: Floats) -> Self:
        """With values of zero, until `given` others. `noise` has their variances."""
        covariance = prior_covariance(kernel, inputs, inputs)
        np.einsum("sii->si", covariance)[...] += noise
        whitener = scipy.linalg.inv(np.linalg.cholesky(covariance), assume_a="lower triangular")
        return cls(kernel, inputs, whitener, *np.zeros((2, *whitener.shape[:2])))

    @one_thread()
    def given(self, values: Floats) -> Self:
        whitened = np.matvec(self.whitener, values)
        coefficients = np.vecmat(whitened, self.whitener)
        return dataclasses.replace(self, whitened=whitened, coefficients=coefficients)

    def select(self, settings: Any) -> Self:
        def only_these(term: Term) -> Term:
            return Term(term.correlation, lambda at: term.amplitude(at)[settings])

        arrays = (each[settings] for each in (self.whitener, self.whitened, self.coefficients))
        return type(self)(list(map(only_these, self.kernel)), self.inputs, *arrays)

    @property
    def log_evidence(self) -> Floats:
        """(settings,): the logarithm of the marginal likelihood."""
        densities = self.whitener.diagonal(0, 1, 2) / np.sqrt(2 * np.pi)
        return np.sum(np.log(densities) - self.whitened**2 / 2, axis=1)

    def leave_one_out(self) -> tuple[Floats, Floats]:
        """(settings, observed): each value less what the others predict, and that's variance."""
        variances = 1 / np.sum(self.whitener**2, axis=1)
        return self.coefficients * variances, variances

    @one_thread()
    def mean(self, at: Inputs) -> Any:
        """(settings, points)."""
        factors = _factors(self.kernel, self.inputs, at)
        return sum((self.coefficients * left) @ matrix * right for left, matrix, right in factors)

    @one_thread()
    def weights(self, at: Inputs) -> Floats:
        """(settings, points, observed): how much each observed value counts in the mean."""
        return self._explained(at) @ self.whitener

    @one_thread()
    def variance(self, at: Inputs) -> Floats:
        """(settings, points), without noise."""
        return prior_variance(self.kernel, at) - np.sum(self._explained(at) ** 2, axis=2)

    @one_thread()
    def covariance(self, at: Inputs, shares: Floats) -> Floats:
        """(points, points), without noise: the average over the settings, in these `shares`."""
        factors = _factors(self.kernel, at, at)
        prior = sum((shares * left.T) @ right * matrix for left, matrix, right in factors)
        explained = np.hstack(list(self._explained(at) * np.sqrt(shares)[:, None, None]))
        return prior - explained @ explained.T

    def _explained(self, at: Inputs) -> Floats:
        return prior_covariance(self.kernel, at, self.inputs) @ self.whitener.mT
