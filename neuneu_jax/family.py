"""NeuNeu as a model family. Subclass it, and set `model`, to fork it."""

import dataclasses

from ml_collections import ConfigDict

from foretrain.io import paths
from foretrain.logs import sample
from foretrain.training import Task
from foretrain.training.family import Size, transformer_size
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.loading import load
from neuneu_jax.networks.checkpoints import VARIANTS, NeuNeuWeights
from neuneu_jax.training import task


class NeuNeuFamily(NeuNeuWeights):
    unit, stand_in = "examples", f"runs of {len(sample.STEPS)} checkpoints"
    size_keys = ("width", "depth", "heads", "hidden")

    def default_config(self) -> ConfigDict:
        config, stock = super().default_config(), task.default_config()
        config.model, config.data = stock.model.to_dict() | config.model.to_dict(), stock.data
        return config

    def build_task(self, config: ConfigDict) -> Task:
        built = task.task_of(self, config)
        is_stock = built.model is VARIANTS[config.model.variant][1]
        return built if is_stock else dataclasses.replace(built, flops_per_example=0.0)

    def has_data(self, config: ConfigDict) -> bool:
        return config.data.path == sample.NAME or super().has_data(config)

    def stand_in_task(self, config: ConfigDict) -> Task:
        config = ConfigDict(config.to_dict())
        config.data.update(path=sample.NAME, losses="", validation=0.0)
        config.data.update(exclude_families=(), exclude_runs=(), exclude_tasks=())
        return self.build_task(config)

    def load(self, checkpoint: paths.PathLike) -> Forecaster:
        return load(checkpoint, self)

    def size_of_width(self, width: int, head_length: int) -> Size:
        # Rotary positions need heads of even length.
        heads = transformer_size(width // 2, max(head_length // 2, 1))[2]
        return width, transformer_size(width, head_length)[1], heads, 4 * width
