"""From a user's sweep to trials of a learning rate and a batch size."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fitting.stats.arrays import Floats
from fitting.stats.outliers import has_diverged
from fitting.tables.cells import Labels, alike, cells_of, group, lowest_of_each, merge
from fitting.tables.columns import SWEPT, candidates_for, find_columns, read_positive
from fitting.tables.reading import failed_sizes, read_runs
from fitting.tables.repeats import judge_columns
from fitting.tables.runs import Runs, in_range, levels
from foretrain.io.errors import InputError, listing
from foretrain.io.readings import Quantity
from foretrain.io.tables import Table, TableLike

_FEWEST_RUNS = 5
_KINDS = {"lr": "learning rate", "batch": "batch size"}


class Edge(NamedTuple):
    """A cell whose best `setting`, "lr" or "batch", is the "lowest" or "highest" that it tried."""

    params: float
    tokens: float
    setting: str
    side: str


@dataclasses.dataclass(frozen=True, eq=False)
class Trials:
    """One element for each rate and batch that a cell tried. A failed run's loss is infinite."""

    params: Floats
    tokens: Floats
    lr: Floats
    batch: Floats
    loss: Floats

    @functools.cached_property
    def cells(self) -> Labels:
        return group(levels(self.params), levels(self.tokens))

    @functools.cached_property
    def best(self) -> Labels:
        """The position of each cell's best trial."""
        return lowest_of_each(self.cells, self.loss)

    @functools.cached_property
    def excess(self) -> Floats:
        """ln(loss) above the best of the cell. NaN where all of a cell failed."""
        with np.errstate(invalid="ignore"):
            return np.log(self.loss / self.loss[self.best][self.cells])

    @functools.cached_property
    def logs(self) -> Floats:
        """(4, trials): of params, tokens, rate and batch."""
        return np.log([self.params, self.tokens, self.lr, self.batch])

    def counts(self, setting: str) -> Labels:
        """How many values of "lr" or "batch" each cell tried."""
        pairs = pd.Series(levels(getattr(self, setting))).groupby(self.cells)
        return pairs.nunique().to_numpy()

    @functools.cached_property
    def diverged(self) -> NDArray[np.bool_]:
        """Far above the runs at lower rates, and with a larger or noisier step than the best.

        A batch that is too large is also far above the best, but at every rate. A run with no
        loss was lost to something else, if one at a higher rate did well.
        """
        order = np.argsort(self.lr, kind="stable")
        rows = group(self.cells, levels(self.batch))[order]
        lower = pd.Series(self.excess[order]).groupby(rows).cummin().groupby(rows).shift()
        floor = np.nan_to_num(lower.to_numpy(), posinf=0)[np.argsort(order)]
        step_noise = self.logs[2] - self.logs[3] / 2
        is_high = has_diverged(self.excess - floor)
        sound_rates = pd.Series(np.where(is_high, 0, self.lr)[order]).groupby(rows).transform("max")
        is_lost = np.isinf(self.loss) & (self.lr < sound_rates.to_numpy()[np.argsort(order)])
        return is_high & ~is_lost & (step_noise > step_noise[self.best][self.cells])

    @property
    def edges(self) -> list[Edge]:
        found = []
        for setting in SWEPT:
            ranks = levels(getattr(self, setting))
            ends = pd.Series(ranks).groupby(self.cells).agg(["min", "max"]).to_numpy()
            for best, (low, high) in zip(self.best, ends, strict=True):
                if low < high and ranks[best] in (low, high) and np.isfinite(self.loss[best]):
                    side = "lowest" if ranks[best] == low else "highest"
                    sizes = float(self.params[best]), float(self.tokens[best])
                    found.append(Edge(*sizes, setting, side))
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """`read_sweep` makes it. Without a column of batches, each trial's is 1."""

    runs: Runs
    trials: Trials
    has_batch: bool
    of_each_run: tuple[Floats, ...] = ()  # The learning rates and the batch sizes of `runs`.

    @property
    def best_runs(self) -> Runs:
        """The best of each cell: the ladder that a tuned large run continues.

        Too few cells for a law each give their best few runs.
        """
        runs, cells = self.runs, alike(self.runs)
        each = math.ceil(_FEWEST_RUNS / (cells.max() + 1))
        best = runs.select(
            pd.Series(runs.loss).groupby(cells).rank(method="first").to_numpy() <= each
        )
        note = f"This is a sweep, so the loss is fitted to its cells' best runs: {len(best):,}."
        return dataclasses.replace(best, notes=(*runs.notes, note))


