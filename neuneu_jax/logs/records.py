"""What every reader returns: logged values, before any is judged or merged."""

import dataclasses
import re

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from foretrain.io import InputError
from foretrain.io.errors import listing

MAX_SERIES = 1_000_000
MAX_ROWS = 20_000_000


@dataclasses.dataclass
class Records:
    source: str
    frames: list[pd.DataFrame] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Name to reason.
    planned_end: dict[str, float] = dataclasses.field(default_factory=dict)  # By run.
    folders: dict[str, str] = dataclasses.field(default_factory=dict)  # By run.

    def add(
        self,
        run: ArrayLike,
        task: ArrayLike,
        step: ArrayLike,
        value: ArrayLike,
        *,
        is_score: bool = False,
        family: ArrayLike = "",
        chance: ArrayLike = np.nan,
    ) -> None:
        """Any argument but `step` may be one value for all. `is_score` skips judging by name."""
        columns = {"run": run, "task": task, "step": np.asarray(step, float), "value": value}
        frame = pd.DataFrame(columns | {"is_score": is_score, "family": family, "chance": chance})
        frame = frame.astype({"value": float}).dropna(subset="value")
        if len(frame):
            self.frames.append(frame)

    def join_restarts(self, since: int = 0) -> None:
        """Joins runs, in the frames from `since` on, that are numbered parts of one training run.

        The runs of a sweep are often numbered too, but they cover the same steps.
        """
        if len(self.frames) <= since:
            return
        frame = pd.concat(self.frames[since:], ignore_index=True)
        spans = frame.groupby("run")["step"].agg(["min", "max"]).sort_values(["min", "max"])
        stems = [re.sub(r"[\W_]*\d+$", "", run) for run in spans.index]
        for stem, parts in spans.groupby(np.array(stems)):
            first, last = parts["min"].to_numpy(), parts["max"].to_numpy()
            if len(parts) == 1 or not stem or stem in spans.index.difference(parts.index):
                continue
            overlap = (last - first).sum() / max(last.max() - first[0], 1e-300)
            if first[1] > first[0] and last[-1] == last.max() and overlap <= 1.3:
                frame.loc[frame["run"].isin(parts.index), "run"] = stem
                self.notes.append(
                    f"Joined {len(parts)} logged runs that follow one another into {stem}: "
                    f"{listing(parts.index, 2)}."
                )
        self.frames[since:] = [frame]


def check_series_count(source: str, count: int) -> None:
    if count > MAX_SERIES:
        raise InputError(
            f"{source} has {count:,} series, and the limit is {MAX_SERIES:,}. Check that the run "
            "and task columns hold names, or split the log."
        )
