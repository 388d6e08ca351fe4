"""ParticleViT: a plain transformer on collider jets (arXiv 2607.23377)."""

from particlevit_jax import metrics
from particlevit_jax.evaluation.samples import evaluate
from particlevit_jax.family import ParticleViTFamily
from particlevit_jax.finetuning import finetune
from particlevit_jax.inference import Tagger, load
from particlevit_jax.jets.arrays import from_four_vectors, read_jets
from particlevit_jax.jets.download import download
from particlevit_jax.jets.feed.prepared import prepare
from particlevit_jax.jets.inspection import inspect
from particlevit_jax.jets.simulate import simulate
from particlevit_jax.jets.table import Jets
from particlevit_jax.model import Architecture, Block, ParticleViT
from particlevit_jax.scoring import embed, score
from particlevit_jax.task import build_task, default_config

__all__ = [
    "Architecture",
    "Block",
    "Jets",
    "ParticleViT",
    "ParticleViTFamily",
    "Tagger",
    "build_task",
    "default_config",
    "download",
    "embed",
    "evaluate",
    "finetune",
    "from_four_vectors",
    "inspect",
    "load",
    "metrics",
    "prepare",
    "read_jets",
    "score",
    "simulate",
]
