"""Vectors of validation losses: where they are kept, and how the loss encoder reads them."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import step_text
from foretrain.logs.formats.trainers import read_array

_STEP_FOLDER = re.compile(r"step(\d+)(-.*)?")


@dataclasses.dataclass(frozen=True)
class LossInput:
    """How a model's losses were prepared in training. The defaults are the released model's."""

    files: str = "word_losses*.npy"  # In each checkpoint's folder.
    clip: float = 20.0
    probabilities: bool = True

    def prepare(self, losses: np.ndarray, length: int, source: object = "The vector") -> np.ndarray:
        """The encoder's input, from the first `length` losses."""
        if losses.size < length:
            raise InputError(
                f"{source} has {losses.size:,} losses, and the model reads {length:,}. "
                "Compute them on more text."
            )
        values = np.clip(finite(losses.reshape(-1)[:length]), 0, self.clip)
        return np.minimum(np.exp(-values), np.float32(1 - 1e-6)) if self.probabilities else values


def finite(losses: np.ndarray) -> np.ndarray:
    """With the authors' stand-ins for values that are not finite."""
    return np.nan_to_num(np.asarray(losses, np.float32), nan=0, posinf=10, neginf=0)


class LossVectors:
    """Each checkpoint's losses, by run and step. A missing vector is an error, never zeros."""

    def __init__(self, source: str, vectors: Mapping[str, Mapping[float | None, Any]]) -> None:
        """A vector is an array or a file. The step None stands for the last observed one."""
        self.source, self._vectors = source, vectors

    @classmethod
    def from_array(cls, source: str, runs: Sequence[str], steps: Any, losses: Any) -> "LossVectors":
        keys: list[float | None] = [float(step) for step in steps]
        by_step = (dict(zip(keys, rows, strict=True)) for rows in losses)
        return cls(source, dict(zip(map(str, runs), by_step, strict=True)))

    @classmethod
    def in_folders(cls, source: str, folders: Mapping[str, Any], pattern: str) -> "LossVectors":
        """From `step<N>[-suffix]/<pattern>` in each run's folder."""
        vectors: dict[str, dict[float | None, Any]] = {run: {} for run in folders}
        for run, folder in folders.items():
            for file in reversed(paths.matching(paths.as_path(folder), f"step*/{pattern}")):
                if named := _STEP_FOLDER.fullmatch(file.parent.name):
                    vectors[run][float(named[1])] = file
        return cls(f"{source} (looked for step<N>/{pattern})", vectors)

    @classmethod
    def open(cls, source: Any, runs: Sequence[str], pattern: str) -> "LossVectors":
        """From what `--losses` takes, or from one array."""
        if isinstance(source, LossVectors):
            return source
        name = "The array of losses" if isinstance(source, np.ndarray) else str(source)
        if not isinstance(source, np.ndarray):
            path = paths.as_path(source)
            if path.is_dir():
                folders = {run: path / run for run in runs if (path / run).is_dir()}
                if not folders and len(runs) == 1:
                    folders = {runs[0]: path}
                return cls.in_folders(name, folders, pattern)
            source = read_array(path)
        if isinstance(source, dict):
            try:
                return cls.from_array(name, source["run"], source["step"], source["losses"])
            except (KeyError, ValueError, TypeError) as error:
                raise InputError(
                    f"{name} is not a set of loss vectors ({error!r}). Save the arrays run, step "
                    "and losses (runs, steps, values)."
                ) from error
        if len(runs) > 1:
            raise InputError(
                f"{name} is one checkpoint's losses, but the log has the runs {listing(runs)}. "
                f"Give a folder with <run>/step<N>/{pattern}."
            )
        return cls(name, {runs[0]: {None: source}})

    def steps(self, run: str) -> list[float]:
        return sorted(step for step in self._vectors.get(run, ()) if step is not None)

    def files(self) -> list[epath.Path]:
        stored = (vector for run in self._vectors.values() for vector in run.values())
        return [vector for vector in stored if not isinstance(vector, np.ndarray)]

    def vector(self, run: str, step: float) -> np.ndarray:
        found = self._vectors.get(run, {})
        vector = found.get(step, found.get(None))
        if vector is None:
            raise InputError(
                f"{self.source} has no losses for {run} at step {step_text(step)}. Compute them "
                "with `foretrain losses`, or end the log at a step that has them with --until."
            )
        return vector if isinstance(vector, np.ndarray) else read_array(vector)

    @functools.cache  # noqa: B019 (these objects live as long as the run that reads them)
    def mean(self, run: str, step: float) -> float:
        return float(finite(self.vector(run, step)).mean())
