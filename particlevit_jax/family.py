"""ParticleViT as a model family. Subclass it, and set `model`, to fork it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain.io import paths, terminal
from foretrain.io.weights import Weights
from foretrain.training import Task
from foretrain.training.family import completed
from particlevit_jax import finetuning, inference, scoring, tagging, task
from particlevit_jax.checkpoints import ParticleViTWeights
from particlevit_jax.jets import sample
from particlevit_jax.jets.simulate import simulate
from particlevit_jax.losses import JET_LOSSES
from particlevit_jax.model import ParticleViT

_TAGGED_CLASSES = ("top", "quark", "gluon")


class ParticleViTFamily(ParticleViTWeights):
    """A fork's `architecture` is a subclass of `Architecture`, whose new fields are config keys."""

    unit, loss_vector, stand_in = "jets", JET_LOSSES, "jets of 40 particles on average"

    def default_config(self) -> ConfigDict:
        config = super().default_config()
        config.data = task.default_config().data
        return config

    def build_task(self, config: ConfigDict) -> Task:
        task.check_model(config)  # A slip in the model shows before a large corpus is opened.
        return task.task_on(self, config, task.splits_from(config))

    def has_data(self, config: ConfigDict) -> bool:
        return config.data.path == sample.NAME or super().has_data(config)

    def stand_in_task(self, config: ConfigDict) -> Task:
        task.check_model(config)
        return task.task_on(self, config, task.stand_in_splits(config.data.max_particles))

    def load(self, checkpoint: paths.PathLike) -> inference.Tagger:
        return inference.load(checkpoint, self)

    def write_onnx(self, weights: Weights, path: epath.Path) -> None:
        from particlevit_jax.export.onnx_model import write_onnx

        write_onnx(self, weights, path)

    def finetune_settings(self) -> dict[str, Any]:
        return finetuning.default_config().finetune.to_dict()

    def finetune_config(self, config: ConfigDict) -> ConfigDict:
        """A fork's pre-training config gives its family to the defaults of fine-tuning."""
        if "finetune" in config or type(self) is ParticleViTFamily:
            return config
        defaults = finetuning.default_config()
        defaults.family = config.family
        return completed(defaults)

    def finetune(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return finetuning.finetune(*arguments, **options)

    def score(self, checkpoint: paths.PathLike, data: paths.PathLike, out: paths.PathLike) -> int:
        return scoring.score(checkpoint, data, out, self)

    def embed(self, checkpoint: paths.PathLike, data: paths.PathLike, out: paths.PathLike) -> int:
        return scoring.embed(checkpoint, data, out, self)

    def chance_loss(self, config: ConfigDict) -> float:
        return math.log(config.model.classes)

    def study_settings(self) -> dict[str, Any]:
        # The jets to simulate first go into config.data.path, and into tagging.top.path.
        simulate = {"jets": 0, "tagging_jets": 0, "seed": 0}
        return {"tagging": tagging.default_settings(), "simulate": simulate}

    def preparation(self, config: ConfigDict) -> Callable[[int | None], None] | None:
        wanted = config.study.simulate

        def simulate_into(out: str, jets: int, **options: Any) -> None:
            if jets:
                terminal.say(f"Simulating {jets:,} jets in {out}.")
                simulate(out, jets=jets, particles=config.data.max_particles, **options)

        def simulate_all(workers: int | None) -> None:
            simulate_into(config.data.path, wanted.jets, seed=wanted.seed, workers=workers)
            # Another seed gives other events, which pre-training never sees.
            options = {"seed": wanted.seed + 1, "classes": _TAGGED_CLASSES, "workers": workers}
            simulate_into(config.study.tagging.top.path, wanted.tagging_jets, **options)

        return simulate_all if wanted.jets or wanted.tagging_jets else None

    def downstream(self, config: ConfigDict) -> tagging.Tagging:
        return tagging.Tagging(config)

    def about(self, config: ConfigDict, description: Mapping[str, Any]) -> str:
        names = description["class_names"]
        listed = f" ({', '.join(names)})" if len(names) <= 10 else ""
        source = f"The jets are those of {config.data.path}."
        is_sample = config.data.path == sample.NAME
        if is_sample or config.study.simulate.jets:
            hardest = sample.PARTICLES if is_sample else config.data.max_particles
            source = (
                f"The jets were simulated with Pythia 8, without a detector, and cut to their "
                f"{hardest} hardest particles, so they cannot be compared with published taggers."
            )
        forked = "" if self.model is ParticleViT else f"{self.model.__name__}, a fork of "
        return (
            f"The networks are {forked}ParticleViT (arXiv 2607.23377): plain transformers that "
            "tell which particle started a jet, the spray that it leaves in a collider. Guessing "
            f"among the {len(names)} kinds of jet{listed} has a loss of "
            f"{math.log(len(names)):.3f}. {source}"
        )
