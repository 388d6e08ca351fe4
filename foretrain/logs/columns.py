"""The columns of a log's table: which is which, and their cells as steps and values."""

import dataclasses

import numpy as np
import pandas as pd

from foretrain.io import InputError
from foretrain.io.kinds import kind_of
from foretrain.io.numbers import readings
from foretrain.io.tables import Table, column_key
from foretrain.io.tables.units import split_unit

# Each tuple is in order of preference. W&B's `_step` may count logging calls and not steps.
STEP = (
    *("global_step", "train/global_step", "trainer/global_step", "step", "steps", "training_step"),
    *("train_step", "iteration", "iter", "checkpoint", "ckpt", "tokens", "epoch"),
)
RUN = ("run", "run_name", "model", "model_name", "experiment", "name", "run_id")
TASK = ("task", "task_name", "benchmark", "dataset", "eval")
METRIC = ("metric", "tag", "key")
_NAMES = ("metric_name", "event_name", "variable", "event", "name")
SCORE = ("accuracy", "accuracy%", "acc_norm", "acc", "acc%", "score", "score%", "value")
_NOT_FINITE = ("nan", "-nan", "+nan")
EXPECTED = (*STEP, *RUN, *TASK, *METRIC, *SCORE)
NO_STEP = "is not a step. Give a number from 0 up, or remove the row."


def require(table: Table, column: str | None, faulty: np.ndarray, problem: str) -> None:
    if faulty.any():
        raise InputError(f"{table.place(int(faulty.argmax()), column)} {problem}")


def first_of(table: Table, choices: tuple[str, ...]) -> str | None:
    for choice in choices:
        found = table.matching(choice)
        if found:
            return choice if found.count(choice) == 1 else table.find(choice)
    return None


def step_column_of(table: Table) -> str | None:
    """A usual name, or else one with a unit, such as `tokens (B)`."""
    if usual := first_of(table, STEP):
        return usual
    bare = {column_key(split_unit(title).name): title for title in table.columns}
    return next((table.column(bare[key]) for key in map(column_key, STEP) if key in bare), None)


def column_of_names(table: Table) -> str | None:
    """In a table of names and values, a column whose title does not say that it names metrics."""
    if not table.matching("value") or table.matching(*METRIC):
        return None
    found = (column for title in _NAMES if (column := first_of(table, (title,))))
    return next((c for c in found if any(map(kind_of, pd.unique(table.text(c))))), None)


def steps_of(table: Table, column: str) -> np.ndarray:
    """NaN where a row has no usable step."""
    if not table.is_numeric(column):
        cells = table.frame[column].replace(
            r"(?i)^\s*(global.?)?(step|checkpoint)[-_ ]?", "", regex=True
        )
        table = dataclasses.replace(table, frame=table.frame.assign(**{column: cells}))
    steps = table.numbers(column)
    return np.where((steps >= 0) & np.isfinite(steps), steps, np.nan)


def values_of(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The column's values for `Records.add`, and which cells are words, which spoil one series."""
    try:
        values, words = table.numbers(column), np.zeros(len(table), bool)
    except InputError:
        codes, cells = pd.factorize(table.text(column))
        words = np.array([not readings(cell) for cell in cells])[codes]
        values = np.full(len(table), np.nan)
        values[~words] = table.select(~words).numbers(column)
    if np.isnan(values).any() and not table.is_numeric(column):
        cells = table.frame[column].astype(str).str.strip().str.lower()
        values[cells.isin(_NOT_FINITE).to_numpy()] = np.inf
    return values, words


def has_numbers(table: Table, column: str) -> bool:
    cells = table.frame[column].iloc[:200].dropna().astype(str)
    return table.is_numeric(column) or all(map(readings, cells))


def is_measured(table: Table, column: str) -> bool:
    """Whether a column such as `eval` or `metric` holds values, where others hold their names."""
    return not table.matching(*SCORE) and has_numbers(table, column)
