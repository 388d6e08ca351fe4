"""Attention over packed rows: XLA's, and the fused kernels of GPUs and TPUs.

Letters in tensor names are as in `model.py`.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from foretrain.training.sharding import ROWS

KERNELS = ("auto", "xla", "cudnn", "splash")  # Training settles "auto". Elsewhere it is XLA's.
_SPLASH_BLOCK = 128


def attend(
    q_RQHE: jax.Array, k_RLHE: jax.Array, v_RLHE: jax.Array, visible_RQL: jax.Array, kernel: str
) -> jax.Array:
    q_RQHE, k_RLHE = q_RQHE.astype(v_RLHE.dtype), k_RLHE.astype(v_RLHE.dtype)
    if kernel == "cudnn" and q_RQHE.shape == k_RLHE.shape:
        mask = visible_RQL[:, None]  # cuDNN refuses one that is broadcast over queries or keys.
        return jax.nn.dot_product_attention(
            q_RQHE, k_RLHE, v_RLHE, mask=mask, implementation="cudnn"
        )
    q_RQHE /= math.sqrt(q_RQHE.shape[-1])
    if kernel == "splash" and q_RQHE.shape == k_RLHE.shape:
        # A jet's slots all see its first one, and no earlier.
        return _splash(q_RQHE, k_RLHE, v_RLHE, visible_RQL.argmax(axis=-1))
    scores = jnp.einsum("rqhe,rlhe->rhql", q_RQHE, k_RLHE, preferred_element_type=jnp.float32)
    scores += jnp.where(visible_RQL[:, None], 0, -1e30)
    # Dividing the outputs and not the weights saves passes over the largest array of the model.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    sums_RHQE = jnp.einsum("rhql,rlhe->rhqe", weights.astype(v_RLHE.dtype), v_RLHE)
    return (sums_RHQE / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, segments_RL: jax.Array) -> jax.Array:
    """XLA cannot split a Pallas kernel, so each device is handed its own rows and heads."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return _splash_rows(q, k, v, segments_RL)
    split = PartitionSpec(ROWS, None, None if q.shape[2] % mesh.shape["tensor"] else "tensor")
    specs = (split, split, split, PartitionSpec(ROWS))
    return jax.shard_map(_splash_rows, in_specs=specs, out_specs=split, check_vma=False)(
        q, k, v, segments_RL
    )


def _splash_rows(q: jax.Array, k: jax.Array, v: jax.Array, segments_RL: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    more = -length % _SPLASH_BLOCK
    arrays_RHLE = [
        jnp.pad(a, ((0, 0), (0, more), (0, 0), (0, 0))).swapaxes(1, 2) for a in (q, k, v)
    ]
    segments_RL = jnp.pad(segments_RL, ((0, 0), (0, more)), constant_values=-1)

    def run(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, interpret: bool) -> jax.Array:
        mask = splash.MultiHeadMask([splash.FullMask((length + more,) * 2)] * heads)
        kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, interpret=interpret)
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(ids, ids))

    compiled, interpreted = (functools.partial(run, interpret=each) for each in (False, True))
    mixed_RHLE = jax.lax.platform_dependent(
        *arrays_RHLE, segments_RL, tpu=compiled, default=interpreted
    )
    return mixed_RHLE.swapaxes(1, 2)[:, :length]
