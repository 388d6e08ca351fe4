"""The accelerators that plans and estimates know by name."""

import re
from typing import NamedTuple

from foretrain.io.errors import InputError

USUAL_UTILISATION = 0.4  # An assumption, for where no compiler gives an estimate.


class Gpu(NamedTuple):
    """What XLA needs to know to compile for one."""

    generation: int  # The major number of its compute capability.
    cores: int
    cache_megabytes: int
    gigahertz: float


class Accelerator(NamedTuple):
    device_kind: str  # Whole words of the name that JAX reports. The first match counts.
    peak_flops: float  # Dense bfloat16, per second, as its maker states it.
    memory: float  # Bytes.
    bandwidth: float = 0.0  # Of a GPU's memory, in bytes per second.
    gpu: Gpu | None = None

    @property
    def is_tpu(self) -> bool:
        return self.device_kind.startswith("TPU")

    @property
    def usable_memory(self) -> float:
        return self.memory * (0.95 if self.is_tpu else 0.75)  # JAX's default share of a GPU.

    def hosts(self, devices: int) -> int:
        return -(-devices // (4 if self.is_tpu else 8))


ACCELERATORS = {
    "a100-40gb": Accelerator("A100-SXM4-40GB", 312e12, 40 * 2**30, 1.555e12, Gpu(8, 108, 40, 1.41)),
    "a100": Accelerator("A100", 312e12, 80 * 2**30, 2.039e12, Gpu(8, 108, 40, 1.41)),
    "h100-pcie": Accelerator("H100 PCIe", 756e12, 80e9, 2e12, Gpu(9, 114, 50, 1.755)),
    "h100": Accelerator("H100 80GB HBM3", 989e12, 80e9, 3.35e12, Gpu(9, 132, 50, 1.98)),
    "h200-nvl": Accelerator("H200 NVL", 835e12, 141e9, 4.8e12, Gpu(9, 132, 50, 1.785)),
    "h200": Accelerator("H200", 989e12, 141e9, 4.8e12, Gpu(9, 132, 50, 1.98)),
    "b200": Accelerator("B200", 2250e12, 180e9, 7.7e12, Gpu(10, 148, 126, 1.965)),
    "tpu-v4": Accelerator("TPU v4", 275e12, 32 * 2**30),
    "tpu-v5e": Accelerator("TPU v5 lite", 197e12, 16e9),
    "tpu-v5p": Accelerator("TPU v5", 459e12, 95e9),
    "tpu-v6e": Accelerator("TPU v6 lite", 918e12, 32e9),
}
# Newer runtimes report these names.
_ALIASES = {"TPU v5e": "TPU v5 lite", "TPU v6e": "TPU v6 lite", "TPU v5p": "TPU v5"}


def accelerator_of(device_kind: str) -> Accelerator | None:
    kind = _ALIASES.get(device_kind, device_kind)
    matches = (c for c in ACCELERATORS.values() if re.search(rf"\b{c.device_kind}\b", kind))
    return next(matches, None)


def find_accelerator(name: str) -> tuple[str, Accelerator]:
    typed = name.lower().replace("_", "-").replace(" ", "-").removesuffix("-80gb")
    for key in (typed, f"tpu-{typed}"):
        if key in ACCELERATORS:
            return key, ACCELERATORS[key]
    raise InputError(f"There is no accelerator {name!r}. Choose from: {', '.join(ACCELERATORS)}.")


def check_utilisation(utilisation: float) -> None:
    if not 0 < utilisation <= 1:
        raise InputError(
            f"The utilisation is {utilisation:g}. Give a share up to 1, such as 0.4 or 40%."
        )
