"""Pairs of runs of two recipes, with the same size and data or nearly so."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitting.stats.arrays import Floats, Mask
from fitting.stats.outliers import has_diverged, noise_limit
from fitting.tables.recipes import Ladder

_MOST_PAIRS, _MOST_CELLS = 32, 1000  # The most expensive.
_SAME_SIZE = 0.05  # In ln N and ln D.
_SHIFT_ERROR = 0.25  # Of the change in loss by which a run is moved to its partner's size and data.


class Pairs(NamedTuple):
    log_sizes: Floats  # (2, pairs): ln N and ln D.
    gaps: Floats  # In ln(loss).
    repeats: Floats
    shift_errors: Floats  # The deviation that comes of the two runs differing in size or data.
    names: NDArray[np.object_]  # (2, pairs).
    odd: list[str]  # The names of runs that were left out, because one of a pair looks unsound.

    def select(self, keep: Mask) -> "Pairs":
        return Pairs._make([*(values[..., keep] for values in self[:-1]), self.odd])

    def without(self, position: int, is_higher: bool) -> "Pairs":
        """Of the two runs, the one with the higher loss than expected is blamed."""
        odd = [*self.odd, self.names[0 if is_higher else 1, position]]
        return self.select(np.arange(len(self.gaps)) != position)._replace(odd=odd)


def pair_up(one: Ladder, other: Ladder, surface: Callable[..., Floats]) -> Pairs:
    """Runs that are each other's nearest. `surface` is a loss that moves both to their middle."""
    kept = [np.argsort(-side.runs.flops, kind="stable")[:_MOST_CELLS] for side in (one, other)]
    ours, theirs = one.runs.select(kept[0]), other.runs.select(kept[1])
    here, there = (np.log([runs.params, runs.tokens]) for runs in (ours, theirs))
    apart = np.hypot(*(here[:, :, None] - there[:, None]))
    i = np.flatnonzero(apart.argmin(axis=0)[apart.argmin(axis=1)] == np.arange(len(ours)))
    j = apart[i].argmin(axis=1)
    is_near = apart[i, j] <= max(_SAME_SIZE, 2 * np.median(apart[i, j]))
    i, j = i[is_near], j[is_near]

    smooth = [np.log(surface(*np.exp(sizes))) for sizes in (here[:, i], there[:, j])]
    above = np.log(ours.loss[i]) - smooth[0], np.log(theirs.loss[j]) - smooth[1]
    gaps, middle = above[0] - above[1], np.median(above[0] - above[1])
    is_odd = has_diverged(np.abs(gaps - middle), noise_limit(gaps - middle)) & (len(gaps) > 2)
    odd = np.where(gaps > middle, ours.names[i], theirs.names[j])[is_odd]
    pairs = np.array(
        [
            *(here[:, i] + there[:, j]) / 2,
            gaps,
            2 / (1 / one.repeats[kept[0]][i] + 1 / other.repeats[kept[1]][j]),
            _SHIFT_ERROR * np.abs(smooth[0] - smooth[1]),
        ]
    )[:, ~is_odd][:, :_MOST_PAIRS]
    names = np.array([ours.names[i], theirs.names[j]])[:, ~is_odd][:, :_MOST_PAIRS]
    return Pairs._make([pairs[:2], *pairs[2:], names, list(odd)])
