"""What a device can do, for utilisation and for estimates."""

import functools
import time
from typing import Any

import jax
import numpy as np

from foretrain.io.accelerators import accelerator_of


@functools.cache
def peak_flops(device: Any) -> float:
    """The maker's figure or, for a device that is not in the table, a measured one."""
    if accelerator := accelerator_of(device.device_kind):
        return accelerator.peak_flops
    if device.platform == "cpu":  # Virtual devices share the process's cores.
        return measured_matmul_flops(device, 768, np.float32) / jax.local_device_count()
    return measured_matmul_flops(device, 8192, jax.numpy.bfloat16)


def measured_matmul_flops(device: Any, size: int, dtype: Any, repeats: int = 5) -> float:
    """FLOPs per second of the fastest of a few square matrix products."""
    matrix = jax.device_put(np.full((size, size), 0.5, dtype), device)
    square = jax.jit(lambda x: x @ x)
    products = [lambda: square(matrix).block_until_ready()]
    if device.platform == "cpu":  # There NumPy's may be the faster, and a step may beat XLA's.
        products.append(functools.partial(np.matmul, *[np.asarray(matrix)] * 2))
    seconds = []
    for product in products:
        for _ in range(repeats + 1):
            start = time.perf_counter()
            product()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
