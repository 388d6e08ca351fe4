"""Released weights: a folder with `config.json`, `model.safetensors` and a model card."""

import dataclasses
import importlib.resources
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from foretrain.io import paths
from foretrain.io.errors import InputError, listing

FORMAT_VERSION = 1
CONFIG, TENSORS, CARD = "config.json", "model.safetensors", "README.md"


class WrongNetworkError(InputError):
    """A sound checkpoint, but of another kind of network."""


@dataclasses.dataclass(frozen=True)
class Weights:
    """A trained network, apart from any class, device or mesh."""

    network: str
    config: dict[str, Any]  # "model" is the architecture; the rest describes inputs and outputs.
    params: dict[str, np.ndarray]  # By dotted name, such as "blocks.0.query.kernel".
    card: str = ""  # Markdown.
    step: int | None = None  # Of the run's checkpoint that they were just read from. Not stored.


def save_weights(weights: Weights, out: paths.PathLike, keep: Collection[str] = ()) -> None:
    """Writes the folder's files, but for those named in `keep`."""
    folder = paths.writable_folder(out)
    tensors = {name: np.array(value, order="C") for name, value in weights.params.items()}
    if TENSORS not in keep:
        with paths.replacing(folder / TENSORS) as scratch:
            scratch.write_bytes(safetensors.numpy.save(tensors))
    if weights.card and CARD not in keep:
        paths.write_text(folder / CARD, weights.card)
    header = {"format_version": FORMAT_VERSION, "network": weights.network}
    if CONFIG not in keep:
        paths.write_json(folder / CONFIG, header | weights.config)


def read_weights(source: paths.PathLike) -> Weights:
    folder = paths.as_path(source)
    config = paths.read_versioned(folder / CONFIG, FORMAT_VERSION)
    del config["format_version"]
    card = (folder / CARD).read_bytes().decode(errors="replace") if (folder / CARD).exists() else ""
    return Weights(config.pop("network", ""), config, read_tensors(folder / TENSORS), card)


def read_tensors(path: epath.Path) -> dict[str, np.ndarray]:
    refuse_lfs_pointer(path)
    try:
        return safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Download it again.") from error


def refuse_lfs_pointer(path: epath.Path) -> None:
    with paths.reading(path), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def check_shapes(
    params: Mapping[str, Any], expected: Mapping[str, Any], source: object, partial: bool = False
) -> None:
    """Names the weights that do not fit the model. With `partial`, some may be absent."""
    faults = [f"{name} is missing" for name in expected if name not in params and not partial]
    for name, value in params.items():
        if name not in expected:
            faults.append(f"{name} is not in the model")
        elif value.shape != expected[name].shape:
            faults.append(f"{name} has shape {value.shape}, not {expected[name].shape}")
    if faults:
        raise InputError(
            f"The weights of {source} do not fit the architecture: {listing(faults, 3, '; ')}. "
            "Use the config that they were saved with."
        )


def shipped_models(package: str) -> dict[str, epath.Path]:
    data = importlib.resources.files(package) / "data"
    entries = data.iterdir() if data.is_dir() else ()
    return {one.name: epath.Path(str(one)) for one in entries if (one / TENSORS).is_file()}


def locate(checkpoint: paths.PathLike, *packages: str) -> epath.Path:
    """Where a path, a hub id or the name of a model shipped in one of `packages` leads."""
    name = os.fspath(checkpoint)
    if name.startswith("hf://"):
        return _download(name)
    if paths.as_path(name).exists():
        return paths.as_path(name)
    shipped = {key: path for package in packages for key, path in shipped_models(package).items()}
    if name in shipped:
        return shipped[name]
    raise InputError(
        f"There is no checkpoint {name}. Give a run's folder, released weights, a PyTorch file, "
        f"hf://owner/name or a shipped model ({', '.join(sorted(shipped)) or 'none'})."
    )


def _download(hub_id: str) -> epath.Path:
    import huggingface_hub

    repository, _, revision = hub_id.removeprefix("hf://").partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=[CONFIG, TENSORS, CARD]
        )
    except Exception as error:  # The client's errors share no base class.
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot fetch {hub_id}: {reason} Check the id, or download it and give the folder."
        ) from error
    return epath.Path(folder)