def read_sweep(
    table: TableLike,
    *,
    lr_column: str | None = None,
    batch_column: str | None = None,
    **reading: Any,
) -> Sweep:
    """Reads a table of runs that also has `lr`, and perhaps `batch`, in any units.

    `reading` is for `read_runs`. Where other settings were swept too, each rate and batch is judged
    by its best run.
    """
    runs = _read(table, lr_column, batch_column, reading)
    return _as_sweep(runs, lr_column, batch_column)


def read_ladder_or_sweep(
    table: TableLike,
    *,
    lr_column: str | None = None,
    batch_column: str | None = None,
    **reading: Any,
) -> Runs | Sweep:
    """A table is a sweep if its cells tried two rates twice or more, or if a column is named."""
    runs = _read(table, lr_column, batch_column, reading)
    if lr_column or batch_column or _tried_rates(runs):
        return _as_sweep(runs, lr_column, batch_column)
    return read_runs(table, **reading) if reading.get("best_per_cell") else runs


def _read(table: TableLike, lr: str | None, batch: str | None, reading: dict[str, Any]) -> Runs:
    also = (*SWEPT["lr"], *SWEPT["batch"], *filter(None, (lr, batch)))
    reading = reading | {"best_per_cell": False}
    return read_runs(table, **reading, also=also)


def _tried_rates(runs: Runs) -> bool:
    assert runs.table is not None
    cells = alike(runs) if len(runs) else np.empty(0, np.intp)
    for column in candidates_for(runs.table, "lr") if len(runs) else ():
        try:
            rates = read_positive(runs.table, runs.table.column(column), "lr")
        except InputError:
            continue  # Not a column of rates, after all.
        if group(cells, levels(rates)).max() >= cells.max() + 2:
            return True
    return False


def _as_sweep(runs: Runs, lr_column: str | None, batch_column: str | None) -> Sweep:
    table = runs.table
    assert table is not None
    columns = find_columns(table, {"lr": lr_column, "batch": batch_column}, needed=("lr",))
    if not len(runs):
        raise InputError(f"{runs.source}: no run has a finite loss. Check --loss-column.")
    values = {"batch": np.ones(len(runs))}
    values |= {role: read_positive(table, column, role) for role, column in columns.items()}
    groups = group(cells_of(runs), levels(values["lr"]), levels(values["batch"]))
    named = [name for name in runs.further_variables if name in table.columns]
    others = judge_columns(runs, groups, [*columns.values(), *named])
    merged = merge(runs, groups, [*others.settings, *named])
    settings = np.array([runs.params, runs.tokens, values["lr"], values["batch"]])
    finished = np.vstack([settings[:, merged.rows], merged.loss])
    trials = Trials(*np.hstack([finished, _failures(runs, columns, finished)]))
    if trials.counts("lr").max() < 2:
        raise InputError(
            f"{runs.source}: no size and amount of data was trained at two values of "
            f"{columns['lr']!r}, so there is nothing to tune from. Add runs at other rates."
        )
    runs = dataclasses.replace(
        runs,
        quantities=(*runs.quantities, *(Quantity(c, _KINDS[role]) for role, c in columns.items())),
        notes=(*runs.notes, *others.about_repeats),
        warnings=(*runs.warnings, *_other_settings(runs, table, others.settings)),
    )
    return Sweep(runs, trials, "batch" in columns, (values["lr"], values["batch"]))


def _failures(runs: Runs, swept: dict[str, str], finished: Floats) -> Floats:
    """(5, trials), as in `Trials`: the runs that failed, where others of their cell did not."""
    found = failed_sizes(runs, swept)
    found.setdefault("batch", np.ones_like(found["lr"]))
    rows = np.array([found[role] for role in ("params", "tokens", "lr", "batch")])
    rows = rows[:, in_range(rows).all(axis=0)]
    ranks, count = list(map(levels, np.hstack([finished[:4], rows]))), finished.shape[1]
    in_a_cell, is_redone = (
        np.isin(g[count:], g[:count]) for g in (group(*ranks[:2]), group(*ranks))
    )
    rows = rows[:, in_a_cell & ~is_redone]
    return np.vstack([rows, np.full(rows.shape[1], np.inf)])


def _other_settings(runs: Runs, table: Table, settings: list[str]) -> list[str]:
    if not settings:
        return []
    best = runs.loss.argmin()
    values = {column: table.text(column)[best] for column in settings}
    had = listing(f"{column} = {value or 'blank'}" for column, value in values.items())
    return [
        f"The sweep also varies {listing(map(repr, settings))}, so each rate and batch is judged "
        f"by its best run. The best of all had {had}. To tune that too, give --with. To tune one "
        "recipe, choose it with --where."
    ]
