"""Each run's schedule: the one given, its trainer's, its logged rates continued, or a guess."""

import collections
import dataclasses
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import step_text
from foretrain.io.tables import TableLike, read_table
from foretrain.learning_rates import learning_rates
from foretrain.logs import Log, columns
from foretrain.logs.records import MAX_ROWS
from foretrain.logs.settings import RATE
from loss_curves.schedules import descriptions
from loss_curves.schedules.descriptions import COOLDOWN, Description
from loss_curves.schedules.recognition import recognised
from loss_curves.schedules.schedule import Schedule

ScheduleLike: TypeAlias = TableLike | None
_EVERY_RUN = ""
_SAME_RATE = 0.03  # Of the peak.
_NEARLY = 0.97  # A table that gets this far along a run reaches its end.
_OTHER_UNIT = 20  # A schedule so much shorter than its log counts something else.
_WIDER = "The interval allows for others. Give --schedule"


class Plan(NamedTuple):
    schedule: Schedule
    others: tuple[Schedule, ...] = ()  # That it might be, if it was assumed.


@dataclasses.dataclass
class Planner:
    description: Description | None = None
    tables: dict[str, Schedule] = dataclasses.field(default_factory=dict)  # By run.
    # The runs that each sentence is about. It has {} for their names.
    notes: dict[str, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    doubts: dict[str, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    @classmethod
    def of(cls, given: ScheduleLike) -> "Planner":
        if given is None:
            return cls()
        if isinstance(given, str) and not (given and paths.as_path(given).exists()):
            return cls(descriptions.parse(given))
        return cls(tables=_read_table(given))

    def stated_ends(self, log: Log, runs: list[str]) -> dict[str, float]:
        if self.description and "steps" in self.description.numbers:
            return dict.fromkeys(runs, self.description.numbers["steps"])
        ends = {run: table.end for run in runs if (table := self._table(run))}
        # A table that stops early may be only the rates so far.
        logged = log.all_losses.groupby("run")["step"].max()
        return log.planned_end | {r: end for r, end in ends.items() if end > logged.get(r, 0)}

    def running(self, log: Log, run: str, now: float, end: float) -> Plan:
        """For a run that has reached `now`, and is asked about as far as `end`."""
        table, own = self._table(run), _trainers(log, run)
        past = own or _logged(log, run, end)
        stated = table.end if table else self.description and self.description.numbers.get("steps")
        if stated and not now / _OTHER_UNIT < stated < end * _OTHER_UNIT**2:
            raise InputError(
                f"--schedule ends at {step_text(stated)}, and the log of {run} is at "
                f"{step_text(now)}. Their units differ, as steps and tokens do. Give both in one."
            )
        if self.description:
            return Plan(self._described(log, run, past, now, end))
        if table and table.end >= _NEARLY * end:
            return Plan(self._after(past, table, run, now))
        if table and table.end > 1.01 * now / _NEARLY:
            self.doubts["The schedule of {} ends before the target. Its last rate is kept."] += [
                run
            ]
            return Plan(self._after(past, table, run, now))
        if self.tables and not table:
            self.doubts["--schedule has no rows for {}. Spell runs as the log does."] += [run]
        if own:
            if own.end < _NEARLY * end:
                self.doubts["The target is past the end of {}. Its last rate is kept."] += [run]
            return Plan(own)
        end = max(end, log.planned_end.get(run, 0))
        if so_far := table or past:
            return self._continued(so_far, run, end)
        self.doubts[
            f"No schedule is known for {{}}, so a cosine to a tenth is assumed. {_WIDER}."
        ] += [run]
        guesses = [Description(kind).schedule(end) for kind in ("cosine", "wsd", "constant")]
        first, *others = (_with_logged_peak(guess, log, run) for guess in guesses)
        return Plan(first, tuple(others))

    def finished(self, log: Log, run: str, end: float, like: Schedule) -> Schedule:
        """`like` is a running run's, which stands in for one that is not known."""
        if found := self.tables.get(run) or _trainers(log, run) or _logged(log, run, end):
            return found
        if self.description and self.description.kind != COOLDOWN:
            kept = {k: v for k, v in self.description.numbers.items() if k != "steps"}
            if (
                all(value < end for value in kept.values())
                and not {"decay_start", "decay_end"} & kept.keys()
            ):
                found = dataclasses.replace(self.description, numbers=kept).schedule(end)
        self.doubts[
            "The history has no schedule for {}, so the running one's is assumed. Add their rates "
            "to the history, or to a --schedule table."
        ] += [run] * (found is None)
        found = found or Schedule(like.step * end / like.end, like.rate, like.has_unit)
        return _with_logged_peak(found, log, run)

    def sentences(self) -> tuple[list[str], list[str]]:
        """The notes, and the warnings."""
        notes, doubts = (
            [text.format(listing(runs)) for text, runs in said.items() if runs]
            for said in (self.notes, self.doubts)
        )
        return notes[:3], doubts

    def _table(self, run: str) -> Schedule | None:
        return self.tables.get(run) or self.tables.get(_EVERY_RUN)

    def _described(
        self, log: Log, run: str, past: Schedule | None, now: float, end: float
    ) -> Schedule:
        assert self.description
        if self.description.kind != COOLDOWN:
            end = max(end, log.planned_end.get(run, 0))
        end = self.description.numbers.get("steps", end)
        found = self.description.schedule(end, now)
        self.notes[f"The schedule of {{}} is {self.description.in_words(end, now)}."] += [run]
        if past and self.description.kind == COOLDOWN:
            return past.then(found.with_peak(max(float(past.at(now)), 1e-300)), now)
        if not found.has_unit:
            found = found.with_peak(past.peak) if past else _with_logged_peak(found, log, run)
        return self._after(past, found, run, now)

    def _after(self, past: Schedule | None, given: Schedule, run: str, now: float) -> Schedule:
        """Another schedule changes what is to come, and not what has been."""
        if past is None:
            return given
        steps = past.step[2:][past.step[2:] <= now]
        if np.all(np.abs(given.at(steps) - past.at(steps)) <= _SAME_RATE * past.peak):
            return given
        self.notes["So far {} had other rates than --schedule, which applies from now."] += [run]
        return past.then(given, now)

    def _continued(self, so_far: Schedule, run: str, end: float) -> Plan:
        now, rate = so_far.end, float(so_far.rate[-1])
        if now >= _NEARLY * end:
            return Plan(so_far)
        if found := recognised(so_far, end):
            self.notes[f"The learning rates of {{}} follow {found[0]}, which goes on."] += [run]
            return Plan(so_far.then(found[1], now))
        cooled, falling = (
            so_far.then(Schedule.shaped(end, 0, start, "linear", 0).with_peak(rate), now)
            for start in (max(0.8 * end, now), now)
        )
        held = Schedule(np.r_[so_far.step, end], np.r_[so_far.rate, rate])
        if rate >= 0.995 * so_far.peak:
            self.doubts[
                f"The learning rate of {{}} has not fallen yet, and is assumed to stay. "
                f"{_WIDER}, such as "
                "constant or wsd:decay=20%."
            ] += [run]
            return Plan(held, (cooled,))
        self.doubts[
            f"The learning rates of {{}} follow no known schedule, so a linear fall is assumed. "
            f"{_WIDER}."
        ] += [run]
        return Plan(falling, (held,))


def _trainers(log: Log, run: str) -> Schedule | None:
    if run not in log.settings.optimisers:
        return None
    settings, end = log.settings.optimisers[run], int(log.planned_end[run])
    steps = np.union1d(np.linspace(0, end, 401), [int(settings["warmup"] * end)])
    return Schedule(steps, learning_rates(settings, end, steps).astype(float))


def _logged(log: Log, run: str, end: float) -> Schedule | None:
    """A column that never changes may be the peak, as a setting, so it is no schedule."""
    rates = log.settings.rates.get(run)
    if rates is not None and (np.ptp(rates[1]) > 0 or run in log.settings.traced):
        return Schedule.through(rates, end)
    return None


def _with_logged_peak(schedule: Schedule, log: Log, run: str) -> Schedule:
    rates = log.settings.rates.get(run)
    return schedule if rates is None else schedule.with_peak(rates[1].max())


def _read_table(source: TableLike) -> dict[str, Schedule]:
    expect = (*columns.STEP, *columns.RUN, *RATE)
    table = read_table(source, expect=expect, max_rows=MAX_ROWS)
    step, rate = columns.step_column_of(table), columns.first_of(table, RATE)
    if step is None or rate is None or not len(table):
        raise InputError(
            f"{table.source} is no schedule: it has {len(table)} rows of "
            f"{listing(map(repr, table.columns), 8)}. Give rows of run, step and lr."
        )
    rows = pd.DataFrame({"step": columns.steps_of(table, step), "lr": table.numbers(rate)})
    columns.require(table, step, rows["step"].isna().to_numpy(), columns.NO_STEP)
    is_bad = ((rows["lr"] < 0) | np.isinf(rows["lr"])).to_numpy()
    columns.require(table, rate, is_bad, "is not a learning rate. Give a number from 0 up.")
    run = columns.first_of(table, columns.RUN)
    rows["run"] = table.text(run) if run else _EVERY_RUN
    schedules = {}
    for name, own in rows.dropna().sort_values("step", kind="stable").groupby("run"):
        if not (own["lr"].any() and own["step"].any()):
            raise InputError(
                f"{table.source} has no rate above 0 after step 0 for {name or 'a run'}."
            )
        schedules[str(name)] = Schedule.through(own[["step", "lr"]].to_numpy().T, own["step"].max())
    return schedules
