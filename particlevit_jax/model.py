"""ParticleViT: a plain transformer over a jet's particles, read out through a class token.

Several jets share a row, kept apart by segment, so that no work goes to padding beyond the slack
at the end of the row. Letters in tensor names:

    R rows    L slots per row    J jets per row    Q queries (L, or J in the last block)
    D width   H heads            E head length     K classes
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from foretrain.training.sharding import keep_rows_sharded
from particlevit_jax import lean
from particlevit_jax.attention import attend
from particlevit_jax.jets.table import COLUMNS, TYPE, TYPES
from particlevit_jax.lean import NORM_EPSILON


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int = 128
    depth: int = 4
    heads: int = 4
    classes: int = 210
    # The four kinematic columns enter as (column - shift) / scale.
    input_shift: tuple[float, ...] = (0.0, 0.0, 2.0, 2.3)
    input_scale: tuple[float, ...] = (0.15, 0.15, 1.5, 1.5)
    init: str = "fan_in"  # Ours. "original" draws every weight with deviation 0.02.
    dtype: str = "float32"  # Of the products. Weights, norms and the residual stream are float32.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    attention: str = "auto"  # Or "xla", "cudnn" or "splash".
    # Ours: columns after the nine, scaled likewise. Training fills these in from its jets.
    features: tuple[str, ...] = ()
    feature_shift: tuple[float, ...] = ()
    feature_scale: tuple[float, ...] = ()

    @property
    def head_length(self) -> int:
        return self.width // self.heads

    @property
    def hidden(self) -> int:
        return 8 * self.width // 3

    @property
    def parameter_count(self) -> int:
        d = self.width
        block = 4 * d * d + 3 * d * self.hidden + 4 * d + 2 * self.head_length
        return self.depth * block + (25 + len(self.features)) * d + self.classes * (d + 1)

    def flops_per_jet(self, particles: float, particles_squared: float) -> float:
        """Of training, from the mean number of particles per jet and the mean of its square.

        It counts the matrix products that a jet needs, at two FLOPs per multiply-add, and the
        backward pass as twice the forward one.
        """
        d, feed_forward = self.width, 3 * self.width * self.hidden
        tokens, pairs = particles + 1, particles_squared + 2 * particles + 1
        block = tokens * (4 * d * d + feed_forward) + 2 * pairs * d
        last_block = tokens * (2 * d * d + 2 * d) + 2 * d * d + feed_forward
        embedding, head = (8 + len(self.features)) * d * particles, d * self.classes
        return 6 * (embedding + (self.depth - 1) * block + last_block + head)


class ParticleViT(nnx.Module):
    block: ClassVar[Any] = None  # A fork's class, in place of `Block`.

    def __init__(self, config: Architecture, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Embedding(config, rngs)
        self.blocks = nnx.List([(self.block or Block)(config, rngs) for _ in range(config.depth)])
        self.norm = Norm(config.width)
        self.head = nnx.Linear(config.width, config.classes, kernel_init=_normal(0.02), rngs=rngs)

    def __call__(self, particles_RL9: jax.Array, segments_RL: jax.Array, jets: int) -> jax.Array:
        """Logits (R, J, K) of the up to `jets` jets in each row.

        The slots of a row's j-th jet are consecutive and have segment j, from 1; padding has 0.
        A jet's first slot is left for its class token.
        """
        member_RJL = segments_RL[:, None] == jnp.arange(1, jets + 1)[:, None]
        same_jet_RLL = segments_RL[:, :, None] == segments_RL[:, None]
        is_class_RL = (segments_RL > 0) & (
            segments_RL != jnp.pad(segments_RL, ((0, 0), (1, 0)))[:, :-1]
        )
        class_slot_RJ = member_RJL.argmax(axis=-1)

        x_RLD = self.embedding(particles_RL9, is_class_RL, member_RJL)
        run = jax.checkpoint(_call) if self.config.remat else _call
        *early_blocks, last_block = self.blocks
        for block in early_blocks:
            x_RLD = keep_rows_sharded(run(block, x_RLD, same_jet_RLL))
        # Only the class tokens leave the last block, so only they need its queries and its FFN.
        x_RJD = run(last_block, x_RLD, member_RJL, class_slot_RJ)
        return self.head(self.norm(keep_rows_sharded(x_RJD)))


class Embedding(nnx.Module):
    """The sum of five terms: kinematics, type, vertex, and whether the last two were measured.

    Further features are a sixth, which starts at zero.
    """

    def __init__(self, config: Architecture, rngs: nnx.Rngs) -> None:
        self.config, d = config, config.width
        linear = functools.partial(nnx.Linear, 4, d, kernel_init=_matrix_init(config), rngs=rngs)
        table = _normal(0.02 if config.init == "original" else 0.3)
        self.kinematics, self.vertex = linear(), linear()
        self.types = nnx.Param(table(rngs.params(), (len(TYPES), d)))
        self.has_vertex = nnx.Param(jnp.zeros((2, d)))
        self.jet_has_vertex = nnx.Param(jnp.zeros((2, d)))
        self.class_token = nnx.Param(table(rngs.params(), (d,)))
        if config.features:
            self.features = nnx.Param(jnp.zeros((len(config.features), d)))

    def __call__(
        self, particles_RL9: jax.Array, is_class_RL: jax.Array, member_RJL: jax.Array
    ) -> jax.Array:
        shift = jnp.array([[self.config.input_shift]])
        scale = jnp.array([[self.config.input_scale]])
        is_particle_RL = member_RJL.any(axis=1) & ~is_class_RL
        vertex_RL4 = particles_RL9[..., TYPE + 1 : len(COLUMNS)]
        has_vertex_RL = (vertex_RL4 != 0).any(axis=-1) & is_particle_RL
        jet_has_vertex_RJ1 = (member_RJL & has_vertex_RL[:, None]).any(axis=-1, keepdims=True)
        jet_has_vertex_RL = (member_RJL & jet_has_vertex_RJ1).any(axis=1)

        # As one product with one-hot inputs, because a lookup's gradient is a slow scatter.
        terms = [
            ((particles_RL9[..., :TYPE] - shift) / scale, self.kinematics.kernel[...]),
            (vertex_RL4, self.vertex.kernel[...]),
            (_one_hot(particles_RL9[..., TYPE], len(TYPES)), self.types[...]),
            (_one_hot(has_vertex_RL, 2), self.has_vertex[...] + self._bias()),
            (_one_hot(jet_has_vertex_RL, 2), self.jet_has_vertex[...]),
        ]
        if self.config.features:
            centred = particles_RL9[..., len(COLUMNS) :] - jnp.array([[self.config.feature_shift]])
            terms += [(centred / jnp.array([[self.config.feature_scale]]), self.features[...])]
        inputs = jnp.concatenate([inputs for inputs, _ in terms], axis=-1)
        inputs = jnp.where(is_particle_RL[..., None], inputs, 0)
        inputs = jnp.concatenate([inputs, is_class_RL[..., None]], axis=-1)
        weights = jnp.concatenate([*(weights for _, weights in terms), self.class_token[None]])
        return jnp.matmul(inputs, weights, precision="highest")

    def _bias(self) -> jax.Array:
        assert self.kinematics.bias is not None and self.vertex.bias is not None
        return self.kinematics.bias[None] + self.vertex.bias[None]


class Block(nnx.Module):
    """Attention, then a gated feed-forward layer, each with a norm before it and after it."""

    def __init__(self, config: Architecture, rngs: nnx.Rngs) -> None:
        self.config, d, hidden = config, config.width, config.hidden
        linear = functools.partial(
            nnx.Linear,
            use_bias=False,
            kernel_init=_matrix_init(config),
            dtype=config.dtype,
            dot_general=_product,
            rngs=rngs,
        )
        branch_gain = 1.0 if config.init == "original" else 0.5
        self.before_attention, self.after_attention = Norm(d), Norm(d, branch_gain)
        self.query, self.key, self.value, self.out = (linear(d, d) for _ in range(4))
        self.query_norm, self.key_norm = Norm(config.head_length), Norm(config.head_length)
        self.before_ffn, self.after_ffn = Norm(d), Norm(d, branch_gain)
        self.gate, self.up, self.down = linear(d, hidden), linear(d, hidden), linear(hidden, d)

    def __call__(
        self, x_RLD: jax.Array, visible_RQL: jax.Array, slots_RQ: jax.Array | None = None
    ) -> jax.Array:
        """The new residual stream (R, Q, D) at `slots_RQ`, or by default at every slot."""
        attended_RQD = self.attention(x_RLD, visible_RQL, slots_RQ)
        x_RQD = queried(x_RLD, slots_RQ) + attended_RQD
        return x_RQD + self.feed_forward(x_RQD)

    def attention(
        self, x_RLD: jax.Array, visible_RQL: jax.Array, slots_RQ: jax.Array | None
    ) -> jax.Array:
        def heads(array: jax.Array) -> jax.Array:
            return array.reshape(*array.shape[:2], self.config.heads, -1)

        inputs = (self.query, self.key, self.value)
        if self._is_lean(self.before_attention, self.query_norm, self.key_norm, *inputs):
            normed_RLD, gain = lean.unit(x_RLD), self.before_attention.gain[...]
            rows = queried(normed_RLD, slots_RQ), normed_RLD, normed_RLD
            q, k, v_RLHE = (
                heads(lean.product(x, gain, w.kernel[...]))
                for x, w in zip(rows, inputs, strict=True)
            )
            q_RQHE = lean.unit(q) * (self.query_norm.gain[...] * self.key_norm.gain[...])
            k_RLHE = lean.unit(k)
        else:
            normed_RLD = self.before_attention(x_RLD)
            q_RQHE = self.query_norm(heads(self.query(queried(normed_RLD, slots_RQ))))
            k_RLHE = self.key_norm(heads(self.key(normed_RLD)))
            v_RLHE = heads(self.value(normed_RLD))
        mixed_RQHE = attend(q_RQHE, k_RLHE, v_RLHE, visible_RQL, self.config.attention)
        return self.after_attention(self.out(mixed_RQHE.reshape(*q_RQHE.shape[:2], -1)))

    def feed_forward(self, x_RQD: jax.Array) -> jax.Array:
        if self._is_lean(self.before_ffn, *(layers := (self.gate, self.up, self.down))):
            weights = self.before_ffn.gain[...], *(layer.kernel[...] for layer in layers)
            return self.after_ffn(lean.feed_forward(lean.unit(x_RQD), *weights))
        normed_RQD = self.before_ffn(x_RQD)
        return self.after_ffn(self.down(nnx.silu(self.gate(normed_RQD)) * self.up(normed_RQD)))

    def _is_lean(self, *layers: Any) -> bool:
        """In bfloat16, unless a fork has layers of its own here."""
        is_ours = all(type(x) is Norm or (type(x) is nnx.Linear and not x.use_bias) for x in layers)
        return is_ours and self.config.dtype == "bfloat16"


def queried(array_RLD: jax.Array, slots_RQ: jax.Array | None) -> jax.Array:
    if slots_RQ is None:
        return array_RLD
    return jnp.take_along_axis(array_RLD, slots_RQ[..., None], axis=1, mode="clip")


class Norm(nnx.Module):
    """RMSNorm over the last axis."""

    def __init__(self, size: int, gain: float = 1.0) -> None:
        self.gain = nnx.Param(jnp.full((size,), gain, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + NORM_EPSILON)
        return x * scale * self.gain[...]


def _product(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    return _matrix_product(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _matrix_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


@_matrix_product.defjvp
def _matrix_product_jvp(inputs: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The usual rule. On a CPU, XLA would redo elementwise work inside slow transposes."""

    def barrier(array: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(
            array, cpu=jax.lax.optimization_barrier, default=lambda a: a
        )

    (x, kernel), (x_tangent, kernel_tangent) = inputs, tangents
    tangent = x_tangent @ kernel + jnp.einsum("kn,km->nm", barrier(x.T), kernel_tangent)
    return x @ kernel, barrier(tangent)


def _call(block: Any, *inputs: jax.Array) -> jax.Array:
    return block(*inputs)


def _one_hot(codes: jax.Array, size: int) -> jax.Array:
    return jax.nn.one_hot(codes.astype(jnp.int32), size)


def _normal(deviation: float) -> nnx.Initializer:
    return nnx.initializers.truncated_normal(deviation, lower=-3, upper=3)


def _matrix_init(config: Architecture) -> nnx.Initializer:
    return _normal(0.02) if config.init == "original" else nnx.initializers.lecun_normal()
