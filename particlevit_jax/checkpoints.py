"""ParticleViT's weights: what they carry, and how the PyTorch original's map onto them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from foretrain.io.pytorch import read_pytorch, state_dict
from foretrain.io.weights import Weights, WrongNetworkError
from foretrain.training import Family
from particlevit_jax import features
from particlevit_jax.jets.table import COLUMNS, MAX_PARTICLES, TYPES
from particlevit_jax.model import Architecture, ParticleViT

NETWORK = "particlevit"
_NOT_STORED = ("init", "dtype", "remat", "attention")  # They do not change what weights mean.

# The original's names. A fused matrix becomes several of ours, and (out, in) becomes (in, out).
_ORIGINAL_NAMES = {
    "cls_token": ["embedding.class_token"],
    "token_embed.kin_embed.weight": ["embedding.kinematics.kernel"],
    "token_embed.kin_embed.bias": ["embedding.kinematics.bias"],
    "token_embed.vertex_embed.weight": ["embedding.vertex.kernel"],
    "token_embed.vertex_embed.bias": ["embedding.vertex.bias"],
    "token_embed.pid_embed.weight": ["embedding.types"],
    "token_embed.vertex_available_embed.weight": ["embedding.has_vertex"],
    "token_embed.pid_available_embed.weight": ["embedding.jet_has_vertex"],
    "multihead_attn.packed_input_projection.weight": ["query.kernel", "key.kernel", "value.kernel"],
    "multihead_attn.q_norm.weight": ["query_norm.gain"],
    "multihead_attn.k_norm.weight": ["key_norm.gain"],
    "multihead_attn.output_projection.weight": ["out.kernel"],
    "ffn.w13.weight": ["gate.kernel", "up.kernel"],
    "ffn.w2.weight": ["down.kernel"],
    "pre_attn_norm.weight": ["before_attention.gain"],
    "post_attn_norm.weight": ["after_attention.gain"],
    "pre_ffn_norm.weight": ["before_ffn.gain"],
    "post_ffn_norm.weight": ["after_ffn.gain"],
    "norm.weight": ["norm.gain"],
    "head.weight": ["head.kernel"],
    "head.bias": ["head.bias"],
}


class ParticleViTWeights(Family):
    """The part of the family that reads checkpoints, which needs no jets."""

    name, package = NETWORK, "particlevit_jax"
    model, architecture = ParticleViT, Architecture

    def check_description(self, description: Mapping[str, Any]) -> None:
        if len(description["class_names"]) != description["model"]["classes"]:
            raise ValueError("class_names does not match the number of classes")
        if len({len(description["model"].get(key, ())) for key in features.KEYS}) > 1:
            raise ValueError("each feature needs a shift and a scale")
        int(description["inputs"]["max_particles"])

    def from_pytorch(self, path: epath.Path) -> Weights:
        params = rename_original(state_dict(read_pytorch(path), path))
        needed = (
            "embedding.kinematics.kernel",
            "blocks.0.query_norm.gain",
            "norm.gain",
            "head.bias",
        )
        if not all(name in params for name in needed):
            raise WrongNetworkError(
                f"{path} is not a ParticleViT with the split embedding and a class token. "
                "Give a checkpoint of ParticleVIT_Embedding."
            )
        width = len(params["norm.gain"])
        architecture = Architecture(
            width=width,
            depth=sum(name.endswith("query_norm.gain") for name in params),
            heads=width // len(params["blocks.0.query_norm.gain"]),
            classes=len(params["head.bias"]),
            input_shift=(0.0,) * 4,
            input_scale=(1.0,) * 4,
        )
        return Weights(NETWORK, describe(architecture, (), MAX_PARTICLES), params)


def describe(
    architecture: Architecture, class_names: Sequence[str], max_particles: int
) -> dict[str, Any]:
    """What a checkpoint must say for someone else to use it."""
    fields = dataclasses.asdict(architecture)
    left_out = (*_NOT_STORED, *(() if architecture.features else features.KEYS))
    unnamed = map(str, range(len(class_names), architecture.classes))
    return {
        "model": {key: value for key, value in fields.items() if key not in left_out},
        "class_names": [*class_names[: architecture.classes], *unnamed],
        "inputs": {
            "columns": (*COLUMNS, *architecture.features),
            "types": TYPES,
            "units": "GeV and mm",
            "delta_eta": "particle minus jet, never flipped",
            "padding": "log_pt is exactly 0",
            "max_particles": max_particles,
        },
    }


def rename_original(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The original's weights, or their gradients, under our names and in our layout."""
    params = {}
    for key, tensor in tensors.items():
        block, local_key = re.findall(r"(?s)^(blocks\.\d+\.|)(.*)", key)[0]
        names = _ORIGINAL_NAMES.get(local_key, [local_key])
        array = tensor.reshape(-1) if key == "cls_token" else np.atleast_1d(tensor)
        for name, part in zip(names, np.array_split(array, len(names)), strict=True):
            params[block + name] = (part.T if name.endswith("kernel") else part).astype(np.float32)
    return params
