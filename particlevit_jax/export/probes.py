"""Made-up jets for each ONNX model: its inputs, and the same jets as `score` would read them."""

from collections.abc import Iterator

import numpy as np

from particlevit_jax.inference import Tagger
from particlevit_jax.jets import kinematics
from particlevit_jax.jets.table import COLUMNS, D0, LOG_ENERGY, LOG_PT, NO_TYPE, TYPE, TYPES, Jets

Probes = Iterator[tuple[list[np.ndarray], Jets]]
_CHARGES = {22: 0, 130: 0, 211: 1, -211: -1, 11: -1, -11: 1, 13: -1, -13: 1}


def _particles(tagger: Tagger) -> np.ndarray:
    """Made-up jets in random order: empty to overlong, with and without types and tracks."""
    random, model, jets = np.random.default_rng(0), tagger.architecture, 24
    shape = (jets, tagger.max_particles + 20)
    particles = random.normal(0, 0.15, (*shape, len(COLUMNS) + len(tagger.features)))
    particles[..., LOG_PT] = random.normal(1.2, 1.4, shape)
    particles[..., LOG_ENERGY] = particles[..., LOG_PT] + random.exponential(0.3, (jets, 1))
    particles[..., TYPE] = random.integers(len(TYPES), size=shape)
    particles[..., D0 : len(COLUMNS)] *= random.integers(2, size=(*shape, 1))
    particles[::2, :, TYPE], particles[::3, :, D0 : len(COLUMNS)] = NO_TYPE, 0
    further = particles[..., len(COLUMNS) :]
    further[:] = np.array(model.feature_shift) + further * np.array(model.feature_scale) / 0.15
    counts = np.append([0, 1], np.linspace(2, shape[1], jets - 2).round())
    particles[random.permuted(np.arange(shape[1]) >= counts[:, None], axis=1), LOG_PT] = 0
    return particles.astype(np.float32)


def _batches(tagger: Tagger) -> Iterator[np.ndarray]:
    particles = _particles(tagger)
    yield from (particles, particles[-1:], particles[:0], particles[:2, :0])


def of_columns(tagger: Tagger) -> Probes:
    for particles in _batches(tagger):
        yield [particles], Jets.from_padded(particles, features=tagger.features)


def _measured(particles: np.ndarray) -> dict[str, np.ndarray]:
    """As a detector gives them, around an axis where phi wraps."""
    eta, phi, log_pt, _, types, d0, d0_error, dz, dz_error = particles[..., : len(COLUMNS)].T
    pt, codes = np.exp(log_pt) * (log_pt != 0), types.astype(int) % len(_CHARGES)
    columns = {
        "px": pt * np.cos(phi + 3.1),
        "py": pt * np.sin(phi + 3.1),
        "pz": pt * np.sinh(eta - 1),
    }
    columns["energy"] = 1.01 * pt * np.cosh(eta - 1)
    columns |= {
        "pdg_id": np.take([*_CHARGES], codes),
        "charge": np.take([*_CHARGES.values()], codes),
    }
    columns |= {"d0": d0, "d0_error": d0_error, "dz": dz, "dz_error": dz_error}  # Some errors < 0.
    return {name: values.T.astype(np.float32) for name, values in columns.items()}


def _read(particles: np.ndarray, tagger: Tagger, unused: set[str]) -> Jets:
    is_real, columns = particles[..., LOG_PT] != 0, _measured(particles)
    further = dict(zip(tagger.features, particles[is_real][:, len(COLUMNS) :].T, strict=True))
    flat = {name: values[is_real] for name, values in columns.items()}
    jets = kinematics.to_jets(flat, is_real.sum(axis=1), features=further)
    for column, name in enumerate(("type", *kinematics.TRACK), TYPE):
        if name in unused:
            jets.particles[:, column] = NO_TYPE if name == "type" else 0
    return jets


def of_four_vectors(tagger: Tagger, unused: set[str]) -> Probes:
    groups = kinematics.FOUR_VECTOR, ("pdg_id", "charge"), kinematics.TRACK
    for particles in _batches(tagger):
        columns = _measured(particles)
        inputs = [np.stack([columns[name] for name in group], axis=-1) for group in groups]
        further = [particles[..., len(COLUMNS) :]] * bool(tagger.features)
        yield inputs + further, _read(particles, tagger, unused)


def of_cmssw(tagger: Tagger, unused: set[str]) -> Probes:
    for particles in _batches(tagger):
        jets = _read(particles, tagger, set())
        padded = jets.padded(particles.shape[1]).transpose(2, 0, 1)
        eta, phi, log_pt, log_energy, types, *rest = padded
        names = np.array(TYPES)[types.astype(int)]
        charge = 1.0 * np.strings.endswith(names, "+") - np.strings.endswith(names, "-")
        weight = 0.3  # The logarithm of one over a pile-up weight.
        variables = [log_pt != 0, eta, phi, log_pt, log_pt + weight, log_energy + weight, charge]
        variables += [np.strings.startswith(names, kind) for kind in ("electron", "muon", "photon")]
        for value, error in (rest[:2], rest[2:4]):
            length = np.arctanh(value)
            variables += [length / 10, np.divide(length, error, out=0 * error, where=error > 0)]
        yield (
            [np.stack([*variables, *rest[4:]], axis=1).astype(np.float32)],
            _read(particles, tagger, unused),
        )
