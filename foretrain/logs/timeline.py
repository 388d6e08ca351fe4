"""Gives each series one value a step, through rollbacks, second stages, repeats and divergence."""

import collections
import dataclasses
import itertools
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io.errors import counted, listing
from foretrain.io.numbers import step_text
from foretrain.logs import names
from foretrain.logs.histories import SERIES
from foretrain.logs.records import Order, Records

_SHORTEST_STRETCH = 3  # On average, between the restarts of a table that is in order of time.
DEAD_AFTER = 3  # Values. Fewer may be an accident.
_NEARLY_ZERO = 0.01
_NOISE = 0.1  # Two evaluations of one checkpoint differ by less than this share.


def goes_on(first: Any, last: Any, following: Any) -> Any:
    """Positive if `following` takes up a curve at its `last` value, and not at its `first`."""
    size = np.abs(first) + np.abs(last) + 1e-300
    with np.errstate(all="ignore"):
        evidence = (np.abs(following - first) - np.abs(following - last)) / size
    return np.nan_to_num(evidence, nan=0, posinf=0, neginf=0)


@dataclasses.dataclass
class _Series:
    """One series' records in the order of the file. `step` and `kept` are edited."""

    rows: np.ndarray
    step: np.ndarray
    value: np.ndarray
    moment: np.ndarray
    order: Order
    offset: float = 0.0  # What has been added to the steps of the latest stage.

    def __post_init__(self) -> None:
        self.kept = np.ones(len(self.step), bool)
        self.restarts = self._find_restarts()
        # Those that go back to the very start, each with where the stretch before it began.
        self.from_the_top: list[tuple[int, int]] = []
        begin = 0
        for at in self.restarts:
            if self.step[at] <= self.step[begin]:
                self.from_the_top.append((begin, at))
                begin = at

    def _find_restarts(self) -> list[int]:
        jumps = (np.flatnonzero(np.diff(self.step) < 0) + 1).tolist()
        seen: dict[float, float] = {}
        restarts, lands_on_old = [], True
        for start, stop in itertools.pairwise([0, *jumps, len(self.step)]):
            stretch = dict(zip(self.step[start:stop], self.value[start:stop], strict=True))
            again = stretch.keys() & seen.keys()
            if start and self.order != Order.TIME and not again:
                return []  # The rows are only out of order.
            is_copy = again and all(stretch[step] == seen[step] for step in again)
            # Trainers log a last test at step 0.
            if start and not is_copy and self.step[stop - 1] > 0:
                restarts.append(start)
                lands_on_old &= self.step[start] in seen
            seen |= stretch
        is_long = len(self.step) >= _SHORTEST_STRETCH * (len(jumps) + 1)
        return restarts if self.order == Order.TIME or lands_on_old or is_long else []


def straighten(rows: pd.DataFrame, records: Records) -> pd.DataFrame:
    """Continues a step counter that restarts for a stage, and drops what a rollback replaced."""
    number = rows.groupby(SERIES, sort=False).ngroup()
    goes_back = (rows["step"].groupby(number).diff() < 0) & (rows["order"] != Order.NONE)
    repeats = pd.DataFrame({"series": number, "step": rows["step"]}).duplicated()
    suspect = (repeats | (rows["order"] == Order.TIME)).groupby(number).transform("any")
    if unsorted := list(rows.loc[goes_back & ~suspect, "run"].unique()):
        records.notes.append(f"Sorted by step the rows of {listing(unsorted)}.")
    chosen = np.flatnonzero(rows["run"].isin(rows.loc[goes_back & suspect, "run"].unique()))
    if not len(chosen):
        return rows
    step, value, moment, order = (
        rows[name].to_numpy(copy=True) for name in ("step", "value", "moment", "order")
    )
    runs, kept = collections.defaultdict(list), np.ones(len(rows), bool)
    for (run, _), where in rows.iloc[chosen].groupby(SERIES, sort=False).indices.items():
        at = chosen[where]
        runs[run].append(_Series(at, step[at], value[at], moment[at], Order(order[at].min())))
    for run, members in runs.items():
        _straighten_run(run, [one for one in members if one.order != Order.NONE], records)
        for one in members:
            step[one.rows], kept[one.rows] = one.step, one.kept
    return rows.assign(step=step)[kept]


def _straighten_run(run: str, members: list[_Series], records: Records) -> None:
    for stage in range(max((len(one.from_the_top) for one in members), default=0)):
        _continue_stage(
            run, [one for one in members if len(one.from_the_top) > stage], stage, records
        )
    lost_to: dict[float, float] = {}  # From each step that the run went back to, its last before.
    for one in members:
        for at in one.restarts:
            back_to, last = one.step[at], one.step[:at][one.kept[:at]].max(initial=-np.inf)
            if back_to > last:
                continue
            one.kept[:at] &= one.step[:at] < back_to
            lost_to[back_to] = max(last, lost_to.get(back_to, last))
            # A series that is logged less often may not have been logged again yet.
            for other in members:
                if other.moment.max() < one.moment[at] and last / 2 <= other.step.max() <= 2 * last:
                    other.kept &= other.step < back_to
    if not lost_to:
        return
    end = max(one.step[one.kept].max(initial=0) for one in members)
    message = (
        f"{run} went back to step {listing(map(step_text, sorted(lost_to)))}, and what it logged "
        f"then replaces what it had logged from there on. It now ends at step {step_text(end)}."
    )
    if min(lost_to) <= min(one.step.min() for one in members):
        records.warnings.append(f"{message} If these are separate runs, give each a name.")
    else:
        (records.warnings if end < max(lost_to.values()) else records.notes).append(message)


