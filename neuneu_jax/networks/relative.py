"""An ensemble of small NeuNeus that predict the change from the recent level.

The encoder is the published one. Its tokens are a summary of the series, a summary of the run's
other tasks (where the published model has its loss token), and the history at fixed fractions of
its length. The horizon enters after the encoder, as a ratio of steps.

Letters in tensor names: B series, T targets, K knots, D width.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from neuneu_jax.networks import features, layers
from neuneu_jax.networks.features import CONTEXT_SIZE, KNOTS, SUMMARY_SIZE, TOKEN_SIZE, UNIT


@dataclasses.dataclass(frozen=True)
class Architecture(layers.EncoderSize):
    variant: str = "relative"
    members: int = 5

    def flops(self, targets: int) -> float:
        head = 6 * self.width * (self.width + targets * (self.width + 13))
        return self.members * (self.encoder_flops(len(KNOTS) + 2) + head)


class Member(nnx.Module):
    def __init__(self, size: layers.EncoderSize, rngs: nnx.Rngs) -> None:
        d = size.width
        self.summary = nnx.Linear(SUMMARY_SIZE, d, rngs=rngs)
        self.context = nnx.Linear(CONTEXT_SIZE, d, rngs=rngs)
        self.history = nnx.Linear(TOKEN_SIZE, d, rngs=rngs)
        self.knots = nnx.Param(0.3 * jax.random.normal(rngs.params(), (len(KNOTS), d)))
        self.encoder = layers.Encoder(size, rngs)
        self.state, self.horizon = nnx.Linear(d, d, rngs=rngs), nnx.Linear(3, d, rngs=rngs)
        self.mix = nnx.Linear(d, d, rngs=rngs)
        self.head = nnx.Linear(d, 10, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)

    def __call__(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        """Quantiles (B, T, 5), in order, from `Features` and `ratio` (B, T)."""
        tokens = [
            self.summary(inputs["summary"])[:, None],
            self.context(inputs["context"])[:, None],
            self.history(inputs["tokens"]) + self.knots[None],
        ]
        state_BD = self.state(self.encoder(jnp.concatenate(tokens, axis=1))[:, 0])

        ratio_BT1 = jnp.clip(inputs["ratio"], 1, features.LONGEST_RATIO)[..., None]
        log_BT1 = jnp.log(ratio_BT1)
        horizon_BT3 = jnp.concatenate([log_BT1 - 1, 2 / ratio_BT1 - 1, ratio_BT1**-4], axis=-1)
        hidden_BTD = nnx.silu(self.mix(nnx.silu(state_BD[:, None] + self.horizon(horizon_BT3))))
        at_once, per_log = jnp.split(self.head(hidden_BTD), 2, axis=-1)
        raw_BT5 = at_once + log_BT1 * per_log
        distances_BT4 = 0.6 * nnx.softplus(jnp.delete(raw_BT5, 2, axis=-1))
        change = jnp.stack(features.ordered_quantiles(raw_BT5[..., 2], distances_BT4), axis=-1)
        return inputs["level"][:, None, None] + UNIT * change


class RelativeNeuNeu(layers.Ensemble):
    member = Member
