"""A NeuNeu that reads finished sibling runs in its context, and corrects another's forecast.

It attends over the siblings, and sets how far the forecast moves toward what they offer. It has no
output of its own to add, so it cannot learn how one family's scores happen to go.

Letters in tensor names: B questions, S siblings, H heads, O offers, D width.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from neuneu_jax.networks import layers
from neuneu_jax.networks.comparisons import ESTIMATES, OFFERS, SIBLINGS, SUMMARY_SIZE, TOKEN_SIZE
from neuneu_jax.networks.features import UNIT, ordered_quantiles


@dataclasses.dataclass(frozen=True)
class Architecture:
    variant: str = "siblings"
    width: int = 32
    heads: int = 2
    members: int = 5

    def flops(self) -> float:
        d = self.width
        return (
            6 * self.members * (SIBLINGS * d * (TOKEN_SIZE + OFFERS + d) + (3 + self.heads) * d * d)
        )


class Member(nnx.Module):
    def __init__(self, config: Architecture, rngs: nnx.Rngs) -> None:
        d, heads = config.width, config.heads
        self.question = nnx.Linear(SUMMARY_SIZE + ESTIMATES + 2, d, rngs=rngs)
        self.sibling = nnx.Linear(TOKEN_SIZE + OFFERS, d, rngs=rngs)
        self.blend, self.attend = nnx.Linear(d, d, rngs=rngs), nnx.Linear(d, heads, rngs=rngs)
        self.mix = nnx.Linear((1 + heads) * d, d, rngs=rngs)
        outputs = heads * OFFERS + ESTIMATES + 1 + 4
        self.head = nnx.Linear(d, outputs, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)

    def __call__(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        """(B, 5 + S): quantiles, then each sibling's weight. `inputs` is a `Comparison`, and
        `alone` (B, 5), the forecast without siblings."""
        alone_B5 = (inputs["alone"] - inputs["level"][:, None]) / UNIT
        median_B1, width_B1 = alone_B5[:, 2:3], (alone_B5[:, 4:] - alone_B5[:, :1]) / 2 + 0.05
        estimates, offers_BSO = inputs["estimates"], inputs["offers"]
        known = [
            inputs["summary"],
            jnp.arcsinh(estimates),
            jnp.arcsinh(median_B1),
            jnp.log(width_B1),
        ]
        question_BD = self.question(jnp.concatenate(known, axis=-1))
        tokens = jnp.concatenate([inputs["tokens"], jnp.arcsinh(offers_BSO)], axis=-1)
        siblings_BSD = nnx.silu(self.blend(nnx.silu(self.sibling(tokens) + question_BD[:, None])))
        scores_BSH = (
            self.attend(siblings_BSD) + jnp.where(inputs["sibling"] < 0, -1e9, 0)[..., None]
        )
        weights_BSH = nnx.softmax(scores_BSH, axis=1)
        read, offered = (
            (weights_BSH[..., None] * values[:, :, None]).sum(axis=1).reshape(len(values), -1)
            for values in (siblings_BSD, offers_BSO)
        )
        out = self.head(nnx.silu(self.mix(jnp.concatenate([nnx.silu(question_BD), read], axis=-1))))
        terms = jnp.concatenate([offered, estimates, median_B1], axis=-1)
        # Untrained, it is halfway between the forecast alone and the first regression.
        halfway = (median_B1[:, 0] + estimates[:, 0]) / 2
        median = halfway + jnp.sum(jnp.tanh(out[:, 4:]) * terms, axis=-1)
        distances_B4 = 0.6 * width_B1 * nnx.softplus(out[:, :4])
        change = jnp.stack(ordered_quantiles(median, distances_B4), axis=-1)
        return jnp.concatenate([inputs["level"][:, None] + UNIT * change, weights_BSH.mean(-1)], -1)


class SiblingNeuNeu(layers.Ensemble):
    member = Member
