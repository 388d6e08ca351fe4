"""Fits a model to the further per-particle features of the jets that it is to train on."""

import copy
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from foretrain.io import terminal
from foretrain.io.errors import listing
from foretrain.training import Family
from particlevit_jax.jets.table import COLUMNS, Jets

KEYS = ("features", "feature_shift", "feature_scale")  # Of the architecture.
_KERNEL = "embedding.features"


def with_features(
    family: Family, config: ConfigDict, survey: Jets
) -> tuple[ConfigDict, dict[str, Any]]:
    """The config with the features of `survey` in its model, and the weights to start from.

    A feature that is new to those weights enters through zeros, and so changes nothing at first.
    """
    weights = family.read(config.init_from) if config.init_from else None
    params, stored = (dict(weights.params), weights.config["model"]) if weights else ({}, {})
    old = zip(*(stored.get(key, ()) for key in KEYS), params.pop(_KERNEL, ()), strict=True)
    known = {name: rest for name, *rest in old}
    if (lost := [n for n in known if n not in survey.features]) and not jax.process_index():
        terminal.warn(f"{config.init_from} also reads {listing(lost)}, which these jets lack.")
    if not survey.features and not config.model.get("features"):
        return config, params

    # Zeros have as far to go as a new head has, and a smaller scale gives them the head's rate.
    gain = config.optimiser.head_multiplier or 1.0
    for name, values in zip(survey.features, survey.particles.T[len(COLUMNS) :], strict=True):
        shift, deviation = values.mean(dtype=np.float64), values.std(dtype=np.float64)
        scale = (deviation or abs(shift) or 1.0) / gain
        known.setdefault(name, [float(shift), float(scale), np.zeros(config.model.width)])
    shifts, scales, rows = (tuple(known[n][k] for n in survey.features) for k in range(3))
    config = copy.deepcopy(config)
    with config.unlocked():
        config.model.update(features=survey.features, feature_shift=shifts, feature_scale=scales)
    return config, params | ({_KERNEL: np.array(rows, np.float32)} if params and rows else {})
