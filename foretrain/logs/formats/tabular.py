"""Long and wide tables, which include W&B's exports and TensorBoard's CSV download."""

import dataclasses
import re

import numpy as np
import pandas as pd

from foretrain.io import InputError, kinds
from foretrain.io.errors import listing
from foretrain.io.tables import DATAFRAME, Table, TableLike, column_key, read_table
from foretrain.io.tables.stray_rows import SUMMARY, is_summary
from foretrain.io.tables.units import split_unit
from foretrain.logs import columns, identity, names, settings
from foretrain.logs.columns import METRIC, RUN, SCORE, STEP, TASK, first_of, steps_of, values_of
from foretrain.logs.histories import SERIES
from foretrain.logs.records import MAX_ROWS, Basis, Order, Records, check_series_count

PATTERN_REMEDY = (
    "Read plain text with --pattern, whose named groups are the step and the metrics, such as "
    r"--pattern 'step (?P<step>\d+) acc (?P<accuracy>\S+)'."
)

_LOSS = ("val_loss", "validation_loss", "eval_loss")
_TASK_DETAILS = ("shots", "num_fewshot", "n_shot", "split", "subset")
_STAGE = ("stage", "phase", "mode")
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "eval", "test", "dev"})
_NAMELESS = frozenset({"value", "val", "eval", "metric", "result", "y"})
_DOWNLOAD = re.compile(r"(.*/)?run[-_](.+?)[-_,]tag[-_](.+?)(?: ?\(\d+\))?")


class ForecastTableError(InputError):
    """A table that `forecast` or `rank` wrote, which is no log."""


def read_tabular(records: Records, source: TableLike, run: str, origin: str = "") -> None:
    """`run` is the file's name, and names the run of a table that has no column for it.

    `origin` tells the table from others that have the same `run`.
    """
    options = records.options
    expect = (*columns.EXPECTED, options.step_column or "step")
    table = read_table(source, expect=expect, max_rows=MAX_ROWS, encoding=options.encoding)
    if table.matching("q50") or len(table.matching("probability", "verdict")) == 2:
        raise ForecastTableError(f"{table.source} holds forecasts. Give the log that they are of.")
    step = (
        table.column(options.step_column) if options.step_column else columns.step_column_of(table)
    )
    if step is None:
        remedy = "Call one of them step, or name it with --step-column. " * (len(table.columns) > 1)
        raise InputError(
            f"{table.source} has no step column: it has {listing(map(repr, table.columns), 8)}. "
            f"{remedy}{PATTERN_REMEDY}"
        )
    # Whoever names the column gives --to in its own numbers.
    unit = 1.0 if options.step_column else split_unit(step).factor
    if step.lower().strip("_") != "step":
        records.notes.append(f"Steps are the column {step!r}{f' times {unit:g}' * (unit != 1)}.")
    table = _without_trials(_without_summaries(table.without_cut_row(), step), step)
    place = "" if records.source in (table.source, DATAFRAME) else f" of {run}"
    records.left_out |= {name + place: reason for name, reason in table.left_out}
    records.notes += [f"{run}: {note}" if place else note for note in table.notes]
    if len(table):
        _TableReader(records, table, run, step, unit).read(origin or run)


def read_targets(source: TableLike, keys: tuple[str, ...]) -> pd.DataFrame:
    """A table of steps, with those of the columns `keys`, run and task, that it has."""
    table = read_table(source, expect=(*STEP, *keys), max_rows=MAX_ROWS)
    step = first_of(table, ("step", "end", "to", *STEP))
    if step is None:
        raise InputError(f"{table.source} has no step column. Give {', '.join(keys)} and step.")
    found = {key: first_of(table, {"run": RUN, "task": TASK}[key]) for key in keys}
    labels = {key: table.text(column) for key, column in found.items() if column}
    steps = steps_of(table, step)
    columns.require(table, step, np.isnan(steps), columns.NO_STEP)
    return pd.DataFrame(labels | {"step": steps})


