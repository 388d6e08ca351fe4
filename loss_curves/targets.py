"""What forecasts of scores and of losses share: the steps asked for, and the answers' form."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io.errors import InputError, listing
from foretrain.io.numbers import as_number
from foretrain.io.tables import TableLike
from foretrain.logs.formats.tabular import read_targets
from foretrain.logs.records import MAX_ROWS

COLUMNS = ["q10", "q25", "q50", "q75", "q90"]
_LEAST_WEIGHT = 0.01


def whole_if_possible(steps: pd.Series) -> pd.Series:
    return steps.astype(int) if ((steps % 1 == 0) & (steps < 2**63)).all() else steps


def require_ends(ends: Mapping[str, float], runs: Iterable[str], options: str) -> None:
    if unknown := [run for run in runs if run not in ends]:
        raise InputError(f"The log does not say when {listing(unknown)} will end. Give {options}.")


def finite_steps(to: Any) -> np.ndarray:
    steps = pd.unique(np.asarray(as_number(to, "to"), float).reshape(-1))
    if not len(steps) or not np.isfinite(steps).all():
        raise InputError(f"--to is {to}. Give one or more finite steps.")
    return steps


def read_wanted(
    series: pd.DataFrame, ends: Mapping[str, float], to: Any, at: TableLike | None
) -> pd.DataFrame:
    """Rows of `series`, which has a run and perhaps a task, each with a step."""
    if to is not None and at is not None:
        raise InputError("Both --to and --at were given. Give one of them.")
    if to is None and at is None:
        require_ends(ends, series["run"].unique(), "--to STEP or --at TABLE")
        return series.assign(step=series["run"].map(ends).astype(float))
    if at is None:
        wanted = pd.DataFrame({"step": finite_steps(to)})
    else:
        wanted = read_targets(at, tuple(series.columns))
    if keys := [key for key in series.columns if key in wanted]:
        return wanted.merge(series, "left", on=keys).fillna("*")[[*series.columns, "step"]]
    if len(series) * len(wanted) > MAX_ROWS:
        raise InputError(
            f"{len(series):,} series at {len(wanted):,} steps is more than {MAX_ROWS:,} "
            "forecasts. Ask for fewer steps."
        )
    return series.merge(wanted, "cross")


def leaning_table(weights: Mapping[str, Mapping[str, float]]) -> pd.DataFrame:
    """Each run's earlier runs, the weightiest first."""
    rows = [
        (run, earlier, weight)
        for run, own in weights.items()
        for earlier, weight in sorted(own.items(), key=lambda pair: -pair[1])
        if weight >= _LEAST_WEIGHT
    ]
    return pd.DataFrame(rows, columns=["run", "earlier_run", "weight"])
