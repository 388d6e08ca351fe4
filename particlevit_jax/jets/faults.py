"""Finds the jets that a model must not be given."""

import dataclasses

import numpy as np

from particlevit_jax.jets.table import BAD_LABEL, COLUMNS, NO_LABEL, TYPE, TYPES, Jets

# Far beyond any physical value in GeV or mm, and far below what overflows a norm.
LARGEST_VALUE = 1e6
LARGEST_FEATURE = 1e15  # In any unit, before it is scaled.


def find_faults(jets: Jets, classes: int | None = None, weights: bool = False) -> dict[int, str]:
    """What is wrong with each bad jet, by index. Labels are checked only when given `classes`.

    A jet with a bad weight can still be scored, so `weights` are checked only when asked.
    """
    faults: dict[int, str] = {}

    def note(indices: np.ndarray, reason: str) -> None:
        faults.update(dict.fromkeys(indices.tolist(), reason))

    if classes is not None:
        for index in np.flatnonzero(jets.labels >= classes).tolist():
            faults[index] = f"the label {jets.labels[index]}, outside the {classes} classes"
        note(np.flatnonzero(jets.labels == BAD_LABEL), "a label that is not a class's number")
        note(np.flatnonzero(jets.labels == NO_LABEL), "no label")
    if weights and jets.weights is not None:
        note(np.flatnonzero(~np.isfinite(jets.weights)), "a weight that is not finite")
    values, types = jets.particles, jets.particles[:, TYPE]
    known = (types >= 0) & (types < len(TYPES)) & (types == np.floor(types))
    if not known.all():
        note(jets.owners[~known], "a particle of unknown type")
    if not -LARGEST_VALUE < values.min(initial=0) <= values.max(initial=0) < LARGEST_VALUE:
        sane = np.delete(np.abs(values) < limits(values.shape[1]), TYPE, axis=1)
        note(jets.owners[~sane.all(axis=1)], "a value that is not finite, or absurdly large")
    note(np.flatnonzero(jets.counts == 0), "no particles")
    return dict(sorted(faults.items()))


def limits(columns: int) -> np.ndarray:
    """The size that each column must stay below."""
    return np.where(np.arange(columns) < len(COLUMNS), LARGEST_VALUE, LARGEST_FEATURE)


def emptied(jets: Jets, faults: dict[int, str]) -> Jets:
    """The jets in their places, the bad ones without particles so that packing skips them."""
    if not faults:
        return jets
    good = np.ones(len(jets), bool)
    good[list(faults)] = False
    labels = np.where(good, jets.labels, NO_LABEL)
    particles = jets.particles[good[jets.owners]]
    return dataclasses.replace(jets, particles=particles, counts=jets.counts * good, labels=labels)
