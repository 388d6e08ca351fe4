"""The marks and axes that the figures of fits, comparisons and tunings share."""

from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes

from fitting.stats.arrays import Floats

SIZE, COMPUTE = "Parameters N", "Compute (FLOPs)"
# Viridis without its palest end, which is lost on white.
SHADES = colors.ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 256)))
MOST_VECTOR_POINTS = 2000
STAR: dict[str, Any] = {"marker": "*", "s": 130, "color": "black", "zorder": 6}


def draw_dots(axes: Axes, x: Floats, y: Floats, **style: Any) -> Any:
    style = {"s": 16, "linewidths": 0, "zorder": 3, **style}
    return axes.scatter(x, y, rasterized=len(x) > MOST_VECTOR_POINTS, **style)


def draw_band(axes: Axes, x: Floats, low: Floats, high: Floats, level: float, color: str) -> None:
    label = f"{level:.0%} interval"
    axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0, label=label)


def label_plainly(axis: Any, values: Floats, text: Any = "{:g}".format) -> None:
    """Plain numbers on a logarithmic axis, enough of them however short its range is."""
    ratio = np.max(values) / np.min(values)
    steps = (1, 2, 5) if ratio < 100 else (1,)
    axis.set_major_locator(ticker.MaxNLocator(6) if ratio < 5 else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: text(value)))
    axis.set_minor_locator(ticker.NullLocator())


def spread(*values: Any, margin: float = 2, points: int = 120) -> Floats:
    everything = np.concatenate([np.ravel(part) for part in values])
    return np.geomspace(everything.min() / margin, everything.max() * margin, points)


def shortened(name: str) -> str:
    return name if len(name) <= 22 else f"{name[:10]}…{name[-10:]}"
