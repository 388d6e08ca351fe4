"""What each ONNX model takes, and how it makes the nine columns from that.

Every input is float32 and has three axes, so that they are all padded in one way.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from particlevit_jax.jets.table import COLUMNS, NO_TYPE, TYPES

# As CMSSW's DeepBoostedJetTagInfoProducer names them. Lengths are in cm.
_CMSSW_NAMES = "mask etarel phirel pt_log pt_log_nopuppi e_log_nopuppi charge isEl isMu isGamma"
CMSSW_VARIABLES = tuple(f"pfcand_{name}" for name in f"{_CMSSW_NAMES} dxy dxysig dz dzsig".split())
CMSSW_INPUT, CMSSW_OUTPUT = "pf_features", "softmax"


class Interface(NamedTuple):
    inputs: Mapping[str, int]  # The columns of each.
    columns: Callable[..., jax.Array]  # From the inputs, the particles (jets, slots, 9 + features).
    notes: Mapping[str, str]
    outputs: Mapping[str, str] = {"logits": "logits", "probabilities": "probabilities"}
    slot_axis: int = 1


def nine_columns(features: int) -> Interface:
    notes = {
        "axis": "the sum of all the jet's particles, unless the training files gave one",
        "delta_phi": "particle minus jet, wrapped to [-pi, pi)",
        "log_pt": "ln(pT / GeV); write 1e-6 where it would be exactly 0",
        "log_energy": "ln(E / GeV)",
        "type": "the index in `types`; that of `none` if the training jets had no types",
        "tracks": "tanh(d0), its error, tanh(dz), its error, in mm; 0 without a track",
    }
    return Interface({"particles": len(COLUMNS) + features}, lambda particles: particles, notes)


def four_vectors(features: int, unused: set[str]) -> Interface:
    """`unused` are the inputs that training did not have, which are then ignored."""

    def columns(p4: jax.Array, ids: jax.Array, tracks: jax.Array, *further: jax.Array) -> jax.Array:
        px, py, pz, energy = _unstacked(p4)
        pt = jnp.sqrt(px * px + py * py)
        is_real = (energy != 0) & (pt != 0)
        x, y, z = (jnp.where(is_real, p, 0).sum(axis=1, keepdims=True) for p in (px, py, pz))
        eta = jnp.arcsinh(pz / pt) - jnp.arcsinh(z / jnp.sqrt(x * x + y * y))
        phi = jnp.arctan2(py * x - px * y, px * x + py * y)
        species, charge = jnp.abs(ids[..., 0]), ids[..., 1]
        has_types = (((species != 0) | (charge != 0)) & is_real).any(axis=1, keepdims=True)
        types = _types(charge, species == 11, species == 13, species == 22)
        kinematics = [eta, phi, jnp.log(pt), jnp.log(energy), jnp.where(has_types, types, NO_TYPE)]
        return _particles(is_real, kinematics, _unstacked(tracks), further, unused)

    notes = {
        "four_vectors": "px, py, pz and E in GeV, of all the jet's particles; 0 for padding",
        "ids": "the PDG id and the charge; 0 for all of a jet's particles if it has no types",
        "tracks": "d0, its error, dz and its error, in mm; 0 or a negative error without a track",
    }
    inputs = {"four_vectors": 4, "ids": 2, "tracks": 4} | (
        {"features": features} if features else {}
    )
    return Interface(inputs, columns, notes)


def cmssw(features: int, unused: set[str]) -> Interface:
    def columns(given: jax.Array) -> jax.Array:
        mask, eta, phi, log_pt, plain_pt, plain_energy, charge, *rest = _unstacked(given)
        electron, muon, photon, *lengths = rest[:7]
        kinematics = [eta, phi, log_pt, log_pt + plain_energy - plain_pt]
        kinematics.append(_types(charge, electron != 0, muon != 0, photon != 0))
        tracks = []
        for value, significance in (lengths[:2], lengths[2:]):
            error = jnp.where(significance != 0, jnp.abs(value / significance), -1)
            tracks += [10 * value, 10 * error]
        further = [given[..., len(CMSSW_VARIABLES) :]] if features else []
        return _particles(mask != 0, kinematics, tracks, further, unused)

    notes = {CMSSW_INPUT: "(jets, variables, slots), as preprocess.json lists them"}
    inputs = {CMSSW_INPUT: len(CMSSW_VARIABLES) + features}
    return Interface(inputs, columns, notes, {CMSSW_OUTPUT: "probabilities"}, slot_axis=2)


def cmssw_preprocessing(
    class_names: list[str], features: tuple[str, ...], slots: int
) -> dict[str, Any]:
    """In weaver's format. The graph does all the work, so each variable passes as it is."""
    names = [*CMSSW_VARIABLES, *features]
    plain = {"median": 0, "norm_factor": 1, "replace_inf_value": 0, "pad": 0}
    plain |= {"lower_bound": -1e32, "upper_bound": 1e32}  # type: ignore[dict-item]
    group = {"var_names": names, "var_infos": dict.fromkeys(names, plain), "var_length": slots}
    return {"output_names": class_names, "input_names": [CMSSW_INPUT], CMSSW_INPUT: group}


def _unstacked(array: jax.Array) -> list[jax.Array]:
    return [array[..., column] for column in range(array.shape[-1])]


def _types(charge: jax.Array, electron: jax.Array, muon: jax.Array, photon: jax.Array) -> jax.Array:
    def signed(name: str) -> jax.Array:
        plus, minus = (np.float32(TYPES.index(name + sign)) for sign in "+-")
        return jnp.where(charge > 0, plus, minus)

    types = jnp.where(charge != 0, signed("hadron"), TYPES.index("neutral hadron"))
    types = jnp.where(muon, signed("muon"), jnp.where(photon, TYPES.index("photon"), types))
    return jnp.where(electron, signed("electron"), types)


def _particles(
    is_real: jax.Array, kinematics: list[Any], tracks: list[Any], further: Any, unused: set[str]
) -> jax.Array:
    """As `to_jets` and `track_parameters` have it."""
    eta, phi, log_pt, log_energy, types = kinematics
    types = jnp.full_like(eta, NO_TYPE) if "type" in unused else types
    columns = [eta, phi, jnp.where(log_pt == 0, 1e-6, log_pt), log_energy, types]
    for name, (value, error) in (("d0", tracks[:2]), ("dz", tracks[2:])):
        is_stand_in = ((error >= 99) & (jnp.abs(value) == error)) | ~jnp.isfinite(error)
        is_stand_in |= (error < 0) | ((error == 0) & ~((value >= 0) | (value > jnp.floor(value))))
        for key, column in ((name, jnp.tanh(value)), (f"{name}_error", error)):
            columns.append(jnp.where(is_stand_in | (key in unused), 0, column))
    particles = jnp.concatenate([jnp.stack(columns, axis=-1), *further], axis=-1)
    return jnp.where(is_real[..., None], particles, 0)
