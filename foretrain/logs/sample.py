"""The embedded set: an invented sweep of finished runs, generated from a fixed seed."""

import functools

import numpy as np
import pandas as pd

NAME = "sample"
RUNS = tuple(f"run-{letter}" for letter in "abcdefgh")
STEPS = 1000 * np.arange(1, 41)
TASKS = ("reading", "science", "grammar", "recall", "algebra", "physics")
LOSS_VALUES = 1024


@functools.cache
def _sweep() -> tuple[np.ndarray, np.ndarray]:
    """Accuracies (runs, tasks, steps) and losses (runs, steps)."""
    rng, time, runs, tasks = np.random.default_rng(0), STEPS / STEPS[-1], len(RUNS), len(TASKS)
    floor, exponent = rng.uniform(2.2, 2.8, (runs, 1)), rng.uniform(0.25, 0.35, (runs, 1))
    loss = floor + 0.5 * time**-exponent - 0.05 * time + rng.normal(0, 0.003, (runs, len(time)))
    chance = np.resize([0.25, 0.25, 0.5, 0.0], (tasks, 1))
    midpoint = np.linspace(3.2, 2.3, tasks)[:, None]
    accuracy = chance + 0.85 * (1 - chance) / (1 + np.exp(2.5 * (loss[:, None] - midpoint)))
    noise = rng.uniform(0.004, 0.012, (tasks, 1)) * rng.normal(size=accuracy.shape)
    return np.clip(accuracy + noise, 0, 1).round(4), loss.round(4)


def table() -> pd.DataFrame:
    accuracy, loss = _sweep()
    index = pd.MultiIndex.from_product([RUNS, TASKS, STEPS], names=["run", "task", "step"])
    loss = np.broadcast_to(loss[:, None], accuracy.shape)
    return pd.DataFrame(
        {"accuracy": accuracy.ravel(), "val_loss": loss.ravel()}, index
    ).reset_index()


def loss_vectors() -> np.ndarray:
    """(runs, steps, values). Each word keeps its difficulty, and the mean is the run's loss."""
    difficulty = np.random.default_rng(1).gamma(0.8, size=LOSS_VALUES)
    return (_sweep()[1][..., None] * difficulty / difficulty.mean()).astype(np.float32)
