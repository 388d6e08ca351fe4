"""The records of a study of recipes: all its runs, the sealed differences, and the result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath
from ml_collections import ConfigDict

import fitting
from fitting.compare.comparison import SAME_YARDSTICK
from fitting.tables.scales import CHANCE_LOSS
from foretrain.io import InputError
from foretrain.io.tables import write_csv
from scaling_study import seal
from scaling_study.seal import VARIANTS

RECIPE = "recipe"
_RUN = ("run", "size", "budget", "params", "tokens", "flops", "flops_ratio")
_OF_THE_BASELINE = (*_RUN, "predicted", "low", "high")


def write_prediction(
    workdir: epath.Path, names: Sequence[str], study: ConfigDict, share_validation: bool
) -> None:
    """From the variants' own seals, whose hashes it holds. The first is the baseline."""
    homes = {name: workdir / VARIANTS / name for name in names}
    sealed = {name: seal.read_intact(home) for name, home in homes.items()}
    tables = {name: seal.read_ladder(home) for name, home in homes.items()}
    table = pd.concat(tables, names=[RECIPE]).reset_index(RECIPE)
    write_csv(workdir / seal.TABLE, table)

    recipes = fitting.read_recipes(
        table.filter([RECIPE, "run", "params", "tokens", "flops", "loss", CHANCE_LOSS]), RECIPE
    )
    prior = None if study.prior in ("", "none") else study.prior
    targets, warnings = [], []
    for runs in zip(*(each["targets"] for each in sealed.values()), strict=True):
        at = {name: (run["params"], run["tokens"]) for name, run in zip(names, runs, strict=True)}
        comparison = fitting.compare(
            recipes, baseline=names[0], flops=runs[0]["flops"], sizes=at, prior=prior
        )
        targets.append({key: runs[0][key] for key in _OF_THE_BASELINE} | _stored(comparison))
        warnings += [
            w for w in comparison.warnings if not (share_validation and SAME_YARDSTICK in w)
        ]
    for name, each in sealed.items():
        warnings += [f"{name}: {w}" for w in (each["tuning"] or {}).get("warnings", ())]
    prediction = {
        "level": comparison.level,
        "baseline": names[0],
        VARIANTS: {name: seal.digest(home / seal.PREDICTION) for name, home in homes.items()},
        "targets": targets,
        "warnings": list(dict.fromkeys(warnings)),
    }
    seal.write_prediction(workdir, prediction)


def _stored(comparison: fitting.Comparison) -> dict[str, Any]:
    """With the curves, so that the report needs no second fit."""
    seen = comparison.table.runs.flops
    flops = np.geomspace(seen.min() / 1.5, max(seen.max(), comparison.flops) * 1.5, 48)
    curves = {}
    for name in comparison.table.ladders.keys() - {comparison.baseline}:
        middle, low, high = comparison.differences(name, flops).tolist()
        curves[name] = {"flops": flops.tolist(), "difference": middle, "low": low, "high": high}
        curves[name]["pairs"] = comparison.observed(name)[1:].tolist()
    return {
        "best": comparison.best,
        "decided": comparison.decided,
        "recipes": list(map(dataclasses.asdict, comparison.recipes)),
        "curves": dict(sorted(curves.items())),
    }


def read_intact(workdir: epath.Path) -> dict[str, Any]:
    """The prediction, if it, its table and the variants' seals are as they were."""
    prediction = seal.read_intact(workdir)
    for name, digest in prediction[VARIANTS].items():
        path = workdir / VARIANTS / name / seal.PREDICTION
        if not path.exists() or seal.digest(path) != digest:
            raise InputError(f"{path} is not the prediction that was sealed. Restore it.")
    return prediction


def write_result(workdir: epath.Path, results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Sets each observed difference beside its seal. With a run that diverged, it is None."""
    prediction, targets = read_intact(workdir), []
    baseline = prediction["baseline"]
    for index, sealed in enumerate(prediction["targets"]):
        own = {name: result["targets"][index] for name, result in results.items()}
        losses = {name: target["observed"] for name, target in own.items() if target["observed"]}
        judged = {key: own[baseline][key] for key in ("observed", "error", "inside")}
        judged["observed_best"] = min(losses, key=losses.__getitem__, default=None)
        judged["recipes"] = [_judged(each, losses, baseline) for each in sealed["recipes"]]
        targets.append(sealed | judged)
    result = {"level": prediction["level"], "baseline": baseline, "targets": targets}
    return seal.store_result(workdir, result)


def _judged(sealed: dict[str, Any], losses: Mapping[str, float], baseline: str) -> dict[str, Any]:
    loss, difference, inside = losses.get(sealed["recipe"]), None, None
    if loss and baseline in losses:
        difference = loss - losses[baseline]
        inside = sealed["difference_low"] <= difference <= sealed["difference_high"]
    return sealed | {"observed": loss, "observed_difference": difference, "inside": inside}
