"""The FLOPs of any model, counted from its trace."""

import math
from typing import Any

import jax
import jax.extend

from foretrain.training.task import Batch, Loss, Network, Task, network


def flops_per_example(task: Task, batch_size: int) -> float:
    """Of training: as the task states them, or else traced."""
    if task.flops_per_example:
        return task.flops_per_example
    model = network(task.model, task.architecture)
    batches = task.unpadded() if task.unpadded else [(1 / batch_size, task.batches(0, 0, 1))]
    return sum(share * traced_flops(model, task.loss, batch) for share, batch in batches)


def traced_flops(model: Network, loss: Loss, batch: Batch) -> int:
    """Products and convolutions, at two FLOPs per multiply-add, and the backward pass as twice
    the forward one. A loop of unknown length counts once."""
    traced = jax.make_jaxpr(lambda params, rows: loss(model.bind(params), rows)["loss"])
    return 6 * _multiply_adds(traced(model.shapes, batch).jaxpr)


def _multiply_adds(jaxpr: Any) -> int:
    total = 0
    for step in jaxpr.eqns:
        name, settings = step.primitive.name, step.params
        inner = [_multiply_adds(part) for part in jax.extend.core.jaxprs_in_params(settings)]
        if name == "dot_general":
            (summed, _), _ = settings["dimension_numbers"]
            shape = step.invars[0].aval.shape
            total += step.outvars[0].aval.size * math.prod(shape[axis] for axis in summed)
        elif name == "conv_general_dilated":
            kernel = step.invars[1].aval
            outputs = kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
            total += step.outvars[0].aval.size * kernel.size // outputs
        elif name == "cond":
            total += max(inner)
        else:
            total += sum(inner) * (settings["length"] if name == "scan" else 1)
    return total
