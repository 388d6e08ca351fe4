"""Long and wide tables, which include W&B's chart and history exports."""

import dataclasses
import re

import numpy as np
import pandas as pd

from foretrain.io import InputError
from foretrain.io.errors import listing
from foretrain.io.numbers import readings
from foretrain.io.tables import Table, TableLike, read_table
from neuneu_jax.logs import names
from neuneu_jax.logs.records import MAX_ROWS, Records, check_series_count

# Each tuple is in order of preference. W&B's `_step` may count logging calls and not steps.
_STEP = (
    *("global_step", "train/global_step", "trainer/global_step", "step", "steps", "training_step"),
    *("train_step", "iteration", "iter", "checkpoint", "ckpt", "tokens", "epoch"),
)
_RUN = ("run", "run_name", "model", "model_name", "experiment", "name", "run_id")
_TASK = ("task", "task_name", "benchmark", "dataset", "eval")
_METRIC = ("metric", "tag", "key")
_SCORE = ("accuracy", "accuracy%", "acc_norm", "acc", "acc%", "score", "score%", "value")
_LOSS = ("val_loss", "validation_loss", "eval_loss")
# Columns that may be all that tells two runs, or two tasks, apart.
_RUN_DETAILS, _TASK_DETAILS = ("seed",), ("shots", "num_fewshot", "n_shot", "split")


def read_tabular(records: Records, source: TableLike, run: str, step_column: str | None) -> None:
    """`run` names the run of a table that has no column for it."""
    expect = (*_STEP, *_RUN, *_TASK, *_METRIC, *_SCORE, step_column or "step")
    table = read_table(source, expect=expect, max_rows=MAX_ROWS)
    step = table.column(step_column) if step_column else _first(table, _STEP)
    if step is None:
        raise InputError(
            f"{table.source} has no step column: it has {listing(table.columns, 8)}. "
            "Call one of them step, or name it with --step-column."
        )
    if step.lower().strip("_") != "step":
        records.notes.append(f"Steps are the column {step!r}.")
    score = _first(table, _SCORE)
    task, metric = _first(table, _TASK), _first(table, _METRIC)
    if task and score is None and not metric:
        raise InputError(
            f"{table.source} has the column {task!r} but no scores: it has "
            f"{listing(table.columns, 8)}. Call the column of scores accuracy."
        )
    if score and (task or metric):
        _read_long(records, table, run, step, score)
    else:
        _read_wide(records, table, run, step)


def read_targets(source: TableLike, keys: tuple[str, ...]) -> pd.DataFrame:
    """A table of steps, with those of the columns `keys`, run and task, that it has."""
    table = read_table(source, expect=(*_STEP, *keys), max_rows=MAX_ROWS)
    step = _first(table, ("step", "end", "to", *_STEP))
    if step is None:
        raise InputError(f"{table.source} has no step column. Give {', '.join(keys)} and step.")
    found = {key: _first(table, {"run": _RUN, "task": _TASK}[key]) for key in keys}
    columns = {key: table.text(column) for key, column in found.items() if column}
    return pd.DataFrame(columns | {"step": _steps(table, step, np.ones(len(table), bool))})


def _first(table: Table, choices: tuple[str, ...]) -> str | None:
    for choice in choices:
        found = table.matching(choice)
        if found:
            return choice if found.count(choice) == 1 else table.find(choice)
    return None


def _steps(table: Table, column: str, needed: np.ndarray) -> np.ndarray:
    if table.frame[column].dtype.kind not in "iuf":
        cells = table.frame[column].replace(
            r"(?i)^\s*(global.?)?(step|checkpoint)[-_ ]?", "", regex=True
        )
        table = dataclasses.replace(table, frame=table.frame.assign(**{column: cells}))
    steps = table.numbers(column)
    bad = needed & ~((steps >= 0) & np.isfinite(steps))
    if bad.any():
        raise InputError(
            f"{table.place(int(bad.argmax()), column)} is not a step. "
            "Give a number from 0 up, or remove the row."
        )
    return steps


