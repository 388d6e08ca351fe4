"""The logistic law and the broken scaling law, fitted by `fitting`'s batched solver."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitting import solve
from foretrain.logs.histories import padded
from neuneu_jax.forecasting.forecaster import Questions

# accuracy = b + a / (1 + exp(-k (x - x0))), with x the log of the loss. The bounds are the paper's.
# In the order a, k, x0, b.
_LOGISTIC_BOUNDS: dict[str, Any] = {"lower": (-2, -100, -10, 0), "upper": (2, 100, 10, 1)}
# 1 - accuracy = a + b x^-c0 (1 + (x/d)^(1/f))^(-c1 f), with x the step over the last observed one.
# The paper does not give its bounds or starts. Ours keep the break among the observations.
# In the order a, ln b, c0, c1, ln d, f.
_BNSL_BOUNDS: dict[str, Any] = {"lower": (0, -9, 0, -1, -5, 0.1), "upper": (1, 1, 2, 2, 0, 2)}
# a's share of the error, c0, c1 and ln d.
_BNSL_STARTS = ((0.5, 0.05, 0.1, -3.0), (0.9, 0.3, 0.0, -1.0))


def _logistic(p: jax.Array, x: jax.Array) -> jax.Array:
    return p[3] + p[0] * jax.nn.sigmoid(p[1] * (x - p[2]))


def _logistic_residuals(p: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return _logistic(p, x) - y


def fit_logistic(losses: Sequence[np.ndarray], accuracies: Sequence[np.ndarray]) -> np.ndarray:
    """One curve (a, k, x0, b) for each pair of arrays, from the paper's starting point."""
    xs = [np.log(loss + 1e-8) for loss in losses]
    starts = [(np.ptp(y), -1, np.median(x), y.min()) for x, y in zip(xs, accuracies, strict=True)]
    weights, x, y = padded(xs, accuracies)
    data = {"x": x, "y": y}
    return solve(
        _logistic_residuals, starts, weights=weights, data=data, loss="squares", **_LOGISTIC_BOUNDS
    ).x


def logistic(curves: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """The accuracy that each of `curves` (n, 4) gives its `loss` (n,), unclipped."""
    return np.asarray(_logistic(jnp.asarray(curves.T), jnp.log(loss + 1e-8)), float)


def _bnsl(p: jax.Array, log_x: jax.Array) -> jax.Array:
    bend = p[5] * jax.nn.softplus((log_x - p[4]) / p[5])
    return 1 - p[0] - jnp.exp(p[1] - p[2] * log_x - p[3] * bend)


def _bnsl_residuals(p: jax.Array, log_x: jax.Array, y: jax.Array) -> jax.Array:
    return _bnsl(p, log_x) - y


def bnsl(questions: Questions) -> np.ndarray:
    """A broken neural scaling law (Caballero et al., 2022) with one break, through each history."""
    histories = questions.histories
    curves = np.empty((len(histories), 6))
    error = np.clip(1 - histories.value[histories.last], 1e-3, 1)
    # Short histories are fitted apart from long ones, or they would be mostly padding.
    sizes = np.ceil(np.log(np.maximum(histories.count, 16)) / np.log(4))
    for size in np.unique(sizes):
        (group,) = np.nonzero(sizes == size)
        rows = [histories.rows(series) for series in group]
        weights, log_x, y = padded(
            [np.log(histories.elapsed[one]) for one in rows], [histories.value[one] for one in rows]
        )
        starts = [
            [(share * e, np.log((1 - share) * e), *shape, 0.5) for share, *shape in _BNSL_STARTS]
            for e in error[group]
        ]
        curves[group] = solve(
            _bnsl_residuals,
            starts,
            weights=weights,
            data={"log_x": log_x, "y": y},
            loss="squares",
            max_iterations=100,
            **_BNSL_BOUNDS,
        ).x
    predicted = _bnsl(jnp.asarray(curves[questions.series].T), jnp.log(questions.ratio))
    return np.clip(np.asarray(predicted, float), 0, 1)
