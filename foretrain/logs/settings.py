"""What a log says of its runs besides their results: learning rates, sizes and signs of life."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io.errors import listing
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
_MANY_EPOCHS, _USUAL_EPOCHS = 10, (90, 2000)
_LAST_ROWS = 40
_PLACE = ["origin", "family", "run"]
_NOT_THE_RATE = frozenset(
    {"peak", "max", "min", "final", "initial", "base", "scale", "decay", "momentum", "step"}
)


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
    gradient_norms: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # As `rates`.
    epochs_per_step: dict[str, float] = dataclasses.field(default_factory=dict)
    # Of everything that a run logs, blank rows too. Some may count epochs, and others samples.
    last_steps: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    last_rows: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # A table's steps.
    last_losses: dict[str, float] = dataclasses.field(default_factory=dict)  # Steps, as read.
    idle: frozenset[str] = frozenset()  # Whose logs a watch has seen stop growing.

    def repeats_data(self, run: str, steps: np.ndarray, end: float) -> bool:
        """Whether it trains for many epochs. A value at each step of a short run suggests so."""
        is_dense = len(steps) >= _MANY_EPOCHS and np.median(np.diff(steps)) == 1
        guess = is_dense and _USUAL_EPOCHS[0] <= end <= _USUAL_EPOCHS[1]
        return bool(self.epochs_per_step.get(run, guess) * end > _MANY_EPOCHS)


def read_columns(records: Records, table: Table, step_column: str, places: pd.DataFrame) -> None:
    """`places` has each row's origin, family, run and step."""
    counts_steps = not any(unit in column_key(step_column) for unit in ("token", "epoch"))
    for name, titles in _COLUMNS.items():
        column = first_of(table, titles) if len(table.matching(*titles)) == 1 else None
        if column and (name != "end" or counts_steps):
            rows = places.assign(name=name, value=values_of(table, column)[0])
            records.settings.append(rows.drop_duplicates())
    if _is_epoch(step_column):
        records.settings.append(places.assign(name="epoch", value=places["step"]))
    records.settings.append(places.assign(name="row", value=0.0))


def _is_rate(name: str) -> bool:
    words = words_of(name)
    says_so = "lr" in words or "learningrate" in "".join(words)
    return says_so and _NOT_THE_RATE.isdisjoint(words)


def _is_gradient_norm(name: str) -> bool:
    words = [word for word in words_of(name) if word not in ("train", "total", "global", "optim")]
    return "".join(words) in ("gradnorm", "gradientnorm", "gnorm")


def _is_epoch(name: str) -> bool:
    return words_of(name)[-1:] == ["epoch"] and len(words_of(name)) <= 1 + ("/" in name)


def _logged(
    records: Records, rows: pd.DataFrame, name: str, is_meant: Callable[[str], bool]
) -> pd.DataFrame:
    """Of several parameter groups' rates, the highest is the main one's."""
    logged = rows[rows["task"].isin(list(filter(is_meant, rows["task"].unique())))]
    tags = logged.groupby([*_PLACE, "task"], sort=False).agg({"value": "median", "step": "max"})
    tags = tags.sort_values(["value", "step"], ascending=[False, True], kind="stable").reset_index()
    main = tags.drop_duplicates(_PLACE)
    if name == "lr" and len(tags.drop_duplicates([*_PLACE, "value"])) > len(main):
        chosen = listing(main["task"].unique())
        records.notes.append(f"The learning rate is {chosen}, the highest of several groups'.")
    logged = logged.merge(main[[*_PLACE, "task"]])
    return logged[[*_PLACE, "step", "value", "order"]].assign(name=name)


def _last_steps(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """After a rollback, a series' last record is not its farthest."""
    moved = rows[rows["step"] != rows.groupby(keys)["step"].shift()]
    again = moved.duplicated([*keys, "step"]) | (moved.get("order") == Order.TIME)
    series = moved.assign(again=again).groupby(keys)
    last = series["step"].last().where(series["again"].any(), series["step"].max())
    return last.reset_index()[[*_PLACE, "step"]].assign(name="last", value=0.0)


def of_runs(records: Records, rows: pd.DataFrame, runs: pd.Series, until: float | None) -> Settings:
    """`rows` has every record, and `runs` the final names of those that are results."""
    until, stated = until or np.inf, records.settings
    signals = {"lr": _is_rate, "gradient": _is_gradient_norm, "epoch": _is_epoch}
    found = pd.concat([*stated, *(_logged(records, rows, *each) for each in signals.items())])
    is_row = found["name"] == "row"
    lasts = (
        _last_steps(some[some["step"] <= until], keys)
        for some, keys in ((rows, [*_PLACE, "task"]), (found[is_row], _PLACE))
    )
    last_rows = found[is_row & (found["step"] <= until)].groupby(_PLACE).tail(_LAST_ROWS)
    found = pd.concat([found[~is_row], last_rows, *lasts])
    is_usable = np.isfinite(found["value"]) | (found["name"] == "gradient")
    found = found[is_usable & np.isfinite(found["step"]) & (found["value"] >= 0)]
    names = rows.loc[runs.index, _PLACE].assign(final=runs).drop_duplicates(_PLACE)
    found = found.astype({"run": str, "family": str}).merge(names, "left", on=_PLACE)
    found = found.assign(run=found["final"].fillna(found["run"]))
    found = found.drop_duplicates(["name", "run", "step"], keep="last").sort_values("step")

    def series(name: str) -> dict[str, np.ndarray]:
        own = found[(found["name"] == name) & (found["step"] <= until)]
        points = own[["step", "value"]].to_numpy(float)
        return {str(run): points[at].T for run, at in own.groupby("run").indices.items()}

    def latest(name: str) -> pd.DataFrame:
        chosen = (found["name"] == name) & (found["value"] > 0) & (found["step"] > 0)
        return found[chosen].groupby("run")[["step", "value"]].last()

    in_time = found[(found["name"] == "lr") & (found["step"] <= until)]
    tokens, ends, epochs = latest("tokens"), latest("end"), latest("epoch")
    per_step = (tokens["value"] / tokens["step"]).to_dict()
    return Settings(
        {run: rates for run, rates in series("lr").items() if rates[1].any()},
        latest("params")["value"].to_dict(),
        per_step,
        per_step or latest("batch")["value"].to_dict(),
        ends.loc[ends["value"] >= ends["step"], "value"].to_dict(),
        records.optimisers,
        frozenset(in_time.loc[in_time["order"] == Order.TIME, "run"]),
        series("gradient"),
        (epochs["value"] / epochs["step"]).to_dict(),
        {run: steps for run, (steps, _) in series("last").items()},
        {run: steps for run, (steps, _) in series("row").items()},
    )
