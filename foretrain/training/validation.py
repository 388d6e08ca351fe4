"""Measures a model on the validation examples."""

import collections
import math

import jax
import numpy as np
from etils import epath

from foretrain.io import paths
from foretrain.training.hosts import feed
from foretrain.training.log import Row
from foretrain.training.step import Programs
from foretrain.training.task import Params, Task, Vectors


def evaluate(task: Task, programs: Programs, params: Params) -> tuple[Row, Vectors]:
    """The mean of each of the loss's metrics, and the arrays that the task wants kept."""
    assert task.validation is not None
    spans = (range(index, index + 1) for index in range(task.validation_batches))
    results = collections.defaultdict(list)
    for span in feed.agreed_spans(task.validation, spans, programs, 1):
        ((stack, _),) = feed.stacks(span, programs, 1)
        with jax.set_mesh(programs.mesh):
            for name, value in programs.evaluate(params, stack).items():
                results[name].append(value)
    sums = {name: np.array(values, float) for name, values in jax.device_get(dict(results)).items()}
    weight = float(sums.pop("weight").sum()) or math.nan
    means = {
        name: float(values.sum()) / weight for name, values in sums.items() if values.ndim == 1
    }
    vectors = {name: values.ravel() for name, values in sums.items() if values.ndim > 1}
    further, kept = task.details(vectors) if task.details else ({}, {})
    return {f"val_{name}": value for name, value in (means | further).items()}, kept


def keep_vectors(workdir: epath.Path, step: int, vectors: Vectors) -> None:
    """As `step<N>/<name>.npy`, the layout in which NeuNeu looks for losses."""
    for name, values in vectors.items():
        target = workdir / f"step{step}" / f"{name}.npy"
        with paths.replacing(target) as scratch, scratch.open("wb") as file:
            np.save(file, values, allow_pickle=False)