def _without_summaries(table: Table, step: str) -> Table:
    found = np.zeros(len(table), bool)
    for column in filter(None, {step, first_of(table, RUN), table.columns[0]}):
        if table.columns.count(column) == 1 and not table.is_numeric(column):
            codes, labels = pd.factorize(table.text(column))
            labelled = np.array([is_summary(label) for label in labels], bool)[codes]
            # Runs may be called mean and max. A summary has no step, or stands beside other runs.
            is_exception = 0 < np.unique(codes[labelled]).size <= len(labels) / 3
            is_exception |= labelled.sum() == 1 and len(table) > len(labels) + 1
            if column == step or (is_exception and column != first_of(table, TASK)):
                found |= labelled
    return table.without(found, SUMMARY)


def _without_trials(table: Table, step: str) -> Table:
    """A row with a limit on its examples gives way to a full evaluation of the same step."""
    limit = first_of(table, ("limit", "max_samples"))
    if limit is None or not len(table):
        return table
    is_full = pd.Series(~(values_of(table, limit)[0] > 0))
    keys = filter(None, (step, *(first_of(table, role) for role in (RUN, TASK, METRIC))))
    has_full = is_full.groupby([table.text(column) for column in keys]).transform("any")
    return table.without((has_full & ~is_full).to_numpy(), names.TRIAL)


