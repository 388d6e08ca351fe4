"""A fan chart: what was logged, and the quantiles that follow it."""

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from foretrain.io import pages


def draw_fan(
    axes: Axes, seen: np.ndarray, values: np.ndarray, steps: np.ndarray, fan: np.ndarray
) -> None:
    axes.fill_between(steps, fan[:, 0], fan[:, 4], color=pages.BLUE, alpha=0.16, linewidth=0)
    axes.fill_between(steps, fan[:, 1], fan[:, 3], color=pages.BLUE, alpha=0.28, linewidth=0)
    axes.plot(steps, fan[:, 2], color=pages.BLUE)
    axes.plot(
        seen,
        values,
        color="#1c2330",
        linewidth=0.9,
        marker="." if len(seen) < 40 else "",
        markersize=4,
    )
    axes.annotate(
        f"{fan[-1, 2]:.3f}",
        (steps[-1], fan[-1, 2]),
        (3, 0),
        textcoords="offset points",
        va="center",
        fontsize=8,
        color=pages.BLUE,
    )
    axes.set_xlim(0, steps[-1])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if steps[-1] >= 10 else "{x:g}")
    axes.tick_params(labelsize=8)
