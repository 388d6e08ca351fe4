"""The figures of a study's report, drawn from its records alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from foretrain.io.pages import BLUE, GREEN, GREY, ORANGE, literal, new_figure
from foretrain.training import Downstream
from scaling_study import forecasts
from scaling_study.design.tuning import Rule

Targets = Sequence[Mapping[str, Any]]

_SHADES = colors.ListedColormap(colormaps["viridis"](np.linspace(0.85, 0.05, 256)))


def law_loss(law: Mapping[str, float], params: Any, tokens: Any) -> Any:
    return law["E"] + law["A"] / params ** law["alpha"] + law["B"] / tokens ** law["beta"]


def outcome_figure(targets: Targets, best_ladder_loss: float, level: float) -> Figure:
    """Each target's sealed interval, and where it landed."""
    with new_figure(height=1.5 + 0.55 * len(targets)) as figure:
        axes = figure.subplots()
        rows = np.arange(len(targets))
        low, predicted, high, observed = _columns(targets, "low", "predicted", "high", "observed")
        interval = f"{level:.0%} interval"
        axes.hlines(rows, low, high, BLUE, alpha=0.25, linewidth=14, label=interval)
        axes.plot(predicted, rows, "|", color=BLUE, markersize=16, mew=2.5, label="Predicted")
        mark_observed(axes, observed, rows)
        axes.axvline(best_ladder_loss, color=GREY, linestyle=":", label="Best small model")
        names = [f"{t['params']:,} parameters\n{t['flops_ratio']:.0f}× compute" for t in targets]  # noqa: RUF001
        axes.set_yticks(rows, names)
        axes.set(ylim=(len(targets) - 0.4, -0.6), xlabel="Loss (lower is better)")
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside upper center", ncols=4)
    return figure


def compute_figure(
    runs: pd.DataFrame, prediction: Mapping[str, Any], targets: Targets, max_data: float, unit: str
) -> Figure:
    """Loss against compute: the ladder, the law's frontier beyond it, and the targets."""
    with new_figure() as figure:
        axes = figure.subplots()
        _draw_frontier(axes, prediction, max_data, unit)
        dots = axes.scatter(
            runs.flops, runs.loss, 20, runs.params, cmap=_SHADES, norm="log", zorder=3
        )
        bar = figure.colorbar(dots, label="Parameters of the small models")
        _label_sizes(bar.ax.yaxis, runs.params)
        flops, low, predicted, high = _columns(targets, "flops", "low", "predicted", "high")
        mark_predicted(axes, flops, low, predicted, high)
        mark_observed(axes, flops, *_columns(targets, "observed"))
        edge = runs.flops.max() * 1.25
        axes.axvline(edge, color=GREY, linestyle=":")
        for side, text in ((-1, "fitted"), (1, "extrapolated")):
            place: dict[str, Any] = {"xytext": (6 * side, 0), "ha": "left" if side > 0 else "right"}
            axes.annotate(
                text, (edge, 0.02), xycoords=("data", "axes fraction"),
                textcoords="offset points", color=GREY, **place,
            )  # fmt: skip
        axes.set(xscale="log", xlabel="Training compute (FLOPs)", ylabel="Loss")
        axes.legend(loc="upper right", fontsize=9, frameon=True, framealpha=1, edgecolor="none")
    return figure


def isoflop_figure(runs: pd.DataFrame, law: Mapping[str, float]) -> Figure:
    """Loss against size at each fixed budget, with the law through it."""
    with new_figure() as figure:
        axes = figure.subplots()
        # A datum's cost is not quite proportional to the size, so it is read off the runs.
        per_datum = np.log((runs.flops / runs.tokens).groupby(runs.params).mean())
        budgets = runs.groupby("budget")
        for (budget, group), shade in zip(budgets, _shades(len(budgets)), strict=True):
            params = np.geomspace(group.params.min(), group.params.max(), 40)
            cost = np.exp(np.interp(np.log(params), np.log(per_datum.index), per_datum))
            axes.plot(params, law_loss(law, params, budget / cost), color=shade)
            axes.plot(group.params, group.loss, "o", color=shade, ms=4.5, label=f"{budget:.2g}")
        axes.set(xscale="log", xlabel="Parameters", ylabel="Loss")
        _label_sizes(axes.xaxis, runs.params)
        figure.legend(title="FLOPs", loc="outside right upper")
    return figure


def tuning_figure(tuning: Mapping[str, Any], unit: str, key: str = "width") -> Figure:
    """Loss against learning rate in each tuned cell, and the rate that the fitted rule gives it."""
    rule = Rule.read(tuning["rule"], unit)
    cells = pd.DataFrame(tuning["trials"]).groupby(["width", unit])
    with new_figure(height=3.8) as figure:
        axes = figure.subplots()
        for ((width, data), rows), shade in zip(cells, _shades(len(cells)), strict=True):
            loss, rate = rows.loss.to_numpy(float), rule(width, data)
            axes.plot(
                rows.rate,
                loss,
                "o-",
                color=shade,
                ms=4,
                label=f"{key.capitalize()} {width:,}, {data:,} {unit}",
            )
            axes.plot(rate, np.interp(np.log(rate), np.log(rows.rate), loss), "D", color=ORANGE)
        axes.plot([], [], "D", color=ORANGE, label="The rule's rate")
        axes.set(xscale="log", xlabel="Peak learning rate", ylabel="Loss")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        figure.legend(loc="outside right upper", fontsize=9)
    return figure


