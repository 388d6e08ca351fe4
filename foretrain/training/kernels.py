"""With `attention=auto`, a fused kernel is used once it agrees with XLA's and is faster."""

import dataclasses
import math
import time
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from foretrain.io import InputError, paths, terminal
from foretrain.training import folder
from foretrain.training.hosts import feed
from foretrain.training.step import programs_for
from foretrain.training.task import Task

AUTO, REFERENCE = "auto", "xla"
_TOLERANCE = 0.05  # Of each gradient's norm. Two sound kernels differ by about 1% in bfloat16.
_TIMINGS = 5


def with_kernel(task: Task, name: str, **others: Any) -> Task:
    """The model is the same, so its FLOPs stay as stated."""
    architecture = dataclasses.replace(task.architecture, attention=name, **others)  # type: ignore[type-var]
    return dataclasses.replace(task, architecture=architecture, _stated=())


def candidates(task: Task, platform: str) -> list[str]:
    is_auto = getattr(task.architecture, "attention", None) == AUTO
    return list(task.kernels.get(platform, ())) * is_auto


def chosen(
    task: Task, config: ConfigDict, mesh: Mesh, workdir: epath.Path
) -> tuple[Task, dict[str, Any] | None]:
    """With the choice, for the run's record. Every host comes to the same one."""
    device = mesh.devices.flat[0]
    names = [REFERENCE, *candidates(task, device.platform)]
    asked = getattr(task.architecture, "attention", None)
    if asked in task.kernels.get("gpu", ()) and device.platform != "gpu":
        raise InputError(f"{asked} attention needs a GPU. Set config.model.attention to auto.")
    if len(names) == 1:
        return task, None
    earlier = paths.read_json(workdir / folder.RECORD) if (workdir / folder.RECORD).exists() else {}
    choice = earlier.get("attention") or {}
    is_known = choice.get("device") == device.device_kind and choice.get("kernel") in names
    if not feed.largest_on_any_host([not is_known])[0]:
        return with_kernel(task, choice["kernel"]), choice

    trials = compared(task, config, mesh, names)
    microseconds = [min(1e6 * trials[name].get("seconds", math.inf), 2**30) for name in names]
    best = names[int(np.argmin(feed.largest_on_any_host(list(map(int, microseconds)))))]
    if jax.process_index() == 0:
        for name in (name for name in names if "fault" in trials[name]):
            terminal.warn(f"The run goes on without {name} attention: {trials[name]['fault']}")
        terminal.say(f"Attention uses {best}, the fastest that agrees with XLA's.")
    return with_kernel(task, best), {"kernel": best, "device": device.device_kind, "trials": trials}


def compared(task: Task, config: ConfigDict, mesh: Mesh, names: list[str]) -> dict[str, Any]:
    """By name: its `seconds` and its `difference` from the first, or else its `fault`."""
    trials, reference = dict[str, Any](), None
    for name in names:
        try:
            found, seconds = _gradients(task, config, mesh, name)
        except Exception as error:  # A kernel can fail in any way, and must not end the run.
            if name == names[0]:
                raise
            trials[name] = {"fault": f"it failed with {str(error).strip()[:300]!r}."}
            continue
        reference = reference or found
        trials[name] = {"seconds": seconds, "difference": float(_difference(found, reference))}
        if not trials[name]["difference"] <= _TOLERANCE and name != names[0]:
            trials[name] = {"fault": f"its results differ by {trials[name]['difference']:.1%}."}
    return trials


@jax.jit
def _difference(found: Any, reference: Any) -> jax.Array:
    """The largest, of the loss and of each gradient. The floor ignores gradients near zero."""
    floor = 1e-3 * optax.tree.norm(reference[0])
    pairs = zip(*map(jax.tree.leaves, (found, reference)), strict=True)
    return jax.numpy.stack(
        [optax.tree.norm(a - b) / (optax.tree.norm(b) + floor) for a, b in pairs]
    ).max()


def _gradients(task: Task, config: ConfigDict, mesh: Mesh, name: str) -> tuple[Any, float]:
    """Of the first batch, with its loss. Two blocks show all that a kernel does."""
    shallow = {"depth": 2} if getattr(task.architecture, "depth", 0) > 2 else {}
    programs = programs_for(with_kernel(task, name, **shallow), config, mesh)
    spans = feed.agreed_spans(
        task.batches, iter([range(1)]), programs, 1, 0, lambda: (False, False)
    )
    ((stack, _),) = [each for span in spans for each in feed.stacks(span, programs, 1)]
    seconds = []
    with jax.set_mesh(mesh):
        params = programs.initialise(0).params
        for _ in range(_TIMINGS + 1):
            began = time.perf_counter()
            gradients, sums = jax.block_until_ready(programs.gradients(params, stack, 0))
            seconds.append(time.perf_counter() - began)
    return (gradients, sums["loss"]), min(seconds)
