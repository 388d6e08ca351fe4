"""How each of a study's runs would fit its accelerators, and how long it would take there."""

import functools
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError, terminal
from foretrain.io.accelerators import USUAL_UTILISATION, find_accelerator
from foretrain.training.hosts import feed
from foretrain.training.resources import absent, memory
from foretrain.training.resources.preview import Preview, preview
from scaling_study.design.runs import Design
from scaling_study.trainers.base import Run
from scaling_study.trainers.family import FamilyTrainer


def size_up(
    design: Design, runs: Sequence[Run], accelerator: str, devices: int
) -> dict[str, dict[str, Any]]:
    """By name: `accumulation`, `remat`, and the `hours` of all its devices, waiting included.

    With a GPU's compiler, each size is compiled once for its `utilisation`, at its largest batch.
    """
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

    def compiled(config: ConfigDict) -> Preview | None:
        if not (chip.gpu and absent.can_compile_for(chip)):
            return None
        terminal.say(f"Compiling a width of {config.model[trainer.first_key]} for {accelerator}.")
        return preview(trainer.build(config), config, accelerator, devices)

    @functools.cache
    def fitted(size: tuple[int, ...], batch_size: int) -> ConfigDict:
        run = next(r for r in runs if (r.cell.size, r.config.batch_size) == (size, batch_size))
        if any(
            batch_size <= w.config.batch_size and all(map(int.__le__, size, w.cell.size))
            for w in whole
        ):
            return run.config

        def measure(config: ConfigDict) -> memory.Memory:
            rough = memory.traced(trainer.build(config), config, devices)  # It errs high.
            exact = compiled(config) if rough.total > limit / 2 else None
            return exact.memory if exact else rough

        config = memory.fitted(run.config, limit, measure, run.name)
        if config == run.config:
            whole.append(run)
        return config

    sized, utilisations = {}, {}
    for run in sorted(runs, key=lambda run: (-run.params, -run.config.batch_size)):
        config = fitted(run.cell.size, run.config.batch_size)
        if run.cell.size not in utilisations:
            found = compiled(config)
            utilisations[run.cell.size] = (found and found.utilisation) or USUAL_UTILISATION
        share = utilisations[run.cell.size]
        seconds = max(run.flops / (chip.peak_flops * share), devices * run.tokens / fed)
        sized[run.name] = {
            "accumulation": config.mesh.accumulation,
            "remat": bool(config.model.get("remat")),
            "utilisation": share,
            "hours": seconds / 3600,
        }
    return sized


def assumptions(accelerator: str, devices: int) -> str:
    name, chip = find_accelerator(accelerator)
    speed = f"an assumed {USUAL_UTILISATION:.0%} utilisation"
    if chip.gpu and absent.can_compile_for(chip) and absent.absent_devices(name, chip, devices):
        speed = "the utilisation that is estimated from its size's compiled kernels"
    return (
        f"Each run has {devices} x {accelerator}, at {speed} or as fast as it can be fed. A run "
        "chooses its accumulation and remat again from its compiled step."
    )
