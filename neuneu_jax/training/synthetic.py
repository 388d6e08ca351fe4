"""Invented training runs: the shipped forecaster's prior.

A run has one hidden progress curve. Each task turns it into a score through its own sigmoid, and
is measured with noise, part of which all the run's tasks share.
"""

from typing import NamedTuple

import numpy as np

# The score of guessing, and the share of tasks that have it.
_CHANCES = {0.0: 0.15, 0.1: 0.03, 0.2: 0.1, 0.25: 0.34, 1 / 3: 0.08, 0.5: 0.3}


class Run(NamedTuple):
    steps: np.ndarray  # (checkpoints,) increasing and positive
    accuracy: np.ndarray  # (tasks, checkpoints); NaN where a task was not evaluated


def invent_run(rng: np.random.Generator, time: np.ndarray, tasks: int) -> Run:
    """A run that is evaluated at the fractions `time` of its length."""
    # A quarter of runs continue a trained model, and so begin far along the curve.
    head_start = rng.lognormal(0, 1.5) * (rng.random() < 0.25)
    progress = _progress(rng, time, head_start)
    column = (tasks, 1)
    chance = rng.choice(list(_CHANCES), column, p=list(_CHANCES.values()))
    # Many suites are split by subject into small, hard, four-way tasks.
    subject = rng.random(column) < rng.choice([0, rng.random()])
    chance = np.where(subject, 0.25, chance)
    # A strong model is past the middle of most sigmoids, and a weak one at the foot of them.
    skill = rng.normal(-0.7, 0.8) + np.where(
        subject, rng.normal(rng.normal(-1.8, 0.5), 0.7, column), rng.normal(0, 1.3, column)
    )
    skill += rng.uniform(0, 2) * (head_start > 0)
    onset = 1 - np.exp(-(time + head_start) / rng.lognormal(np.log(0.012), 1.0))
    steady = onset * _sigmoid(skill + rng.lognormal(np.log(0.35), 0.4, column) * progress)
    sudden = _sigmoid(rng.uniform(3, 10, column) * (progress - rng.uniform(-1.5, 2, column)))
    kind = rng.choice(4, column, p=[0.76, 0.16, 0.03, 0.05])
    learnt = np.select([kind == 0, kind == 1, kind == 2], [steady, 0, 0.6 * sudden], -0.25 * steady)
    accuracy = chance + (1 - chance) * rng.uniform(0.3, 1, column) * learnt

    scatter = rng.lognormal(np.log(0.016) + rng.normal(0, 0.35), 0.6, column)
    scatter = np.where(subject, rng.lognormal(np.log(0.035), 0.4, column), scatter)
    # Yes-or-no tasks can swing between the two answers for the whole run.
    scatter *= np.where((chance == 0.5) & (rng.random(column) < 0.25), 4, 1)
    drift = np.cumsum(rng.normal(size=accuracy.shape) * np.sqrt(np.diff(time, prepend=0) / time), 1)
    noise = (
        rng.standard_t(8, accuracy.shape)
        + rng.uniform(0, 0.6) * rng.normal(size=len(time))
        + rng.uniform(0.2, 1.0, column) * drift
        + rng.normal(size=column)
    )
    binomial = np.sqrt(np.clip(accuracy * (1 - accuracy), 1e-3, None))
    return Run(time, np.clip(accuracy + binomial * scatter * noise, 0, 1))


def _progress(rng: np.random.Generator, time: np.ndarray, head_start: float) -> np.ndarray:
    """Rises like log time at first, more slowly later, and is about 0 at a fifth of the run."""
    exponent = rng.uniform(0.05, 0.6)
    progress = (1 - ((time + head_start) / (0.2 + head_start)) ** -exponent) / exponent
    # The learning rate decays along a cosine, in a late cooldown, or not at all.
    start = rng.choice([0.0, rng.uniform(0.7, 0.9), 1.0], p=[0.55, 0.3, 0.15])
    decayed = np.clip((time - start) / max(1 - start, 1e-9), 0, 1)
    return progress + rng.uniform(0.2, 1.0) / (1 + head_start) * (1 - np.cos(np.pi * decayed)) / 2


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)
