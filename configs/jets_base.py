"""Pre-trains the shipped backbone `jets-base`. The settings are ours, not the paper's.

    foretrain jets simulate --out simulated/wide --jets 240000 --seed 11
    foretrain jets simulate --out simulated/narrow --jets 20000 --seed 12 \\
        --classes quark,gluon --radius 0.4 --underlying-event
    foretrain train --config jets_base --workdir runs/jets-base
    foretrain export runs/jets-base --out jets-base

It starts from `jets-small`. On one core, about 12 minutes to simulate and 22 to train.
"""

from ml_collections import ConfigDict

from foretrain.training import read_config


def get_config() -> ConfigDict:
    config = read_config("jets_small")
    config.init_from = "jets-small"
    config.steps = 10_000
    # Most jets are whole, and half are without types, as four-vectors from a detector often are.
    config.data.update(max_particles=103, particle_limits=(10, 20, 40, 103, 103, 103, 103, 103))
    config.data.update(hide_types=0.5, validation_jets=10_000)
    config.evaluation.every = 2500
    return config
