"""A run's default step, as the compiler of an accelerator that is not here would make it."""

from typing import NamedTuple

from ml_collections import ConfigDict

from foretrain.io.accelerators import find_accelerator
from foretrain.training import kernels
from foretrain.training.resources import absent, memory, roofline
from foretrain.training.resources.costs import flops_per_example
from foretrain.training.task import Task


class Preview(NamedTuple):
    """`utilisation` is by the `estimate`, which only a GPU's step has."""

    memory: memory.Memory
    hlo: str
    attention: str | None
    estimate: roofline.Estimate | None = None
    utilisation: float | None = None


def preview(task: Task, config: ConfigDict, accelerator: str, count: int) -> Preview | None:
    """None if its compiler is not installed, or knows no such machine."""
    name, chip = find_accelerator(accelerator)
    if not (absent.can_compile_for(chip) and (devices := absent.absent_devices(name, chip, count))):
        return None
    flops = flops_per_example(task, config.batch_size) * config.batch_size
    if fused := kernels.candidates(task, "tpu" if chip.is_tpu else "gpu"):
        task = kernels.with_kernel(task, fused[0])
    with absent.assuming_cudnn():
        options = None if chip.is_tpu else absent.GPU_OPTIONS
        needed, step = memory.compiled_step(task, config, devices, options)
    found = Preview(needed, step.as_text(), getattr(task.architecture, "attention", None))
    if chip.is_tpu:
        return found
    estimate = roofline.estimate(found.hlo, chip, config.mesh.accumulation)
    utilisation = flops / (count * chip.peak_flops * sum(estimate.seconds.values()))
    return found._replace(estimate=estimate, utilisation=utilisation)
