"""Compiles a run's real step for hardware that is not there."""

import copy
from typing import Any

import jax
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, outputs, paths
from foretrain.io.accelerators import USUAL_UTILISATION, check_utilisation, find_accelerator
from foretrain.io.compilation import enable_compilation_cache
from foretrain.training import kernels
from foretrain.training.config import check_config
from foretrain.training.family import completed
from foretrain.training.hosts import feed
from foretrain.training.hosts.workers import worker_pool
from foretrain.training.resources import absent, memory
from foretrain.training.resources.costs import flops_per_example
from foretrain.training.resources.preview import Preview, preview
from foretrain.training.sharding import make_mesh
from foretrain.training.task import network

__all__ = ["dry_run"]

MOST_DEVICES = 2048
_ROUGH = (
    "Compiled for virtual CPUs. The state's size is exact. The working memory is rough, to a "
    "factor of two or so and usually too high: a CPU widens bfloat16, and fuses less."
)
_ESTIMATE = (
    "The memory is the compiler's own. The time is an estimate from its kernels' FLOPs and bytes, "
    "without launches or collectives. No GPU has checked it."
)


def dry_run(
    config: ConfigDict,
    devices: int,
    *,
    accelerator: str = "h100",
    utilisation: float | None = None,
    hlo: paths.PathLike | None = None,
) -> dict[str, Any]:
    """Bytes per device, whether they fit, the run's FLOPs, and its hours at `utilisation`, or
    at the rate that its hosts can feed it, if that is slower.

    By default the utilisation is estimated from the GPU compiler's kernels, or is 40% without that
    compiler. `hlo` is a file for the compiled program's text.
    """
    check_config(config)
    check_utilisation(1 if utilisation is None else utilisation)
    if hlo is not None:
        outputs.check_output(hlo, [paths.as_path(hlo).suffix.lower()])
    name, chip = find_accelerator(accelerator)
    if not 1 <= devices <= MOST_DEVICES:
        raise InputError(f"--devices is {devices}. Give a number from 1 to {MOST_DEVICES}.")
    # JAX fixes its devices when it starts, so this takes a process of its own.
    with worker_pool(1, 1) as pool:
        found = pool.submit(_compile, completed(config), devices, name).result()
    text, estimated = found.pop("hlo"), (found["estimate"] or {}).get("utilisation")
    if hlo is not None:
        paths.write_text(hlo, text)
    utilisation = utilisation or estimated or USUAL_UTILISATION
    usable = chip.usable_memory
    computing = found["flops"] / (devices * chip.peak_flops * utilisation) / 3600
    feeding = (
        config.steps * config.batch_size / (found["feed_per_host"] * chip.hosts(devices)) / 3600
    )
    hours = max(computing, feeding)
    return found | {
        "devices": devices,
        "accelerator": name,
        "usable_bytes": round(usable),
        "fits": found["fits"] and found["bytes_per_device"] <= usable,
        "utilisation": utilisation,
        "hours": hours,
        "input_wait": 1 - computing / hours,
        "accelerator_hours": hours * devices,
    }


def _compile(config: ConfigDict, count: int, accelerator: str) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)
    config, notes, chip = copy.deepcopy(config), list[str](), find_accelerator(accelerator)[1]
    task, found, fits = _task(config, notes), None, True
    platform = "tpu" if chip.is_tpu else "cuda"
    try:
        if not (found := preview(task, config, accelerator, count)):
            notes.append(
                f"Its compiler knows no machine of {count} {accelerator} chips in the usual shape."
                if absent.can_compile_for(chip)
                else f"With the {'tpu' if chip.is_tpu else 'cuda-compiler'} extra installed, the "
                "accelerator's own compiler gives the memory. It needs no such hardware."
            )
    except jax.errors.JaxRuntimeError as error:
        fits = "RESOURCE_EXHAUSTED" not in str(error)
        notes.append(f"The accelerator's own compiler stopped: {str(error)[:200]}")
    if found is None:
        enable_compilation_cache()
        if hasattr(task.architecture, "attention") and task.kernels:
            task = kernels.with_kernel(task, kernels.REFERENCE)
            notes.append("Compiled with XLA's attention. cuDNN's and Splash need less memory.")
        needed, step = memory.compiled_step(task, config, jax.devices())
        found, platform = Preview(needed, step.as_text(), None), "cpu"
    notes += {"cpu": [_ROUGH], "cuda": [_ESTIMATE]}.get(platform, [])
    return _measure(task, config, found) | {"fits": fits, "compiled_for": platform, "notes": notes}


def _task(config: ConfigDict, notes: list[str]) -> training.Task:
    family = training.find_family(config)
    config = family.settled(config)
    if family.has_data(config):
        task = family.build_task(config)
    else:
        task = family.stand_in_task(config)
        notes.append(
            f"There is no {config.data.path} here, so the batches are made up: {family.stand_in}."
        )
    return task


def _measure(task: training.Task, config: ConfigDict, found: Preview) -> dict[str, Any]:
    readers = config.mesh.readers if config.mesh.readers >= 0 else feed.MOST_READERS
    needed, estimate = found.memory, found.estimate
    return {
        "params": network(task.model, task.architecture).size,
        "mesh": dict(make_mesh(config.mesh).shape),
        "steps": config.steps,
        "flops": float(
            flops_per_example(task, config.batch_size) * config.batch_size * config.steps
        ),
        "state_bytes": needed.state,
        "bytes_per_device": needed.total,
        "attention": found.attention,
        "estimate": estimate and estimate._asdict() | {"utilisation": found.utilisation},
        "hlo": found.hlo,
        "feed_per_host": config.batch_size * feed.batches_per_second(task.batches, readers),
    }
