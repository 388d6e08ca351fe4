"""From a user's table to the ladder of each recipe, on a scale where lower is better."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats.arrays import Floats
from fitting.tables.cells import Labels, cells_of, group, merge
from fitting.tables.reading import failed_sizes, read_runs
from fitting.tables.repeats import judge_columns
from fitting.tables.runs import Runs, in_range
from fitting.tables.scales import Scale
from foretrain.io.errors import InputError, counted, listing, suggest
from foretrain.io.readings import Quantity
from foretrain.io.tables import Table, TableLike

MOST_RECIPES = 200
_USUAL_BASELINES = ("baseline", "base", "control")
_YARDSTICKS = re.compile(r"tokeni[sz]er|vocab|(val|eval|test)\w*?[\W_]*(set|data|corpus)", re.I)


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


@dataclasses.dataclass(frozen=True, eq=False)
class Ladder:
    """A recipe's runs, one a cell, each standing for so many `repeats`. Its loss is a `Scale`'s.

    `failed` is (2, runs): the params and tokens of those that diverged or crashed.
    """

    runs: Runs
    repeats: Labels
    failed: Floats = dataclasses.field(default_factory=lambda: np.empty((2, 0)))


@dataclasses.dataclass(frozen=True, eq=False)
class Recipes:
    """`read_recipes` makes it. `ladders` are in the table's order, and `metric` is None for a loss.

    Attributes:
      yardsticks: Columns such as a tokeniser's name, which differ between the recipes.
      doubtful: Columns that may be settings or seeds. `otherwise` has the other guess's ladders.
    """

    runs: Runs
    by: str
    metric: str | None
    scale: Scale
    ladders: dict[str, Ladder]
    yardsticks: tuple[str, ...]
    doubtful: tuple[str, ...] = ()
    otherwise: dict[str, Ladder] | None = None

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
    setting: str | Sequence[str] = (),
    repeat: str | Sequence[str] = (),
    **reading: Any,
) -> Recipes:
    """Reads a table of runs whose column `by` names the recipe of each.

    Args:
      metric: The column to compare in place of the loss, which the table then need not have.
      better: "higher" or "lower", for a metric whose name and trend do not say.
      setting, repeat: Columns that hold a setting, or that number repeats, where their values do
        not show which. Of a cell's settings the best stands, and repeats count by their median.
      reading: For `read_runs`.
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
    scaled = runs if metric is None else runs.scaled(Scale.of(runs, better and better.lower()))
    scale = scaled.scale
    settings, repeats = (
        [rows.column(name) for name in ([given] if isinstance(given, str) else given)]
        for given in (setting, repeat)
    )
    cells = group(codes, cells_of(runs))
    others = judge_columns(scaled, cells, [by, *settings, *repeats], codes)
    failed = _failed(runs, by, names)

    def ladders_by(judged: list[str]) -> dict[str, Ladder]:
        merged = merge(scaled, cells, [*settings, *judged])
        best = dataclasses.replace(scaled.select(merged.rows), loss=merged.loss)
        members = {name: codes[merged.rows] == code for code, name in enumerate(names)}
        return {
            n: Ladder(best.select(own), merged.repeats[own], failed[n])
            for n, own in members.items()
        }

    ladders = ladders_by(others.settings)
    if varied := listing(map(repr, [*settings, *others.settings])):
        notes.append(
            f"Where a recipe's runs of one size and data differ in {varied}, the best stands."
        )
    if any(ladder.repeats.max() > 1 for ladder in ladders.values()):
        notes += [*others.about_repeats, "Repeats of a run count by their median."]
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
    column = None if metric is None and scale == Scale() else runs.columns["loss"]
    otherwise = ladders_by(others.other_settings) if others.doubtful else None
    return Recipes(runs, by, column, scale, ladders, yardsticks, tuple(others.doubtful), otherwise)


def _failed(runs: Runs, by: str, names: list[str]) -> dict[str, Floats]:
    assert runs.failed is not None
    sizes = np.array([failed_sizes(runs, {})[role] for role in ("params", "tokens")])
    keys = np.array(list(map(_key, runs.failed.text(by))), dtype=object)
    return {name: sizes[:, (keys == _key(name)) & in_range(sizes).all(axis=0)] for name in names}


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
            f"{table.source}: the finished runs have {counted(len(distinct), 'value')} of "
            f"{by!r}, and a "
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
