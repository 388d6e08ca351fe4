"""A fit's figures. Each call returns a new Matplotlib figure, to save or to change."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from fitting.laws.diagnostics import outliers
from fitting.laws.isoflops import find_budgets
from fitting.plan.planning import Plan
from fitting.predict.figures import draw_effects
from fitting.predict.prediction import Prediction
from fitting.reports.drawing import (
    COMPUTE,
    MOST_VECTOR_POINTS,
    SHADES,
    SIZE,
    STAR,
    draw_band,
    draw_dots,
    label_plainly,
    shortened,
    spread,
)
from fitting.reports.wording import compute, count
from fitting.stats.arrays import Floats
from foretrain.io import InputError
from foretrain.io.pages import BLUE, GREEN, GREY, ORANGE, literal, new_figure

if TYPE_CHECKING:
    from fitting.fits import Fit

_PLACE, _LOSSES = ("params", "flops"), ("loss", "low", "high")
_CROSS: dict[str, Any] = {"marker": "x", "s": 30, "color": "black", "linewidths": 1.2, "zorder": 4}
_CLOUD: dict[str, Any] = {"s": 5, "color": BLUE, "alpha": 0.3, "linewidths": 0, "rasterized": True}


@dataclasses.dataclass(frozen=True)
class Figures:
    """`fit.plot`. A `target` is a plan or a prediction to mark."""

    fit: "Fit"

    @property
    def _data_title(self) -> str:
        jets = "jet" in self.fit.runs.columns.get("tokens", "").lower()
        return "Jets D" if jets else "Data D"

    @property
    def _loss_title(self) -> str:
        return "Loss" if self.fit.runs.scale.better == "lower" else "Error rate"

    def _law(self, params: Floats, tokens: Floats) -> Floats:
        return self.fit.problem.loss(self.fit.x, params, tokens, self.fit.typical_variables)

    def _efficient(self, flops: Floats) -> tuple[Floats, Floats]:
        params = self.fit.optimal_params(flops)
        return params, flops / self.fit.runs.flops_factor / params

    def _marks(self, answer: Plan | Prediction | None) -> dict[str, Floats]:
        """Figures draw an accuracy as its error rate."""
        values = {name: getattr(answer, name, None) for name in (*_PLACE, *_LOSSES)}
        marks = {name: np.ravel([] if value is None else value) for name, value in values.items()}
        loss, *ends = (self.fit.runs.scale.to_loss(marks[name]) for name in _LOSSES)
        return marks | dict(zip(_LOSSES, (loss, *np.sort(ends, axis=0)), strict=True))

    def contours(self, target: Plan | Prediction | None = None) -> Figure:
        """Lines of equal loss over compute and size, with the efficient frontier and the runs."""
        fit, runs, marks = self.fit, self.fit.problem.runs, self._marks(target)
        flops = spread(runs.flops, marks["flops"], margin=3)
        sizes = spread(runs.params, marks["params"])[:, None]
        surface = self._law(sizes, flops / runs.flops_factor / sizes)
        lowest = min(runs.loss.min(), np.nanmin(surface))
        shading: dict[str, Any] = {
            "norm": colors.LogNorm(lowest, 1.001 * runs.loss.max()),
            "cmap": SHADES,
        }
        # Evenly spaced along the frontier, where even steps of loss would crowd at small budgets.
        along = self._law(*self._efficient(flops[8:-4:11]))
        levels = np.unique(
            [float(f"{level:.{3 if np.ptp(along) > 0.2 * lowest else 4}g}") for level in along]
        )
        with new_figure() as figure:
            axes = figure.subplots()
            axes.set(xscale="log", yscale="log", xlabel=COMPUTE, ylabel=SIZE)
            axes.set(xlim=flops[[0, -1]], ylim=sizes[[0, -1], 0])
            axes.grid(False)
            if np.nanmax(surface) > np.nanmin(surface):
                lines = axes.contour(flops, sizes[:, 0], surface, levels, linewidths=0.9, **shading)
                axes.clabel(lines, fmt="%g", fontsize=8)
            axes.plot(flops, fit.optimal_params(flops), color=ORANGE, label="Efficient frontier")
            dots = draw_dots(axes, runs.flops, runs.params, c=runs.loss, label="Runs", **shading)
            if len(marks["flops"]):
                draw_dots(axes, marks["flops"], marks["params"], **STAR, label=_title(target))
            label_plainly(axes.yaxis, sizes, count)
            bar = figure.colorbar(dots, label=self._loss_title)
            label_plainly(bar.ax.yaxis, np.array([lowest, runs.loss.max()]))
            figure.legend(loc="outside upper left", ncols=3)
        return figure

    def frontier(self, target: Plan | Prediction | None = None) -> Figure:
        """Loss against compute: the runs, and the best loss of each budget with its interval."""
        runs, marks = self.fit.problem.runs, self._marks(target)
        flops = spread(runs.flops, marks["flops"], 15 * runs.flops.max())
        best = self._marks(self.fit.predict_best(flops))
        with new_figure() as figure:
            axes = figure.subplots()
            axes.set(xscale="log", yscale="log", xlabel=COMPUTE, ylabel=self._loss_title)
            axes.plot(flops, best["loss"], color=ORANGE, zorder=4, label="Best size at each budget")
            draw_band(axes, flops, best["low"], best["high"], self.fit.level, ORANGE)
            if self.fit.prior is not None:
                by_law = self._law(*self._efficient(flops))
                axes.plot(flops, by_law, "--", color=GREY, lw=1, label="The Chinchilla law alone")
            shading = {"c": runs.params, "norm": colors.LogNorm(), "cmap": SHADES}
            dots = draw_dots(axes, runs.flops, runs.loss, **shading, label="Runs")
            if len(marks["flops"]):
                axes.vlines(marks["flops"], marks["low"], marks["high"], color="black", zorder=5)
                draw_dots(axes, marks["flops"], marks["loss"], **STAR, label=_title(target))
            label_plainly(axes.yaxis, np.array(axes.get_ylim()))
            label_plainly(figure.colorbar(dots, label=SIZE).ax.yaxis, runs.params, count)
            axes.legend(loc="upper right")
        return figure

    def effects(self, target: Plan | Prediction | None = None) -> Figure:
        """What each further variable is worth, at the target's size or else the largest run's."""
        sizes = (
            ()
            if self.fit.runs.is_swarm
            else (getattr(target, n, None) for n in ("params", "tokens"))
        )
        effects = self.fit.effects(*(None if x is None else np.max(x) for x in sizes))
        if not effects:
            raise InputError(f"{self.fit.runs.source} has no further variable. Give --with.")
        return draw_effects(effects, self.fit.level)

    def isoflops(self) -> Figure:
        """Loss against size at fixed compute, for the table's budgets or else five of our own.

        Without budgets, each run is drawn on the nearest slice, moved there along the law.
        """
        fit, runs = self.fit, self.fit.problem.runs
        groups = find_budgets(runs)
        budgets = np.array([np.median(runs.flops[members]) for members in groups])
        moved = not groups
        if moved:
            budgets = np.geomspace(np.quantile(runs.flops, 0.1), runs.flops.max(), 5)
            nearest = np.abs(np.log(runs.flops[:, None] / budgets)).argmin(axis=1)
            groups = [np.flatnonzero(nearest == i) for i in range(len(budgets))]
        shades = ScalarMappable(colors.LogNorm(budgets[0] / 1.1, budgets[-1] * 1.1), SHADES)
        with new_figure() as figure:
            axes = figure.subplots()
            axes.set(xscale="log", yscale="log", xlabel=SIZE, ylabel=self._loss_title)
            for budget, members in zip(budgets, groups, strict=True):
                params = runs.params[members]
                loss = runs.loss[members]
                shade = shades.to_rgba(budget)
                product = budget / runs.flops_factor
                if moved:
                    loss = self._law(params, product / params) / np.exp(fit.residuals[members])
                elif len(members):
                    product = np.median(params * runs.tokens[members])
                sizes = spread(
                    params, fit.optimal_params(budget) * np.array([0.4, 2.5]), margin=1.3
                )
                axes.plot(sizes, self._law(sizes, product / sizes), color=shade, linewidth=1.2)
                draw_dots(axes, params, loss, color=shade)
            params, tokens = self._efficient(budgets)
            axes.plot(
                params, self._law(params, tokens), "--", color=ORANGE, label="Best size by the law"
            )
            if fit.isoflops is not None:
                minima = np.array([(p.params, p.loss) for p in fit.isoflops.parabolas]).T
                draw_dots(axes, *minima, **_CROSS, label="Minimum of a parabola through the runs")
            label = "Runs, moved to the nearest slice" if moved else "Runs"
            draw_dots(axes, np.empty(0), np.empty(0), color=GREY, label=label)
            label_plainly(axes.xaxis, np.array(axes.get_xlim()), count)
            label_plainly(axes.yaxis, np.array(axes.get_ylim()))
            figure.colorbar(shades, ax=axes, label=COMPUTE)
            figure.legend(loc="outside upper left", ncols=3)
        return figure

    def residuals(self) -> Figure:
        """Each run's loss against the law's, by size, data and compute. Outliers are named."""
        runs, excess = self.fit.runs, 100 * np.expm1(-self.fit.residuals)
        worst = outliers(self.fit.residuals)
        columns = {SIZE: runs.params, self._data_title: runs.tokens, COMPUTE: runs.flops}
        with new_figure(height=3.3) as figure:
            panels = figure.subplots(1, 3, sharey=True)
            for axes, (title, values) in zip(panels, columns.items(), strict=True):
                axes.set(xscale="log", xlabel=title)
                axes.xaxis.set_minor_formatter(ticker.NullFormatter())
                axes.axhline(0, color=GREY, linewidth=1)
                draw_dots(axes, values, excess, color=BLUE, alpha=0.7, s=12)
                draw_dots(axes, values[worst], excess[worst], color=ORANGE)
            panels[0].set_ylabel("Observed loss above the law (%)")
            named: list[float] = []
            for i in worst[:5]:
                if all(abs(excess[i] - other) > 0.06 * np.ptp(excess) for other in named):
                    named.append(excess[i])
                    right = runs.flops[i] ** 2 > runs.flops.min() * runs.flops.max()
                    panels[2].annotate(
                        literal(shortened(runs.names[i])),
                        (runs.flops[i], excess[i]),
                        xytext=(-5 if right else 5, 0),
                        textcoords="offset points",
                        ha="right" if right else "left",
                        va="center",
                        fontsize=8,
                    )
        return figure

    def degeneracies(self) -> Figure:
        """Pairs of coefficients over the refits. A thin, slanted cloud is a trade-off."""
        fit = self.fit
        free = [name for name in fit.problem.law.ranges if name not in fit.problem.pins]
        if not fit.intervals or len(free) < 2:
            raise InputError(
                "Degeneracies need refits of two free coefficients. Ask for resamples."
            )
        pairs = list(itertools.combinations(free, 2))
        if {"A", "B", "E", "alpha", "beta"} == set(free):
            pairs = [("alpha", "A"), ("beta", "B"), ("alpha", "beta")]
            pairs += [("alpha", "E"), ("beta", "E"), ("params_exponent", "E")]
        values = {**fit.law, **fit.derived}
        pairs = [pair for pair in pairs if set(pair) <= set(values)]
        samples = {name: draws[:MOST_VECTOR_POINTS] for name, draws in fit.samples.items()}

        def tie(pair: tuple[str, str]) -> float:
            ranks = [samples[name].argsort().argsort() for name in pair]
            return -abs(np.cov(ranks, bias=True)[0, 1])

        pairs = sorted(pairs, key=tie)[:6] if len(pairs) > 6 else pairs
        rows = 1 + (len(pairs) > 3)
        with new_figure(height=2.5 * rows) as figure:
            for index, pair in enumerate(pairs, start=1):
                axes = figure.add_subplot(rows, 3, index)
                axes.scatter(samples[pair[0]], samples[pair[1]], **_CLOUD)
                axes.plot(*(values[name] for name in pair), "+", color=ORANGE, ms=11, mew=2)
                for name, which, axis in zip(pair, "xy", (axes.xaxis, axes.yaxis), strict=True):
                    axis.set_label_text(
                        "exponent of the best N" if name == "params_exponent" else name
                    )
                    if name != "E" and samples[name].max() > 5 * samples[name].min() > 0:
                        axes.set(**{f"{which}scale": "log"})
                        label_plainly(axis, samples[name], count)
                    else:
                        axis.set_major_locator(ticker.MaxNLocator(4))
        return figure

    def backtest(self) -> Figure:
        """For each smaller part of the table, the later runs against what it predicted of them."""
        tests = self.fit.backtests
        if not tests:
            raise InputError(f"{self.fit.runs.source} has too few runs to back-test. Add runs.")
        columns = len(tests) if len(tests) < 4 else (len(tests) + 1) // 2
        rows = -(-len(tests) // columns)
        with new_figure(height=1 + 2.2 * rows) as figure:
            grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
            for axes, test in zip(grid, tests, strict=False):
                at, flops, inside = test.prediction, test.held_out.flops, test.covered
                low, high, observed = 100 * (
                    np.array([at.low, at.high, test.held_out.loss]) / at.loss - 1
                )
                many = len(flops) > MOST_VECTOR_POINTS
                bars = {"color": "#c3d9ea", "linewidth": 3, "rasterized": many}
                axes.vlines(flops, low, high, **bars, label=f"{at.level:.0%} interval")
                axes.axhline(0, color=GREY, linewidth=1)
                axes.axvline(
                    test.fit.runs.flops.max(), color=GREY, ls=":", label="Largest fitted run"
                )
                draw_dots(axes, flops[inside], observed[inside], color=BLUE, s=10, label="Covered")
                draw_dots(
                    axes, flops[~inside], observed[~inside], color=ORANGE, s=10, label="Missed"
                )
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(ticker.NullFormatter())
                fitted = f"{len(test.fit.runs):,} runs up to {compute(test.fit.runs.flops.max())}"
                axes.set_title(fitted, fontsize=10)
            for index in range(len(tests), len(grid)):
                grid[index].set_visible(False)
                grid[index - columns].tick_params(labelbottom=True)
            figure.supxlabel(COMPUTE, fontsize=10)
            figure.supylabel("Observed above predicted (%)", fontsize=10)
            figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
        return figure

    def metric(self, column: str, target: Plan | Prediction | None = None) -> Figure:
        """A downstream metric against the loss, with the link and the link's own interval."""
        link, marks = self.fit.link(column), self._marks(target)
        losses = spread(link.losses, marks["low"], marks["high"], margin=1.05)
        curve = link.carry(losses, losses, losses, self.fit.level)
        with new_figure(height=3.8) as figure:
            axes = figure.subplots()
            axes.set(xlabel=self._loss_title, ylabel=literal(link.column))
            axes.plot(losses, curve.value, color=GREEN, label=f"Link ({link.form})")
            draw_band(axes, losses, curve.low, curve.high, self.fit.level, GREEN)
            draw_dots(axes, link.losses, link.values, color=BLUE, label="Runs")
            if target is not None and len(marks["loss"]):
                at = link.carry(marks["loss"], marks["low"], marks["high"], target.level)
                axes.vlines(marks["loss"], at.low, at.high, color="black", zorder=5)
                axes.hlines(at.value, marks["low"], marks["high"], color="black", zorder=5)
                draw_dots(axes, marks["loss"], at.value, **STAR, label=_title(target))
            if link.form == "power":
                axes.set_yscale("log")
                label_plainly(axes.yaxis, np.array(axes.get_ylim()))
            axes.legend()
        return figure


def _title(target: Plan | Prediction | None) -> str:
    return "Plan" if isinstance(target, Plan) else "Prediction"
