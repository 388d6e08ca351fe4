"""From four-vectors and particle identities to the nine columns."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from particlevit_jax.jets.table import COLUMNS, D0, LOG_PT, NO_LABEL, NO_TYPE, TYPE, TYPES, Jets

# The names of particles' quantities, as in a description's [particles].
POLAR, CARTESIAN = ("pt", "eta", "phi"), ("px", "py", "pz")
FOUR_VECTOR = (*CARTESIAN, "energy")
TRACK = ("d0", "d0_error", "dz", "dz_error")
FLAGS = ("is_electron", "is_muon", "is_photon")

Columns = Mapping[
    str, np.ndarray
]  # Each has a value for every particle, one jet's after another's.


def _types(columns: Columns) -> np.ndarray | int:
    """The type codes from whichever of `pdg_id`, `charge` and the `FLAGS` are given."""
    if "pdg_id" in columns:
        return _types_from_pdg(columns["pdg_id"], columns.get("charge"))
    if "charge" not in columns:
        return NO_TYPE
    flags = (columns.get(name, np.zeros(len(columns["charge"]))) for name in FLAGS)
    return _types_from_flags(columns["charge"], *flags)


def _types_from_flags(
    charge: np.ndarray, electron: np.ndarray, muon: np.ndarray, photon: np.ndarray
) -> np.ndarray:
    """The type codes of the one fixed table, whichever species a file happens to hold."""

    def signed(name: str) -> np.ndarray:
        return np.where(charge > 0, TYPES.index(f"{name}+"), TYPES.index(f"{name}-"))

    return np.select(
        [electron != 0, muon != 0, photon != 0, np.abs(charge) > 0],
        [signed("electron"), signed("muon"), TYPES.index("photon"), signed("hadron")],
        TYPES.index("neutral hadron"),
    )


def _types_from_pdg(ids: np.ndarray, charge: np.ndarray | None = None) -> np.ndarray:
    """Type codes of PDG ids. All but electrons, muons and photons are hadrons, by their charge.

    Without `charge`, the id gives it. An id of 0 then has no type, and one that is not finite
    gives NaN, which marks its jet as bad.
    """
    size, known = np.abs(ids), np.isfinite(ids)
    if charge is not None:
        types = _types_from_flags(charge, size == 11, size == 13, size == 22)
        return np.where(known, types, np.nan)
    species, inverse = np.unique(np.where(known, ids, 0), return_inverse=True)
    charges = np.array([_charge(int(one)) for one in species.tolist()])[inverse]
    return np.where(ids == 0, NO_TYPE, _types_from_pdg(ids, charges))


@functools.cache
def _charge(pdg_id: int) -> int:
    """No detector sees a third of a charge: CMS gives 1 and 2 to its forward calorimeter's hits."""
    from particle import pdgid

    thirds = pdgid.three_charge(pdg_id) or 0
    return 0 if thirds % 3 else thirds // 3


def track_parameters(columns: Columns) -> np.ndarray:
    """The `TRACK` columns (particles, 4), with zeros where a value and its error mean "no track".

    Such an error is negative or not finite, is 0 beside a value like -1, or repeats one like 999.
    """
    impact = np.stack([columns[key] for key in TRACK], axis=1)
    value, error = impact[:, ::2], impact[:, 1::2]
    absent = ~((error >= 0) & (error < np.inf)) | ((error >= 99) & (np.abs(value) == error))
    absent |= (error == 0) & ~((value >= 0) | (value > np.floor(value)))
    return np.where(np.repeat(absent, 2, axis=1), 0, impact)


def select_particles(
    columns: Columns, counts: np.ndarray, mask: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The columns, and each jet's count, of only the particles in `mask`."""
    if mask.all():
        return dict(columns), counts
    counts = np.diff(np.append(0, np.cumsum(mask))[np.cumsum(counts)], prepend=0)
    return {key: values[mask] for key, values in columns.items()}, counts


def to_jets(
    columns: Columns,
    counts: np.ndarray,
    labels: np.ndarray | None = None,
    *,
    features: Columns | None = None,
    axis: Sequence[np.ndarray] = (),
) -> Jets:
    """Jets from particles in GeV and mm, without padding.

    `columns` has `POLAR` or `CARTESIAN` momenta and an `energy` or a `mass`, and may have particle
    identities and `TRACK`. `axis` is each jet's eta and phi; by default, those of the sum of its
    particles.
    """
    keys = (*(POLAR if "pt" in columns else CARTESIAN), "mass" if "mass" in columns else "energy")
    a, b, c, energy = (np.asarray(columns[key], np.float64) for key in keys)
    owners, features = np.repeat(np.arange(len(counts)), counts), features or {}
    particles = np.zeros((len(a), len(COLUMNS) + len(features)), np.float32)
    with np.errstate(all="ignore"):  # What is not finite is reported later, with its row.
        if "pt" in columns:
            pt, eta, phi, px, py, pz = a, b, c, a * np.cos(c), a * np.sin(c), a * np.sinh(b)
        else:
            px, py, pz, pt = a, b, c, np.hypot(a, b)
            eta, phi = np.arcsinh(pz / pt), np.arctan2(py, px)
        if "mass" in columns:
            energy = np.sqrt(pt**2 + pz**2 + energy**2)
        if not axis:
            x, y, z = (np.bincount(owners, part, len(counts)) for part in (px, py, pz))
            axis = np.arcsinh(z / np.hypot(x, y)), np.arctan2(y, x)
        phi = (phi - axis[1][owners] + np.pi) % (2 * np.pi) - np.pi
        kinematic = [eta - axis[0][owners], phi, np.log(pt), np.log(energy)]
        particles[:, :TYPE] = np.stack(kinematic, axis=1)
        for column, values in enumerate(features.values(), len(COLUMNS)):
            particles[:, column] = values
    # A log pT of 0 means padding, so a particle of exactly 1 GeV would be lost.
    particles[particles[:, LOG_PT] == 0, LOG_PT] = 1e-6
    particles[:, TYPE] = _types(columns)
    if "d0" in columns:
        particles[:, D0 : len(COLUMNS)] = impact = track_parameters(columns)
        particles[:, D0 : len(COLUMNS) : 2] = np.tanh(impact[:, ::2])
    if not ((pt[1:] <= pt[:-1]) | (owners[1:] != owners[:-1])).all():
        particles = particles[np.lexsort((-pt, owners))]
    return Jets(
        particles,
        np.asarray(counts, np.int64),
        np.full(len(counts), NO_LABEL) if labels is None else labels,
        features=tuple(features),
    )


def pt_and_mass(jets: Jets) -> dict[str, np.ndarray]:
    """Each jet's `pt` and `mass` in GeV, with its particles taken as massless."""
    eta, phi, log_pt = jets.particles[:, : LOG_PT + 1].astype(np.float64).T
    owners, pt = jets.owners, np.exp(log_pt)
    directions = np.cos(phi), np.sin(phi), np.sinh(eta), np.cosh(eta)
    x, y, z, energy = (np.bincount(owners, pt * part, len(jets)) for part in directions)
    return {"pt": np.hypot(x, y), "mass": np.sqrt(np.maximum(energy**2 - x**2 - y**2 - z**2, 0))}