def downstream_figure(
    runs: pd.DataFrame, links: Mapping[str, Any], targets: Targets, downstream: Downstream
) -> Figure:
    """Each downstream figure against the pre-training loss, which falls to the right."""
    tasks = [task for task in downstream.tasks if any(name.startswith(task) for name in links)]
    with new_figure(max(3.8 * len(tasks), 5), 1 + 2 * len(downstream.figures)) as figure:
        panels = figure.subplots(len(downstream.figures), len(tasks), sharex=True, squeeze=False)
        for (row, column), axes in np.ndenumerate(panels):
            metric, label = list(downstream.figures.items())[row]
            title = downstream.tasks[tasks[column]].capitalize() * (row == 0)
            axes.set(ylabel=literal(label), title=literal(title))
            if (name := f"{tasks[column]}_{metric}") not in links:
                continue
            axes.plot(links[name]["loss"], links[name]["value"], color=BLUE, label="Fitted")
            axes.plot(runs.loss, runs[name], "o", color=GREY, ms=4, label="Small models")
            judged = [target[downstream.key][name] for target in targets]
            loss, observed_loss = _columns(targets, "predicted", "observed")
            low, predicted, high, observed = _columns(
                judged, "low", "predicted", "high", "observed"
            )
            mark_predicted(axes, loss, low, predicted, high)
            mark_observed(axes, observed_loss, observed)
        panels[0, 0].invert_xaxis()
        figure.supxlabel("Pre-training loss", fontsize=10)
        figure.legend(
            *panels[0, 0].get_legend_handles_labels(),
            loc="outside upper center",
            ncols=2 * len(tasks),
        )
    return figure


def forecast_figure(targets: Targets) -> Figure:
    """Each forecast less its outcome, for the farthest watched target's hardest classes."""
    target = max((t for t in targets if t["forecasts"]), key=lambda t: t["flops_ratio"])
    rows = sorted(target["forecasts"], key=lambda row: (row["class"] != "all", row["observed"]))[
        :12
    ]
    with new_figure(height=3.8) as figure:
        axes = figure.subplots()
        places, (last, observed) = np.arange(len(rows)), 100 * _columns(rows, "last", "observed")
        axes.axhline(0, color=ORANGE, label="What happened")
        axes.plot(places - 0.2, last - observed, "x", color=GREY, mew=2, label="Last value")
        for shift, colour, (method, label) in zip(
            (0, 0.2), (BLUE, GREEN), forecasts.METHODS.items(), strict=True
        ):
            if method in rows[0]:
                bands = [row[method] for row in rows]
                low, median, high = 100 * _columns(bands, "low", "median", "high") - observed
                spread = [median - low, high - median]
                axes.errorbar(places + shift, median, spread, fmt="o", color=colour, label=label)
        names = [f"{literal(row['class'])}\n{row['observed']:.1%}" for row in rows]
        axes.set_xticks(places, names)
        axes.set(xlabel="Class, and its final accuracy", ylabel="Forecast less outcome (points)")
        axes.grid(axis="x", visible=False)
        figure.legend(loc="outside upper center", ncols=4)
    return figure


def _draw_frontier(axes: Axes, prediction: Mapping[str, Any], max_data: float, unit: str) -> None:
    """Dashed where the best size would take more data than the study allows a run."""
    flops, loss, low, high = (
        np.array(prediction["frontier"][key]) for key in ("flops", "loss", "low", "high")
    )
    if "tokens" in prediction["frontier"]:
        allowed = np.count_nonzero(np.array(prediction["frontier"]["tokens"]) <= max_data)
    else:  # An older seal, which the law made.
        law, product = prediction["fit"]["law"], flops / prediction["fit"]["flops_factor"]
        at_cap, beyond = (law_loss(law, product / d, d) for d in (max_data, 1.01 * max_data))
        allowed = np.count_nonzero(at_cap <= beyond)
    axes.plot(flops[:allowed], loss[:allowed], color=BLUE, label="Expected, at the best size")
    if allowed < len(flops):
        rest = slice(max(allowed - 1, 0), None)
        label = f"Given over {max_data:,.0f} {unit}"
        axes.plot(flops[rest], loss[rest], "--", color=BLUE, lw=1, label=label)
    label = f"Its {prediction['level']:.0%} interval"
    axes.fill_between(flops, low, high, color=BLUE, alpha=0.1, lw=0, label=label)


def _label_sizes(axis: Axis, params: pd.Series) -> None:
    if params.max() < 100 * params.min():
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_locator(ticker.NullLocator())


def mark_predicted(axes: Axes, x: Any, low: Any, predicted: Any, high: Any) -> None:
    spread = np.abs([predicted - low, high - predicted])
    axes.errorbar(
        x, predicted, spread, fmt="s", ms=9, mfc="white", color=BLUE, capsize=3, label="Predicted"
    )


def mark_observed(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    if np.isfinite(x + y).any():
        axes.plot(x, y, "*", color=ORANGE, markersize=10, zorder=5, label="Observed")


def _columns(targets: Targets, *keys: str) -> np.ndarray:
    return np.array([[target.get(key) for target in targets] for key in keys], float)


def _shades(count: int) -> np.ndarray:
    return _SHADES(np.linspace(0, 1, count))
