"""The pages of loss forecasts, and of a watch."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foretrain.io import outputs, pages, paths
from foretrain.io.numbers import step_text
from neuneu_jax.curves.reading import Losses
from neuneu_jax.fans import draw_fan

if TYPE_CHECKING:
    from neuneu_jax.curves.forecasts import LossForecast
    from neuneu_jax.curves.watching import Watch

MOST_CHARTS = 24
_MOST_POINTS, _MOST_EARLIER = 1500, 3


def write_loss_page(path: paths.PathLike, forecast: "LossForecast") -> None:
    table = forecast.table
    ends = table.loc[table.groupby("run", sort=False)["step"].idxmax()]
    columns = {"step": "end", "q10": "low", "q50": "forecast", "q90": "high"}
    rows = ends.rename(columns=columns).to_dict("records")
    for row in rows:
        step, log_loss = forecast.losses.series[row["run"]]
        row |= {"step": step[-1], "latest": forecast.losses.as_logged(log_loss[-1])}
    _write(path, forecast, rows, forecast, watch=None, refresh=None)


def write_watch_page(path: paths.PathLike, watch: "Watch", refresh: float | None) -> None:
    _write(
        path, watch, watch.table.to_dict("records"), watch.forecast, watch=watch, refresh=refresh
    )


def _write(
    path: paths.PathLike, result: Any, rows: list[Any], forecast: "LossForecast | None", **more: Any
) -> None:
    outputs.check_output(path, outputs.PAGES, result.log.files)
    drawn = [row for row in rows if row["run"] in result.losses.series][:MOST_CHARTS]
    pages.write_page(
        path,
        "neuneu_jax",
        "loss.html",
        result=result,
        rows=rows,
        figures=[(row["run"], _figure(result.losses, forecast, row)) for row in drawn],
        leans_on=forecast and forecast.leans_on,
        step_text=step_text,
        **more,
    )


def _figure(losses: Losses, forecast: "LossForecast | None", row: dict[str, Any]) -> Figure:
    run, (step, log_loss) = row["run"], losses.series[row["run"]]
    shown = slice(None, None, -(1 + len(step) // _MOST_POINTS))
    logged, end = losses.as_logged(log_loss), np.fmax(row["end"], step[-1])
    with pages.new_figure(8.6, 4.2) as figure:
        axes, below = figure.subplots(2, sharex=True, height_ratios=[4, 1])
        extent = list(logged[step >= 0.3 * step[-1]])
        if forecast and run in forecast.curves.running:
            later = np.linspace(step[-1], end, 81)[1:]
            fan, schedule = forecast.fan(run, later), forecast.curves.running[run].schedule
            draw_fan(axes, step[shown], logged[shown], later, fan)
            _draw_earlier(axes, forecast, run, schedule.end)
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


def _draw_earlier(axes: Axes, forecast: "LossForecast", run: str, end: float) -> None:
    """The weightiest finished runs, stretched to this one's length and moved to its level."""
    own, leans_on = forecast.curves.running[run], forecast.leans_on
    names = leans_on.loc[leans_on["run"] == run, "earlier_run"].head(_MOST_EARLIER)
    finished = {curve.run: curve for curve in forecast.curves.finished}
    for name, colour in zip(names, (pages.GREEN, "#b3569a", "#d99a00"), strict=False):
        every = 1 + len(finished[name].step) // _MOST_POINTS
        step, log_loss = (
            finished[name].step[::-every][::-1],
            finished[name].log_loss[::-every][::-1],
        )
        step = step * end / step[-1]
        moved = log_loss + own.bins.log_loss[0] - np.interp(own.bins.step[0], step, log_loss)
        label = pages.literal(f" {name[-40:]}")
        axes.plot(step, forecast.losses.as_logged(moved), color=colour, linewidth=0.7, label=label)
