"""What each jet counts for in the loss: its own weight, and a factor that evens out the classes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from foretrain.io import InputError
from foretrain.io.errors import listing, suggest
from particlevit_jax.jets.feed.corpus import Corpus
from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.kinematics import pt_and_mass
from particlevit_jax.jets.table import Jets, JetViews

SUMMED = ("pt", "mass")  # Known of any jet, from its particles.
_JETS_PER_CELL, _MOST_BINS, _MOST_CELLS = 20, 50, 10**7
_LEAST_SHARE = 0.02  # Of an even share of the weight. Less is worth a note.
_LEAST_EFFECTIVE = 0.5  # Effective jets for each jet. Likewise.
_SURVEYED_BLOCKS, _BLOCKS_AT_ONCE = 4096, 128


def variables(jets: Jets | JetViews, names: Sequence[str]) -> list[np.ndarray]:
    """Each is a kept column, or else one of `SUMMED`."""
    known: dict[str, Any] = dict(jets.kept)
    for name in (name for name in names if name not in known and name not in SUMMED):
        raise InputError(
            f"The jets have no variable {name}. {suggest(name, {*known, *SUMMED})} For a branch, "
            "add it to the description's `keep`."
        )
    if not known.keys() >= set(names):
        known = pt_and_mass(jets if isinstance(jets, Jets) else jets.gathered()) | known
    return [known[name].astype(np.float64) for name in names]


@dataclasses.dataclass(frozen=True, eq=False)
class Weighting:
    """Gives the training jets a mean of 1, so that no setting depends on the weights' unit."""

    names: tuple[str, ...]
    edges: tuple[np.ndarray, ...]  # Between the bins of each variable.
    factors: np.ndarray  # (classes, cells)
    shares: dict[int, float]  # Each label's, of the total weight.
    effective_jets: float  # As many unweighted jets are worth as much.

    def __call__(self, jets: Jets | JetViews) -> np.ndarray:
        cells = _cells(variables(jets, self.names), self.edges, len(jets))
        own = 1.0 if jets.weights is None else jets.weights
        return np.where(jets.counts > 0, own * self.factors[jets.labels.clip(0), cells], 0)

    def notes(self, splits: Splits) -> list[str]:
        notes, least = [], min(self.shares, key=self.shares.__getitem__)
        if self.shares[least] < _LEAST_SHARE / len(self.shares):
            notes.append(
                f"The class {splits.name_of(least)} has {self.shares[least]:.2g} of the total "
                "weight, and will hardly be learnt. Reweighting gives the classes equal totals."
            )
        if self.effective_jets < _LEAST_EFFECTIVE * len(splits.sets["train"]):
            notes.append(
                f"The weights are so uneven that the {len(splits.sets['train']):,} training jets "
                f"are worth {self.effective_jets:,.0f} unweighted ones."
            )
        return notes


def weighting_for(
    splits: Splits, classes: int, names: Sequence[str] = (), bins: int = 0
) -> Weighting | None:
    """With `names`, all classes get one total and one spectrum in those variables."""
    if splits.survey.weights is None and not names:
        return None
    parts = [_columns(jets, names) for jets in _surveyed(splits.sets["train"])]
    label_column, weights, *values = np.concatenate(parts, axis=1)
    labels = label_column.astype(int)
    present, sizes = np.unique(labels, return_counts=True)
    totals = np.bincount(labels, weights)[present]
    for label in present[totals <= 0]:
        raise InputError(
            f"The weights of the class {splits.name_of(label)} add up to 0 or less. Correct "
            "`weight`, or leave that class out."
        )
    edges = _edges(names, values, bins, sizes.min())
    cells, count = _cells(values, edges, len(labels)), math.prod(len(e) + 1 for e in edges)
    if count * classes > _MOST_CELLS:
        raise InputError(f"Reweighting would need {count:,} cells. Give fewer variables or bins.")
    factors = np.ones((classes, count))
    if names:
        spectra = np.bincount(labels * count + cells, weights, classes * count).reshape(classes, -1)
        shared = (spectra[present] > 0).all(axis=0)
        if not shared.any():
            raise InputError(
                f"The classes do not overlap in {listing(names)}, so no weights can give them one "
                "spectrum. Choose other variables, or lower config.data.reweight_bins."
            )
        # Of all common spectra, the harmonic mean of theirs leaves the weights least scattered.
        inverses = totals[:, None] / spectra[present][:, shared]
        factors *= 0
        factors[np.ix_(present, shared)] = inverses / inverses.sum(axis=0) / totals[:, None]
    factors /= np.mean(weights * factors[labels, cells])
    final = weights * factors[labels, cells]
    sums, squares = (np.bincount(labels, one)[present] for one in (final, final**2))
    effective = sums**2 / squares * len(splits.sets["train"]) / len(labels)
    shares = dict(zip(present.tolist(), (sums / sums.sum()).tolist(), strict=True))
    return Weighting(tuple(names), edges, factors, shares, sum(effective.tolist()))


def _surveyed(jets: Jets | Corpus) -> Iterator[Jets]:
    if isinstance(jets, Jets):
        yield jets
        return
    blocks = jets.blocks[:: -(-len(jets.blocks) // _SURVEYED_BLOCKS)]
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        yield Jets.join(jets.read(blocks[first : first + _BLOCKS_AT_ONCE]))


def _columns(jets: Jets, names: Sequence[str]) -> np.ndarray:
    weights = np.ones(len(jets)) if jets.weights is None else jets.weights
    return np.stack([jets.labels, weights, *variables(jets, names)])[:, jets.counts > 0]


def _edges(
    names: Sequence[str], values: Sequence[np.ndarray], bins: int, fewest_jets: int
) -> tuple[np.ndarray, ...]:
    """Bins that hold equally many jets. A variable of few values gets a bin for each."""
    edges = []
    for name, column in zip(names, values, strict=True):
        if not np.isfinite(column).all():
            raise InputError(f"{name} is not finite for some jets. Leave them out with `select`.")
        affordable = (fewest_jets / _JETS_PER_CELL) ** (1 / len(names))
        count = bins or int(np.clip(affordable, 2, _MOST_BINS))
        distinct = np.unique(column)
        quantiles = np.unique(np.quantile(column, np.arange(1, count) / count))
        edges.append(distinct[1:] if len(distinct) <= count else quantiles)
    return tuple(edges)


def _cells(values: Sequence[np.ndarray], edges: Sequence[np.ndarray], jets: int) -> np.ndarray:
    cells = np.zeros(jets, np.int64)
    for column, between in zip(values, edges, strict=True):
        cells = cells * (len(between) + 1) + np.searchsorted(between, column, side="right")
    return cells
