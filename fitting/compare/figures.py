"""A comparison's figures. Each call returns a new Matplotlib figure, to save or to change."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitting.reports.drawing import (
    COMPUTE,
    SHADES,
    SIZE,
    STAR,
    draw_band,
    draw_dots,
    label_plainly,
    shortened,
    spread,
)
from fitting.reports.wording import count
from foretrain.io import InputError
from foretrain.io.pages import BLUE, GREY, ORANGE, literal, new_figure

if TYPE_CHECKING:
    from fitting.compare.comparison import Comparison, Standing

MOST_PANELS = 12


@dataclasses.dataclass(frozen=True)
class ComparisonFigures:
    """`comparison.plot`."""

    comparison: "Comparison"

    @property
    def _title(self) -> str:
        table, baseline = self.comparison.table, shortened(self.comparison.baseline)
        name = table.metric or "Loss"
        return literal(f"{name} minus that of {baseline} ({table.scale.better} is better)")

    def differences(self, recipes: Sequence[str] | None = None) -> Figure:
        """Each recipe's difference from the baseline against compute. By default the best 12."""
        comparison = self.comparison
        shown = comparison.recipes if recipes is None else [comparison[name] for name in recipes]
        shown = [each for each in shown if each.recipe != comparison.baseline][:MOST_PANELS]
        if not shown:
            raise InputError("The baseline has no difference from itself. Name another recipe.")
        seen = np.hstack([comparison.observed(each.recipe) for each in shown])
        flops = spread(seen[1], comparison.flops, margin=2.5, points=60)
        norm = colors.LogNorm(seen[0].min() / 1.05, seen[0].max() * 1.05)
        columns = 1 if len(shown) == 1 else 2 if len(shown) in (2, 4) else 3
        rows = -(-len(shown) // columns)
        with new_figure(height=4.4 if columns == 1 else 1.6 + 2.1 * rows) as figure:
            grid = figure.subplots(rows, columns, sharex=True, squeeze=False).ravel()
            for axes, standing in zip(grid, shown, strict=False):
                params, budgets, differences = comparison.observed(standing.recipe)
                shading = {"c": params, "cmap": SHADES, "norm": norm}
                dots = draw_dots(axes, budgets, differences, **shading, label="Pairs of runs")
                self._draw_difference(axes, standing, flops)
            for index in range(len(shown), len(grid)):
                grid[index].set_visible(False)
                grid[index - columns].tick_params(labelbottom=True)
            bar = figure.colorbar(dots, ax=list(grid), label=SIZE, shrink=rows**-0.6)
            label_plainly(bar.ax.yaxis, np.array([norm.vmin, norm.vmax]), count)
            figure.supxlabel(COMPUTE, fontsize=10)
            figure.supylabel(self._title, fontsize=10)
            marks = {
                label: handle
                for axes in grid
                for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
            }
            figure.legend(marks.values(), marks, loc="outside upper center", ncols=5)
        return figure

    def _draw_difference(self, axes: Axes, standing: "Standing", flops: np.ndarray) -> None:
        comparison = self.comparison
        middle, low, high = comparison.differences(standing.recipe, flops)
        axes.axhline(0, color=GREY, linewidth=1)
        axes.plot(flops, middle, color=ORANGE, label="Expected")
        draw_band(axes, flops, low, high, comparison.level, ORANGE)
        ends = standing.difference_low, standing.difference_high
        axes.vlines(comparison.flops, *ends, color="black", zorder=5)
        axes.scatter(comparison.flops, standing.difference, **STAR, linewidths=0, label="Target")
        if flops[0] < (crossing := standing.crossing_flops or 0) < flops[-1]:
            axes.axvline(crossing, color=GREY, linestyle=":", label="Crossing")
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.set_title(literal(shortened(standing.recipe)), fontsize=10)

    def standings(self) -> Figure:
        """Every recipe's difference at the target, with its interval, the best at the top."""
        comparison, recipes = self.comparison, self.comparison.recipes
        rows = np.arange(len(recipes))
        middle, low, high = np.transpose(
            [(each.difference, each.difference_low, each.difference_high) for each in recipes]
        )
        with new_figure(height=1.2 + 0.32 * len(recipes)) as figure:
            axes = figure.subplots()
            axes.axvline(0, color=GREY, linewidth=1)
            label = f"{comparison.level:.0%} interval"
            axes.hlines(rows, low, high, BLUE, alpha=0.25, linewidth=10, label=label)
            axes.plot(middle, rows, "o", color=BLUE, markersize=5, label="Expected")
            axes.set_yticks(rows, [literal(shortened(each.recipe)) for each in recipes])
            axes.set(ylim=(len(recipes) - 0.4, -0.6), xlabel=self._title)
            axes.grid(axis="y", visible=False)
            figure.legend(loc="outside upper center", ncols=2)
        return figure
