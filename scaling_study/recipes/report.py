"""`report.html` of a study of recipes. Each variant also has the usual report, in its folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from etils import epath
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from foretrain.io import paths
from foretrain.io.pages import BLUE, GREY, new_figure, write_page
from scaling_study import figures, seal
from scaling_study.figures import Targets, mark_observed, mark_predicted
from scaling_study.recipes import differences
from scaling_study.recipes.differences import RECIPE
from scaling_study.report import save_figures
from scaling_study.seal import VARIANTS

_COMPUTE = "Training compute (FLOPs)"


def write_report(workdir: epath.Path, config: ConfigDict, unit: str) -> None:
    prediction, table = differences.read_intact(workdir), seal.read_ladder(workdir)
    result = paths.read_json(workdir / seal.RESULT) if (workdir / seal.RESULT).exists() else {}
    targets = (result or prediction)["targets"]
    farthest = max(targets, key=lambda target: target["flops_ratio"])
    drawn = {
        "difference": difference_figure(prediction, targets, farthest),
        "compute": compute_figure(table.dropna(subset="loss"), targets),
    }
    for name in prediction[VARIANTS]:
        if tuned := seal.read_prediction(workdir / VARIANTS / name)["tuning"]:
            drawn[f"tuning_{name}"] = figures.tuning_figure(
                tuned, unit, "params" if "command" in config else "width"
            )
    save_figures(workdir, drawn)
    write_page(
        workdir / seal.REPORT,
        "scaling_study",
        "recipes.html",
        prediction=prediction,
        targets=targets,
        farthest=farthest,
        finished=bool(result),
        runs=len(table),
        changes={v["name"]: {k: v[k] for k in v if k != "name"} for v in config.study.variants},
        unit=unit,
        figures=drawn,
    )


def _column(targets: Targets, name: str, key: str) -> np.ndarray:
    own = (each for target in targets for each in target["recipes"] if each["recipe"] == name)
    return np.array([each.get(key) for each in own], float)


def difference_figure(
    prediction: Mapping[str, Any], targets: Targets, farthest: Mapping[str, Any]
) -> Figure:
    """Each variant's difference from the baseline against compute: sealed, and then observed."""
    curves, flops = farthest["curves"], np.array([target["flops"] for target in targets])
    with new_figure(height=1.4 + 3 * len(curves) ** 0.7) as figure:
        panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
        for axes, (name, curve) in zip(panels, curves.items(), strict=True):
            axes.axhline(0, color=GREY, linewidth=1)
            axes.plot(*curve["pairs"], "o", color=GREY, ms=4, label="Pairs of small runs")
            axes.plot(curve["flops"], curve["difference"], color=BLUE, label="Expected")
            band = {
                "color": BLUE,
                "alpha": 0.1,
                "lw": 0,
                "label": f"{prediction['level']:.0%} interval",
            }
            axes.fill_between(curve["flops"], curve["low"], curve["high"], **band)
            keys = ("difference_low", "difference", "difference_high")
            mark_predicted(axes, flops, *(_column(targets, name, key) for key in keys))
            mark_observed(axes, flops, _column(targets, name, "observed_difference"))
            axes.set(xscale="log", ylabel=f"Loss of {name} minus {prediction['baseline']}")
        panels[-1].set_xlabel(_COMPUTE)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def compute_figure(runs: pd.DataFrame, targets: Targets) -> Figure:
    """Every variant's loss against compute."""
    flops = np.array([target["flops"] for target in targets])
    with new_figure() as figure:
        axes = figure.subplots()
        for name, own in runs.groupby(RECIPE, sort=False):
            (dots,) = axes.plot(own.flops, own.loss, "o", ms=4, alpha=0.7, label=name)
            low, loss, high, observed = (
                _column(targets, name, key) for key in ("low", "loss", "high", "observed")
            )
            style: dict[str, Any] = {"color": dots.get_color(), "ms": 10}
            axes.errorbar(
                flops, loss, [loss - low, high - loss], fmt="s", mfc="white", capsize=3, **style
            )
            axes.plot(flops, observed, "*", zorder=5, **style)
        axes.plot([], [], "s", color=GREY, mfc="white", ms=8, label="Predicted")
        if "observed" in targets[0]:
            axes.plot([], [], "*", color=GREY, ms=10, label="Observed")
        axes.set(xscale="log", xlabel=_COMPUTE, ylabel="Loss")
        axes.legend(loc="upper right")
    return figure
