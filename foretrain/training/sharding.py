"""The mesh, and the one table that says where every array lives on it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.io.errors import counted

# From the slowest link to the fastest. Only gradient sums cross "slice".
AXES = ("slice", "data", "fsdp", "tensor")
ROWS = ("slice", "data", "fsdp")

# The first pattern found in a parameter's name gives the mesh axes of its last dimensions.
# Optimiser state follows its parameter. A dimension that its axis does not divide stays whole.
RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"\b(query|key|value|gate|up)\.kernel$", ("fsdp", "tensor")),
    (r"\b(query|key|value|gate|up)\.bias$", ("tensor",)),
    (r"\b(out|down)\.kernel$", ("tensor", "fsdp")),
    (r"\bkernel$", ("fsdp", None)),
    (r"", ()),
)


def make_mesh(settings: ConfigDict, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    slices, fsdp, tensor = settings.slices, settings.fsdp, settings.tensor
    if len(devices) % (slices * fsdp * tensor):
        raise InputError(
            f"config.mesh asks for slices {slices} x fsdp {fsdp} x tensor {tensor}, which does "
            f"not divide the {counted(len(devices), devices[0].platform + ' device')}. "
            "Lower one of them."
        )
    ordered = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id))
    grid = np.array(ordered).reshape(slices, -1, fsdp, tensor)
    if any(len({d.process_index for d in group}) > 1 for group in grid.reshape(-1, tensor)):
        raise InputError(
            f"config.mesh.tensor is {tensor}, but the tensor axis must stay within one process. "
            "Choose a divisor of the number of devices that each process has."
        )
    # Under JAX's default of Explicit axes, lookups and concatenations would need annotating.
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def state_shardings(state: Any, mesh: Mesh) -> Any:
    """A sharding for each array in a tree of parameters and optimiser state."""

    def place(path: Any, array: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        axes = next(axes for pattern, axes in RULES if re.search(pattern, name))
        padded = ((None,) * array.ndim + axes)[len(axes) :]
        fitting = [
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(padded, array.shape, strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*fitting))

    return jax.tree.map_with_path(place, state)


def keep_rows_sharded(activations: jax.Array) -> jax.Array:
    """Makes a model's blocks gather their weights, where XLA might move the activations instead."""
    if jax.sharding.get_abstract_mesh().empty:
        return activations
    return jax.lax.with_sharding_constraint(activations, PartitionSpec(ROWS))
