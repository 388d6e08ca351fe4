"""What a log says of its runs besides their results: learning rates, sizes and lengths."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io.kinds import words_of
from foretrain.io.tables import Table, column_key
from foretrain.logs.columns import first_of, values_of
from foretrain.logs.records import Order, Records

RATE = ("lr", "learning_rate")
_COLUMNS = {
    "lr": RATE,
    "params": ("params", "parameters", "n_params", "num_params"),
    "tokens": ("tokens", "total_tokens", "throughput/total_tokens"),
    "batch": ("batch", "batch_size", "global_batch_size", "batch_size_in_tokens"),
    "end": ("total_steps", "max_steps"),
}
_PLACE = ["origin", "family", "run"]
_NOT_THE_RATE = frozenset({"peak", "max", "min", "final", "initial", "base", "scale", "decay"})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each is by run, and has only the runs whose logs say."""

    rates: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Steps, then rates.
    params: dict[str, float] = dataclasses.field(default_factory=dict)
    tokens_per_step: dict[str, float] = dataclasses.field(default_factory=dict)
    batch: dict[str, float] = dataclasses.field(default_factory=dict)  # In any one unit.
    ends: dict[str, float] = dataclasses.field(default_factory=dict)
    optimisers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Ours.
    traced: frozenset[str] = frozenset()  # Whose rates a trainer logged, and no person typed.


def read_columns(records: Records, table: Table, step_column: str, places: pd.DataFrame) -> None:
    """`places` has each row's origin, family, run and step."""
    counts_steps = not any(unit in column_key(step_column) for unit in ("token", "epoch"))
    for name, titles in _COLUMNS.items():
        column = first_of(table, titles) if len(table.matching(*titles)) == 1 else None
        if column and (name != "end" or counts_steps):
            rows = places.assign(name=name, value=values_of(table, column)[0])
            records.settings.append(rows.drop_duplicates())


def _is_rate(name: str) -> bool:
    words = words_of(name)
    says_so = "lr" in words or "learningrate" in "".join(words)
    return says_so and _NOT_THE_RATE.isdisjoint(words)


def of_runs(records: Records, rows: pd.DataFrame, runs: pd.Series, until: float | None) -> Settings:
    """`rows` has every record, and `runs` the final names of those that are results."""
    tags = [name for name in rows["task"].unique() if _is_rate(name)]
    logged = rows[rows["task"].isin(tags)]
    # Of several parameter groups, the first stands for all.
    logged = logged[logged["task"] == logged.groupby(_PLACE)["task"].transform("first")]
    found = pd.concat(
        [*records.settings, logged[[*_PLACE, "step", "value", "order"]].assign(name="lr")]
    )
    found = found[np.isfinite(found["value"] + found["step"]) & (found["value"] >= 0)]
    names = rows.loc[runs.index, _PLACE].assign(final=runs).drop_duplicates(_PLACE)
    found = found.astype({"run": str, "family": str}).merge(names, "left", on=_PLACE)
    found = found.assign(run=found["final"].fillna(found["run"]))
    found = found.drop_duplicates(["name", "run", "step"], keep="last").sort_values("step")

    def latest(name: str) -> pd.DataFrame:
        chosen = (found["name"] == name) & (found["value"] > 0) & (found["step"] > 0)
        return found[chosen].groupby("run")[["step", "value"]].last()

    in_time = found[(found["name"] == "lr") & (found["step"] <= (until or np.inf))]
    tokens, ends = latest("tokens"), latest("end")
    per_step = (tokens["value"] / tokens["step"]).to_dict()
    return Settings(
        {
            str(run): own[["step", "value"]].to_numpy(float).T
            for run, own in in_time.groupby("run")
            if own["value"].any()
        },
        latest("params")["value"].to_dict(),
        per_step,
        per_step or latest("batch")["value"].to_dict(),
        ends.loc[ends["value"] >= ends["step"], "value"].to_dict(),
        records.optimisers,
        frozenset(in_time.loc[in_time["order"] == Order.TIME, "run"]),
    )
