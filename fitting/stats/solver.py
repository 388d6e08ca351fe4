"""A bounded, robust least-squares solver for many small problems at once, in float64."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.stats.arrays import Array, Floats
from fitting.stats.gauss_newton import RUNNING, State, Status, advance
from foretrain.io.errors import InputError, suggest

_COMPLEX_STEP = 1e-100


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """`x` is (problems, parameters). The rest are (problems,), and `status` holds `Status`."""

    x: NDArray[np.float64]
    objective: NDArray[np.float64]
    status: NDArray[np.int32]
    iterations: NDArray[np.int32]

    def best_of(self, tries: int) -> "Solution":
        """Of each `tries` in a row. At the same optimum, one that converged is preferred."""
        handicap = np.where(self.status == Status.CONVERGED, 1, 1 + 1e-9 * np.sign(self.objective))
        best = (self.objective * handicap).reshape(-1, tries).argmin(axis=1)
        best += tries * np.arange(len(best))
        return Solution(*(values[best] for values in vars(self).values()))


def solve(
    residuals: Callable[..., Array],
    starts: ArrayLike,
    *,
    weights: ArrayLike,
    data: Mapping[str, ArrayLike] | None = None,
    shared: Mapping[str, ArrayLike] | None = None,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    loss: str | Callable[[Array, Array], Array] = "huber",
    scale: float = 1e-3,
    tolerance: float = 1e-11,
    max_iterations: int = 500,
) -> Solution:
    """Minimises `sum(weights * loss(residuals(x, **data, **shared)))` for each problem.

    One program is compiled for each residual function, loss and shape of a single problem. So
    define the function once, at the top of a module, and pad rows to a few lengths.

    Args:
      residuals: A JAX function from one problem's `x` (parameters,) to its residuals (rows,).
      starts: (problems, parameters), or (problems, starts, parameters) to keep the best of several.
      weights: (problems, rows) or (rows,). A row of weight 0 is ignored, whatever it holds.
      data: Arrays with a leading axis of problems. Each problem receives its own slice.
      shared: Arrays that every problem receives whole.
      lower, upper: Bounds, (parameters,) or (problems, parameters). Equal bounds pin a parameter.
      loss: "huber", "soft-l1", "squares" (half the square), or a JAX function of residuals and
        `scale` that acts on each element.
      scale: The size of residual at which a robust loss turns from quadratic to linear.
      tolerance: Stops once a step promises less than this share of the objective.
      max_iterations: The most evaluations for one start.
    """
    from fitting.stats.batched import huber, minimise_all, soft_l1  # JAX is slow to import.

    # Least squares is Huber's loss with no tails, and so shares its compiled program.
    named = {"huber": (huber, scale), "squares": (huber, 1e100), "soft-l1": (soft_l1, scale)}
    if isinstance(loss, str):
        if loss not in named:
            raise InputError(f"There is no objective {loss!r}. {suggest(loss, named)}")
        loss, scale = named[loss]
    starts = np.asarray(starts, np.float64)
    starts = starts[:, None] if starts.ndim == 2 else starts
    count, tries, size = starts.shape
    problems = {
        "weights": np.broadcast_to(weights, (count, np.shape(weights)[-1])),
        "lower": np.broadcast_to(np.asarray(lower, np.float64), (count, size)),
        "upper": np.broadcast_to(np.asarray(upper, np.float64), (count, size)),
        "data": {name: np.asarray(value) for name, value in (data or {}).items()},
    }
    settings = {
        "shared": {name: np.asarray(value) for name, value in (shared or {}).items()},
        "scale": np.float64(scale),
        "tolerance": np.float64(tolerance),
        "max_iterations": np.int32(max_iterations),
    }
    return Solution(*minimise_all(residuals, loss, starts, problems, settings)).best_of(tries)


def solve_without_jax(
    residuals: Callable[[Array], Array], starts: Floats, scale: float, **limits: Any
) -> Solution:
    """One problem with Huber's loss, by the same steps. It ends before JAX would be imported.

    `residuals` takes x as (parameters, …, 1), and must be analytic: its derivatives are complex
    steps. `limits` are as for `solve`.
    """
    limits |= {end: limits[end][:, None] for end in ("lower", "upper")}
    state = State.at(np.clip(starts.T, limits["lower"], limits["upper"]))
    state, nudges = State(*map(np.copy, state)), 1j * _COMPLEX_STEP * np.eye(starts.shape[1])
    with np.errstate(all="ignore"):
        while (running := state.status == RUNNING).any():
            own = State(*(values[..., running] for values in state))
            nudged = residuals((own.trial[:, None] + nudges[..., None])[..., None])
            residual, jacobian = nudged.real[0], nudged.imag / _COMPLEX_STEP
            slope, bend = residual.clip(-scale, scale), np.abs(residual) <= scale
            extra = np.where(bend, 0, slope / residual)
            left = np.concatenate([jacobian * bend, jacobian * extra, slope[None]])
            moments = np.einsum("isr,jsr->ijs", left, jacobian)
            own = advance(own, np.sum(slope * (residual - slope / 2), axis=1), moments, limits)
            for values, new in zip(state, own, strict=True):
                values[..., running] = new
    return Solution(state.x.T, state.objective, state.status, state.iterations).best_of(len(starts))
