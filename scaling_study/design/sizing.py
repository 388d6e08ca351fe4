"""How each of a study's runs would fit its accelerators, and how long it would take there."""

import functools
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.io.accelerators import find_accelerator
from foretrain.training.hosts import feed
from foretrain.training.resources import memory
from scaling_study.design.runs import Design
from scaling_study.trainers.base import Run
from scaling_study.trainers.family import FamilyTrainer

UTILISATION = 0.4  # An assumption.


def size_up(
    design: Design, runs: Sequence[Run], accelerator: str, devices: int
) -> dict[str, dict[str, Any]]:
    """By name: `accumulation`, `remat`, and the `hours` of all its devices, waiting included."""
    trainer = design.trainer
    assert isinstance(trainer, FamilyTrainer)
    chip, mesh = find_accelerator(accelerator)[1], design.config.mesh
    if devices < 1 or devices % (mesh.slices * mesh.fsdp * mesh.tensor):
        raise InputError(f"--devices is {devices}. Give a multiple of config.mesh's axes.")
    limit = mesh.device_memory or chip.usable_memory
    readers = mesh.readers if mesh.readers >= 0 else feed.MOST_READERS
    fed = (
        design.config.batch_size
        * feed.batches_per_second(trainer.task.batches, readers)
        * chip.hosts(devices)
    )
    whole: list[Run] = []  # Those that fit as they are. Nothing smaller needs to be traced.

    @functools.cache
    def fitted(size: tuple[int, ...], batch_size: int) -> ConfigDict:
        run = next(r for r in runs if (r.cell.size, r.config.batch_size) == (size, batch_size))
        if any(
            batch_size <= w.config.batch_size and all(map(int.__le__, size, w.cell.size))
            for w in whole
        ):
            return run.config
        config = memory.fitted(
            run.config, limit, lambda c: memory.traced(trainer.build(c), c, devices), run.name
        )
        if config == run.config:
            whole.append(run)
        return config

    sized = {}
    for run in sorted(runs, key=lambda run: (-run.params, -run.config.batch_size)):
        config = fitted(run.cell.size, run.config.batch_size)
        seconds = max(run.flops / (chip.peak_flops * UTILISATION), devices * run.tokens / fed)
        sized[run.name] = {
            "accumulation": config.mesh.accumulation,
            "remat": bool(config.model.get("remat")),
            "hours": seconds / 3600,
        }
    return sized
