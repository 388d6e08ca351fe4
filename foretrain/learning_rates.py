"""The schedule that our own runs follow. It needs no JAX, so that a log's reader can ask it."""

import math
from typing import Any

import numpy as np


def learning_rates(settings: Any, total: int, steps: np.ndarray) -> np.ndarray:
    """At `steps` from 0, for a `config.optimiser`: warm-up, a plateau, then the cooldown."""
    warmup = math.floor(settings["warmup"] * total)
    cooldown = settings["cooldown"] * (total - warmup)
    rising = settings["start_rate"] + (1 - settings["start_rate"]) * steps / max(warmup, 1)
    left = np.minimum((total - steps) / max(cooldown, 1), 1)
    if settings["schedule"] == "cosine":
        left = (1 - np.cos(np.pi * left)) / 2
    falling = settings["end_rate"] + (1 - settings["end_rate"]) * left
    shares = np.where(steps < warmup, rising, falling)
    return (settings["learning_rate"] * shares).astype(np.float32)
