"""The study of `foretrain demo`, on the embedded jets. The settings are ours, not the paper's.

    foretrain study --config demo --workdir runs/demo

A few minutes on two cores. docs/evidence.md has its time, and its errors over six seeds.
"""

from ml_collections import ConfigDict

from foretrain.training import read_config


def get_config() -> ConfigDict:
    config = read_config("jets_demo")
    config.optimiser.warmup = 0.2  # The shortest runs scatter several times as much without it.
    config.study.update(
        # Width 4 is too small for its budgets, which is what shows each slice's best size.
        sizes=((4, 2, 1), (8, 2, 1), (16, 2, 2), (24, 2, 3)),
        budgets=(1.25e9, 4e9, 1.25e10, 4e10),
        min_steps=140,
        max_jets=350_000,
        repeats=1,
        targets=((48, 2, 6, 1.01e12),),
    )
    return config
