"""Decides each series' kind: from what the file and the user say, checked against its values."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from foretrain.io import kinds
from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.kinds import ACCURACY, ERROR, Kind
from foretrain.io.tables.stray_rows import is_summary
from foretrain.logs import names
from foretrain.logs.histories import Histories
from foretrain.logs.records import Basis, Records

UNKNOWN = "of no known kind (--kind NAME=KIND takes one)"
KIND_REMEDY = f"Say what it is with --kind NAME=KIND, where KIND is {', '.join(kinds.KINDS)}."
KindsLike = str | Sequence[str] | Mapping[str, str]


@dataclasses.dataclass
class Verdicts:
    """By the name of a series. One that has a kind is read, and any other has a reason."""

    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    certain: set[str] = dataclasses.field(default_factory=set)  # The user or the tool says so.
    presumed: set[str] = dataclasses.field(default_factory=set)  # Only by its place in a table.
    benchmarks: set[str] = dataclasses.field(default_factory=set)  # Only by a benchmark's name.
    asked: set[str] = dataclasses.field(default_factory=set)

    def leave_out(self, task: str, reason: str) -> None:
        self.kinds.pop(task, None)
        self.reasons[task] = reason


def _matches(pattern: str, known: pd.Index, source: str) -> list[str]:
    found = [pattern] if pattern in known else fnmatch.filter(known, pattern)
    if not found:
        remedy = suggest(pattern, known) if len(known) < 30 else "Check the name."
        raise InputError(f"{source} has no series called {pattern!r}. {remedy}")
    return found


def _stated(given: KindsLike, known: pd.Index, source: str) -> tuple[dict[str, Kind], Kind | None]:
    """The kinds that the user gives by name, and the one for every name that says none."""
    if isinstance(given, Mapping):
        given = [f"{name}={kind}" for name, kind in given.items()]
    stated, otherwise = dict[str, Kind](), None
    for text in [given] if isinstance(given, str) else given:
        pattern, _, name = text.rpartition("=")
        kind = kinds.find_kind(name.strip())
        if pattern:
            stated |= dict.fromkeys(_matches(pattern.strip(), known, source), kind)
        else:
            otherwise = kind
    return stated, otherwise


def _named(task: str, basis: Basis) -> tuple[Kind | None, str | None]:
    """The kind that the file gives a series, or why it is no metric. It may say neither."""
    if basis == Basis.METRIC:
        return ACCURACY, None
    kind, reason = kinds.kind_of(task), names.why_not_a_score(task)
    # Beside a column of scores, any word may be part of a task's name.
    if basis >= Basis.SCORE and reason != names.SPREAD:
        if kind and names.states_its_kind(task):
            return kind, None
        return (ACCURACY if basis == Basis.ACCURACY else None), None
    return (kind, None) if reason in (None, names.LOSS, names.ERROR) else (None, reason)


def judge_names(
    rows: pd.DataFrame, records: Records, patterns: Sequence[str], given: KindsLike
) -> Verdicts:
    bases = rows.groupby("task", sort=False)["basis"].max()
    stated, otherwise = _stated(given, bases.index, records.source)
    verdicts = Verdicts()
    for pattern in patterns:
        verdicts.asked.update(_matches(pattern, bases.index, records.source))
    for task, basis in bases.items():
        kind, reason = _named(task, basis)
        if task in patterns:
            reason = None
        elif task not in verdicts.asked:
            reason = reason or records.withheld.get(task)
            if len(bases) > 2 and (is_summary(task) or task.lower() == "all"):
                reason = "an average of the other tasks"
        if task in stated or (otherwise and not kind and not reason):
            kind, reason = stated.get(task, otherwise), None
            verdicts.certain.add(task)
        elif basis == Basis.METRIC:
            verdicts.certain.add(task)
        elif not kind and not reason:
            is_benchmark = names.chance_level(task) is not None
            if is_benchmark or basis >= Basis.TASK or task in patterns:
                kind = ACCURACY
                (verdicts.benchmarks if is_benchmark else verdicts.presumed).add(task)
        # Losses stay whatever is asked for: they show whether a run has diverged.
        if patterns and task not in verdicts.asked and not (kind and not kind.is_share):
            reason = reason or "not asked for"
        if kind and not reason:
            verdicts.kinds[task] = kind
        else:
            verdicts.reasons[task] = reason or UNKNOWN
    _prefer_held_out_accuracies(verdicts)
    return verdicts


def _prefer_held_out_accuracies(verdicts: Verdicts) -> None:
    free = [task for task in verdicts.kinds if task not in verdicts.asked | verdicts.certain]
    for reason, is_second in (
        ("measured on the training data (--task takes one)", names.is_of_training),
        (names.ERROR, lambda task: verdicts.kinds[task] is ERROR),
    ):
        shares = {task for task, kind in verdicts.kinds.items() if kind.is_share}
        second = {task for task in shares.intersection(free) if is_second(task)}
        for task in second if shares - second - verdicts.presumed else ():
            verdicts.leave_out(task, reason)


def _trends(rows: pd.DataFrame) -> pd.DataFrame:
    """By task: its range, and whether most of its runs steadily fall, or rise."""
    histories, series = Histories.from_table(rows, "value")
    value, count = histories.value, histories.count
    moves = np.sign(np.diff(value, prepend=0))
    moves[histories.first] = 0
    steadiness = histories.total(moves) / np.maximum(count - 1, 1)
    first, last = value[histories.first], value[histories.last]
    change = (last - first) / np.maximum(np.abs(first), 1e-12)
    # The fewer or the less steady the points, the larger a change must be to be a trend.
    least = np.select([(count >= 5) & (np.abs(steadiness) == 1), count >= 4], [0.02, 0.1], 0.25)
    trend = np.sign(change) * ((np.abs(change) > least) & (steadiness * np.sign(change) >= 0.3))
    by_task = pd.DataFrame(
        {"falls": trend < 0, "rises": trend > 0, "gains": change > 0, "points": count},
        series.get_level_values("task"),
    ).groupby("task")
    about = by_task[["falls", "rises", "gains"]].mean() > 0.5
    about["points"] = by_task["points"].max()
    return about.join(rows.groupby("task")["value"].agg(["min", "max", "median"]))


def check_values(rows: pd.DataFrame, verdicts: Verdicts, records: Records) -> None:
    """Leaves out each series whose values, which are finite in `rows`, do not fit its kind."""
    if rows.empty:
        return
    trends = _trends(rows)
    rising = trends[trends["gains"] & trends["median"].between(10, 100)].index
    has_percentages = any(verdicts.kinds[task] is ACCURACY for task in rising)
    falling = []
    for task, trend in zip(trends.index, trends.itertuples(), strict=True):
        kind, is_presumed, doubt = verdicts.kinds[task], task in verdicts.presumed, ""
        if not kind.is_share and trend.median < kind.lowest and task not in verdicts.certain:
            doubt = f"it is below {kind.lowest:g}, and no {kind.name} is"
        elif task in verdicts.certain:
            continue
        elif kind is not ACCURACY:
            is_a_share = trend.max <= 1 or kind is ERROR
            if trend.rises and is_a_share and trend.points >= 4 and task not in verdicts.asked:
                records.warnings.append(f"{task} is read as {kind.name}, but rises. {KIND_REMEDY}")
        elif trend.falls and (
            is_presumed or (trend.max > 1 and not (has_percentages and trend.min > 10))
        ):
            doubt = "it falls, as a loss or an error does"
        elif trend.falls:
            falling.append(task)
        elif is_presumed and trend.min == trend.max != 0 and trend.points >= 3:
            verdicts.leave_out(task, "constant, and of no known kind")
        elif is_presumed and not 0 <= trend.median <= (
            100 if trend.gains or has_percentages else 1
        ):
            doubt = f"it lies from {trend.min:g} to {trend.max:g}"
        if doubt:
            verdicts.leave_out(task, "of unclear kind")
            records.warnings.append(
                f"Left out {task}, whose kind is unclear: {doubt}. {KIND_REMEDY}"
            )
    shares = [task for task in trends.index if verdicts.kinds.get(task) is ACCURACY]
    if len(falling) < len(shares):  # Among scores that rise, a real one may well fall.
        falling = [task for task in falling if task in verdicts.benchmarks]
    if falling:
        records.warnings.append(
            f"Read {listing(falling)} as accuracy, though it falls. {KIND_REMEDY}"
        )
    if presumed := [task for task in shares if task in verdicts.presumed]:
        records.notes.append(
            f"Took {listing(presumed)} for the accuracy on a task, by its place in the table and "
            "its values. --kind NAME=KIND says otherwise."
        )
