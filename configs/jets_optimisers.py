"""A study of recipes: AdamW against Muon, on the embedded jets. The settings are ours.

    foretrain study --config jets_optimisers --workdir runs/optimisers

docs/evidence.md has its time and its result.
"""

from ml_collections import ConfigDict

from foretrain.training import read_config


def get_config() -> ConfigDict:
    config = read_config("jets_demo")
    config.study.update(sizes=((8, 2, 1), (16, 2, 2), (24, 2, 3)), repeats=2)
    config.study.tuning = (0.25, 0.5, 1.0, 2.0, 4.0)
    # The first is the baseline. Each one's tuning starts from its own rate.
    config.study.variants = (
        {"name": "adamw", "optimiser.name": "adamw", "optimiser.learning_rate": 0.008},
        {"name": "muon", "optimiser.name": "muon"},
    )
    return config
