"""The published NeuNeu at its smallest, on the embedded sweep. The sizes are ours.

    foretrain train --config neuneu_tiny --workdir runs/neuneu-tiny

Under a minute on two cores. 600 steps reach a validation loss near 0.006.
"""

from ml_collections import ConfigDict

from foretrain.logs import sample
from neuneu_jax.training.task import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 1000
    config.batch_size = 32
    config.model.update(width=16, depth=2, heads=2, hidden=32)
    config.model.update(loss_values=sample.LOSS_VALUES // 4, channels=(4, 8), kernel=8, stride=8)
    config.data.max_context = 16
    config.optimiser.update(learning_rate=5e-3, weight_decay=0.033)
    config.mesh.steps_per_dispatch = 20
    config.checkpoint.every_steps = 200
    return config
