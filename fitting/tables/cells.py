"""Runs that share a size and an amount of data, and what else sets them apart."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fitting.stats.arrays import Floats
from fitting.stats.outliers import has_diverged
from fitting.tables.runs import Runs, levels
from foretrain.io.kinds import kind_of

Labels = NDArray[np.intp]

_REPEATS = re.compile(r"seed|repeat|replica|trial|attempt|\brep\b|date|time|host|node", re.I)


class Merged(NamedTuple):
    """One run for each group, in the order of their labels."""

    rows: Labels  # Of the best run that each stands for.
    loss: Floats
    repeats: Labels
    settings: list[str]  # The columns that varied within a group.


def group(*labels: NDArray[np.integer]) -> Labels:
    """A number from 0 for each combination of `labels`."""
    return np.unique(np.column_stack(labels), axis=0, return_inverse=True)[1].ravel()


def cells_of(runs: Runs) -> Labels:
    return group(levels(runs.params), levels(runs.tokens))


def lowest_of_each(labels: Labels, values: Floats) -> Labels:
    """The position of each label's lowest value, in the order of the labels."""
    order = np.argsort(values, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]]


def merge(runs: Runs, groups: Labels, known: Collection[str] = ()) -> Merged:
    """Repeats of a run count by their median, and of runs with other settings the best stands.

    `known` are the columns that `groups` came from, beside the runs' own.
    """
    settings = _settings(runs, groups, {*known, *runs.columns.values()})
    trials, logs = group(groups, *settings.values()), np.log(runs.loss)
    best = lowest_of_each(trials, logs)
    sound = pd.Series(runs.loss)[~has_diverged(logs - logs[best][trials])]
    repeats = sound.groupby(trials[sound.index])
    medians = repeats.median().to_numpy()
    kept = lowest_of_each(groups[best], medians)
    return Merged(best[kept], medians[kept], repeats.size().to_numpy()[kept], list(settings))


def _settings(runs: Runs, groups: Labels, known: Collection[str]) -> dict[str, Labels]:
    """A setting takes the same few values again and again, where an outcome seldom repeats."""
    table, count, found = runs.table, len(np.unique(groups)), dict[str, Labels]()
    if table is None or count == len(runs):
        return found
    for column in table.columns:
        is_other = column in known or kind_of(column) or _REPEATS.search(column)
        if not is_other and table.columns.count(column) == 1:
            codes, distinct = pd.factorize(cells := table.text(column))
            repeats = len(distinct) <= np.count_nonzero(cells != "") / 2
            if repeats and group(groups, codes).max() >= count:
                found[column] = codes
    return found
