"""Runs that share a size and an amount of data."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fitting.stats.arrays import Floats
from fitting.stats.outliers import has_diverged
from fitting.tables.runs import Runs, levels

Labels = NDArray[np.intp]


class Merged(NamedTuple):
    """One run for each group, in the order of their labels."""

    rows: Labels  # Of the best run that each stands for.
    loss: Floats
    repeats: Labels


def group(*labels: NDArray[np.integer]) -> Labels:
    """A number from 0 for each combination of `labels`."""
    return np.unique(np.column_stack(labels), axis=0, return_inverse=True)[1].ravel()


def cells_of(runs: Runs) -> Labels:
    return group(levels(runs.params), levels(runs.tokens))


def alike(runs: Runs) -> Labels:
    """Runs of one cell, and of the same value of each further variable."""
    values = (runs.variables[name] for name in runs.further_variables)
    return group(cells_of(runs), *(np.unique(own, return_inverse=True)[1] for own in values))


def lowest_of_each(labels: Labels, values: Floats) -> Labels:
    """The position of each label's lowest value, in the order of the labels."""
    order = np.argsort(values, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]]


def merge(runs: Runs, groups: Labels, settings: Collection[str]) -> Merged:
    """Repeats count by their median. Of runs that differ in `settings`, the best stands."""
    codes = [pd.factorize(runs.table.text(column))[0] for column in settings if runs.table]
    trials, logs = group(groups, *codes), np.log(runs.loss)
    best = lowest_of_each(trials, logs)
    sound = pd.Series(runs.loss)[~has_diverged(logs - logs[best][trials])]
    repeats = sound.groupby(trials[sound.index])
    medians = repeats.median().to_numpy()
    kept = lowest_of_each(groups[best], medians)
    return Merged(best[kept], medians[kept], repeats.size().to_numpy()[kept])
