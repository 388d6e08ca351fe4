"""Finds the jets that a model must not be given, and signs that sound ones are misread."""

import dataclasses

import numpy as np

from particlevit_jax.jets import table
from particlevit_jax.jets.table import BAD_LABEL, COLUMNS, NO_LABEL, TYPE, TYPES, Jets

# Far beyond any physical value in GeV or mm, and far below what overflows a norm.
LARGEST_VALUE = 1e6
LARGEST_FEATURE = 1e15  # In any unit, before it is scaled.
_JUDGED_JETS = 2048
_LOWEST_PT, _HIGHEST_PT = 2.0, 7000.0  # GeV. The second is the LHC's beam energy.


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


def mask_bad_jets(jets: Jets, faults: dict[int, str]) -> Jets:
    """The jets in their places, the bad ones without particles so that packing skips them."""
    if not faults:
        return jets
    good = np.ones(len(jets), bool)
    good[list(faults)] = False
    labels = np.where(good, jets.labels, NO_LABEL)
    particles = jets.particles[good[jets.owners]]
    return dataclasses.replace(jets, particles=particles, counts=jets.counts * good, labels=labels)


def plausibility_warnings(jets: Jets) -> list[str]:
    """A sentence for each sign of wrong units or columns.

    They are judged by medians, so that a few odd jets raise none.
    """
    jets = jets.take(np.arange(0, len(jets), 1 + len(jets) // _JUDGED_JETS))
    jets = mask_bad_jets(jets, faults := find_faults(jets))
    if len(faults) == len(jets):
        return []
    values, found = jets.particles.astype(np.float64), []
    with np.errstate(over="ignore"):
        sums = np.bincount(jets.owners, np.exp(values[:, table.LOG_PT]))
        pt = np.median(sums[np.unique(jets.owners)])
    if pt > _HIGHEST_PT:
        found.append(
            f"The median jet has a pT of {pt:,.0f} GeV, so the momenta seem to be in MeV. Convert "
            'them to GeV, or give a description with unit = "MeV".'
        )
    elif pt < _LOWEST_PT:
        found.append(
            f"The median jet has a pT of {pt:.2g} GeV, so the momenta seem to be in TeV, or in GeV "
            "and taken for MeV, or to be fractions of the jet's. Check their unit."
        )
    boost = (
        values[:, table.LOG_ENERGY] - values[:, table.LOG_PT]
    )  # ln cosh(eta), for a light particle.
    if np.mean(boost < -0.05) > 0.25 or np.median(boost) > 6:
        found.append(
            "The particles' energies do not fit their pT. Check that both are in one unit, GeV or "
            "MeV, and that the energy is not swapped with a momentum or a mass."
        )
    if np.median(np.abs(values[:, table.PHI])) > 0.9:
        found.append(
            "The particles lie all around in phi, not in a jet. Check that phi is in radians, and "
            "that each list holds one jet and not a whole event."
        )
    errors = values[:, [table.D0_ERROR, table.DZ_ERROR]]
    if (errors <= -1).mean() > 0.01:
        found.append(
            'Track errors of -1 or less seem to stand for "no track", but stored columns are taken '
            "as they are. Write 0 in columns 5 to 8 of such particles."
        )
    elif errors.any() and np.median(errors[errors != 0]) > 5:
        found.append("The track errors seem to be in micrometres, not mm. Check their unit.")
    return found
