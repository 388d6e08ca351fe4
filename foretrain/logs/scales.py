"""Percent or fraction, decided once for each metric."""

import numpy as np
import pandas as pd

from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.numbers import step_text
from foretrain.logs import names
from foretrain.logs.histories import SERIES
from foretrain.logs.records import Records, check_series_count

SCALES = ("fraction", "percent", "mixed")


def check_scale(scale: str | None) -> None:
    if scale not in (None, *SCALES):
        raise InputError(f"There is no scale {scale!r}. {suggest(str(scale), SCALES)}")


def as_fractions(
    rows: pd.DataFrame, scale: str | None, records: Records
) -> tuple[pd.DataFrame, set[str]]:
    """The rows without each series that leaves 0 to 1, and the tasks that were in percent."""
    series = rows.groupby(SERIES, sort=False).ngroup().to_numpy()
    check_series_count(records.source, series.max(initial=-1) + 1)
    about = rows.groupby(series).agg(
        run=("run", "first"),
        task=("task", "first"),
        middle=("value", "median"),
        top=("value", "max"),
    )
    if scale is None:
        percent = _worked_out(about, records)
    else:
        percent = (
            about["top"] > 1 if scale == "mixed" else pd.Series(scale == "percent", about.index)
        )
    if percent.any():
        records.notes.append("Percentages are shown from 0 to 1.")
    value = rows["value"].to_numpy() / np.where(percent, 100, 1)[series]
    outside = (value < 0) | (value > 1)
    if outside.any():
        example = rows[outside].iloc[0]
        records.warnings.append(
            f"Left out {_named(about.loc[pd.unique(series[outside])])}: a score is out of range, "
            f"as {example['value']:g} is at step {step_text(example['step'])}. Correct it to lie "
            "from 0 to 1, or give --scale percent if the log is in percentages, or --kind if it "
            "is no accuracy."
        )
    usable = ~np.isin(series, series[outside])
    return rows.assign(value=value)[usable], set(about.loc[percent, "task"])


def _worked_out(about: pd.DataFrame, records: Records) -> pd.Series:
    """Whether each series is in percent."""
    task, is_small = about["task"], about["top"] <= 1
    level = about["middle"].where(about["middle"].between(1, 100, "right"))
    highest = level.groupby(task).transform("max")
    is_usual = len(about) and level.notna().groupby(task).any().mean() > 0.5
    is_titled = task.str.contains("%|percent|pct", case=False).astype(bool)
    percent = (
        (highest >= 10) | bool(is_usual) | (is_titled & ~is_small.groupby(task).transform("all"))
    )
    if (mistitled := is_titled & ~percent).any():
        records.warnings.append(
            f"Read {listing(task[mistitled].unique())} from 0 to 1, as no value is above 1. If "
            "they are percentages with no % sign, give --scale percent."
        )
    # Where guessing alone scores 10% or more, a value under 1 is a fraction.
    has_a_floor = task.map({name: bool(names.chance_level(name)) for name in task.unique()})
    fractions = percent & is_small & has_a_floor.astype(bool)
    small = percent & is_small & ~fractions & (about["top"] > 0)
    in_a_percent_run = level.notna().groupby(about["run"]).transform("any")
    if (unclear := small & (highest >= 10) & ~in_a_percent_run).any():
        raise InputError(
            f"{records.source}: {_named(about[unclear])} stays under 1, and other runs have that "
            "metric in percent. Give --scale percent if it is that low, or --scale mixed if it is "
            "a fraction."
        )
    if (doubtful := small & highest.isna()).any():
        records.warnings.append(
            f"Read {_named(about[doubtful])} as percentages, like the log's other scores, though "
            "no value is above 1. If they are fractions, give --scale mixed."
        )
    if fractions.any():
        records.notes.append(
            f"Read {_named(about[fractions])} as fractions: as percentages, they are below chance."
        )
    return percent & ~fractions


def _named(series: pd.DataFrame) -> str:
    return listing(zip(series["run"], series["task"], strict=True))
