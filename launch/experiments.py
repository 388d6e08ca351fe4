"""Trains and exports the model of any family."""

import dataclasses
import json
from typing import Any

from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, outputs, paths, terminal, weights
from foretrain.io.errors import suggest
from foretrain.training import folder as run_folder
from foretrain.training import identity
from foretrain.training.config import check_config
from foretrain.training.family import Family, FamilyLike, find_family

__all__ = ["export", "train"]

_ONNX = "model.onnx"
_EXPORTED = (weights.CONFIG, weights.TENSORS, weights.CARD, _ONNX)
# The families that a checkpoint is tried with when the caller gives none.
BUILT_IN = {"particlevit": "particlevit_jax:ParticleViTFamily", "neuneu": "neuneu_jax:NeuNeuFamily"}


def train(config: ConfigDict, workdir: paths.PathLike) -> dict[str, Any]:
    """Trains `config` in `workdir`, or resumes it there, and returns its summary.

    With `config.init_from`, the architecture is the checkpoint's.
    """
    check_config(config)
    paths.writable_folder(workdir)
    family = find_family(config.get("family") or BUILT_IN.get(config.network, ""))
    config = family.settled(config)
    return training.train(family.build_task(config), config, workdir)


def open_with_family(
    checkpoint: paths.PathLike, family: FamilyLike | None = None
) -> tuple[Family, paths.PathLike, weights.Weights]:
    """The family that reads `checkpoint`, where that lies, and its weights."""
    packages = [path.partition(":")[0] for path in BUILT_IN.values()]
    path = weights.locate(checkpoint, *([find_family(family).package] if family else packages))
    for candidate in map(find_family, [family] if family else BUILT_IN.values()):
        try:
            return candidate, path, candidate.read(path)
        except weights.WrongNetworkError:
            if family:
                raise
    raise InputError(f"{checkpoint} is neither a ParticleViT nor a NeuNeu. {identity.REMEDY}")


def read_checkpoint(checkpoint: paths.PathLike) -> weights.Weights:
    return open_with_family(checkpoint)[2]


def export(
    checkpoint: paths.PathLike,
    out: paths.PathLike,
    *,
    format: str = "safetensors",
    family: FamilyLike | None = None,
) -> paths.PathLike:
    """Writes released weights to the folder `out`. With "onnx", its ONNX models go beside them.

    Files that an earlier export of the same weights left there are kept as they are. A fork's
    checkpoint needs its `family`, or a config that names it.
    """
    from launch.model_card import model_card, not_the_final_weights

    if format not in ("safetensors", "onnx"):
        raise InputError(f"There is no format {format}. {suggest(format, ('safetensors', 'onnx'))}")
    family, source, found = open_with_family(checkpoint, family)
    source = paths.as_path(source)
    outputs.refuse_sealed(paths.as_path(out))
    card = found.card or model_card(found, source, family)
    folder = paths.writable_folder(out)
    kept = _earlier_export(folder, found)
    if format == "onnx" and _ONNX not in kept:
        family.write_onnx(found, folder / _ONNX)
    try:
        weights.save_weights(dataclasses.replace(found, card=card), folder, keep=kept)
    except BaseException:  # Half an export would block the next attempt.
        for name in set(_EXPORTED).difference(kept):
            (folder / name).unlink(missing_ok=True)
        raise
    if kept:
        terminal.say(f"Kept what was there: {', '.join(kept)}.")
    if format == "onnx" and _ONNX in kept:
        terminal.warn(f"{folder / _ONNX} was not checked. Delete it to have it written anew.")
    if (source / run_folder.RECORD).exists() and (caveat := not_the_final_weights(found, source)):
        terminal.warn(caveat)
    return folder


def _earlier_export(folder: Any, found: weights.Weights) -> list[str]:
    """The files of an export of the same weights. Anything else there is someone's work."""
    taken = [name for name in _EXPORTED if (folder / name).exists()]
    same = weights.TENSORS in taken
    if same:
        there = weights.read_tensors(folder / weights.TENSORS)
        same = there.keys() == found.params.keys()
        same = same and all(there[n].tobytes() == v.tobytes() for n, v in found.params.items())
    if same and weights.CONFIG in taken:
        stored = paths.read_versioned(folder / weights.CONFIG, weights.FORMAT_VERSION)
        same = stored.get("model") == json.loads(json.dumps(found.config["model"]))
    if taken and not same:
        raise InputError(f"{folder} already holds another {taken[0]}. Choose a new --out.")
    return taken
