"""The shipped network that reads `--history`: finished runs of the family. Every setting is ours.

    foretrain train --config neuneu_siblings --workdir runs/siblings \\
        '--config.data.path=trajectories/*.parquet'

About a minute on one core. A `family` column says which runs are siblings. It learns to correct
the forecaster `data.base`.
"""

from ml_collections import ConfigDict

from neuneu_jax.training.task import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 1200
    config.batch_size = 256  # For each member.
    config.model.update(variant="siblings", members=3, width=24, heads=2)
    config.data.episodes = 120_000
    config.optimiser.update(learning_rate=6e-3, weight_decay=0.3, beta2=0.99, warmup=0.03)
    config.mesh.steps_per_dispatch = 10
    return config
