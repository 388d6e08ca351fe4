"""Whether runs of one size and data are repeats, or tries of a setting, by each further column.

The best of several seeds flatters a recipe, and the median of a sweep wrongs it. What tells them
apart is that a setting's values keep their order from cell to cell, and a seed's do not.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from fitting.tables.cells import Labels, group
from fitting.tables.columns import SWEPT, candidates_for
from fitting.tables.runs import Runs
from foretrain.io.errors import listing
from foretrain.io.kinds import kind_of, words_of

_CLEAR, _NO_SIGN = 1e-3, 0.05  # Of the p-value that a column has no effect.
_ENOUGH_COMPARISONS = 20  # For no sign of an effect to mean that there is none.
_WIDE = 2  # A figure that runs measure seldom differs by this factor between seeds.
_SEED = re.compile(r"\b(seeds?|rng|repeat|repetition|rep|replica|replicate|random state)\b")
_BOOKKEEPING = re.compile(r"\b(trial|attempt|date|time|host|hostname|node|id)\b")


class Columns(NamedTuple):
    """Those that vary among runs of one cell. `doubtful` are in one of the others, by a guess."""

    settings: list[str]
    repeats: list[str]
    doubtful: list[str]

    @property
    def other_settings(self) -> list[str]:
        """If every guess is wrong."""
        return sorted(set(self.settings) ^ set(self.doubtful))

    @property
    def about_repeats(self) -> Iterator[str]:
        if self.repeats:
            yield f"Took runs that differ only in {listing(map(repr, self.repeats))} for repeats."


def judge_columns(
    runs: Runs, cells: Labels, known: Collection[str], recipes: Labels | None = None
) -> Columns:
    """`known` columns need no judging. Each of `recipes` may have its own best value."""
    table, found = runs.table, Columns([], [], [])
    if table is None or cells.max() + 1 == len(runs):
        return found
    tuned = {column for role in SWEPT for column in candidates_for(table, role)}
    recipes = np.zeros_like(cells) if recipes is None else recipes
    for column in table.columns:
        if column in (*known, *runs.columns.values()) or table.columns.count(column) > 1:
            continue
        values = pd.Series(table.text(column))
        varies = values.groupby(cells).transform("nunique").to_numpy() > 1
        if not varies.any() or kind_of(column):
            continue
        own = pd.DataFrame({"value": values, "loss": runs.loss, "cell": cells, "recipe": recipes})
        is_setting, is_sure = (True, True) if column in tuned else _judge(column, own[varies])
        if is_setting is not None:
            (found.settings if is_setting else found.repeats).append(column)
        found.doubtful.extend([column] * (not is_sure))
    return found


def _judge(column: str, runs: pd.DataFrame) -> tuple[bool | None, bool]:
    """Whether it is a setting, or None for a run's own name or result; and whether that is sure."""
    numbers, words = pd.to_numeric(runs.value, errors="coerce"), " ".join(words_of(column))
    is_whole = bool((numbers % 1 == 0).all())
    if is_whole and _SEED.search(words):  # A lucky seed is lucky in every cell.
        return False, True
    has_power = len(runs) - runs.cell.nunique() >= _ENOUGH_COMPARISONS
    if runs.value.nunique() <= len(runs) / 2 or (is_whole and numbers.abs().max() < len(runs)):
        chance, _ = _effect(runs, pd.factorize(runs.value)[0])
        if chance < _CLEAR or (has_power and chance > _NO_SIGN):
            return chance < _CLEAR, True
        counts = is_whole and np.ptp(numbers) < numbers.nunique()
        return not (counts or _BOOKKEEPING.search(words)), False
    if numbers.isna().any():
        return None, True
    # Drawn at random, or else measured. Then only its order within a cell can recur.
    by_cell = numbers.groupby(runs.cell)
    thirds = (3 * (by_cell.rank() - 0.5) / by_cell.transform("size")).astype(int)
    chance, best = _effect(runs, thirds.to_numpy())
    is_wide = bool((by_cell.max() >= _WIDE * by_cell.min())[by_cell.min() >= 0].mean() > 0.5)
    if chance < _CLEAR and (is_wide or best == 1):
        return True, True
    return (None, True) if has_power or not is_wide else (not is_whole, False)


def _effect(runs: pd.DataFrame, levels: Labels) -> tuple[float, int]:
    """Friedman's test, for ragged cells: the p-value of no effect, and the level that does best."""
    by_cell = runs.loss.groupby(runs.cell)
    sizes = by_cell.transform("size")
    ranks = (by_cell.rank() - (sizes + 1) / 2) / sizes
    treatments = group(runs.recipe.to_numpy(), levels)
    explained = np.sum(ranks.groupby(treatments).transform("mean") ** 2) / (ranks @ ranks + 1e-12)
    freedom = max(treatments.max() + 1 - runs.recipe.nunique(), 1)
    chance = scipy.special.chdtrc(freedom, explained * (len(runs) - runs.cell.nunique()))
    return float(chance), int(ranks.groupby(levels).mean().idxmin())