class _TableReader:
    """A long table has a column of scores and one of their names. Any other column is a series."""

    def __init__(self, records: Records, table: Table, name: str, step: str, unit: float) -> None:
        self.records, self.name, self.step_column = records, name, step
        of_names = columns.column_of_names(table)
        taken = (column_key(step), column_key(of_names))
        self.run_column = first_of(table, tuple(c for c in RUN if column_key(c) not in taken))
        self.task_column, self.metric_column = (
            column if column and not columns.is_measured(table, column) else None
            for column in (first_of(table, TASK), first_of(table, METRIC) or of_names)
        )
        self.score_column = None
        if self.task_column or self.metric_column:
            wanted = [records.options.metric] if records.options.metric else []
            self.score_column = first_of(table, (*wanted, *SCORE))
        self.order = Order.ROWS
        if table.matching("wall_time"):
            self.order = Order.TIME
            clock = values_of(table, table.column("wall_time"))[0]
            table = table.select(np.argsort(clock, kind="stable"))

        # W&B calls a chart's columns "run - metric", and may give two runs the same name.
        self.is_chart = not self.run_column and all(" - " in c for c in table.columns if c != step)
        first = {title: index for index, title in reversed(list(enumerate(table.columns)))}
        self.titles = {
            title if first[title] == index else f"{title} ({index + 1})": title
            for index, title in enumerate(table.columns)
        }
        self.table = dataclasses.replace(
            table, frame=table.frame.set_axis(list(self.titles), axis=1)
        )
        roles = (step, self.run_column, self.task_column, self.metric_column, self.score_column)
        self.spare = [column for column in self.titles if column not in roles]
        self.steps = unit * steps_of(self.table, step)
        self.family = self._text(self._take("family"), "")
        chance = self._take("chance")
        self.chance = values_of(self.table, chance)[0] if chance else np.nan

        download = _DOWNLOAD.fullmatch(name)
        self.tag = download[3] if download else ""
        if download:
            folder = (download[1] or "").rstrip("/")
            name = folder if download[2] == "." and folder else f"{download[1] or ''}{download[2]}"
        self.runs = self._text(self.run_column, name)

    def _take(self, *names: str) -> str | None:
        column = first_of(self.table, names)
        if column not in self.spare:
            return None
        self.spare.remove(column)
        return column

    def _text(self, column: str | None, default: str) -> np.ndarray:
        return self.table.text(column) if column else np.full(len(self.table), default, object)

    def read(self, origin: str) -> None:
        self.origin = origin
        self.tasks, self.basis = self._tasks()
        count = self._series_numbers().max() + 1
        check_series_count(self.table.source, count * (1 if self.score_column else len(self.spare)))
        self._tell_runs_apart()
        since = len(self.records.frames)
        if self.score_column:
            self._read_scores(self.score_column)
        self._read_spare_columns()
        settings.read_columns(self.records, self.table, self.step_column, self._places())
        if self.is_chart:
            identity.join_parts(self.records, since, are_folders=False)

    def _series_numbers(self) -> np.ndarray:
        labels = pd.DataFrame({"run": self.runs, "task": self.tasks})
        return labels.groupby(SERIES, sort=False).ngroup().to_numpy()

    def _places(self) -> pd.DataFrame:
        origin = self.records.origins.get(self.origin, -1)
        return pd.DataFrame(
            {"origin": origin, "family": self.family, "run": self.runs, "step": self.steps}
        )

    def _tasks(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's task, with all that tells it from others, and what its score is said to be."""
        tasks = self._text(self.task_column or self.metric_column, "")
        key = column_key(self.score_column or "value").rstrip("%")
        said = Basis.ACCURACY if kinds.kind_of(key.replace("norm", "")) is kinds.ACCURACY else None
        said = said or {"score": Basis.SCORE, "value": Basis.TASK}.get(key, Basis.TAG)
        basis = np.full(len(tasks), said if self.task_column else Basis.TAG)
        if said == Basis.TAG and self.task_column:  # A column that --metric names.
            tasks = tasks + f"/{self.score_column}"
        if self.task_column and self.metric_column:
            metrics = self._text(self.metric_column, "")
            accuracies = [m for m in pd.unique(metrics) if names.is_an_accuracy(m)]
            is_plain = np.isin(metrics, accuracies) & ~self._varies(metrics, tasks)
            tasks = np.where(is_plain | (metrics == ""), tasks, tasks + "/" + metrics)
            basis = np.where(is_plain, Basis.ACCURACY, np.where(metrics == "", basis, Basis.TAG))
        for column in filter(None, map(self._take, (*_TASK_DETAILS, *_STAGE))):
            cells = self.table.text(column)
            if column_key(column) in _STAGE and not {c.lower() for c in set(cells)} <= _SPLITS:
                self.order = max(self.order, Order.STAGES)
            elif self._varies(cells, tasks):
                tasks = tasks + f" ({column} " + cells + ")"
                self.records.notes.append(
                    f"The column {column!r} tells series apart, so names have it."
                )
        return tasks, basis

    def _varies(self, cells: np.ndarray, tasks: np.ndarray) -> np.bool_:
        return np.bool_(pd.Series(cells).groupby([self.runs, tasks]).nunique().max() > 1)

    def _tell_runs_apart(self) -> None:
        metrics = [c for c in self.spare if kinds.kind_of(c) or names.chance_level(c) is not None]
        typical = self.score_column or next(iter(metrics), None)
        rows = pd.DataFrame({"run": self.runs, "task": self.tasks, "step": self.steps})
        rows["run"] = rows["run"].astype(object)
        rows["value"] = values_of(self.table, typical)[0] if typical else np.nan
        candidates = [] if self.is_chart else [c for c in self.spare if c not in metrics][:100]
        if self.family[0] or len(set(self.family)) > 1:
            rows["task"] = self.family + "/" + self.tasks
        self.runs, used = identity.split_by_columns(self.records, self.table, candidates, rows)
        self.spare = [column for column in self.spare if column not in used]

    def _require_labels(self, filled: np.ndarray) -> None:
        columns.require(
            self.table, self.step_column, filled & np.isnan(self.steps), columns.NO_STEP
        )
        for column in (self.run_column, self.task_column or self.metric_column):
            if column and (self.score_column or column == self.run_column):
                is_empty = filled & (self.table.text(column) == "")
                columns.require(self.table, column, is_empty, "is empty. Fill it in.")

    def _not_a_number(self, what: str, column: str, words: np.ndarray) -> None:
        self.records.warnings.append(
            f"Left out {what}: {self.table.place(int(words.argmax()), column)} is "
            f"{self.table.text(column)[words][0][:40]!r}, not a number. Correct it or clear it."
        )

    def _read_scores(self, column: str) -> None:
        value, words = values_of(self.table, column)
        self._require_labels(~np.isnan(value))
        if words.any():
            series = self._series_numbers()
            value[np.isin(series, series[words])] = np.nan
            spoilt = dict.fromkeys(zip(self.runs[words], self.tasks[words], strict=True))
            self._not_a_number(listing(spoilt), column, words)
        wanted = self.records.options.metric
        if wanted and self.metric_column and self.task_column:
            others = np.unique(self.tasks[self.table.text(self.metric_column) != wanted])
            self.records.withheld |= dict.fromkeys(others, "another metric (see --metric)")
        self._warn_of_blank_ends(~np.isnan(value) | words)
        self.records.add(
            self.runs,
            self.tasks,
            self.steps,
            value,
            origin=self.origin,
            basis=self.basis,
            order=self.order,
            family=self.family,
            chance=self.chance,
        )

    def _warn_of_blank_ends(self, filled: np.ndarray) -> None:
        """pandas writes a NaN as a blank, and reads one as a missing value."""
        if not self.run_column or filled.all():
            return
        steps = pd.Series(self.steps)
        ends, last = steps.groupby(self.runs).max(), steps.where(filled).groupby(self.runs).max()
        if len(blank := ends.index[ends > last]):
            self.records.warnings.append(
                f"The last rows of {listing(blank)} have no values. If they were NaN, the run has "
                "diverged: write nan in those cells."
            )

    def _series_of(self, column: str) -> tuple[np.ndarray, np.ndarray, Basis]:
        """The run and the name of each of a spare column's cells, and what the table says of it."""
        title, runs, basis = self.titles[column], self.runs, Basis.TASK
        if self.is_chart:
            run, _, title = title.rpartition(" - ")
            runs = np.full(len(runs), re.sub(r"^(Group|Name): ", "", run), object)
        elif column != title:
            title = column
        if column_key(title) in _NAMELESS:
            stem = self.name.rpartition("/")[2]
            title, basis = self.tag or (stem if kinds.kind_of(stem) else title), Basis.TAG
        # Only beside other scores is a title that says nothing taken for the name of a task.
        is_alone = (
            len(self._possible_scores) + bool(self.score_column) < 2
            and "score" not in title.lower()
        )
        if self.is_chart or is_alone or len(self._labels) > 1 or not names.could_be_a_task(title):
            basis = Basis.TAG
        if self.score_column:
            title = "val_loss" if column == first_of(self.table, _LOSS) else title
        elif len(self._labels) > 1:
            is_task = np.array([bool(t) and t[0] != " " for t in self.tasks])
            return runs, np.where(is_task, self.tasks + f"/{title}", title + self.tasks), basis
        return runs, np.full(len(runs), title, object), basis

    def _is_of_the_run(self, value: np.ndarray) -> bool:
        """Whether a long table's column has one value for all the tasks of an evaluation."""
        repeat = pd.Series(value).groupby([self.runs, self.tasks, self.steps]).cumcount()
        evaluations = pd.Series(value).groupby([self.family, self.runs, self.steps, repeat])
        return not evaluations.nunique().max() > 1

    def _read_spare_columns(self) -> None:
        self._labels, left_out = pd.unique(self.tasks), self.records.left_out
        self._possible_scores = [
            column
            for column in self.spare
            if names.why_not_a_score(column) is None and columns.has_numbers(self.table, column)
        ]
        parts, filled = [], np.zeros(len(self.table), bool)
        for column in self.spare:
            runs, tasks, basis = self._series_of(column)
            reason = names.why_not_a_score(self.titles[column].rpartition(" - ")[2])
            is_metric = reason in (None, names.LOSS, names.ERROR)
            if self.score_column and not is_metric:
                left_out[column] = str(reason)
                continue
            value, words = values_of(self.table, column)
            if words.any() and (np.isnan(value).all() or not is_metric):
                left_out[tasks[0]] = reason or "text"
            elif words.any():
                self._not_a_number(self.titles[column], column, words)
            elif np.isnan(value).all():
                left_out[column] = "empty"
            elif self.score_column and (
                column in self.table.matching(*SCORE) or not self._is_of_the_run(value)
            ):
                left_out[column] = "another column of a long table (--metric takes one)"
            else:
                filled |= ~np.isnan(value) & is_metric
                at = np.flatnonzero(~np.isnan(value) & ~np.isnan(self.steps))
                parts.append((at, runs[at], tasks[at], value[at], np.full(len(at), basis)))
        if not parts:
            return
        self._require_labels(filled)
        at, runs, tasks, value, bases = map(np.concatenate, zip(*parts, strict=True))
        rows = pd.DataFrame({"at": at, "run": runs, "task": tasks, "value": value, "basis": bases})
        rows = rows.assign(step=self.steps[at], family=self.family[at])
        if self.score_column:
            rows = rows.drop_duplicates(["family", "run", "task", "step", "value"])
        else:
            self._warn_of_blank_ends(filled)
        self.records.add(
            *(rows[name] for name in ("run", "task", "step", "value")),
            origin=self.origin,
            basis=rows["basis"],
            order=self.order,
            moment=np.nan if self.task_column or self.metric_column else rows["at"].astype(float),
            family=rows["family"],
        )
