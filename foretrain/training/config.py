"""The settings that every run has, whatever it trains."""

import copy
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from foretrain.io.errors import InputError, suggest

# These say how a run is carried out and not what it computes, so they may change on resuming.
_FREE_KEYS: tuple[str, ...] = ("mesh.", "logging.", "checkpoint.", "model.remat", "model.attention")
_FREE_KEYS += ("data.prepare",)
_MESH_COUNTS = ("slices", "fsdp", "tensor", "accumulation", "steps_per_dispatch")


def default_config() -> ConfigDict:
    """A family's own `default_config` adds `model` and `data` to this."""
    return ConfigDict(
        {
            # A `Family`'s class, or its path as "module:Class" or "file.py:Class".
            "family": FieldReference("", object),
            "network": "",  # The family's name.
            "seed": 0,
            "steps": 1000,
            "batch_size": 64,  # Examples per step, over all hosts.
            "init_from": "",  # A checkpoint to take the first weights from.
            "optimiser": {
                "name": "adamw",  # Or "muon": Muon on the blocks' matrices, AdamW on the rest.
                "learning_rate": 1e-3,  # The peak.
                "head_multiplier": 1.0,  # Of the learning rate, for the layer `head`.
                "weight_decay": 0.0,  # Times the learning rate, each step.
                "decay_all": False,  # Also decay biases and gains.
                "beta1": 0.9,  # Muon's momentum too.
                "beta2": 0.98,
                "clip": 1.0,  # The largest global norm of the gradient.
                "schedule": "linear",  # The shape of the cooldown: "linear" or "cosine".
                "warmup": 0.05,  # Fraction of the run.
                "cooldown": 1.0,  # Fraction of what follows the warm-up; 0 is a constant rate.
                "start_rate": 0.0,  # Fractions of the peak rate.
                "end_rate": 0.0,  # Likewise.
            },
            "evaluation": {
                "every": 0,  # Steps. The last step is always evaluated.
                "keep_best": False,  # The run's model is then the one of lowest validation loss.
            },
            "mesh": {
                "slices": 1,  # Of a TPU. Devices that these three leave are data-parallel.
                "fsdp": 1,  # Devices that share out the weights and the optimiser's state.
                "tensor": 1,  # Devices of one host that split each layer.
                "accumulation": 1,  # Parts that a step's batch is computed in, to save memory.
                "steps_per_dispatch": 1,  # Steps in one call, for small models.
                "readers": -1,  # Processes that make batches. -1 is up to 8 beside accelerators.
                "device_memory": 0.0,  # Bytes that a study's runs must fit; 0 asks the device.
            },
            "checkpoint": {
                "every_steps": 0,
                "every_seconds": 600.0,
                "at_end": True,
                "keep": 2,  # Of the latest checkpoints.
                "keep_every": 0,  # Checkpoints at multiples of this step are never deleted.
                "keep_steps": (),  # Nor are those at these steps.
            },
            "logging": {
                "progress": True,
                "tensorboard_every": 10,  # Steps; 0 writes no events.
                "peak_flops": 0.0,  # Per device, for utilisation; 0 looks it up or measures it.
                "profile": False,
            },
        }
    )


def check_config(config: ConfigDict) -> None:
    require_range(config, 1, 2**31 - 1, "steps", "batch_size", "checkpoint.keep")
    require_range(config, 1, 2**16, *(f"mesh.{key}" for key in _MESH_COUNTS))
    require_range(config, -1, 1024, "mesh.readers")
    require_range(config, 0, 1e15, "mesh.device_memory")
    require_range(config, 0, 2**31 - 1, "seed", "evaluation.every", "logging.tensorboard_every")
    for section, high, keys in (
        ("checkpoint", math.inf, "every_steps every_seconds keep_every"),
        ("optimiser", 1e30, "learning_rate head_multiplier weight_decay"),
        ("optimiser", 1, "warmup cooldown start_rate end_rate"),
        ("optimiser", 0.99999, "beta1 beta2"),
    ):
        require_range(config, 0, high, *(f"{section}.{key}" for key in keys.split()))
    require_range(config, 1e-9, 1e30, "optimiser.clip")
    if not all(isinstance(step, int) and step > 0 for step in config.checkpoint.keep_steps):
        raise InputError("config.checkpoint.keep_steps must be positive whole numbers. Correct it.")
    require_choice(config, "optimiser.name", ("adamw", "muon"))
    require_choice(config, "optimiser.schedule", ("linear", "cosine"))


def require_range(config: ConfigDict, low: float, high: float, *keys: str) -> None:
    for key in keys:
        if not low <= config[key] <= high:
            wanted = f"at least {low}" if config[key] < low else f"from {low} to {high}"
            raise InputError(f"config.{key} is {config[key]}. Give a value {wanted}.")


def require_choice(config: ConfigDict, key: str, choices: Collection[str]) -> None:
    if config[key] not in choices:
        raise InputError(f"config.{key} is {config[key]!r}. {suggest(config[key], choices)}")


def adopt_architecture(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with a checkpoint's architecture, but its own way of computing it."""
    adopted = copy.deepcopy(config)
    for key in (stored.keys() & set(config.model)) - {"dtype", "remat", "attention"}:
        adopted.model[key] = tuple(stored[key]) if isinstance(stored[key], list) else stored[key]
    return adopted


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def recorded(config: ConfigDict) -> dict[str, Any]:
    """What a stored file may say of it. The family is code, which no stored file may lead to."""
    return {key: value for key, value in config.to_dict().items() if key != "family"}


def refuse_changes(stored: Mapping[str, Any], config: ConfigDict, folder: object) -> None:
    """Names the keys by which `config` would compute something else than `stored` did."""
    old, new = flatten(stored), flatten(json.loads(json.dumps(recorded(config))))
    # A key on one side only was added by a later release, and does not make it another run.
    changed = [
        f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in sorted(old.keys() & new.keys())
        if old[key] != new[key] and not key.startswith(_FREE_KEYS)
    ]
    if changed:
        raise InputError(
            f"{folder} was started with another config: {'; '.join(changed)}. "
            "Restore those values to resume, or choose a new --workdir."
        )
