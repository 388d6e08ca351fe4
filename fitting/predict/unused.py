"""Columns that explain a table's residuals, and that the predictor was not given."""

import collections
import re
import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from fitting.stats.arrays import Floats
from fitting.tables.columns import SWEPT, candidates_for
from fitting.tables.runs import Runs
from fitting.tables.variables import is_category
from foretrain.io import InputError
from foretrain.io.errors import listing
from foretrain.io.kinds import kind_of
from foretrain.io.tables import Table

_CLEAR = 1e-3  # The p-value of no effect, over all the columns.
_LEAST_EFFECT, _LEAST_SHARE = 0.005, 0.25  # In ln(loss), and of the variance of the ranks.
_GROUPS, _MOST_COLUMNS = 5, 300
_FOLLOWS = 0.9  # The rank correlation with the loss, or with a size, of a result or a shape.


class Unused(NamedTuple):
    deviation: float = 0.0  # In ln(loss).
    warnings: tuple[str, ...] = ()


def _numbers(table: Table, column: str) -> Floats | None:
    try:
        return None if is_category(table, column) else table.numbers(column)
    except InputError:
        return None


def _mixture(numbers: dict[str, Floats]) -> tuple[str, list[str]] | None:
    """The pattern and the columns of weights that begin alike, and add up to one."""
    groups = collections.defaultdict(list)
    for column, values in numbers.items():
        if (start := re.match(r"[^\W_]+[\W_]", column)) and not np.any(values < 0):
            groups[start[0]].append(column)
    for prefix, columns in groups.items():
        weights = np.nan_to_num([numbers[column] for column in columns])
        adds_up = any(np.allclose(weights.sum(axis=0), whole, rtol=0.05) for whole in (1, 100))
        if len(columns) > 1 and adds_up and np.ptp(weights, axis=1).any():
            return f"{prefix}*", columns
    return None


def _groups(runs: Runs, column: str, values: Floats | None) -> Floats | None:
    """A label for each run, or None if the column is a name, a result or part of the size."""
    assert runs.table is not None
    if values is None:
        codes = pd.factorize(runs.table.text(column))[0]
        return codes if codes.max() < len(runs) / 3 else None
    if not np.isfinite(values).all() or not np.ptp(values):
        return None
    is_measured = len(np.unique(values)) > len(values) / 2
    others = [runs.params, runs.tokens, runs.flops, *[runs.loss] * is_measured]
    ranks = scipy.stats.rankdata([values, *(each for each in others if np.ptp(each))], axis=1)
    if np.any(np.abs(np.corrcoef(ranks)[0, 1:]) > _FOLLOWS):
        return None
    if len(np.unique(values)) <= min(2 * _GROUPS, len(runs) / 3):
        return values
    return np.floor(_GROUPS * (ranks[0] - 0.5) / len(runs))


def unused_columns(runs: Runs, residuals: Floats) -> Unused:
    """By a Kruskal-Wallis test. A learning rate or a batch size is a matter for `tune`."""
    if (table := runs.table) is None or len(runs) < 2 * _GROUPS:
        return Unused()
    used = {*runs.columns.values(), *runs.variables}
    used |= {column for role in SWEPT for column in candidates_for(table, role)}
    columns = [c for c in table.columns[:_MOST_COLUMNS] if c not in used and not kind_of(c)]
    numbers = {c: _numbers(table, c) for c in columns if table.columns.count(c) == 1}
    wider = "Predictions are less sure until then."
    if mixture := _mixture({c: values for c, values in numbers.items() if values is not None}):
        advice = (
            f"The runs differ in their mixture, which is not used. Give --mixture {mixture[0]!r}."
        )
        return Unused(float(scipy.stats.iqr(residuals, scale="normal")), (f"{advice} {wider}",))
    ranks, found = pd.Series(scipy.stats.rankdata(residuals)), {}
    for column, values in numbers.items():
        if (groups := _groups(runs, column, values)) is None or not ranks.var():
            continue
        share = ranks.groupby(groups).transform("mean").var() / ranks.var()
        chance = scipy.special.chdtrc(len(np.unique(groups)) - 1, share * (len(runs) - 1))
        effect = pd.Series(residuals).groupby(groups).transform("median").std()
        if chance * len(numbers) < _CLEAR and share > _LEAST_SHARE and effect > _LEAST_EFFECT:
            found[column] = share, effect
    if not found:
        return Unused()
    first, *rest = sorted(found, key=found.__getitem__, reverse=True)
    message = (
        f"The column {first!r} moves the loss by about {found[first][1]:.1%}, and is not used. "
        f"Give --with {shlex.quote(first)}, or choose one value with --where. {wider}"
    )
    message += f" Check {listing(map(repr, rest), 4)} too." * bool(rest)
    return Unused(float(found[first][1]), (message,))
