"""AdamW and Muon. The rate and the decay enter as data, so a new value compiles nothing."""

import collections
import dataclasses
import math

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from foretrain.training.task import Params


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """The settings that are compiled into the step."""

    name: str
    beta1: float
    beta2: float
    clip: float
    head_multiplier: float
    decay_all: bool

    @classmethod
    def from_config(cls, settings: ConfigDict) -> "Optimiser":
        return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls)})

    def init(self, params: Params) -> optax.OptState:
        return self._directions(params).init(params)

    def update(
        self,
        params: Params,
        gradients: Params,
        state: optax.OptState,
        rate: jax.Array,
        decay: jax.Array,
    ) -> tuple[Params, optax.OptState]:
        directions, state = self._directions(params).update(gradients, state)

        def moved(name: str, value: jax.Array) -> jax.Array:
            change = directions[name]
            if self.decay_all or value.ndim > 1:
                change += decay * value
            return value - rate * (self.head_multiplier if name.startswith("head.") else 1) * change

        return {name: moved(name, value) for name, value in params.items()}, state

    def _uses_muon(self, name: str, value: jax.Array) -> bool:
        return self.name == "muon" and value.ndim == 2 and "blocks" in name.split(".")

    def _directions(self, params: Params) -> optax.GradientTransformation:
        rules = {
            "adam": optax.scale_by_adam(self.beta1, self.beta2),
            "muon": optax.chain(
                optax.trace(self.beta1, nesterov=True),
                optax.stateless(lambda momenta, _: _orthogonalised(momenta)),
            ),
        }
        labels = {n: "muon" if self._uses_muon(n, v) else "adam" for n, v in params.items()}
        used = {label: rule for label, rule in rules.items() if label in labels.values()}
        return optax.chain(optax.clip_by_global_norm(self.clip), optax.partition(used, labels))


def _orthogonalised(matrices: Params) -> Params:
    """Muon's update: each matrix with its singular values brought near 1, by Newton-Schulz.

    Optax's Muon keeps another state, so stored runs would not resume with it. It also takes
    matrices one by one, where these are stacked, and is a third slower for a small model.
    """

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x

    leaves, structure = jax.tree.flatten(matrices)
    tall = [leaf.shape[0] > leaf.shape[1] for leaf in leaves]
    by_shape = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[min(leaf.shape), max(leaf.shape)].append(index)
    for (_, long_side), indices in by_shape.items():
        stack = jnp.stack([leaves[i].T if tall[i] else leaves[i] for i in indices])
        stack /= jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + 1e-8
        # Scaled to the size of Adam's updates, so that one rate serves both.
        stack = 0.2 * math.sqrt(long_side) * jax.lax.fori_loop(0, 5, iterate, stack)
        for index, matrix in zip(indices, stack, strict=True):
            leaves[index] = matrix.T if tall[index] else matrix
    return jax.tree.unflatten(structure, leaves)
