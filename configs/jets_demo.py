"""A small study on the embedded jets, which other configs start from. The settings are ours.

    foretrain study --config jets_demo --workdir runs/small

Its ladder spans under a decade of compute, with three seeds a cell. demo.py has a wider one.
"""

from ml_collections import ConfigDict

from particlevit_jax.task import default_config
from scaling_study import default_settings


def get_config() -> ConfigDict:
    config = default_config()
    config.batch_size = 64
    config.model.classes = 6
    config.data.update(flips=True, validation_jets=10_240)
    config.optimiser.update(name="muon", learning_rate=0.016)
    config.mesh.steps_per_dispatch = 32
    config.checkpoint.every_seconds = 20.0
    config.logging.tensorboard_every = 50

    config.study = default_settings(config)
    config.study.update(
        sizes=((6, 2, 1), (8, 2, 1), (16, 2, 2), (24, 2, 3)),
        budgets=(3e9, 6e9, 1.2e10, 2.4e10),
        min_steps=200,
        max_jets=150_000,
        repeats=3,
        targets=((48, 2, 6, 6.1e11),),
    )
    # To be quick, it keeps the rate rule as it is, adds no runs, and forecasts only the loss.
    config.study.update(tuning=(), rounds=0, evaluations=0, save_ladder=False)
    return config
