"""One damped Gauss-Newton step of a bounded, robust least-squares fit, in NumPy or in JAX.

A robust loss has little or no curvature in its tails, where most residuals of a real table lie.
Reweighted least squares gives them a safe but far too large curvature, so that part is faded out
while steps succeed and brought back when one fails.

In JAX the arrays are one problem's. In NumPy they have a further, last axis of problems.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fitting.stats.arrays import Array

RUNNING = -1


class Status(enum.IntEnum):
    """How one problem ended. A failure never raises, and never disturbs the other problems."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    STALLED = 2
    NOT_FINITE = 3


class State(NamedTuple):
    trial: Array
    x: Array
    objective: Array
    moments: Array  # (2p + 1, p): the true curvature, the tails' extra curvature, the gradient.
    damping: Array
    fade: Array
    iterations: Array
    status: Array

    @classmethod
    def at(cls, start: Array) -> "State":
        xp, size, problems = start.__array_namespace__(), len(start), start.shape[1:]
        return cls(
            trial=start,
            x=start,
            objective=xp.full(problems, np.inf, np.float64),
            moments=xp.zeros((2 * size + 1, *start.shape)),
            damping=xp.full(problems, 5e-4, np.float64),
            fade=xp.ones(problems),
            iterations=xp.zeros(problems, np.int32),
            status=xp.full(problems, RUNNING, np.int32),
        )


def _solve_positive(matrix: Array, vector: Array, rows: Array) -> Array:
    """Gauss-Jordan elimination. At this size a LAPACK call costs more than the arithmetic."""
    xp = matrix.__array_namespace__()
    system = xp.concatenate([matrix, vector[:, None]], axis=1)
    for i in range(len(vector)):
        pivot_row = system[i] / system[i, i]
        system = xp.where(rows == i, pivot_row, system - system[:, i, None] * pivot_row)
    return system[:, -1]


def advance(state: State, objective: Array, moments: Array, limits: Mapping[str, Any]) -> State:
    """From the trial's `objective` and `moments` to the next trial.

    `limits` has the bounds `lower` and `upper`, the `tolerance` and `max_iterations`.
    """
    xp, size = state.x.__array_namespace__(), len(state.x)
    lower, upper = limits["lower"], limits["upper"]
    better = (objective < state.objective) & xp.isfinite(sum(moments[-1]))
    x = xp.where(better, state.trial, state.x)
    objective = xp.where(better, objective, state.objective)
    moments = xp.where(better, moments, state.moments)
    growth = xp.where(state.fade < 1, 2, 8)
    damping = xp.maximum(state.damping * xp.where(better, 1 / 5, growth), 1e-12)
    fade = xp.clip(state.fade * xp.where(better, 1 / 3, 10), 1e-4, 1)

    gradient = moments[-1]
    curvature = moments[:size] + fade * moments[size:-1]
    free = ~(((x <= lower) & (gradient >= 0)) | ((x >= upper) & (gradient <= 0)))
    # The floor keeps a parameter that the residuals ignore from making the system singular.
    diagonal = xp.stack([curvature[i, i] for i in range(size)])
    ridge = damping * (diagonal + 1e-12 * sum(diagonal)) + 1e-300
    rows = np.arange(size).reshape(size, *[1] * x.ndim)
    system = xp.where(free & free[:, None], curvature, 0)
    system += xp.where(rows == rows[:, 0], xp.where(free, ridge, 1), 0)
    move = -_solve_positive(system, xp.where(free, gradient, 0), rows)

    # Heavy damping shrinks the predicted gain without bringing the optimum any nearer.
    gain = -xp.sum(gradient * move, axis=0) * xp.maximum(damping / 1e-4, 1)
    settled = xp.all(xp.abs(move) * (1 + damping) <= 1e-12 * (1 + xp.abs(x)), axis=0)
    iterations, status = state.iterations + 1, state.status
    for ended, outcome in (
        (iterations >= limits["max_iterations"], Status.OUT_OF_ITERATIONS),
        (damping > 1e8, Status.STALLED),
        ((gain <= limits["tolerance"] * objective) | settled, Status.CONVERGED),
        (~xp.isfinite(objective), Status.NOT_FINITE),
    ):
        status = xp.where(ended, np.int32(outcome), status)
    trial = xp.clip(x + move, lower, upper)
    return State(trial, x, objective, moments, damping, fade, iterations, status)
