"""From a user's table to the ladder of each recipe, on a scale where lower is better."""

import dataclasses
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats.arrays import Floats
from fitting.tables.cells import Labels, cells_of, group, merge
from fitting.tables.reading import read_runs
from fitting.tables.runs import Runs
from foretrain.io import kinds
from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.readings import Quantity
from foretrain.io.tables import Table, TableLike

MOST_RECIPES = 200
_USUAL_BASELINES = ("baseline", "base", "control")
_LEAST = 1e-4  # Of a score's range: a perfect score still has a logarithm.
_UNBOUNDED = re.compile(r"rejection|(?<![a-z])r\d\d(?!\d)", re.I)
_YARDSTICKS = re.compile(r"tokeni[sz]er|vocab|(val|eval|test)\w*?[\W_]*(set|data|corpus)", re.I)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Turns a figure into something like a loss: positive, and falling as models improve.

    A loss stays as it is, a bounded score becomes its distance from `top`, and an unbounded one,
    such as a rejection, its reciprocal.
    """

    better: str = "lower"
    top: float | None = None

    @classmethod
    def of(cls, runs: Runs, better: str | None) -> "Scale":
        values, column = runs.loss, runs.columns["loss"]
        better = better or _direction(runs)
        if better not in ("higher", "lower"):
            raise InputError(f"--better cannot be {better}. {suggest(better, ('higher', 'lower'))}")
        if better == "higher":
            for top in () if _UNBOUNDED.search(column) else (0, 1, 100):
                if values.max() <= top:
                    return cls(better, top)
        if values.min() <= 0:
            raise InputError(
                f"{runs.source}: {column!r} reaches {values.min():g}, and a figure with no upper "
                "limit, or one where lower is better, must be positive. Choose another --metric."
            )
        return cls(better)

    def to_loss(self, values: Floats) -> Floats:
        if self.top is not None:
            return np.maximum((self.top - values) / max(self.top, 1), _LEAST)
        return values if self.better == "lower" else 1 / values

    def from_loss(self, loss: Any) -> Any:
        if self.top is not None:
            return self.top - loss * max(self.top, 1)
        return loss if self.better == "lower" else 1 / loss


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _direction(runs: Runs) -> str:
    """By the column's name, or else by how it moves with compute."""
    column = runs.columns["loss"]
    if kind := kinds.kind_of(column):
        return kind.better
    compute = np.log(runs.flops)
    if np.ptp(compute) > 0.5 and np.ptp(runs.loss) > 0:
        trend = np.corrcoef(compute, runs.loss)[0, 1]
        if abs(trend) > 0.3:
            return "higher" if trend > 0 else "lower"
    if {"score", "core", "reward"} & set(kinds.words_of(column)):
        return "higher"
    raise InputError(
        f"{runs.source}: neither its name nor its trend says whether a higher {column!r} is "
        "better. Give --better higher or --better lower."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Ladder:
    """A recipe's runs, one a cell, each standing for so many `repeats`. Its loss is a `Scale`'s."""

    runs: Runs
    repeats: Labels


@dataclasses.dataclass(frozen=True, eq=False)
class Recipes:
    """`read_recipes` makes it. `ladders` are in the table's order, and `metric` is None for a loss.

    Attributes:
      yardsticks: Columns such as a tokeniser's name, which differ between the recipes.
    """

    runs: Runs
    by: str
    metric: str | None
    scale: Scale
    ladders: dict[str, Ladder]
    yardsticks: tuple[str, ...]

    def find(self, name: str | None) -> str:
        """The recipe that `name` means. By default one called baseline, or else the first."""
        known = {_key(each): each for each in self.ladders}
        if name is None:
            return next(
                (known[k] for k in _USUAL_BASELINES if k in known), next(iter(self.ladders))
            )
        if (key := _key(str(name).strip())) not in known:
            raise InputError(
                f"{self.runs.source}: no finished run has {name!r} as its {self.by!r}. "
                f"{suggest(str(name), self.ladders)}"
            )
        return known[key]


def read_recipes(
    table: TableLike,
    by: str,
    *,
    metric: str | None = None,
    better: str | None = None,
    **reading: Any,
) -> Recipes:
    """Reads a table of runs whose column `by` names the recipe of each.

    Args:
      metric: The column to compare in place of the loss, which the table then need not have.
      better: "higher" or "lower", for a metric whose name and trend do not say.
      reading: For `read_runs`. Repeats of a run count by their median, and where a recipe tried
        several settings in a cell, the best stands.
    """
    if better is not None and metric is None:
        raise InputError("--better describes a --metric, and a lower loss is better. Leave it out.")
    reading |= {"best_per_cell": False} | ({} if metric is None else {"loss_column": metric})
    try:
        runs = read_runs(table, **reading, also=(by,), is_loss=metric is None)
    except InputError as error:
        if "There is no loss column" not in str(error):
            raise
        raise InputError(f"{error} To compare a score, name it with --metric.") from None
    rows = runs.table
    assert rows is not None
    by = rows.column(by)
    codes, names, notes = _names(rows, by)
    scale = Scale() if metric is None else Scale.of(runs, better and better.lower())
    scaled = dataclasses.replace(runs, loss=scale.to_loss(runs.loss))
    merged = merge(scaled, group(codes, cells_of(runs)), [by])
    cells = dataclasses.replace(scaled.select(merged.rows), loss=merged.loss)
    members = (codes[merged.rows] == code for code in range(len(names)))
    ladders = [Ladder(cells.select(own), merged.repeats[own]) for own in members]
    if merged.settings:
        varied = listing(map(repr, merged.settings))
        notes.append(
            f"Where a recipe's runs of one size and data differ in {varied}, the best stands."
        )
    if merged.repeats.max() > 1:
        notes.append("Repeats of a run count by their median.")
    quantities = [
        Quantity(q.name, "the metric", "", scale.better) if metric and q.better else q
        for q in runs.quantities
    ]
    runs = dataclasses.replace(
        runs,
        notes=(*runs.notes, *notes),
        quantities=(*quantities, Quantity(by, "the recipe")),
        warnings=(*runs.warnings, *_unfinished(runs, by, names)),
    )
    named = [c for c in rows.columns if _YARDSTICKS.search(c) and rows.columns.count(c) == 1]
    yardsticks = tuple(c for c in named if 1 < len(set(rows.text(c))) <= len(names))
    column = None if metric is None else runs.columns["loss"]
    return Recipes(runs, by, column, scale, dict(zip(names, ladders, strict=True)), yardsticks)


def _names(table: Table, by: str) -> tuple[Labels, list[str], list[str]]:
    """Each run's recipe as a number, each recipe as it is first spelt, and notes."""
    cells = table.text(by)
    if len(blank := np.flatnonzero(cells == "")):
        raise InputError(
            f"{table.place(blank[0], by)}: the cell is blank. Name the run's recipe in every row."
        )
    codes, distinct = pd.factorize(np.array([_key(cell) for cell in cells], dtype=object))
    if not 2 <= len(distinct) <= MOST_RECIPES:
        raise InputError(
            f"{table.source}: the finished runs have {len(distinct):,} value(s) of {by!r}, and a "
            f"comparison takes from 2 to {MOST_RECIPES}. Choose the column of recipes with --by."
        )
    names = list(cells[np.unique(codes, return_index=True)[1]])
    respelt = sorted(set(cells) - set(names))
    note = f"Took {listing(map(repr, respelt))} for another spelling of the same recipe."
    return codes, names, [note] if respelt else []


def _unfinished(runs: Runs, by: str, names: list[str]) -> list[str]:
    assert runs.failed is not None
    known = {"", *(_key(name) for name in names)}
    lost = sorted({name for name in runs.failed.text(by) if _key(name) not in known})
    return [f"No run of {listing(map(repr, lost))} finished, so it is left out."] if lost else []
