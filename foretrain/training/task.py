"""What a network's package hands to the training loop."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

# Arrays whose leading axis counts rows. The loop appends rows of zeros to even out hosts and
# devices, so such a row must be harmless to the model and weigh nothing in the loss.
Batch = dict[str, np.ndarray]
# (step from 0, host, hosts) to that host's share of the step's batch. Nothing else may matter,
# and the shares together must hold the same examples for any number of hosts.
BatchSource = Callable[[int, int, int], Batch]
# (model, batch) to sums over the batch: "weight" counts the real examples, and "loss" and any
# other scalar are divided by it afterwards. Vectors are joined over a validation, for `details`.
Loss = Callable[[Any, Mapping[str, jax.Array]], dict[str, jax.Array]]
Params = dict[str, Any]
Vectors = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Task:
    """Runs that share `model`, `architecture` and `loss` share their compiled code."""

    model: Callable[[Any, nnx.Rngs], nnx.Module]  # Called as model(architecture, rngs).
    architecture: Hashable
    loss: Loss
    batches: BatchSource
    description: dict[str, Any]  # Becomes the `config` of the run's `Weights`.
    validation: BatchSource | None = None
    validation_batches: int = 0
    # From a validation's vectors to further metrics, and arrays to keep in the run's folder.
    details: Callable[[Vectors], tuple[dict[str, float], Vectors]] | None = None
    # Forward and backward, without padding. 0 has them traced, as does another `model`.
    flops_per_example: float = 0.0
    # A CPU is up to twice as fast when it takes a batch a few rows at a time. 0 takes it whole.
    cpu_rows: int = 0
    # Weights to start from. Any that are left out, such as a new head's, are drawn afresh.
    initial_params: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # A signature for each data file. A run does not resume on other data.
    data_files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # For tracing FLOPs where `batches` are padded: batches whose weighted sum is one example.
    unpadded: Callable[[], Sequence[tuple[float, Batch]]] | None = None
    # By platform, what `architecture.attention` may be besides "xla", if it is "auto".
    kernels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, kw_only=True)
    _stated: tuple[Any, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        """`dataclasses.replace` must not charge a new model the FLOPs of the old one."""
        stated = (self.flops_per_example, self.model, self.architecture)
        if self._stated[:1] == stated[:1] and self._stated != stated:
            object.__setattr__(self, "flops_per_example", 0.0)
        object.__setattr__(self, "_stated", (self.flops_per_example, *stated[1:]))


class Network:
    """A model split once into its structure and a flat dict of parameters.

    Steps then take plain arrays, which costs a thirtieth of what `nnx.jit` does per call.
    """

    def __init__(self, model: Callable[[Any, nnx.Rngs], nnx.Module], architecture: Any) -> None:
        self._build = functools.partial(model, architecture)
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._build(nnx.Rngs(0))))
        self._structure = jax.tree.structure(nnx.to_pure_dict(state))
        self.shapes: dict[str, jax.ShapeDtypeStruct] = _by_name(state)

    @property
    def size(self) -> int:
        return sum(shape.size for shape in self.shapes.values())

    def initialise(self, seed: int | jax.Array) -> Params:
        # This generator compiles in a fraction of the default's time.
        key = jax.random.key(seed, impl="unsafe_rbg")
        return _by_name(nnx.state(self._build(nnx.Rngs(key))))

    def bind(self, params: Mapping[str, Any]) -> Any:
        """The model, holding `params`."""
        leaves = [params[name] for name in self.shapes]
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))


network = functools.cache(Network)


def _by_name(state: nnx.State) -> Params:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
