"""The posterior under one hypothesis: a law, a smooth misfit, and heavy-tailed noise.

Heights are ln(loss) above the best runs'. Places are (2, points): ln N and ln D about those runs.
The law and the kernel take NumPy or JAX arrays, so that predictions have nothing to compile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitting.predict.priors import Hypothesis
from fitting.stats.arrays import Array, Floats
from fitting.stats.solver import float64_devices

MOST_RUNS = 192  # The cost is the cube of the runs, and more add little.
DEGREES_OF_FREEDOM = 4

_PADDING = 64  # Tables are padded to a multiple of this, and so share compiled programs.
_MISFIT_LENGTH = 6.0  # In ln N and ln D: a misfit changes over a factor of some hundreds.
_TRANSIENT_SHARE = 0.25
_REWEIGHTINGS, _MOST_STEPS, _SETTLED = 3, 60, 1e-4


class Mode(NamedTuple):
    """The Laplace approximation. K is the covariance of the runs about the law."""

    x: Array  # (6,)
    covariance: Array  # (6, 6), of x.
    whitener: Array  # (runs, runs): the inverse of K's Cholesky factor.
    residuals: Array  # (runs,): the runs above the law, whitened.
    jacobian: Array  # (runs, 6), whitened.
    log_evidence: Array


def coupled_law(x: Array, places: Array) -> tuple[Array, Array]:
    """The heights (points,) of E + (a^(1/k) + b^(1/k))^k, and their derivatives (points, 6).

    a = A / N^alpha and b = B / D^beta, so k = 1 is the paper's law. A smaller k sharpens the
    IsoFLOP curves without steepening the frontier, which the paper's law cannot do.

    `x` holds the height at the origin; the logits of E's share of the loss there, and of the size
    term's share of the rest; ln sqrt(alpha beta); ln(alpha / beta); and ln k.
    """
    xp = x.__array_namespace__()
    level, floor, balance, exponent, tilt, coupling = x

    def log_share(logit: Array) -> Array:
        return -xp.logaddexp(0, -logit)

    k = xp.exp(coupling)
    by_size = xp.exp(exponent + tilt / 2) * places[0]
    by_data = xp.exp(exponent - tilt / 2) * places[1]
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
    return level + total, xp.stack(slopes, axis=1)


def correlation(places: Array, others: Array) -> Array:
    """(places, others): Matérn 3/2."""
    xp = places.__array_namespace__()
    squares = (places[0][:, None] - others[0]) ** 2 + (places[1][:, None] - others[1]) ** 2
    distance = xp.sqrt(3 * squares) / _MISFIT_LENGTH
    return (1 + distance) * xp.exp(-distance)


def transient_scale(heights: Array) -> Array:
    """A cube leaves the level, slope and bend at the best runs to the law."""
    return (-heights.__array_namespace__().expm1(-heights.clip(0)) / _TRANSIENT_SHARE) ** 3


def _least_squares(
    hypothesis: Hypothesis, places: Array, heights: Array, whitener: Array, start: Array
) -> tuple[Array, Array, Array]:
    """The mode, with the residuals and the Jacobian of the runs and then of the prior."""

    def evaluate(x: Array) -> tuple[Array, Array, Array]:
        law, slopes = coupled_law(x, places)
        whitened = whitener @ jnp.column_stack([heights - law, slopes])
        residuals = jnp.append(whitened[:, 0], (hypothesis.mean - x) / hypothesis.deviation)
        return x, residuals, jnp.vstack([whitened[:, 1:], jnp.diag(1 / hypothesis.deviation)])

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        best, damping, _, count = state
        x, residuals, jacobian = best
        pull = jacobian.T @ residuals
        move = jnp.linalg.solve(jacobian.T @ jacobian + damping * jnp.eye(len(x)), pull)
        trial = evaluate(x + move)
        better = trial[1] @ trial[1] < residuals @ residuals
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, best)
        return best, jnp.where(better, damping / 5, 10 * damping + 1), pull @ move, count + 1

    state = (evaluate(start), jnp.float64(30), jnp.float64(jnp.inf), 0)
    return jax.lax.while_loop(lambda s: (s[2] > _SETTLED) & (s[3] < _MOST_STEPS), step, state)[0]


@jax.jit
def _mode(
    hypothesis: Hypothesis, near: Array, places: Array, heights: Array, smooth: Array, real: Array
) -> Mode:
    transient = hypothesis.transient * transient_scale(smooth)
    shared = near * (hypothesis.misfit**2 + transient * transient[:, None])
    shared *= real * real[:, None]
    noise, freedom = hypothesis.noise_at(smooth), DEGREES_OF_FREEDOM

    def reweigh(_: Array, state: tuple[Mode, Array]) -> tuple[Mode, Array]:
        """Student's t as a normal with a weight for each run: one step of EM."""
        last, weights = state
        own = jnp.where(real, noise**2 / weights, 1)
        factor = jnp.linalg.cholesky(shared + jnp.diag(own))
        whitener = jax.scipy.linalg.solve_triangular(factor, jnp.diag(real), lower=True)
        x, residuals, jacobian = _least_squares(hypothesis, places, heights, whitener, last.x)
        curvature = jacobian.T @ jacobian
        log_evidence = (
            -residuals @ residuals / 2
            - jnp.log(jnp.diag(factor)).sum()
            - jnp.linalg.slogdet(curvature)[1] / 2
            - jnp.log(hypothesis.deviation).sum()
            + freedom / 2 * (jnp.log(weights) - weights + 1).sum()
        )
        runs = slice(len(heights))
        errors = own * (whitener.T @ residuals[runs])
        squares = errors**2 + own - own**2 * (whitener**2).sum(axis=0)
        weights = jnp.where(real, (freedom + 1) / (freedom + squares / noise**2), 1)
        inverse = jnp.linalg.inv(curvature)
        return Mode(x, inverse, whitener, residuals[runs], jacobian[runs], log_evidence), weights

    size = len(hypothesis.mean)
    blanks = (jnp.eye(size), shared, heights, jnp.zeros((len(heights), size)), jnp.float64(0))
    state = (Mode(hypothesis.mean, *blanks), jnp.ones_like(heights))
    return jax.lax.fori_loop(0, _REWEIGHTINGS, reweigh, state)[0]


def find_modes(
    hypotheses: Sequence[Hypothesis], places: Floats, heights: Floats, smooth: Floats
) -> list[Mode]:
    """For at most `MOST_RUNS` runs. `smooth` are their heights without noise, roughly."""
    count = len(heights)
    padding = (0, -count % _PADDING)
    places = np.pad(places, ((0, 0), padding))
    rows = [np.pad(values, padding) for values in (heights, smooth, np.ones(count))]
    with jax.enable_x64(True), jax.default_device(float64_devices()[0]):
        table = jax.device_put((correlation(places, places), places, *rows))
        modes = jax.device_get([_mode(hypothesis, *table) for hypothesis in hypotheses])
    return [
        mode._replace(
            whitener=mode.whitener[:count, :count],
            residuals=mode.residuals[:count],
            jacobian=mode.jacobian[:count],
        )
        for mode in modes
    ]