def _continue_stage(run: str, members: list[_Series], stage: int, records: Records) -> None:
    """A second stage starts from the level that the first had reached. A rerun does not."""
    edges = [(one, *one.from_the_top[stage]) for one in members]
    evidence = sum(goes_on(s.value[begin], s.value[at - 1], s.value[at]) for s, begin, at in edges)
    if evidence <= 0 and members[0].order != Order.STAGES:
        return
    ends = np.array([one.step[at - 1] for one, _, at in edges])
    for (one, begin, at), own_end in zip(edges, ends, strict=True):
        # Series that count alike share a stage's end. One may count epochs and another steps.
        end = ends[ends <= 2 * own_end].max(initial=own_end)
        zero = one.offset
        spacing = (own_end - one.step[begin]) / max(at - 1 - begin, 1)
        one.offset = end + spacing * (one.step[at] == zero)
        one.step[at:] += one.offset - zero
    records.warnings.append(
        f"The steps of {run} start again after step {step_text(ends.max())}. That was read as a "
        "further stage, and counted on from there. If it is another run, give each a name."
    )


def zeros_as_nan(rows: pd.DataFrame) -> pd.DataFrame:
    """Hugging Face's Trainer logs a NaN loss as 0. One that rounds to 0 got there slowly."""
    is_zero = rows["value"] == 0
    tasks = list(filter(names.is_the_objective, rows.loc[is_zero, "task"].unique()))
    if not tasks:
        return rows
    own = rows[rows["task"].isin(tasks)].sort_values("step", kind="stable")
    series, is_zero = [own[key] for key in SERIES], own["value"] == 0
    before = own["value"].mask(is_zero).groupby(series).ffill()
    is_nan = is_zero & ~(before < _NEARLY_ZERO)
    # One batch whose labels are all masked has a loss of 0 too.
    stretch = is_nan.groupby([*series, (~is_nan).groupby(series).cumsum()]).transform("sum")
    value = own["value"].mask(is_nan, np.inf).mask(is_zero & ~is_nan, before)
    rows = rows.assign(value=value.combine_first(rows["value"]))
    return rows.drop(own.index[is_nan & (stretch < DEAD_AFTER)])


def find_divergence(rows: pd.DataFrame, is_loss: pd.Series) -> dict[str, float]:
    """The runs that end in NaN or infinity, each with the step at which that began."""
    finite = np.isfinite(rows["value"])
    rows = rows.assign(
        good=rows["step"].where(finite), bad=rows["step"].mask(finite), is_loss=is_loss
    )[rows["run"].isin(rows.loc[~finite, "run"].unique())]
    last_good = rows.groupby(SERIES)["good"].transform("max").fillna(-np.inf)
    rows["bad"] = rows["bad"].where(rows["bad"] >= last_good)
    series = rows.groupby(SERIES).agg(
        good=("good", "max"), since=("bad", "min"), until=("bad", "max"), loss=("is_loss", "first")
    )
    series["count"] = rows.groupby(SERIES)["bad"].count()
    diverged = {}
    for run, own in series.groupby("run"):
        # One benchmark's NaN among good values is a failed evaluation. So is a loss that is NaN
        # from the start.
        is_total = ~(own["good"].max() >= own["since"])
        broke = own["loss"] & own["good"].notna()
        is_final = ~(own.loc[own["loss"], "good"].max() > own["until"])
        tasks = own.index.get_level_values("task")
        trains = [names.is_the_objective(task) and not names.is_held_out(task) for task in tasks]
        is_final |= (own["count"] >= DEAD_AFTER) & np.array(trains)
        since = own.loc[is_total | (broke & is_final), "since"].min()
        if not np.isnan(since):
            diverged[str(run)] = float(since)
    return diverged


def one_value_a_step(rows: pd.DataFrame, column: str, records: Records) -> pd.DataFrame:
    """By series and then by step. Of two values, the later stands, or else their median."""
    rows = rows[~(rows.duplicated([*SERIES, "step"], keep="last") & (rows["order"] == Order.TIME))]
    series = rows.groupby(SERIES, sort=False).ngroup().rename("series")
    steps = rows.groupby([series, "step"])
    merged = steps[[*SERIES, "family", "chance"]].first()
    merged[column] = steps["value"].median()
    if len(merged) < len(rows):
        gap = steps["value"].max() - steps["value"].min()
        far = gap > np.maximum(_NOISE * merged[column], 0.03)
        is_two = far.groupby("series").transform("mean") > 0.5
        records.notes += _repeats(merged[(gap > 0) & ~far & ~is_two], "Took the median of", "")
        records.warnings += _repeats(
            merged[far & ~is_two],
            "Took the median of",
            " They differ widely: remove the wrong one.",
        )
        records.warnings += _repeats(
            merged[is_two & far],
            "Left out each series that has, at most steps, widely",
            " Add a column, such as run, that tells them apart.",
        )
        if copies := int((steps.size() - 1)[gap == 0].sum()):
            records.notes.append(f"Counted once {counted(copies, 'repeated value')}.")
        merged = merged[~is_two]
    merged = merged.reset_index("step").reset_index(drop=True)
    return merged[[*SERIES, "step", column, "family", "chance"]]


def _repeats(steps: pd.DataFrame, start: str, end: str) -> list[str]:
    places = zip(steps["run"], steps["task"], steps.index.get_level_values("step"), strict=True)
    named = listing(
        (f"{run} / {task} at step {step_text(at)}" for run, task, at in places), 3, "; "
    )
    return [f"{start} different values for one step: {named}.{end}"] if len(steps) else []
