"""The reference study: a sealed prediction at 100 times the compute, on simulated jets.

    foretrain study --config jets_reference --workdir runs/reference

It needs the `sim` extra, and writes its jets to simulated/. docs/evidence.md has its time
and its result. The chain from law to loss to tagger is the paper's. Every setting is ours.
"""

from ml_collections import ConfigDict

from particlevit_jax.task import default_config
from scaling_study import default_settings


def get_config() -> ConfigDict:
    config = default_config()
    config.batch_size = 64
    config.model.classes = 6
    config.data.update(path="simulated/pretraining", max_particles=15, window=2**18)
    config.data.update(flips=True, validation_jets=16_384)
    config.optimiser.update(name="muon", learning_rate=0.016)
    config.mesh.steps_per_dispatch = 32
    config.checkpoint.update(every_seconds=60.0, keep=1)
    config.logging.tensorboard_every = 50

    study = config.study = default_settings(config)
    study.simulate.update(jets=360_000, tagging_jets=75_000, seed=100)
    # For the same time, wide slices fix the law better than narrow ones with repeats.
    study.update(budget=3.5e12, slices=7, decades=2.01, per_slice=6)
    # Shorter runs fall off the law. The longest takes about five passes, mirrored at random.
    study.update(min_steps=250, max_jets=1_600_000)
    study.evaluations = 15
    study.tagging.update(models=14, jets=8192)
    study.targets = (6e11, 1.3e12, 3e12, 7e12, 2.05e13)
    # The simulation's labels: 0 is top, 4 quark and 5 gluon.
    study.tagging.top.update(path="simulated/tagging", labels=((4, 5), (0,)))
    study.tagging.qg.update(path="simulated/tagging", labels=((5,), (4,)))
    return config
