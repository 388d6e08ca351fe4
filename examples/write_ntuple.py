"""Writes some of the embedded jets as an experiment might, in MeV, to try `ntuple.toml` on.

python examples/write_ntuple.py ntuples/jets.root
"""

import sys

import awkward
import numpy as np
import uproot

import particlevit_jax
from particlevit_jax.jets import sample

if __name__ == "__main__":
    jets = particlevit_jax.read_jets(sample.folder() / "val.npz")
    jets = jets.take(np.random.default_rng(0).permutation(len(jets))[:6000])
    eta, phi, log_pt = jets.particles[:, :3].T
    pt = 1e3 * np.exp(log_pt)
    particles = {"c_pt": pt, "c_eta": eta, "c_phi": phi, "c_e": pt * np.cosh(eta)}
    branches = {
        "event_number": np.arange(len(jets)) + 1_000_000,
        "jet_pt": np.bincount(jets.owners, pt),
        "truth": np.array([6, 24, 23, 25, 1, 21])[jets.labels],
        **{name: awkward.unflatten(values, jets.counts) for name, values in particles.items()},
    }
    with uproot.create(sys.argv[1]) as file:
        file.mktree("Analysis", branches)
