"""Many series of different lengths, held flat so that they are processed together."""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd

SERIES = ["run", "task"]


@dataclasses.dataclass(frozen=True)
class Histories:
    """Observations sorted by series, then by step. No series is empty, and steps are positive."""

    series: np.ndarray  # (observations,) 0, 0, ..., 1, 1, ...
    step: np.ndarray  # (observations,)
    value: np.ndarray  # (observations,)
    run: np.ndarray  # (series,) numbered from 0

    @classmethod
    def from_table(cls, table: pd.DataFrame, column: str = "accuracy") -> tuple[Self, pd.Index]:
        """The histories in a trajectory table, and the (run, task) of each."""
        series, names = pd.MultiIndex.from_frame(table[SERIES]).factorize()
        step = table["step"].to_numpy(float)
        order = np.lexsort((step, series))
        run = pd.factorize(names.get_level_values(0))[0]
        histories = cls(series[order], step[order], table[column].to_numpy(float)[order], run)
        return histories, names.set_names(SERIES)

    def __len__(self) -> int:
        return len(self.run)

    @functools.cached_property
    def count(self) -> np.ndarray:
        return np.bincount(self.series, minlength=len(self))

    @functools.cached_property
    def last(self) -> np.ndarray:
        """Where each series' last observation is."""
        return np.cumsum(self.count) - 1

    @property
    def first(self) -> np.ndarray:
        return self.last - self.count + 1

    @functools.cached_property
    def elapsed(self) -> np.ndarray:
        """Each step as a fraction of its series' last, which removes the unit."""
        return self.step / self.step[self.last][self.series]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums (observations,) within each series."""
        return np.add.reduceat(values, self.first)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.total(values * weights) / self.total(weights)

    def rows(self, series: int | np.integer) -> slice:
        return slice(self.last[series] - self.count[series] + 1, self.last[series] + 1)

    def take(self, series: np.ndarray) -> Self:
        """Only these series, which are in order."""
        kept = np.isin(self.series, series)
        numbers = np.searchsorted(series, self.series[kept])
        return type(self)(numbers, self.step[kept], self.value[kept], self.run[series])

    def extended(self, series: np.ndarray, step: np.ndarray, value: np.ndarray) -> Self:
        """With one more observation at the end of each of `series`."""
        columns = zip((self.series, self.step, self.value), (series, step, value), strict=True)
        series, step, value = (np.insert(old, self.last[series] + 1, new) for old, new in columns)
        return type(self)(series, step, value, self.run)

    def at(self, series: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
        """Each of `series` interpolated at a fraction of its last step; level before its first."""
        wanted = np.clip(elapsed, self.elapsed[self.first][series], 1.0)
        return np.interp(2 * series + wanted, self._axis, self.value)

    @functools.cached_property
    def _axis(self) -> np.ndarray:
        """An offset of 2 per series lays them end to end."""
        return 2 * self.series + self.elapsed
