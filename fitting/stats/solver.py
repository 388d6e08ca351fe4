"""A bounded, robust least-squares solver for many small problems at once.

Damped Gauss-Newton steps in float64. A robust loss has little or no curvature in its tails, where
most residuals of a real table lie. Reweighted least squares gives them a safe but far too large
curvature, so that part is faded out while steps succeed and brought back when one fails.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from numpy.typing import ArrayLike, NDArray

from foretrain.io.errors import InputError, suggest

Residuals = Callable[..., jax.Array]
Loss = Callable[[jax.Array, jax.Array], jax.Array]

# Problems per device and call. A fixed count lets one compiled program serve any number of them.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 256, 4096
_CHUNK_ELEMENTS = 2**22
_RUNNING = -1


class Status(enum.IntEnum):
    """How one problem ended. A failure never raises, and never disturbs the other problems."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    STALLED = 2
    NOT_FINITE = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """`x` is (problems, parameters). The rest are (problems,), and `status` holds `Status`."""

    x: NDArray[np.float64]
    objective: NDArray[np.float64]
    status: NDArray[np.int32]
    iterations: NDArray[np.int32]


def huber(residual: jax.Array, scale: jax.Array) -> jax.Array:
    size = jnp.abs(residual)
    return jnp.where(size <= scale, residual**2 / 2, scale * (size - scale / 2))


def soft_l1(residual: jax.Array, scale: jax.Array) -> jax.Array:
    return residual**2 / (1 + jnp.sqrt(1 + (residual / scale) ** 2))


def _named_loss(loss: str | Loss, scale: float) -> tuple[Loss, float]:
    # Least squares is Huber's loss with no tails, and so shares its compiled program.
    named = {"huber": (huber, scale), "squares": (huber, 1e100), "soft-l1": (soft_l1, scale)}
    if callable(loss):
        return loss, scale
    if loss not in named:
        raise InputError(f"There is no objective {loss!r}. {suggest(loss, named)}")
    return named[loss]


class _State(NamedTuple):
    trial: jax.Array
    x: jax.Array
    objective: jax.Array
    moments: jax.Array  # (2p + 1, p): the true curvature, the tails' extra curvature, the gradient.
    damping: jax.Array
    fade: jax.Array
    iterations: jax.Array
    status: jax.Array


