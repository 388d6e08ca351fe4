"""A tuning's figures. Each call returns a new Matplotlib figure, to save or to change."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitting.reports.drawing import SHADES, SIZE, STAR, draw_dots, label_plainly, spread
from fitting.reports.wording import count
from fitting.stats.arrays import Floats
from fitting.tune.model import MOST_RISK, TOLERANCE
from foretrain.io.pages import BLUE, GREY, ORANGE, new_figure

if TYPE_CHECKING:
    from fitting.tune.tuning import Tuning

_RATE, _BATCH, _GIVEN_UP = "Peak learning rate", "Batch size", "Loss above the best (%)"
_LEVELS = (0, 0.1, 0.25, 0.5, 1, 2, 4)  # In percent.
_SHADING: dict[str, Any] = {
    "cmap": "Blues_r",
    "norm": colors.BoundaryNorm(_LEVELS, 256, extend="max"),
}
_DIVERGED: dict[str, Any] = {"marker": "x", "color": ORANGE, "linewidths": 1.2, "label": "Diverged"}
_MOST_CELLS = 9


def _log_axes(axes: Axes, rates: Floats, batches: Floats | None) -> None:
    axes.set(xscale="log", xlim=rates[[0, -1]])
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    if batches is not None:
        axes.set(yscale="log", ylim=batches[[0, -1]])
        axes.grid(False)
        label_plainly(axes.yaxis, batches, count)


@dataclasses.dataclass(frozen=True)
class TuningFigures:
    """`tuning.plot`."""

    tuning: "Tuning"

    def landscape(self) -> Figure:
        """The loss that the target is expected to give up at each setting, and its divergences."""
        tuning, tuner = self.tuning, self.tuning.tuner
        rates, batch = spread(tuning.lr, tuning.lr_interval, margin=4), tuning.batch or 1
        batches = spread(batch, tuning.batch_interval, margin=4) if tuning.batch_interval else None
        at = (tuning.params, tuning.tokens, rates, batch if batches is None else batches[:, None])
        given_up, risk = 100 * tuner.given_up(*at), tuner.risk(tuner.points(*at))
        risky: dict[str, Any] = {"fill": False, "color": ORANGE, "hatch": "//", "linewidth": 0}
        with new_figure() as figure:
            axes = figure.subplots()
            if batches is None:
                axes.plot(rates, given_up, color=BLUE, label="Expected")
                axes.axhline(100 * TOLERANCE, color="black", ls="--", lw=1, label="0.25%")
                height = float(np.interp(tuning.lr, rates, given_up))
                axes.set(ylim=(-0.1, 3), ylabel=_GIVEN_UP)
                if (risk > MOST_RISK).any():
                    axes.axvspan(rates[risk > MOST_RISK][0], rates[-1], **risky)
            else:
                filled = axes.contourf(rates, batches, given_up, _LEVELS, extend="max", **_SHADING)
                figure.colorbar(filled, label=_GIVEN_UP, format="%g")
                axes.contour(
                    rates, batches, given_up, [100 * TOLERANCE], colors="k", linestyles="--"
                )
                axes.plot([], [], "k--", label="Loses 0.25%")
                hatched: dict[str, Any] = {"colors": "none", "hatches": ["//"]}
                axes.contourf(rates, batches, risk, [MOST_RISK, 2], **hatched).set_edgecolor(ORANGE)
                axes.vlines(tuning.lr, *tuning.batch_interval or (), color="black", zorder=5)
                axes.set_ylabel(_BATCH)
                height = batch
            if (risk > MOST_RISK).any():
                axes.fill([], [], **risky, label=f"Over {MOST_RISK:.0%} diverge")
            label = f"{tuning.level:.0%} interval of the best"
            axes.hlines(height, *tuning.lr_interval, color="black", zorder=5, label=label)
            axes.scatter(tuning.lr, height, **STAR, edgecolors="white", lw=0.6, label="Use")
            _log_axes(axes, rates, batches)
            label_plainly(axes.xaxis, rates)
            axes.set_xlabel(_RATE)
            figure.legend(loc="outside upper center", ncols=5, columnspacing=1.2)
        return figure

    def trends(self) -> Figure:
        """Each cell's best rate against size and best batch against data, and the target's."""
        tuning, surface = self.tuning, self.tuning.tuner.surface
        size, data, _, batch = surface.cells
        cells = np.exp(surface.cells + surface.origin[:, None])
        batch = surface.shape.best_batch(size, data) if surface.batch_counts else batch
        laws = np.exp(
            np.array([surface.shape.best_rate(size, data, batch), batch]) + surface.origin[2:, None]
        )
        targets = [(tuning.params, tuning.lr, tuning.lr_interval)]
        if tuning.batch and tuning.batch_interval:
            targets.append((tuning.tokens, tuning.batch, tuning.batch_interval))
        ratios = cells[1] / cells[0]
        norm = colors.LogNorm(ratios.min() / 1.05, ratios.max() * 1.05)
        with new_figure(height=3.6) as figure:
            panels = figure.subplots(1, len(targets), squeeze=False)[0]
            for i, (axes, (scale, value, ends)) in enumerate(zip(panels, targets, strict=True)):
                axes.set(xscale="log", yscale="log", xlabel=(SIZE, "Data D")[i])
                axes.set_ylabel((_RATE, _BATCH)[i])
                axes.plot(cells[i], laws[i], "_", color=GREY, ms=10, label="By the power law")
                shading = {"c": ratios, "cmap": SHADES, "norm": norm, "s": 26}
                dots = draw_dots(axes, cells[i], cells[2 + i], **shading, label="A cell's best")
                axes.vlines(scale, *ends, color="black")
                axes.scatter(scale, value, **STAR, linewidths=0, label="Use")
                label_plainly(axes.xaxis, np.array(axes.get_xlim()), count)
                axes.tick_params(axis="x", labelsize=8.5)
                label_plainly(axes.yaxis, np.array(axes.get_ylim()), count)
            bar = figure.colorbar(dots, label="D / N")
            label_plainly(bar.ax.yaxis, np.array([norm.vmin, norm.vmax]), count)
            marks = panels[0].get_legend_handles_labels()
            figure.legend(*marks, loc="outside upper center", ncols=3)
        return figure

    def cells(self) -> Figure:
        """The runs of the nine largest cells, under the surface that all cells share."""
        tuner, trials = self.tuning.tuner, self.tuning.tuner.trials
        is_swept = (trials.counts("lr") > 1) | (trials.counts("batch") > 1)
        bests = trials.best[is_swept & np.isfinite(trials.loss[trials.best])]
        bests = bests[np.argsort(trials.logs[:2, bests].sum(axis=0))][-_MOST_CELLS:]
        shown = np.isin(trials.cells, trials.cells[bests])
        rates = spread(trials.lr[shown], margin=1.3, points=60)
        batches = (
            spread(trials.batch[shown], margin=1.3, points=60)
            if tuner.surface.batch_counts
            else None
        )
        columns = 2 if len(bests) == 4 else min(len(bests), 3)
        rows = -(-len(bests) // columns)
        with new_figure(height=1.4 + 2 * rows) as figure:
            grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
            for axes, best in zip(grid, bests, strict=False):
                dots = self._draw_cell(axes, best, rates, batches)
            for index in range(len(bests), len(grid)):
                grid[index].set_visible(False)
                grid[index - columns].tick_params(labelbottom=True)
            if batches is not None:
                figure.colorbar(dots, ax=list(grid), label=_GIVEN_UP, format="%g", aspect=20 * rows)
            figure.supxlabel(_RATE, fontsize=10)
            figure.supylabel(_GIVEN_UP if batches is None else _BATCH, fontsize=10)
            figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
        return figure

    def _draw_cell(self, axes: Axes, best: int, rates: Floats, batches: Floats | None) -> Any:
        tuner, trials = self.tuning.tuner, self.tuning.tuner.trials
        own, size = trials.cells == trials.cells[best], (trials.params[best], trials.tokens[best])
        sound, diverged = own & ~trials.diverged & np.isfinite(trials.loss), own & trials.diverged
        excess = 100 * np.expm1(trials.excess[sound])
        if batches is None:
            surface = 100 * tuner.given_up(*size, rates, trials.batch[best])
            top = _LEVELS[-1]
            axes.plot(rates, surface, color=GREY, label="The shared surface")
            dots = draw_dots(axes, trials.lr[sound], excess.clip(max=top), color=BLUE, label="Runs")
            draw_dots(axes, trials.lr[diverged], np.full(diverged.sum(), top), **_DIVERGED)
            axes.set_ylim(-0.05 * top, 1.05 * top)
        else:
            surface = tuner.given_up(*size, rates, batches[:, None])
            axes.contour(
                rates, batches, surface, [TOLERANCE], colors="k", linestyles="--", linewidths=1
            )
            axes.plot([], [], "k--", linewidth=1, label="0.25%, by the shared surface")
            style = {
                "s": 34,
                "edgecolors": "#c9ced6",
                "linewidths": 0.4,
                "label": "Runs",
                **_SHADING,
            }
            dots = draw_dots(axes, trials.lr[sound], trials.batch[sound], c=excess, **style)
            draw_dots(axes, trials.lr[diverged], trials.batch[diverged], **_DIVERGED)
        _log_axes(axes, rates, batches)
        axes.set_title(f"N = {count(size[0])}, D = {count(size[1])}", fontsize=10)
        return dots
