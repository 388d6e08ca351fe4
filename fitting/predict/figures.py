"""The figure of what each further variable is worth."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fitting.predict.multipliers import Effect
from fitting.reports.drawing import draw_band, label_plainly, shortened
from foretrain.io.pages import BLUE, GREY, literal, new_figure


def draw_effects(effects: Sequence[Effect], level: float) -> Figure:
    heights = [1 + 0.2 * len(e.values) if isinstance(e.values[0], str) else 2.6 for e in effects]
    with new_figure(7.2, sum(heights)) as figure:
        panels = figure.subplots(len(effects), squeeze=False, height_ratios=heights)[:, 0]
        for axes, effect in zip(panels, effects, strict=True):
            shown = 100 * effect.change if effect.multiplier is None else effect.multiplier
            (middle, low, high), is_factor = shown, effect.multiplier is not None
            if isinstance(effect.values[0], str):
                rows, worth = -np.arange(len(middle)), axes.xaxis
                axes.hlines(rows, low, high, color=BLUE, label=f"{level:.0%} interval")
                axes.plot(middle, rows, "o", color=BLUE, ms=4)
                axes.set_yticks(rows, [literal(shortened(value)) for value in effect.values])
                axes.set(xscale="log" if is_factor else "linear", ylim=(rows[-1] - 0.6, 0.6))
                axes.axvline(is_factor, color=GREY, lw=1)
            else:
                values, worth = np.array(effect.values), axes.yaxis
                axes.plot(values, middle, color=BLUE)
                draw_band(axes, values, low, high, level, BLUE)
                axes.set(yscale="log" if is_factor else "linear")
                axes.axhline(is_factor, color=GREY, lw=1)
                if 0 < 5 * values.min() < values.max():
                    axes.set(xscale="log")
                    label_plainly(axes.xaxis, values)
            axes.set_title(literal(effect.name), loc="left")
            worth.set_label_text("Times the compute" if is_factor else "Change in loss (%)")
            if is_factor:
                label_plainly(worth, shown)
    return figure