def _evaluate(
    residuals: Residuals, loss: Loss, scale: jax.Array, weights: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    residual, push = jax.linearize(residuals, x)
    used = weights > 0  # Padding may hold anything, NaN included.
    residual = jnp.where(used, residual, 0)
    jacobian = jnp.where(used, jax.vmap(push)(jnp.eye(len(x))), 0)

    ones = jnp.ones_like(residual)
    (value, slope), (_, bend) = jax.jvp(
        lambda r: jax.jvp(lambda r: loss(r, scale), (r,), (ones,)), (residual,), (ones,)
    )
    bend = jnp.maximum(bend, 0)
    extra = jnp.where(residual == 0, 0, jnp.maximum(slope / residual - bend, 0))
    # One product gives every sum over the rows. It is quickest if the right side is laid out by
    # row and a multiple of four wide, and the ones that fill it up sum the objective.
    left = jnp.concatenate([jacobian * bend, jacobian * extra, slope[None], value[None]]) * weights
    right = jnp.pad(jacobian.T, ((0, 0), (0, 4 - len(x) % 4)), constant_values=1)
    sums = left @ jax.lax.optimization_barrier(right)
    return sums[-1, -1], sums[:-1, : len(x)]


def _solve_positive(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination. At this size a LAPACK call costs more than the arithmetic."""
    system = jnp.concatenate([matrix, vector[:, None]], axis=1)
    rows = jnp.arange(len(vector))[:, None]
    for i in range(len(vector)):
        pivot_row = system[i] / system[i, i]
        system = jnp.where(rows == i, pivot_row, system - system[:, i, None] * pivot_row)
    return system[:, -1]


def _minimise(
    residuals: Residuals, loss: Loss, settings: dict[str, Any], problem: dict[str, Any]
) -> tuple[jax.Array, ...]:
    lower, upper = problem["lower"], problem["upper"]
    size = len(lower)

    def bound_residuals(x: jax.Array) -> jax.Array:
        return residuals(x, **problem["data"], **settings["shared"])

    def step(state: _State) -> _State:
        objective, moments = _evaluate(
            bound_residuals, loss, settings["scale"], problem["weights"], state.trial
        )
        better = (objective < state.objective) & jnp.isfinite(sum(moments[-1]))
        x = jnp.where(better, state.trial, state.x)
        objective = jnp.where(better, objective, state.objective)
        moments = jnp.where(better, moments, state.moments)
        growth = jnp.where(state.fade < 1, 2, 8)
        damping = jnp.maximum(state.damping * jnp.where(better, 1 / 5, growth), 1e-12)
        fade = jnp.clip(state.fade * jnp.where(better, 1 / 3, 10), 1e-4, 1)

        gradient = moments[-1]
        curvature = moments[:size] + fade * moments[size:-1]
        free = ~(((x <= lower) & (gradient >= 0)) | ((x >= upper) & (gradient <= 0)))
        # The floor keeps a parameter that the residuals ignore from making the system singular.
        diagonal = jnp.stack([curvature[i, i] for i in range(size)])
        ridge = damping * (diagonal + 1e-12 * sum(diagonal)) + 1e-300
        system = jnp.where(free & free[:, None], curvature, 0) + jnp.diag(jnp.where(free, ridge, 1))
        move = -_solve_positive(system, jnp.where(free, gradient, 0))

        # Heavy damping shrinks the predicted gain without bringing the optimum any nearer.
        gain = -jnp.sum(gradient * move) * jnp.maximum(damping / 1e-4, 1)
        settled = jnp.all(jnp.abs(move) * (1 + damping) <= 1e-12 * (1 + jnp.abs(x)))
        iterations = state.iterations + 1
        status = jnp.int32(_RUNNING)
        for ended, outcome in (
            (iterations >= settings["max_iterations"], Status.OUT_OF_ITERATIONS),
            (damping > 1e8, Status.STALLED),
            ((gain <= settings["tolerance"] * objective) | settled, Status.CONVERGED),
            (~jnp.isfinite(objective), Status.NOT_FINITE),
        ):
            status = jnp.where(ended, jnp.int32(outcome), status)
        trial = jnp.clip(x + move, lower, upper)
        return _State(trial, x, objective, moments, damping, fade, iterations, status)

    start = jnp.clip(problem["start"], lower, upper)
    state = _State(
        trial=start,
        x=start,
        objective=jnp.float64(jnp.inf),
        moments=jnp.zeros((2 * size + 1, size)),
        damping=jnp.float64(5e-4),
        fade=jnp.float64(1),
        iterations=jnp.int32(0),
        status=jnp.where(problem["real"], jnp.int32(_RUNNING), jnp.int32(Status.CONVERGED)),
    )
    state = jax.lax.while_loop(lambda state: state.status == _RUNNING, step, state)
    return state.x, state.objective, state.status, state.iterations


@functools.lru_cache(maxsize=64)
def _program(residuals: Residuals, loss: Loss, devices: tuple[Any, ...], lanes: bool) -> Any:
    def solve_chunk(settings: dict[str, Any], problems: dict[str, Any]) -> Any:
        one = functools.partial(_minimise, residuals, loss, settings)
        # In lanes every problem waits for the slowest, which only pays on an accelerator.
        return jax.vmap(one)(problems) if lanes else jax.lax.map(one, problems)

    if len(devices) == 1:
        return jax.jit(solve_chunk)
    split = PartitionSpec("problems")
    return jax.jit(
        jax.shard_map(
            solve_chunk,
            mesh=Mesh(np.array(devices), ("problems",)),
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,
        )
    )


def float64_devices() -> tuple[Any, ...]:
    # TPUs have no float64.
    return tuple(jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None))


def _in_lanes(devices: tuple[Any, ...]) -> bool:
    return bool(devices[0].platform != "cpu")


def solve(
    residuals: Residuals,
    starts: ArrayLike,
    *,
    weights: ArrayLike,
    data: Mapping[str, ArrayLike] | None = None,
    shared: Mapping[str, ArrayLike] | None = None,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    loss: str | Loss = "huber",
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
    loss, scale = _named_loss(loss, scale)
    starts = np.asarray(starts, np.float64)
    starts = starts[:, None] if starts.ndim == 2 else starts
    count, tries, size = starts.shape
    weights = np.asarray(weights)
    weights = np.broadcast_to(weights, (count, weights.shape[-1]))
    lower, upper = (
        np.broadcast_to(np.asarray(b, np.float64), (count, size)) for b in (lower, upper)
    )
    data = {name: np.asarray(value) for name, value in (data or {}).items()}

    devices = float64_devices()
    lanes = _in_lanes(devices)
    program = _program(residuals, loss, devices, lanes)
    per_device = _ACCELERATOR_CHUNK if lanes else _CPU_CHUNK
    chunk = len(devices) * int(np.clip(_CHUNK_ELEMENTS // weights.shape[1], 1, per_device))
    # Dealt out in turn, so that a chunk with few real problems still uses every device.
    dealt = np.arange(chunk).reshape(-1, len(devices)).T.ravel()

    jobs = count * tries
    x, objective = np.empty((jobs, size)), np.empty(jobs)
    status, iterations = np.empty(jobs, np.int32), np.empty(jobs, np.int32)
    with jax.enable_x64(True), jax.default_device(devices[0]):
        settings = {
            "shared": {name: np.asarray(value) for name, value in (shared or {}).items()},
            "scale": np.float64(scale),
            "tolerance": np.float64(tolerance),
            "max_iterations": np.int32(max_iterations),
        }
        for first in range(0, jobs, chunk):
            job = first + dealt
            real = job < jobs
            problem, attempt = np.divmod(np.minimum(job, jobs - 1), tries)
            problems = {
                "start": starts[problem, attempt],
                "weights": weights[problem].astype(np.float64),
                "lower": lower[problem],
                "upper": upper[problem],
                "data": {name: value[problem] for name, value in data.items()},
                "real": real,
            }
            results = program(settings, problems)
            for output, result in zip((x, objective, status, iterations), results, strict=True):
                output[job[real]] = np.asarray(result)[real]

    # Among starts that found the same optimum, one that converged speaks for the problem.
    handicap = np.where(status == Status.CONVERGED, 1, 1 + 1e-9 * np.sign(objective))
    best = np.arange(count) * tries + (objective * handicap).reshape(count, tries).argmin(axis=1)
    return Solution(x[best], objective[best], status[best], iterations[best])
