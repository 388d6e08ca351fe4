"""What a step needs of a device's memory, and the least accumulation and remat that make it fit."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.training.optimiser import Optimiser
from foretrain.training.sharding import make_mesh
from foretrain.training.step import programs_for
from foretrain.training.task import Task, network

# Of what JAX may use. The rest is for batches with more rows, and for the copies in flight.
_SAFE_SHARE = 0.85


class Memory(NamedTuple):
    """Bytes on each device. Only `working` shrinks when a batch is computed in parts."""

    state: float
    fixed: float
    working: float
    rows: int  # Of a part, on each device.

    @property
    def total(self) -> float:
        return self.fixed + self.working


def device_memory(config: ConfigDict) -> float:
    """0 where there is no limit to ask for, as on a CPU."""
    return config.mesh.device_memory or (jax.local_devices()[0].memory_stats() or {}).get(
        "bytes_limit", 0
    )


def lowered(
    task: Task, config: ConfigDict, devices: list[Any] | None, **options: Any
) -> tuple[Any, int]:
    """The real step on these devices, and its rows. `options` are those of `Traced.lower`."""
    task = dataclasses.replace(task, cpu_rows=0)  # As on an accelerator.
    programs = programs_for(task, config, make_mesh(config.mesh, devices))
    length, state = config.mesh.steps_per_dispatch, programs.abstract_state
    batch, hosts = task.batches(0, 0, 1), jax.process_count()
    rows = hosts * programs.padded_rows(-(-len(next(iter(batch.values()))) // hosts))
    batches = {
        name: jax.ShapeDtypeStruct(
            (length, rows, *array.shape[1:]), array.dtype, sharding=programs.batch_sharding
        )
        for name, array in batch.items()
    }
    scalars = (np.zeros(length, np.float32), np.float32(0), np.int32(length))
    with jax.set_mesh(programs.mesh):
        return programs.whole_span.trace(state, batches, *scalars).lower(**options), rows


def compiled(task: Task, config: ConfigDict, devices: list[Any] | None = None) -> Memory:
    return compiled_step(task, config, devices)[0]


def compiled_step(
    task: Task, config: ConfigDict, devices: list[Any] | None, options: Any = None
) -> tuple[Memory, Any]:
    """From the compiler, with the executable. `options` are the compiler's."""
    step, rows = lowered(task, config, devices)
    executable = step.compile(options)
    programs = programs_for(
        dataclasses.replace(task, cpu_rows=0), config, make_mesh(config.mesh, devices)
    )
    found, state = executable.memory_analysis(), programs.abstract_state
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    state_bytes = sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(state)
    )
    parts = programs.mesh.size // config.mesh.tensor * config.mesh.accumulation
    return Memory(state_bytes, held, found.temp_size_in_bytes, rows // parts), executable


def traced(task: Task, config: ConfigDict, devices: int) -> Memory:
    """An estimate that compiles nothing: the state, the gradients, and what the backward pass
    keeps. The compiler fuses some of that away, so this errs high."""
    model, batch, mesh = network(task.model, task.architecture), task.batches(0, 0, 1), config.mesh
    rows = len(next(iter(batch.values())))
    moments = jax.eval_shape(Optimiser.from_config(config.optimiser).init, model.shapes)
    params, state = (
        _bytes(tree) / mesh.fsdp / mesh.tensor for tree in (model.shapes, (model.shapes, moments))
    )

    def backward(params: Any, batch: Any) -> Any:
        return jax.vjp(lambda params: task.loss(model.bind(params), batch)["loss"], params)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward, model.shapes, batch))
    working = _bytes([array for array in kept if array.shape[:1] == (rows,)]) / rows
    share = -(-rows * mesh.tensor // (devices * mesh.accumulation))
    fixed = state + 2 * params + _bytes(batch) * mesh.steps_per_dispatch / devices
    return Memory(state, fixed, working * share / mesh.tensor, share)


def _bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def fitted(
    config: ConfigDict, limit: float, measure: Callable[[ConfigDict], Memory], name: str
) -> ConfigDict:
    """A copy that fits in `limit` bytes, and computes the same. Accumulation costs no further
    FLOPs, so remat is turned on only when a single row is too much."""
    config, room = copy.deepcopy(config), _SAFE_SHARE * limit
    while (needed := measure(config)).total > room:
        spare = room - needed.fixed
        if spare > 0 and needed.rows > 1:
            config.mesh.accumulation *= min(
                2 ** math.ceil(math.log2(needed.working / spare)), needed.rows
            )
        elif spare > 0 and config.model.get("remat") is False:
            config.model.remat = True
        else:
            least = needed.fixed + needed.working / needed.rows
            raise InputError(
                f"{name} cannot fit: it needs {least / 1e9:.3g} GB on each device at least, and "
                f"there is room for {room / 1e9:.3g} GB. Give it more devices, and raise "
                "config.mesh.fsdp."
            )
    return config
