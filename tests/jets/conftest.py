import dataclasses

import awkward
import h5py
import numpy as np
import pytest

from foretrain.io.weights import Weights, save_weights
from foretrain.training.task import network
from particlevit_jax import Architecture, Jets, ParticleViT, checkpoints


@pytest.fixture(scope="session")
def random_jets():
    """Jets whose first particle's delta eta is `first` plus their row, times 1e-4."""

    def make(size, *, seed=0, longest=12, label=None, first=0):
        random = np.random.default_rng(seed)
        counts = random.integers(1, longest + 1, size)
        labels = random.integers(2, size=size) if label is None else np.full(size, label)
        particles = random.normal(0, 0.2, (counts.sum(), 9)).astype(np.float32)
        jets = Jets(particles, counts, labels)
        particles[:, 2] = 5 - np.concatenate([np.arange(count) for count in counts]) / 3.1
        particles[:, 3] = particles[:, 2] + 0.1 + labels[jets.owners] % 2
        particles[:, 4] = random.choice([0, 1, 6, 7, 8], len(particles))
        particles[particles[:, 4] >= 6, 5:] = 0
        particles[jets.starts, 0] = (first + np.arange(size)) * 1e-4
        return jets

    return make


@pytest.fixture(scope="session")
def write_h5():
    def write(path, jets, slots=16, labels=True, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=jets.padded(slots), **options)
            if labels:
                file["pid"] = jets.labels
        return path

    return write


@pytest.fixture(scope="session")
def random_weights():
    """No gain is 1 and no table 0, so that every term shows in the logits."""
    architecture, random = (
        Architecture(width=16, depth=2, heads=2, classes=5),
        np.random.default_rng(0),
    )
    params = {
        name: random.normal(name.endswith("gain"), 0.3, shape.shape).astype(np.float32)
        for name, shape in network(ParticleViT, architecture).shapes.items()
    }
    return Weights("particlevit", checkpoints.describe(architecture, "abcde", 150), params)


@pytest.fixture(scope="session")
def released(random_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    save_weights(dataclasses.replace(random_weights, card="Random weights."), folder)
    return folder


@pytest.fixture(scope="session")
def golden(reference_data):
    return reference_data / "golden" / "particlevit"


@pytest.fixture(scope="session")
def branches():
    """An ntuple of 240 jets of pions in MeV, unsorted. The jets of truth 1 are the harder."""
    random, size = np.random.default_rng(0), 240
    counts, truth = random.integers(2, 13, size), random.choice(3, size, p=[0.45, 0.45, 0.1])
    owners = np.repeat(np.arange(size), counts)
    pt = random.exponential(4e4 + 2e4 * (truth == 1)[owners])
    eta, phi = random.uniform(-3, 3, (2, size))[:, owners] + random.normal(0, 0.2, (2, len(pt)))
    mass, ids = np.full(len(pt), 139.57), random.choice([211, -211, 22, 11, 130], len(pt))
    charge = np.select([ids == 211, np.isin(ids, (-211, 11))], [1, -1])
    particles = {"pt": pt, "eta": eta, "phi": phi, "e": np.hypot(pt * np.cosh(eta), mass)}
    particles |= {"px": pt * np.cos(phi), "py": pt * np.sin(phi), "pz": pt * np.sinh(eta)}
    particles |= {"m": mass, "id": ids, "q": charge, "d0": random.normal(0, 0.1, len(pt))}
    particles["err"] = np.where(charge, 0.02, -1)
    return {
        "event_number": 2**63 + np.arange(size, dtype=np.uint64),
        "jet_pt": np.bincount(owners, pt),
        "truth": truth.astype(np.int8),
        "w": random.exponential(1, size),
        **{f"c_{name}": awkward.unflatten(values, counts) for name, values in particles.items()},
    }
