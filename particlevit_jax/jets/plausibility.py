"""Signs that sound numbers mean something else than the model takes them for."""

import numpy as np

from particlevit_jax.jets.faults import emptied, find_faults
from particlevit_jax.jets.table import D0_ERROR, DZ_ERROR, LOG_ENERGY, LOG_PT, PHI, Jets

_JUDGED_JETS = 2048
_LOWEST_PT, _HIGHEST_PT = 2.0, 7000.0  # GeV. The second is the LHC's beam energy.


def doubts(jets: Jets) -> list[str]:
    """A sentence for each, judged by medians, so that a few odd jets raise none."""
    jets = jets.take(np.arange(0, len(jets), 1 + len(jets) // _JUDGED_JETS))
    jets = emptied(jets, faults := find_faults(jets))
    if len(faults) == len(jets):
        return []
    values, found = jets.particles.astype(np.float64), []
    with np.errstate(over="ignore"):
        pt = np.median(np.bincount(jets.owners, np.exp(values[:, LOG_PT]))[np.unique(jets.owners)])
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
    boost = values[:, LOG_ENERGY] - values[:, LOG_PT]  # ln cosh(eta), for a light particle.
    if np.mean(boost < -0.05) > 0.25 or np.median(boost) > 6:
        found.append(
            "The particles' energies do not fit their pT. Check that both are in one unit, GeV or "
            "MeV, and that the energy is not swapped with a momentum or a mass."
        )
    if np.median(np.abs(values[:, PHI])) > 0.9:
        found.append(
            "The particles lie all around in phi, not in a jet. Check that phi is in radians, and "
            "that each list holds one jet and not a whole event."
        )
    errors = values[:, [D0_ERROR, DZ_ERROR]]
    if (errors <= -1).mean() > 0.01:
        found.append(
            'Track errors of -1 or less seem to stand for "no track", but stored columns are taken '
            "as they are. Write 0 in columns 5 to 8 of such particles."
        )
    elif errors.any() and np.median(errors[errors != 0]) > 5:
        found.append("The track errors seem to be in micrometres, not mm. Check their unit.")
    return found