def _numbers(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The column's values, and which of its cells are words. A word spoils one series only."""
    try:
        return table.numbers(column), np.zeros(len(table), bool)
    except InputError:
        codes, cells = pd.factorize(table.text(column))
        words = np.array([not readings(cell) for cell in cells])[codes]
        values = np.full(len(table), np.nan)
        values[~words] = table.select(~words).numbers(column)
        return values, words


def _names(table: Table, column: str | None, default: str) -> np.ndarray:
    if column is None:
        return np.full(len(table), default, object)
    return table.text(column)


def _read_long(records: Records, table: Table, default_run: str, step: str, score: str) -> None:
    run_column, task_column = _first(table, _RUN), _first(table, _TASK) or _first(table, _METRIC)
    run, task = _names(table, run_column, default_run), _names(table, task_column, "")
    series = pd.MultiIndex.from_arrays([run, task]).factorize()[0]
    check_series_count(table.source, series.max() + 1)
    value, words = _numbers(table, score)
    steps = _steps(table, step, ~np.isnan(value))
    for column, cells in ((run_column, run), (task_column, task)):
        if (blank := (cells == "") & ~np.isnan(value)).any():
            raise InputError(f"{table.place(int(blank.argmax()), column)} is empty. Fill it in.")

    for detail in (*_METRIC, *_RUN_DETAILS, *_TASK_DETAILS):
        column = table.find(detail)
        if column and column != task_column:
            cells = table.text(column)
            if pd.Series(cells).groupby(series).nunique().max() > 1:
                suffix = "/" + cells if detail in _METRIC else f" ({column} " + cells + ")"
                run, task = (run + suffix, task) if detail in _RUN_DETAILS else (run, task + suffix)
                records.notes.append(f"The column {column!r} tells series apart, so names have it.")
    if words.any():
        series = pd.MultiIndex.from_arrays([run, task]).factorize()[0]
        spoilt = np.isin(series, series[words])
        value[spoilt] = np.nan
        position = int(words.argmax())
        records.warnings.append(
            f"Left out {listing(dict.fromkeys(zip(run[words], task[words], strict=True)))}: "
            f"{table.place(position, score)} is {table.text(score)[position][:40]!r}, not a "
            "number. Correct it or clear it."
        )
    if len(rivals := table.matching(*_SCORE)) > 1:
        records.notes.append(f"Scores are the column {score!r}, of {listing(rivals)}.")

    family = _names(table, table.find("family"), "")
    chance = table.find("chance")
    records.add(
        run,
        task,
        steps,
        value,
        is_score=not table.matching("value", *_METRIC),
        family=family,
        chance=_numbers(table, chance)[0] if chance else np.nan,
    )
    if loss := _first(table, _LOSS):
        rows = {"run": run, "step": steps, "value": _numbers(table, loss)[0], "family": family}
        once = pd.DataFrame(rows).dropna().drop_duplicates()
        records.add(once["run"], "val_loss", once["step"], once["value"], family=once["family"])


def _read_wide(records: Records, table: Table, default_run: str, step: str) -> None:
    run_column = _first(table, _RUN)
    runs = _names(table, run_column, default_run)
    check_series_count(table.source, len(pd.unique(runs)) * (len(table.columns) - 2))
    # W&B calls a chart's columns "run - metric", and may give two runs the same name.
    titles = dict(enumerate(table.columns))
    is_chart = run_column is None and all(" - " in t for t in titles.values() if t != step)
    unique = [t if table.columns.index(t) == i else f"{t} ({i + 1})" for i, t in titles.items()]
    table = dataclasses.replace(table, frame=table.frame.set_axis(unique, axis=1))

    columns, since = [], len(records.frames)
    for title, column in zip(titles.values(), unique, strict=True):
        if title in (step, run_column):
            continue
        run, _, task = title.rpartition(" - ") if is_chart else ("", "", title)
        value, words = _numbers(table, column)
        if not words.any():
            columns.append((re.sub(r"^(Group|Name): ", "", run) or runs, task, value))
        elif np.isnan(value).all() or names.why_not_a_score(task):
            records.left_out[task] = names.why_not_a_score(task) or "text"
        else:
            records.warnings.append(
                f"Left out {title}: {table.place(int(words.argmax()), column)} is "
                f"{table.text(column)[words][0][:40]!r}, not a number. Correct it or clear it."
            )
    needed = np.zeros(len(table), bool)
    for _, task, value in columns:
        needed |= ~np.isnan(value) & (names.why_not_a_score(task) is None)
    steps = _steps(table, step, needed)
    if (blank := (runs == "") & needed).any():
        raise InputError(f"{table.place(int(blank.argmax()), run_column)} is empty. Fill it in.")
    for run_names, task, value in columns:
        records.add(run_names, task, steps, np.where(np.isfinite(steps), value, np.nan))
    if is_chart:
        records.join_restarts(since)
