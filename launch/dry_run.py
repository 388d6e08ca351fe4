"""Compiles a run's real step for hardware that is not there."""

import copy
import importlib.util
import math
import os
from typing import Any

import jax
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError
from foretrain.io.accelerators import check_utilisation, find_accelerator
from foretrain.io.compilation import enable_compilation_cache
from foretrain.training.config import check_config
from foretrain.training.family import completed
from foretrain.training.hosts import feed
from foretrain.training.hosts.workers import worker_pool
from foretrain.training.resources import memory
from foretrain.training.resources.costs import flops_per_example
from foretrain.training.sharding import make_mesh
from foretrain.training.task import network

__all__ = ["dry_run"]

MOST_DEVICES = 2048
_ROUGH = (
    "Compiled for virtual CPUs. The state's size is exact. The working memory is rough, to a "
    "factor of two or so and usually too high: a CPU widens bfloat16, and fuses less."
)


def dry_run(
    config: ConfigDict, devices: int, *, accelerator: str = "h100", utilisation: float = 0.4
) -> dict[str, Any]:
    """Bytes per device, whether they fit, the run's FLOPs, and its hours at `utilisation`, or
    at the rate that its hosts can feed it, if that is slower."""
    check_config(config)
    check_utilisation(utilisation)
    name, chip = find_accelerator(accelerator)
    if not 1 <= devices <= MOST_DEVICES:
        raise InputError(f"--devices is {devices}. Give a number from 1 to {MOST_DEVICES}.")
    # JAX fixes its devices when it starts, so this takes a process of its own.
    with worker_pool(1, 1) as pool:
        found = pool.submit(_compile, completed(config), devices, name).result()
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
    enable_compilation_cache()
    config, notes = copy.deepcopy(config), []
    if config.model.get("attention") == "cudnn":
        config.model.attention = "xla"
        notes.append("Compiled with XLA's attention. cuDNN's needs less memory.")
    task = _task(config, notes)
    chips = _absent_tpus(accelerator, count, notes)
    if chips:
        try:
            return _measure(task, config, chips) | {"compiled_for": "tpu", "notes": notes}
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            notes.append("The TPU compiler ran out of the chip's memory.")
    found = _measure(task, config, jax.devices())
    return found | {"fits": not chips, "compiled_for": "cpu", "notes": [*notes, _ROUGH]}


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


def _absent_tpus(accelerator: str, count: int, notes: list[str]) -> list[Any]:
    """Devices that libtpu can compile for, or none."""
    if not find_accelerator(accelerator)[1].is_tpu:
        return []
    if importlib.util.find_spec("libtpu") is None:
        notes.append("With the tpu extra installed, the TPU's own compiler gives the memory.")
        return []
    from jax.experimental import topologies

    # Without these, libtpu asks the cloud's metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-256")
    generation = accelerator.removeprefix("tpu-")
    axes, doublings = 3 if generation in ("v4", "v5p") else 2, int(math.log2(count))
    sides = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
    if math.prod(sides) == count:
        topology = f"{generation}:{'x'.join(map(str, sides if count > 4 else sides[::-1]))}"
        try:
            return list(topologies.get_topology_desc(topology, "tpu").devices)
        except jax.errors.JaxRuntimeError:
            pass
    notes.append(f"libtpu knows no slice of {count} {accelerator} chips in the usual shape.")
    return []


def _measure(task: training.Task, config: ConfigDict, devices: list[Any]) -> dict[str, Any]:
    needed = memory.compiled(task, config, devices)
    readers = config.mesh.readers if config.mesh.readers >= 0 else feed.MOST_READERS
    return {
        "params": network(task.model, task.architecture).size,
        "mesh": dict(make_mesh(config.mesh, devices).shape),
        "steps": config.steps,
        "flops": float(
            flops_per_example(task, config.batch_size) * config.batch_size * config.steps
        ),
        "state_bytes": needed.state,
        "bytes_per_device": needed.total,
        "fits": True,
        "feed_per_host": config.batch_size * feed.batches_per_second(task.batches, readers),
    }
