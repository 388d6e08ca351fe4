"""The compiled programs of a run: initialise, advance and evaluate."""

import concurrent.futures
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from foretrain.training.optimiser import Optimiser
from foretrain.training.sharding import AXES, ROWS, row_shards, state_shardings
from foretrain.training.task import Loss, Network, Params, Task, network

Arrays = Mapping[str, jax.Array]
STEP_METRICS = ("loss", "examples", "gradient_norm")
_EXAMPLES_FOR_LANES = 16  # For each row of a part. A smaller batch does not repay the threads.
# Merged, the products for queries, keys and values would be sliced and joined in further passes.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}


class State(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Programs:
    """Call these inside `jax.set_mesh(programs.mesh)`. Batches come stacked: (steps, rows, ...)."""

    def __init__(
        self,
        model: Network,
        loss: Loss,
        optimiser: Optimiser,
        mesh: Mesh,
        accumulation: int,
        part_rows: int,
    ) -> None:
        self.mesh, self._accumulation, self._part_rows = mesh, accumulation, part_rows
        self._model, self._loss, self._optimiser = model, loss, optimiser
        shapes = State(model.shapes, jax.eval_shape(optimiser.init, model.shapes))
        self.shardings = state_shardings(shapes, mesh)
        self.abstract_state = jax.tree.map(
            lambda array, where: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where),
            shapes,
            self.shardings,
        )
        self.batch_sharding = NamedSharding(mesh, PartitionSpec(None, ROWS))
        everywhere = NamedSharding(mesh, PartitionSpec())
        self.initialise = jax.jit(
            self._initialise,
            out_shardings=self.shardings,
            compiler_options={"xla_backend_optimization_level": 0},  # It runs once.
        )
        self.whole_span = jax.jit(
            self._advance,
            out_shardings=(self.shardings, everywhere),
            donate_argnums=0,
            compiler_options=_GPU_OPTIONS if mesh.devices.flat[0].platform == "gpu" else None,
        )
        self.gradients = jax.jit(self._gradients)
        self.evaluate = jax.jit(self._evaluate, out_shardings=everywhere)
        self._largest = jax.jit(lambda rows: rows.max(axis=0), out_shardings=everywhere)

    def advance(
        self, state: State, batches: Arrays, rates: Any, decay: Any, count: Any
    ) -> tuple[State, Any]:
        """Takes the first `count` steps of the stack, and returns each one's `STEP_METRICS`."""
        return self.whole_span(state, batches, rates, decay, count)

    def largest(self, values: np.ndarray) -> jax.Array:
        """The largest of each of `values` on any host, which arrives in the devices' own time."""
        rows = np.tile(values, (len(self.mesh.local_devices), 1))
        by_device = NamedSharding(self.mesh, PartitionSpec(AXES))
        with jax.set_mesh(self.mesh):
            return self._largest(jax.make_array_from_process_local_data(by_device, rows))

    def _initialise(self, seed: jax.Array) -> State:
        params = self._model.initialise(seed)
        return State(params, self._optimiser.init(params))

    def _advance(
        self, state: State, batches: Arrays, rates: jax.Array, decay: jax.Array, count: jax.Array
    ) -> tuple[State, jax.Array]:
        """With `count` as data, a step is the same code, and gives the same bits, wherever a
        checkpoint or a restart has cut the stack."""

        def step(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, row = self._update(
                carry[0], [self._gradients(carry[0].params, batches, index)], rates[index], decay
            )
            return state, carry[1].at[index].set(row)

        return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((len(rates), 3))))

    def _gradients(self, params: Params, batches: Arrays, index: Any, lane: Any = None) -> Any:
        batch = {name: stack[index] for name, stack in batches.items()}
        return self._summed(jax.grad(self._sums, has_aux=True), params, batch, lane)

    def _update(
        self, state: State, shares: list[Any], rate: jax.Array, decay: jax.Array
    ) -> tuple[State, jax.Array]:
        gradients, sums = functools.reduce(optax.tree.add, shares)
        weight = jnp.maximum(sums["weight"], 1e-9)
        gradients = jax.tree.map(lambda gradient: gradient / weight, gradients)
        row = jnp.stack([sums["loss"] / weight, sums["weight"], optax.tree.norm(gradients)])
        updated = self._optimiser.update(state.params, gradients, state.optimiser, rate, decay)
        return State(*updated), row

    def _evaluate(self, params: Params, batches: Arrays) -> dict[str, jax.Array]:
        batch = {name: stack[0] for name, stack in batches.items()}
        return self._summed(self._sums, params, batch)[1]

    def _sums(self, params: Params, batch: Arrays) -> tuple[jax.Array, dict[str, jax.Array]]:
        sums = self._loss(self._model.bind(params), batch)
        return sums["loss"], sums

    def _summed(self, function: Any, params: Params, batch: Arrays, lane: Any = None) -> Any:
        """`function(params, batch)`, added up over the batch's parts, or over one lane's."""
        shards, rows = row_shards(self.mesh), len(next(iter(batch.values())))
        count = rows // (shards * self._part_rows) if self._part_rows else self._accumulation
        if count == 1 and lane is None:
            return function(params, batch)
        # Every part takes rows from every device, so that no row has to move.
        parts = {
            name: array.reshape(shards, count, -1, *array.shape[1:])
            for name, array in batch.items()
        }
        in_use = [array.reshape(shards, count, -1).any(axis=(0, 2)) for array in batch.values()]
        needed = jnp.max(jnp.stack(in_use) * jnp.arange(1, count + 1))  # The rest is padding.

        @jax.jit  # So that it is traced once, for its shapes and for the loop.
        def on_part(index: jax.Array) -> Any:
            return function(
                params, {n: jax.lax.collapse(a[:, index], 0, 2) for n, a in parts.items()}
            )

        zeros = optax.tree.zeros_like(jax.eval_shape(on_part, needed))
        first, last = (0, needed) if lane is None else needed * (lane + jnp.arange(2)) // 2
        return jax.lax.fori_loop(
            first, last, lambda i, sums: optax.tree.add(sums, on_part(i)), zeros
        )

    def padded_rows(self, rows: int) -> int:
        """The rows that a host must supply so that they divide among its devices and the parts."""
        shards = row_shards(self.mesh) // jax.process_count()
        multiple = shards * self._accumulation
        if self._part_rows:
            multiple = shards * self._part_rows
        return rows + -rows % multiple


