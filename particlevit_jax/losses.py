"""The classification loss, and what a validation says of each jet and each class."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from foretrain.training.task import Vectors
from particlevit_jax.model import ParticleViT

JET_LOSSES = "jet_losses"


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """Under one softmax over all classes.

    A batch of weighted jets has their `importance`, whose mean over the training jets is 1. Its
    own sum may be anything, so the loss is still divided by the number of jets.

    A validation batch also has each jet's number in it, below `batch_size`, and gets back vectors
    in that order. Built as sums, they come out the same however the batch is divided.
    """

    batch_size: int = 0

    def __call__(self, model: ParticleViT, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        labels_RJ, weights_RJ = batch["labels"], batch["weights"]
        logits_RJK = model(batch["particles"], batch["segments"], labels_RJ.shape[1])
        true_RJK = jax.nn.one_hot(labels_RJ, logits_RJK.shape[-1])
        losses_RJ = -jnp.sum(true_RJK * jax.nn.log_softmax(logits_RJK), axis=-1) * weights_RJ
        hits_RJ = (logits_RJK.argmax(axis=-1) == labels_RJ) * weights_RJ
        sums = {"loss": losses_RJ.sum(), "accuracy": hits_RJ.sum(), "weight": weights_RJ.sum()}
        if "importance" in batch:
            sums["loss"] = jnp.sum(losses_RJ * batch["importance"])
        if "numbers" in batch:
            each = {JET_LOSSES: losses_RJ, "hits": hits_RJ, "labels": (labels_RJ + 1) * weights_RJ}
            each |= {"importance": batch["importance"]} if "importance" in batch else {}
            zeros = jnp.zeros(self.batch_size)
            sums |= {name: zeros.at[batch["numbers"]].add(v_RJ) for name, v_RJ in each.items()}
        return sums


def by_class(class_names: Sequence[str], vectors: Vectors) -> tuple[dict[str, float], Vectors]:
    """Each class's accuracy, and the losses of the real jets in the validation's fixed order."""
    real = vectors["labels"] > 0
    labels = vectors["labels"][real].astype(int) - 1
    weights = vectors["importance"][real] if "importance" in vectors else np.ones(len(labels))
    losses, hits = vectors[JET_LOSSES][real], vectors["hits"][real]
    totals, right = np.bincount(labels, weights), np.bincount(labels, hits * weights)
    present = np.flatnonzero(totals > 0).tolist()
    found = {f"accuracy/{class_names[k]}": right[k] / totals[k] for k in present}
    if "importance" in vectors and totals.sum() > 0:
        found |= {"loss": losses @ weights / totals.sum(), "accuracy": right.sum() / totals.sum()}
    return found, {JET_LOSSES: losses.astype(np.float32)}
