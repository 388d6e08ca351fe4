"""A block's norms and feed-forward layer in bfloat16, with few passes over memory.

On an accelerator those passes take longer than the products. The sums are the plain ones,
rearranged: a norm's gain goes into the weights that follow it, its backward pass reads its
bfloat16 output and not the float32 stream, and the hidden size is padded in the weights.
"""

import jax
import jax.numpy as jnp

NORM_EPSILON = 2.0**-23  # PyTorch's default in float32, which the original keeps.
_HIDDEN_MULTIPLE = 8  # Or XLA pads the activations around each product.


def _scale(x: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(
        jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True) + NORM_EPSILON
    )


@jax.custom_vjp
def unit(x: jax.Array) -> jax.Array:
    """RMSNorm without a gain."""
    return _unit_forward(x)[0]


def _unit_forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    scale = _scale(x)
    normed = (x * scale).astype(jnp.bfloat16)
    return normed, (normed, scale, jnp.zeros((), x.dtype))


def _unit_backward(kept: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array]:
    # Without the barrier, XLA would compute `normed` again from the float32 input.
    normed, scale, like = jax.lax.optimization_barrier(kept)
    normed, gradient = normed.astype(jnp.float32), gradient.astype(jnp.float32)
    along = jnp.mean(gradient * normed, axis=-1, keepdims=True)
    return (((gradient - along * normed) * scale).astype(like.dtype),)


unit.defvjp(_unit_forward, _unit_backward)


def product(normed: jax.Array, gain: jax.Array, kernel: jax.Array) -> jax.Array:
    return normed @ (gain[:, None] * kernel).astype(jnp.bfloat16)


def feed_forward(
    normed_RQD: jax.Array, gain: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array
) -> jax.Array:
    more = -len(down) % _HIDDEN_MULTIPLE
    gated, plain = (product(normed_RQD, gain, jnp.pad(w, ((0, 0), (0, more)))) for w in (gate, up))
    return (jax.nn.silu(gated) * plain) @ jnp.pad(down, ((0, more), (0, 0))).astype(jnp.bfloat16)
