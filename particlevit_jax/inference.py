"""Runs a trained ParticleViT on jets."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from foretrain.io import InputError, paths
from foretrain.io.compilation import enable_compilation_cache
from foretrain.io.errors import counted, listing
from foretrain.io.weights import Weights
from foretrain.lazy import exports
from foretrain.training import identity
from foretrain.training.family import FamilyLike, find_family
from foretrain.training.task import Network
from particlevit_jax.checkpoints import ParticleViTWeights
from particlevit_jax.jets.faults import find_faults, mask_bad_jets
from particlevit_jax.jets.formats import SCAN_JETS
from particlevit_jax.jets.table import COLUMNS, Jets
from particlevit_jax.model import ParticleViT
from particlevit_jax.packing import Packer

FOLDS, FOLDS_VERSION = "folds.json", 1
_ROW_LENGTHS = (16, 32, 64, 104, 152, 256, 512, 1024, 4096)
_ACCELERATOR_SLOTS = 2**16


class Tagger:
    """Maps jets to logits (jets, classes), where column k is label k.

    `model` is the Flax module itself, which takes packed rows and can be differentiated.
    """

    def __init__(self, weights: Weights, family: FamilyLike = ParticleViTWeights) -> None:
        enable_compilation_cache()
        family, settings = find_family(family), weights.config["model"]
        identity.require_same(weights.config, family.model_for(settings), "The checkpoint")
        self.architecture = family.architecture_of(settings)
        self._network = family.network(settings)
        self.class_names: list[str] = weights.config["class_names"]
        self.features: tuple[str, ...] = self.architecture.features
        self.max_particles: int = weights.config["inputs"]["max_particles"]
        self.inputs: Mapping[str, Any] = weights.config["inputs"]
        self._params = jax.device_put(weights.params, jax.local_devices()[0])
        self.model: ParticleViT = self._network.bind(self._params)

    def __call__(self, jets: Jets | ArrayLike) -> np.ndarray:
        """Takes `Jets`, or padded OmniLearned particles (jets, slots, 9), with a further column
        for each of `features`. Bad jets give NaN."""
        return self._outputs(self._screened(jets), headless=False)

    def probabilities(self, jets: Jets | ArrayLike) -> np.ndarray:
        return softmax(self(jets))

    def embed(self, jets: Jets | ArrayLike) -> np.ndarray:
        """The class token's vector (jets, width), after the last norm, as the head receives it."""
        return self._outputs(self._screened(jets), headless=True)

    def require_features(self, present: Sequence[str]) -> None:
        if missing := [name for name in self.features if name not in present]:
            raise InputError(
                f"The model reads the features {listing(missing, 20)}, which these jets lack. "
                "Give a description that has them in [features], as the training's had."
            )

    def _screened(self, jets: Jets | ArrayLike) -> Jets:
        if not isinstance(jets, Jets):
            padded, columns = np.asarray(jets, np.float32), len(COLUMNS) + len(self.features)
            widths = (columns,) if self.features else (4, 5, columns)
            if padded.ndim != 3 or padded.shape[2] not in widths:
                raise InputError(
                    f"The particles have shape {padded.shape}. Give (jets, slots, {columns})."
                )
            jets = Jets.from_padded(padded, features=self.features)
        self.require_features(jets.features)
        if faults := find_faults(jets := jets.with_features(self.features)):
            row, reason = next(iter(faults.items()))
            message = (
                f"NaN for {counted(len(faults), 'bad jet')}. The first, in row {row}, has {reason}."
            )
            warnings.warn(message, stacklevel=3)
        return mask_bad_jets(jets, faults)

    def _outputs(self, jets: Jets, headless: bool) -> np.ndarray:
        # A fork's head may take another width.
        width = getattr(self.model.head, "in_features", self.architecture.width)
        size = width if headless else self.architecture.classes
        found = np.full((len(jets), size), np.nan, np.float32)
        for start in range(0, len(jets), SCAN_JETS):
            chosen = np.arange(start, min(start + SCAN_JETS, len(jets)))
            chosen = chosen[jets.counts[chosen] > 0]
            if len(chosen):
                hardest = jets.take(chosen).hardest(self.max_particles)
                found[chosen] = self._packed_outputs(hardest, headless)
        return found

    def _packed_outputs(self, jets: Jets, headless: bool) -> np.ndarray:
        # One shape for each row length, however many jets come, so that little is compiled.
        length = next(length for length in _ROW_LENGTHS if length > jets.counts.max())
        packer = Packer(length, length // 8, mean_slots=0, deviation_slots=0)
        batch, places = packer.pack(jets)
        on_cpu = jax.default_backend() == "cpu"
        rows = 2 * packer.cpu_rows if on_cpu else _ACCELERATOR_SLOTS // length
        parts = []
        for first in range(0, places.max() // packer.jets_per_row + 1, rows):
            part = {name: _rows(batch[name], first, rows) for name in ("particles", "segments")}
            parts.append(_forward(self._params, part, self._network, packer.jets_per_row, headless))
        return np.concatenate(jax.device_get(parts)).reshape(-1, parts[0].shape[-1])[places]


def load(checkpoint: paths.PathLike, family: FamilyLike = ParticleViTWeights) -> Tagger:
    """Opens a run's folder, released weights, `hf://owner/name`, a shipped model's name or the
    PyTorch original. It needs no PyTorch, and runs no code from the file. A fork's checkpoint
    needs its `family`, or a config that names it."""
    if is_folded(checkpoint):
        raise InputError(f"{checkpoint} has a tagger for each fold. Give one, such as its folds/0.")
    return Tagger(find_family(family).read(checkpoint), family)


def is_folded(checkpoint: paths.PathLike) -> bool:
    return not str(checkpoint).startswith("hf://") and (paths.as_path(checkpoint) / FOLDS).exists()


def load_folds(checkpoint: paths.PathLike, family: FamilyLike) -> list[Tagger]:
    """One for each fold, if it has any."""
    if not is_folded(checkpoint):
        return [load(checkpoint, family)]
    home = paths.as_path(checkpoint)
    count = paths.read_versioned(home / FOLDS, FOLDS_VERSION)["folds"]
    return [load(home / "folds" / str(fold), family) for fold in range(count)]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _rows(array: np.ndarray, first: int, count: int) -> np.ndarray:
    rows = np.zeros((count, *array.shape[1:]), array.dtype)
    rows[: len(array) - first] = array[first : first + count]
    return rows


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _forward(
    params: Any, rows: Mapping[str, Any], network: Network, jets: int, headless: bool
) -> Any:
    # GPUs and TPUs would otherwise round the products to TF32 or bfloat16.
    with jax.default_matmul_precision("highest"):
        model = network.bind(params)
        if headless:  # So a fork needs no method of its own for this.
            model.head = nnx.Sequential()
        return model(rows["particles"], rows["segments"], jets)


__getattr__, __dir__ = exports(
    __name__, dict.fromkeys(("score", "embed"), "particlevit_jax.scoring")
)
