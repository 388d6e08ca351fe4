"""The solver's steps, compiled by JAX for thousands of problems at once."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fitting.stats.gauss_newton import RUNNING, State, Status, advance
from foretrain.io.compilation import enable_compilation_cache

Residuals = Callable[..., jax.Array]
Loss = Callable[[jax.Array, jax.Array], jax.Array]

# Problems per device and call. A fixed count lets one compiled program serve any number of them.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 256, 4096
_CHUNK_ELEMENTS = 2**22


def huber(residual: jax.Array, scale: jax.Array) -> jax.Array:
    size = jnp.abs(residual)
    return jnp.where(size <= scale, residual**2 / 2, scale * (size - scale / 2))


def soft_l1(residual: jax.Array, scale: jax.Array) -> jax.Array:
    return residual**2 / (1 + jnp.sqrt(1 + (residual / scale) ** 2))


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


def _minimise(
    residuals: Residuals, loss: Loss, settings: dict[str, Any], problem: dict[str, Any]
) -> tuple[jax.Array, ...]:
    def own_residuals(x: jax.Array) -> jax.Array:
        return residuals(x, **problem["data"], **settings["shared"])

    def step(state: State) -> State:
        sums = _evaluate(own_residuals, loss, settings["scale"], problem["weights"], state.trial)
        return advance(state, *sums, settings | problem)

    state = State.at(jnp.clip(problem["start"], problem["lower"], problem["upper"]))
    state = state._replace(status=jnp.where(problem["real"], state.status, int(Status.CONVERGED)))
    state = jax.lax.while_loop(lambda state: state.status == RUNNING, step, state)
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


def _devices() -> tuple[Any, ...]:
    """The CPU, unless JAX_PLATFORMS asks for a GPU first. TPUs have no float64."""
    asked = (jax.config.values["jax_platforms"] or "cpu").partition(",")[0]
    return tuple(jax.local_devices(backend="cpu" if asked == "tpu" else asked))


def _in_lanes(devices: tuple[Any, ...]) -> bool:
    return bool(devices[0].platform != "cpu")


def minimise_all(
    residuals: Residuals,
    loss: Loss,
    starts: np.ndarray,
    problems: dict[str, Any],
    settings: dict[str, Any],
) -> list[np.ndarray]:
    """The x, objective, status and iterations from each of `starts` (problems, tries, parameters).

    Each array in `problems` has a leading axis of problems.
    """
    enable_compilation_cache()
    count, tries, size = starts.shape
    devices = _devices()
    lanes = _in_lanes(devices)
    program = _program(residuals, loss, devices, lanes)
    per_device = _ACCELERATOR_CHUNK if lanes else _CPU_CHUNK
    rows = problems["weights"].shape[1]
    chunk = len(devices) * int(np.clip(_CHUNK_ELEMENTS // rows, 1, per_device))
    # Dealt out in turn, so that a chunk with few real problems still uses every device.
    dealt = np.arange(chunk).reshape(-1, len(devices)).T.ravel()

    jobs = count * tries
    outputs = [np.empty((jobs, size)), np.empty(jobs), *np.empty((2, jobs), np.int32)]
    with jax.enable_x64(True), jax.default_device(devices[0]):
        for first in range(0, jobs, chunk):
            job = first + dealt
            real = job < jobs
            problem, attempt = np.divmod(np.minimum(job, jobs - 1), tries)
            own = jax.tree.map(operator.itemgetter(problem), problems)
            own |= {"start": starts[problem, attempt], "real": real}
            own["weights"] = own["weights"].astype(np.float64)
            for output, result in zip(outputs, program(settings, own), strict=True):
                output[job[real]] = np.asarray(result)[real]
    return outputs
