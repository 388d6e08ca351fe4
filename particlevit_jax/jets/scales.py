"""A summary of the inputs that a model trained on, and how other jets differ from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foretrain.io.errors import listing
from particlevit_jax.jets import table
from particlevit_jax.jets.faults import find_faults, mask_bad_jets
from particlevit_jax.jets.table import COLUMNS, Jets

_SUMMARISED_JETS = 4096
_OTHER_SCALE = 4.0  # Times. A unit is 10 times off or more, and detectors differ by 2 or 3.
_USUAL_SHARE = 0.05  # Of the particles. An input that fewer have may be absent by chance.
_LENGTHS = ("d0", "d0_error", "dz", "dz_error")


def summary(jets: Jets) -> dict[str, dict[str, float]]:
    """For each input, the `share` of the particles that have it, and its median `size` in those."""
    jets = jets.take(np.arange(0, len(jets), 1 + len(jets) // _SUMMARISED_JETS))
    values = mask_bad_jets(jets, find_faults(jets)).particles.astype(np.float64).T
    inputs = {"pt": np.exp(values[table.LOG_PT].clip(max=50))}
    inputs["type"] = values[table.TYPE] != table.NO_TYPE
    inputs |= zip(_LENGTHS, values[table.D0 : len(COLUMNS)], strict=True)
    inputs |= {name: np.arctanh(inputs[name].clip(-0.9999, 0.9999)) for name in ("d0", "dz")}
    inputs |= zip(
        (f"features.{name}" for name in jets.features), values[len(COLUMNS) :], strict=True
    )
    present = {name: np.abs(column[column != 0], dtype=float) for name, column in inputs.items()}
    return {
        name: {
            "share": len(own) / values.shape[1],
            "size": float(np.median(own)) if len(own) else 0.0,
        }
        for name, own in present.items()
        if values.size
    }


def differences(
    inputs: Mapping[str, Any], jets: Jets, model: object, can_learn: bool = False
) -> list[str]:
    """From a checkpoint's `inputs`. A model that `can_learn` may be given what it has not seen."""
    trained, given = inputs.get("summary", {}), summary(jets)
    pairs = {name: (trained[name], given[name]) for name in given if name in trained}
    absent = [
        n for n, (was, now) in pairs.items() if was["share"] > _USUAL_SHARE and not now["share"]
    ]
    new = [n for n, (was, now) in pairs.items() if now["share"] and not was["share"]]
    rescaled = [
        f"{name} is typically {now['size']:.2g}, against {was['size']:.2g}"
        for name, (was, now) in pairs.items()
        if min(was["share"], now["share"]) > _USUAL_SHARE
        if not 1 / _OTHER_SCALE < now["size"] / was["size"] < _OTHER_SCALE
    ]
    found = []
    if absent:
        found.append(
            f"{model} was trained with the particles' {listing(absent)}, which these jets lack. "
            "Add them to the description, or expect it to do worse."
        )
    if rescaled:
        found.append(
            f"These jets are on another scale than those that {model} was trained on: "
            f"{listing(rescaled, 4, '; ')}. Check `unit` and `length_unit`."
        )
    if new and not can_learn:
        found.append(
            f"{model} was trained without the particles' {listing(new)}, and may be misled by "
            "them. Take them out of the description, or fine-tune it on such jets."
        )
    return found
