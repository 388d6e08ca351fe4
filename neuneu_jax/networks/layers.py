"""The rotary transformer encoder and the pinball loss, which every variant of NeuNeu shares.

Letters in tensor names: B series, T tokens, Q queries, D width, H heads, E head length.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from foretrain.training.sharding import keep_rows_sharded

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
NORM_EPSILON = 1e-5  # PyTorch's default, ten times Flax's.


@dataclasses.dataclass(frozen=True)
class EncoderSize:
    width: int = 512
    depth: int = 6
    heads: int = 8
    hidden: int = 2048
    dtype: str = "float32"  # Of the products. Weights, norms and the residual stream are float32.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.

    def encoder_flops(self, tokens: float) -> float:
        """Of one series' matrix products, forward and backward."""
        d = self.width
        per_query = 2 * d * d + 2 * d * self.hidden + 2 * tokens * d
        queries = (self.depth - 1) * tokens + 1
        return 6 * (self.depth * tokens * 2 * d * d + queries * per_query)


def pinball(predicted: jax.Array, truth: jax.Array, levels: Sequence[float]) -> jax.Array:
    """The loss of `predicted` (..., levels) for `truth` (...), averaged over the levels."""
    error = truth[..., None] - predicted
    level = np.broadcast_to(np.array(levels, np.float32), error.shape)
    return jnp.maximum(level * error, (level - 1) * error).mean(axis=-1)


def gelu(x: jax.Array) -> jax.Array:
    """The exact form. `jax.nn.gelu` goes through erfc, which is several times slower on a CPU."""
    return x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2


def uniform(fan_in: int) -> nnx.Initializer:
    """PyTorch's default for weights and biases."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


def linear(inputs: int, outputs: int, rngs: nnx.Rngs, dtype: str = "float32") -> nnx.Linear:
    """Initialised as the transformer's matrices are in the original."""
    xavier = nnx.initializers.xavier_uniform()
    return nnx.Linear(
        inputs, outputs, kernel_init=xavier, bias_init=uniform(inputs), dtype=dtype, rngs=rngs
    )


class Ensemble(nnx.Module):
    """`config.members` networks of the class `member`, whose weights are stacked."""

    member: Callable[..., Any]

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), config.members)
        self.members = jax.vmap(lambda key: self.member(config, nnx.Rngs(key)))(keys)

    def __call__(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        """The mean of the members' outputs."""
        return jax.vmap(type(self.members).__call__, (0, None))(self.members, inputs).mean(axis=0)

    def separately(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        """(B, members, ...) in and out. In training each member sees its own examples."""
        return jax.vmap(type(self.members).__call__, (0, 1), 1)(self.members, inputs)


class Encoder(nnx.Module):
    """Bidirectional pre-norm blocks and a final norm."""

    def __init__(self, size: EncoderSize, rngs: nnx.Rngs, rotary: bool = True) -> None:
        self.remat = size.remat
        self.blocks = nnx.List([Block(size, rngs, rotary) for _ in range(size.depth)])
        self.norm = _layer_norm(size.width, rngs)

    def __call__(
        self, x_BTD: jax.Array, real_BT: jax.Array | None = None, outputs: int = 1
    ) -> jax.Array:
        """(B, outputs, D) for the first tokens. No token attends to one that is not real."""
        for index, block in enumerate(self.blocks):
            # Only these leave the last block, so only they need its queries and its FFN.
            queries = outputs if index == len(self.blocks) - 1 else x_BTD.shape[1]
            run = functools.partial(type(block).__call__, queries=queries)
            x_BTD = (jax.checkpoint(run) if self.remat else run)(block, x_BTD, real_BT)
            x_BTD = keep_rows_sharded(x_BTD)
        return self.norm(x_BTD)


class Block(nnx.Module):
    def __init__(self, size: EncoderSize, rngs: nnx.Rngs, rotary: bool = True) -> None:
        self.heads, self.rotary, d = size.heads, rotary, size.width
        dense = functools.partial(linear, rngs=rngs, dtype=size.dtype)
        self.before_attention, self.before_ffn = _layer_norm(d, rngs), _layer_norm(d, rngs)
        self.query, self.key, self.value, self.out = (dense(d, d) for _ in range(4))
        self.up, self.down = dense(d, size.hidden), dense(size.hidden, d)

    def __call__(self, x_BTD: jax.Array, real_BT: jax.Array | None, queries: int) -> jax.Array:
        """The new residual stream (B, Q, D) of the first `queries` tokens."""

        def heads(array: jax.Array) -> jax.Array:
            return array.reshape(*array.shape[:2], self.heads, -1)

        normed_BTD, x_BQD = self.before_attention(x_BTD), x_BTD[:, :queries]
        q_BQHE = heads(self.query(normed_BTD[:, :queries]))
        k_BTHE, v_BTHE = heads(self.key(normed_BTD)), heads(self.value(normed_BTD))
        if self.rotary:
            q_BQHE, k_BTHE = _rotate(q_BQHE), _rotate(k_BTHE)
        scores = jnp.einsum("bqhe,bthe->bhqt", q_BQHE, k_BTHE, preferred_element_type=jnp.float32)
        if real_BT is not None:
            scores = jnp.where(real_BT[:, None, None], scores, -1e30)
        weights = jax.nn.softmax(scores / math.sqrt(q_BQHE.shape[-1])).astype(v_BTHE.dtype)
        x_BQD += self.out(jnp.einsum("bhqt,bthe->bqhe", weights, v_BTHE).reshape(x_BQD.shape))
        return x_BQD + self.down(gelu(self.up(self.before_ffn(x_BQD))))


def _rotate(x_BTHE: jax.Array) -> jax.Array:
    """Rotary positions, pairing each feature with the one half a head further on."""
    tokens, half = x_BTHE.shape[1], x_BTHE.shape[-1] // 2
    if tokens == 1:
        return x_BTHE
    angle = np.arange(tokens)[None, :, None, None] * 10_000.0 ** (-np.arange(half) / half)
    cos, sin = np.cos(angle).astype(x_BTHE.dtype), np.sin(angle).astype(x_BTHE.dtype)
    a, b = x_BTHE[..., :half], x_BTHE[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=NORM_EPSILON, use_fast_variance=False, rngs=rngs)
