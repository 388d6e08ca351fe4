"""The pages of loss forecasts, and of a watch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foretrain.io import outputs, pages, paths
from foretrain.io.numbers import step_text
from loss_curves.fans import draw_fan
from loss_curves.reading import Curves, Losses

MOST_CHARTS = 24
_MOST_POINTS, _MOST_EARLIER = 1500, 3


class Fans(NamedTuple):
    curves: Curves
    leans_on: pd.DataFrame
    quantiles: Callable[[str, np.ndarray], np.ndarray]  # Of a run, at some steps.


def write_loss_page(
    path: paths.PathLike,
    result: Any,
    table: pd.DataFrame,
    fans: Fans | None,
    refresh: float | None = None,
) -> None:
    """Of a forecast or a watch. `table` has a row for each run, with a watch's columns."""
    outputs.check_output(path, outputs.PAGES, result.log.files)
    rows: list[Any] = table.to_dict("records")
    drawn = [row for row in rows if row["run"] in result.losses.series][:MOST_CHARTS]
    pages.write_page(
        path,
        "loss_curves",
        "loss.html",
        result=result,
        watch=result if "verdict" in table else None,
        rows=rows,
        figures=[(row["run"], _figure(result.losses, fans, row)) for row in drawn],
        leans_on=fans.leans_on if fans else None,
        refresh=refresh,
        step_text=step_text,
    )


def _figure(losses: Losses, fans: Fans | None, row: dict[str, Any]) -> Figure:
    run, (step, log_loss) = row["run"], losses.series[row["run"]]
    shown = slice(None, None, -(1 + len(step) // _MOST_POINTS))
    logged, end = losses.as_logged(log_loss), np.fmax(row["end"], step[-1])
    with pages.new_figure(8.6, 4.2) as figure:
        axes, below = figure.subplots(2, sharex=True, height_ratios=[4, 1])
        extent = list(logged[step >= 0.3 * step[-1]])
        if fans and run in fans.curves.running:
            later = np.linspace(step[-1], end, 81)[1:]
            fan, schedule = fans.quantiles(run, later), fans.curves.running[run].schedule
            draw_fan(axes, step[shown], logged[shown], later, fan)
            _draw_earlier(axes, losses, fans, run, schedule.end)
            extent += [fan.min(), fan.max()]
            steps = np.linspace(0, end, 600)
            below.plot(steps, schedule.at(steps) / schedule.peak, color=pages.GREY)
            below.set(ylabel="Rate / peak", ylim=(0, 1.1), xlabel="Step")
        else:
            axes.plot(step[shown], logged[shown], color="#1c2330", linewidth=0.9)
            below.set_visible(False)
            axes.set_xlabel("Step")
            axes.tick_params(labelbottom=True)
        if np.isfinite(row.get("predicted", np.nan)):
            band = row["predicted_low"], row["predicted_high"]
            axes.axhline(row["predicted"], color=pages.ORANGE, linestyle="--", label="Predicted")
            axes.axhspan(*band, color=pages.ORANGE, alpha=0.12, linewidth=0)
            extent += band
        room = 0.08 * np.ptp(extent) + 1e-3 * min(extent)
        axes.set(ylim=(min(extent) - room, max(extent) + room), ylabel=pages.literal(losses.name))
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, loc="upper right")
    return figure


def _draw_earlier(axes: Axes, losses: Losses, fans: Fans, run: str, end: float) -> None:
    """The weightiest finished runs, stretched to this one's length and moved to its level."""
    own, leans_on = fans.curves.running[run], fans.leans_on
    names = leans_on.loc[leans_on["run"] == run, "earlier_run"].head(_MOST_EARLIER)
    finished = {curve.run: curve for curve in fans.curves.history.finished}
    for name, colour in zip(names, (pages.GREEN, "#b3569a", "#d99a00"), strict=False):
        every = 1 + len(finished[name].step) // _MOST_POINTS
        step, log_loss = (
            finished[name].step[::-every][::-1],
            finished[name].log_loss[::-every][::-1],
        )
        step = step * end / step[-1]
        moved = log_loss + own.bins.log_loss[0] - np.interp(own.bins.step[0], step, log_loss)
        label = pages.literal(f" {name[-40:]}")
        axes.plot(step, losses.as_logged(moved), color=colour, linewidth=0.7, label=label)