class LanePrograms(Programs):
    """For one CPU. XLA spreads small operations badly over cores, so parts run side by side.

    There are always two lanes, so that the order of the sums does not depend on the machine.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._by_shapes: dict[Any, Any] = {}
        self._apply = jax.jit(self._update, out_shardings=(self.shardings, None), donate_argnums=0)

    def advance(
        self, state: State, batches: Arrays, rates: Any, decay: Any, count: Any
    ) -> tuple[State, Any]:
        shapes = tuple(array.shape for array in batches.values())
        if shapes not in self._by_shapes:  # Ahead of time, or each thread would compile it.
            lowered = self.gradients.lower(state.params, batches, count, count)
            self._by_shapes[shapes] = lowered.compile()

        def share(index: int, lane: int) -> Any:
            return self._by_shapes[shapes](state.params, batches, np.int32(index), np.int32(lane))

        rows = []
        # JAX runs what one thread dispatches in order, so each lane needs its own.
        with concurrent.futures.ThreadPoolExecutor(1) as beside:
            for index in range(count):
                shares = beside.submit(share, index, 1), share(index, 0)
                both = [shares[0].result(), shares[1]]
                state, row = self._apply(state, both, rates[index], decay)
                rows.append(row)
        return state, np.array(jax.device_get(rows))


@functools.lru_cache(maxsize=8)
def _cached_programs(kind: type[Programs], *arguments: Any) -> Programs:
    return kind(*arguments)


def programs_for(task: Task, config: ConfigDict, mesh: Mesh) -> Programs:
    """Runs that differ only in seed, length, rate or decay get the same programs."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    share = -(-config.batch_size // row_shards(mesh))
    part_rows = min(task.cpu_rows, share) if on_cpu and config.mesh.accumulation == 1 else 0
    in_lanes = mesh.size == 1 and 0 < _EXAMPLES_FOR_LANES * part_rows <= share
    return _cached_programs(
        LanePrograms if in_lanes else Programs,
        network(task.model, task.architecture),
        task.loss,
        Optimiser.from_config(config.optimiser),
        mesh,
        config.mesh.accumulation,
        part_rows,
    )
