"""NeuNeu's weights: what they carry, and how the authors' PyTorch files map onto them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from foretrain.io import InputError, paths
from foretrain.io.pytorch import read_pytorch, state_dict
from foretrain.io.weights import Weights, WrongNetworkError
from foretrain.training import Family
from neuneu_jax.networks import lcpfn, published, relative, siblings
from neuneu_jax.token_losses.loss_vectors import LossInput

NETWORK = "neuneu"
_AUTHORS_CHECKPOINTS = (25, 52)  # The fewest and the most in a run that they trained on.


VARIANTS: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(published.VARIANTS, (published.Architecture, published.NeuNeu)),
    "relative": (relative.Architecture, relative.RelativeNeuNeu),
    "siblings": (siblings.Architecture, siblings.SiblingNeuNeu),
    "lcpfn": (lcpfn.Architecture, lcpfn.LCPFN),
}

# Applied in order to the original's names.
_RENAMES = (
    (r"^(transformer|encoder)\.", ""),
    (r"^bos_embedding", "start"),
    (r"^loss_projection", "accuracy"),  # Despite its name, it embeds the accuracy.
    (r"^gap_projection", "gap"),
    (r"^final_norm", "encoder.norm"),
    (r"^layers", "encoder.blocks"),
    (r"self_attn\.q_proj", "query"),
    (r"self_attn\.k_proj", "key"),
    (r"self_attn\.v_proj", "value"),
    (r"self_attn\.out_proj", "out"),
    (r"ff\.0", "up"),
    (r"ff\.3", "down"),
    (r"norm1", "before_attention"),
    (r"norm2", "before_ffn"),
    (r"^head\.head", "head"),
    (r"^soft_prompt_generator\.(loss_)?proj", "loss_encoder.projection"),
)


class NeuNeuWeights(Family):
    """The part of the family that reads checkpoints, which needs no logs.

    A fork's `model` and `architecture` take the place of those of the variant in the config.
    """

    name, package = NETWORK, "neuneu_jax"
    model, architecture = published.NeuNeu, published.Architecture

    def model_for(self, settings: Mapping[str, Any]) -> Any:
        stock = VARIANTS[settings["variant"]][1]
        return stock if self.model is published.NeuNeu else self.model

    def architecture_of(self, settings: Mapping[str, Any]) -> Any:
        """Settings that belong to other variants are passed over."""
        stock = VARIANTS[settings["variant"]][0]
        kind: Any = stock if self.architecture is published.Architecture else self.architecture
        values = {f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}
        return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()})

    def check_description(self, description: Mapping[str, Any]) -> None:
        if description["model"]["variant"] in published.VARIANTS:
            inputs = description["inputs"]
            low, high = inputs["checkpoints_per_run"]
            published_inputs(LossInput(**inputs["losses"]), (low, high), inputs["max_gap"])

    def from_pytorch(self, path: epath.Path) -> Weights:
        return _from_pytorch(path)


def describe(architecture: Any) -> dict[str, Any]:
    fields = dataclasses.asdict(architecture)
    return {"model": {key: value for key, value in fields.items() if key not in ("dtype", "remat")}}


def published_inputs(losses: LossInput, counts: tuple[int, int], max_gap: int) -> dict[str, Any]:
    """What a published variant was trained on, to which a user's log is then fitted."""
    return {
        "losses": dataclasses.asdict(losses),
        "checkpoints_per_run": [int(count) for count in counts],
        "max_gap": int(max_gap),
    }


def rename_original(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The original's weights, or their gradients, under our names and in our layout."""
    params = {}
    for name, tensor in tensors.items():
        if name.endswith(("quantiles", "inv_freq")):  # Constants.
            continue
        if stage := re.fullmatch(r"soft_prompt_generator\.conv\.(\d+)(\..*)", name):
            number, part = divmod(int(stage[1]), 3)
            name = f"loss_encoder.stages.{number}.{'norm' if part else 'convolution'}{stage[2]}"
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        name = re.sub(r"weight$", "scale" if tensor.ndim == 1 else "kernel", name)
        params[name] = (tensor.reshape(-1) if name == "start" else tensor.T).astype(np.float32)
    return params


def _from_pytorch(path: epath.Path) -> Weights:
    saved = read_pytorch(path)
    params = rename_original(state_dict(saved, path))
    if "start" not in params:
        raise WrongNetworkError(f"{path} is not a NeuNeu. Give one of its authors' checkpoints.")
    beside = path.parent / "config.json"
    config = saved.get("config") or (paths.read_json(beside) if beside.exists() else {})
    try:
        prompt = "none" if config["use_baseline"] else config["soft_prompt_type"]
        if prompt == "delta":
            raise InputError(
                f"{path} is the Delta variant, which reads the losses at the target and so cannot "
                "forecast. Give the cnn, Average or NoLoss variant."
            )
        architecture = published.Architecture(
            variant={"none": "noloss", "avg_loss": "average", "cnn": "cnn"}[prompt],
            width=config["hidden_dim"],
            depth=config["num_layers"],
            heads=config["num_heads"],
            hidden=config["ff_dim"],
            loss_values=config["max_encoder_tokens"],
            channels=tuple(config["cnn_channels"]),
            kernel=config["cnn_kernel_size"],
            stride=config["cnn_stride"],
            quantiles=(0.5,) if config["loss_type"] == "mse" else tuple(config["quantiles"]),
        )
        losses = LossInput(
            config["loss_file_pattern"], config["max_clip"], config["inverse_perplexity"]
        )
        inputs = published_inputs(losses, _AUTHORS_CHECKPOINTS, config["max_query_gap"])
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} lacks the authors' config, or part of it ({error!r}). "
            "Put their config.json beside it."
        ) from error
    return Weights(NETWORK, describe(architecture) | {"inputs": inputs}, params)
