"""Jets from the user's own arrays, and from files, as one object in memory."""

import warnings
from typing import Any

import numpy as np

from foretrain.io import InputError, paths
from foretrain.io.errors import counted
from particlevit_jax.jets.faults import plausibility_warnings
from particlevit_jax.jets.files import list_files
from particlevit_jax.jets.formats import as_labels
from particlevit_jax.jets.index import entry_for
from particlevit_jax.jets.kinematics import select_particles, to_jets
from particlevit_jax.jets.table import Jets


def read_jets(source: paths.PathLike) -> Jets:
    """Every jet of a file, a folder, a glob or a description, in the order that `score` uses.

    Bad jets are among them, and those in no class have the label -1.
    """
    entries = map(entry_for, list_files(source).values())
    return Jets.join([jets for entry in entries for _, jets in entry.scan()])


def from_four_vectors(
    px: Any,
    py: Any,
    pz: Any,
    energy: Any,
    *,
    pdg_id: Any = None,
    charge: Any = None,
    d0: Any = None,
    d0_error: Any = None,
    dz: Any = None,
    dz_error: Any = None,
    labels: Any = None,
) -> Jets:
    """Jets from particles in GeV and mm, in any order. The axis is the sum of a jet's particles.

    Each argument but `labels` is a jagged Awkward array, or a NumPy array (jets, slots) in which
    padding has zero energy. A `charge` overrides the id's. A negative error means "no track".
    """
    import awkward

    given = {"px": px, "py": py, "pz": pz, "energy": energy, "pdg_id": pdg_id, "charge": charge}
    impact = {"d0": d0, "d0_error": d0_error, "dz": dz, "dz_error": dz_error}
    if len({value is None for value in impact.values()}) > 1:
        raise InputError("Give all of d0, d0_error, dz and dz_error, or none of them.")
    arrays = {k: awkward.Array(v) for k, v in (given | impact).items() if v is not None}
    for name, array in arrays.items():
        if array.ndim != 2:
            raise InputError(
                f"{name} has {counted(array.ndim, 'dimension')}. Give (jets, particles)."
            )
    slots = awkward.to_numpy(awkward.num(arrays["energy"]))
    flat = {}
    for name, array in arrays.items():
        if not np.array_equal(awkward.to_numpy(awkward.num(array)), slots):
            raise InputError(f"{name} and energy differ in shape. Give one value per particle.")
        flat[name] = awkward.to_numpy(awkward.flatten(awkward.fill_none(array, 0)))
    if labels is not None and np.shape(labels)[:1] != slots.shape:
        raise InputError(
            f"labels has shape {np.shape(labels)}. Give one for each of {len(slots)} jets."
        )

    columns, counts = select_particles(flat, slots, flat["energy"] != 0)
    jets = to_jets(columns, counts, None if labels is None else as_labels(labels))
    for warning in plausibility_warnings(jets):
        warnings.warn(warning, stacklevel=2)
    return jets
