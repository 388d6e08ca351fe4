"""Accelerators that a step can be compiled for, though they are not here."""

import contextlib
import importlib.metadata
import importlib.util
import math
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from foretrain.io.accelerators import Accelerator

# With no device, XLA cannot time its kernels, and finds no tiles for Triton's products.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_CUDNN = (9, 10)
_GPU = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: {shared}
  shared_memory_per_block_optin: {optin} core_count: {gpu.cores} fpus_per_core: {fpus}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {chip.bandwidth:.0f} l2_cache_size: {cache} clock_rate_ghz: {gpu.gigahertz}
  device_memory_size: {chip.memory:.0f} registers_per_core_limit: 65536
  registers_per_block_limit: 65536 cuda_compute_capability {{ major: {gpu.generation} }}
}}
platform_name: "CUDA" device_description_str: "NVIDIA {chip.device_kind}"
dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }}
"""


def can_compile_for(chip: Accelerator) -> bool:
    if chip.is_tpu:
        return importlib.util.find_spec("libtpu") is not None
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def absent_devices(name: str, chip: Accelerator, count: int) -> list[Any]:
    """Or none, if the compiler knows of no such machine."""
    from jax.experimental import topologies

    if gpu := chip.gpu:
        shared = (164 if gpu.generation == 8 else 228) * 1024
        sizes = {"shared": shared, "optin": shared - 1024, "cache": gpu.cache_megabytes * 2**20}
        target = _GPU.format(
            gpu=gpu, chip=chip, fpus=64 if gpu.generation == 8 else 128, cudnn=_CUDNN, **sizes
        )
        each = math.gcd(count, 8)
        layout = f"1x{count // each}x{each}"
        # With no driver, the plugin loads only where JAX is held to the CPU.
        with contextlib.suppress(NotImplementedError):
            found = topologies.get_topology_desc("", "cuda", target_config=target, topology=layout)
            return list(found.devices)
        return []

    # Without these, libtpu asks the cloud's metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-256")
    generation = name.removeprefix("tpu-")
    axes, doublings = 3 if generation in ("v4", "v5p") else 2, int(math.log2(count))
    sides = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
    if math.prod(sides) == count:
        topology = f"{generation}:{'x'.join(map(str, sides if count > 4 else sides[::-1]))}"
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return list(topologies.get_topology_desc(topology, "tpu").devices)
    return []


@contextlib.contextmanager
def assuming_cudnn() -> Iterator[None]:
    """JAX asks the library for its version while it traces, and here there is no library."""
    version = 10_000 * _CUDNN[0] + 100 * _CUDNN[1]
    with mock.patch(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: version
    ):
        yield
