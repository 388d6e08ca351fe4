"""Runs a trained ParticleViT on jets."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from foretrain.io import InputError, outputs, paths, terminal
from foretrain.io.compilation import enable_compilation_cache
from foretrain.io.errors import listing
from foretrain.io.weights import Weights
from foretrain.training import identity
from foretrain.training.family import FamilyLike, find_family
from foretrain.training.task import Network
from particlevit_jax import score_files
from particlevit_jax.checkpoints import ParticleViTWeights
from particlevit_jax.jets.faults import find_faults, mask_bad_jets, plausibility_warnings
from particlevit_jax.jets.files import list_files
from particlevit_jax.jets.formats import SCAN_JETS
from particlevit_jax.jets.index import Entry, entries_to_score
from particlevit_jax.jets.table import COLUMNS, Jets, common_type
from particlevit_jax.model import ParticleViT
from particlevit_jax.packing import Packer

_NAMED_FAULTS = 5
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
            message = f"{len(faults)} bad jet(s) get NaN. The first, in row {row}, has {reason}."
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
    return Tagger(find_family(family).read(checkpoint), family)


def score(
    checkpoint: paths.PathLike,
    jets: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike = ParticleViTWeights,
) -> int:
    """Writes `probabilities` (jets, classes) and a description's kept columns to `out`, which is
    .npz, .parquet or .root, in input order. Returns the number of jets. Memory does not grow with
    that number. A bad jet keeps its row, as NaN."""
    return _write(checkpoint, jets, out, family, headless=False)


def embed(
    checkpoint: paths.PathLike,
    jets: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike = ParticleViTWeights,
) -> int:
    """As `score`, but writes `embeddings` (jets, width), which `Tagger.embed` gives in memory."""
    return _write(checkpoint, jets, out, family, headless=True)


def _write(
    checkpoint: paths.PathLike,
    source: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike,
    headless: bool,
) -> int:
    column = "embeddings" if headless else "probabilities"
    score_files.refuse_to_overwrite(Path(out).expanduser(), column)
    files = list_files(source)
    outputs.check_output(out, score_files.SUFFIXES, [checkpoint, *files.values()])
    tagger, named = load(checkpoint, family), entries_to_score(files)
    entries = list(named.values())
    tagger.require_features(entries[0].features)
    empty = {column: tagger._outputs(Jets.join([]), headless)} | {
        name: np.zeros(0, common_type([dict(entry.kept)[name] for entry in entries]))
        for name, _ in entries[0].kept
    }
    sizes = [entry.jets for entry in entries]
    about = {"class_names": tagger.class_names, "files": list(named), "jets_per_file": sizes}

    def parts() -> Iterator[score_files.Columns]:
        for jets in _screened_jets(entries, tagger.features):
            found = tagger._outputs(jets, headless)
            yield {column: found if headless else softmax(found), **jets.kept}

    score_files.write_rows(out, empty, parts(), sum(sizes), about)
    if len(list_files(source)) > len(files):
        terminal.warn(
            f"{out} now lies among the files of {source}. Move it, or it is read as jets."
        )
    if cut := sum(entry.left_out.get("cut", 0) for entry in entries):
        terminal.say(f"{cut:,} jets fail `select`, and have no row.")
    if no_class := sum(entry.left_out.get("no_class", 0) for entry in entries):
        terminal.say(f"{no_class:,} jets are in no class. They have their rows.")
    return sum(sizes)


def _screened_jets(entries: Sequence[Entry], features: Sequence[str]) -> Iterator[Jets]:
    """Every jet in order, the bad ones emptied. It warns of those, and of doubtful units."""
    named: list[str] = []
    bad, has_warned = 0, False
    with terminal.progress_bar() as bar:
        task = bar.add_task("Scoring", total=sum(entry.jets for entry in entries))
        for entry in entries:
            first_faults: dict[int, str] = {}
            for start, part in entry.scan():
                for warning in () if start or has_warned else plausibility_warnings(part):
                    has_warned = True
                    terminal.warn(f"{entry.path}: {warning}")
                faults = find_faults(part := part.with_features(features))
                room = _NAMED_FAULTS - len(named) - len(first_faults)
                first_faults |= {start + row: faults[row] for row in list(faults)[:room]}
                bad += len(faults)
                yield mask_bad_jets(part, faults)
                bar.advance(task, len(part))
            named += entry.describe_faults(first_faults)
    if bad:
        terminal.warn(f"{bad:,} bad jet(s) have rows of NaN, such as {'; '.join(named)}.")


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
