"""What every reader returns: logged values, before any is judged or merged."""

import dataclasses
import enum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from foretrain.io import InputError
from foretrain.io.text_files import UTF8

MAX_SERIES = 1_000_000
MAX_ROWS = 20_000_000


class Basis(enum.IntEnum):
    """What the file says of a series' kind, besides its name. The later, the more."""

    TAG = 0  # Nothing: the name is a metric's.
    TASK = 1  # The name is a task's, so that the values should be scores.
    SCORE = 2  # They are in a column called score.
    ACCURACY = 3  # They are in a column called accuracy.
    METRIC = 4  # The tool that measured them says so.


class Order(enum.IntEnum):
    """What the order of a series' records means."""

    NONE = 0
    ROWS = 1  # Perhaps time, but people sort and shuffle tables.
    STAGES = 2  # As ROWS, in a table whose column of stages explains a counter that restarts.
    TIME = 3


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `read_log` that the readers need."""

    metric: str | None = None
    step_column: str | None = None
    patterns: tuple[str, ...] = ()
    encoding: str = UTF8


@dataclasses.dataclass
class Records:
    source: str
    options: Options = Options()
    frames: list[pd.DataFrame] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Name to reason.
    # The same, for series that are in `frames` but count only if they are asked for.
    withheld: dict[str, str] = dataclasses.field(default_factory=dict)
    planned_end: dict[str, float] = dataclasses.field(default_factory=dict)  # By run.
    folders: dict[str, str] = dataclasses.field(default_factory=dict)  # By run.
    files: list[str] = dataclasses.field(default_factory=list)  # Every one that is a log.
    origins: dict[str, int] = dataclasses.field(default_factory=dict)  # Numbered from 0.
    settings: list[pd.DataFrame] = dataclasses.field(default_factory=list)  # From tables' columns.
    optimisers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # By run.

    def add(
        self,
        run: ArrayLike,
        task: ArrayLike,
        step: ArrayLike,
        value: ArrayLike,
        *,
        origin: str,
        basis: ArrayLike = Basis.TAG,
        order: Order = Order.NONE,
        moment: ArrayLike = np.nan,
        family: ArrayLike = "",
        chance: ArrayLike = np.nan,
    ) -> None:
        """Any argument but `step` may be one value for all.

        Args:
          value: NaN where nothing was logged, and infinite where NaN or infinity was.
          origin: The file or folder, which tells apart two runs of one name.
          moment: Each record's place in time among those of the run's other series.
        """
        columns = {"run": run, "task": task, "step": np.asarray(step, float), "value": value}
        frame = pd.DataFrame(
            columns | {"basis": basis, "moment": moment, "family": family, "chance": chance}
        )
        frame = frame.astype({"value": float, "basis": np.int8}).dropna(subset="value")
        if len(frame):
            number = self.origins.setdefault(origin, len(self.origins))
            self.frames.append(frame.assign(order=np.int8(order), origin=np.int32(number)))


def as_logged(values: ArrayLike) -> np.ndarray:
    """For `Records.add`, from a source in which every NaN was really logged."""
    values = np.asarray(values, float)
    return np.where(np.isnan(values), np.inf, values)


def number_in(value: object) -> float | None:
    """A JSON value as a float, if it is a number. Some tools quote theirs, above all a NaN."""
    try:
        return float(str(value)) if type(value) in (int, float, str) else None
    except ValueError:
        return None


def check_series_count(source: str, count: int) -> None:
    if count > MAX_SERIES:
        raise InputError(
            f"{source} has {count:,} series, and the limit is {MAX_SERIES:,}. Check that the run "
            "and task columns hold names, or split the log."
        )
