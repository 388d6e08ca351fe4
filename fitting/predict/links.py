"""From loss to a downstream metric, by a monotone curve fitted to the same runs.

Small runs rarely show where a metric takes off or levels off. So the curve is the average of all
the sigmoids that the runs allow, and their spread is part of its interval.
"""

import dataclasses
import re

import numpy as np
from numpy.typing import ArrayLike

from fitting.stats import intervals
from fitting.stats.arrays import Array, Floats
from fitting.stats.evidence import Average
from fitting.tables.runs import Runs, positive
from fitting.tables.scales import refuse_mixed_percentages
from foretrain.io import InputError

_MIN_RUNS, _MOST_RUNS = 4, 2000
_SHARE_NAMES = re.compile(r"acc|err|auc|%|percent|pct", re.IGNORECASE)
# Per unit of ln(loss). The steepest takes a fall of a fifth in the loss, so none is a step.
_STEEPNESS = np.geomspace(1, 20, 20)
_MIDPOINTS = 96
# A ladder's runs miss a curve together, so more than this many add no certainty about its shape.
_INDEPENDENT_RUNS = 20
# In standard errors: a slope under the first is taken as flat, and under the second as straight.
_FLAT, _STRAIGHT = 2, 4
# On so many runs, a line in the loss itself replaces the curves if it has this share of their miss.
_ENOUGH_RUNS, _CLEARLY_BETTER = 8, 0.25
_BLOCK = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class MetricPrediction:
    column: str
    value: Array
    low: Array
    high: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Curves:
    """Each is `level` + `gain` x (its shape - `centre`).

    A steepness of 0 is a straight line in ln(loss), and one of -1 is straight in the loss itself.
    """

    level: float
    steepness: Floats
    midpoint: Floats
    centre: Floats
    gain: Floats
    gain_error: Floats
    weights: Floats

    def at(self, position: Array) -> tuple[Floats, Floats]:
        """The mean and the variance over the curves."""
        moments = []
        for block in np.array_split(np.ravel(position), 1 + np.size(position) // _BLOCK):
            shapes = _shapes(self.steepness, self.midpoint, block) - self.centre
            mean = shapes @ (self.weights * self.gain)
            square = shapes**2 @ (self.weights * (self.gain**2 + self.gain_error**2))
            moments.append([self.level + mean, np.maximum(square - mean**2, 0)])
        mean, variance = np.hstack(moments).reshape(2, *np.shape(position))
        return mean, variance


def _shapes(steepness: Floats, midpoint: Floats, position: Floats) -> Floats:
    """(positions, curves)."""
    along = position[:, None] - midpoint
    straight = np.where(steepness < 0, -np.exp(-position[:, None]), along)
    return np.where(steepness > 0, (1 + np.tanh(steepness * along / 2)) / 2, straight)


def _fit_line(position: Floats, response: Floats) -> tuple[_Curves, float]:
    """The line, drawn toward flat, and its slope in standard errors."""
    along, above = position - position.mean(), response - response.mean()
    slope = along @ above / (along @ along)
    variance = np.sum((above - slope * along) ** 2) / (len(along) - 2) / (along @ along)
    t_statistic = abs(slope) / np.sqrt(variance + 1e-300)
    gain = slope * (1 - (_FLAT / max(t_statistic, _FLAT)) ** 2)
    error = np.sqrt(variance + (slope - gain) ** 2)
    columns = np.array([0, 0, position.mean(), gain, error, 1])[:, None]
    return _Curves(float(response.mean()), *columns), float(t_statistic)


def _fit_sigmoids(position: Floats, share: Floats, sign: float) -> _Curves:
    """A grid of shapes, each with the best two levels from 0 to 1, weighted by its evidence."""
    steepness = np.repeat(_STEEPNESS, _MIDPOINTS)
    reach = 6 / _STEEPNESS
    midpoint = np.linspace(position.min() - reach, position.max() + reach, _MIDPOINTS).T.ravel()
    shapes, level = _shapes(steepness, midpoint, position), float(share.mean())
    centre = shapes.mean(axis=0)
    shapes -= centre
    spread = np.mean(shapes**2, axis=0)
    ahead, behind = (1 - level, level) if sign > 0 else (level, 1 - level)
    most = np.minimum(ahead / (1 - centre), behind / centre)
    gain = sign * np.clip(sign * (share @ shapes) / len(share) / spread, 0, most)
    misses = np.mean((share[:, None] - level - gain * shapes) ** 2, axis=0) + 1e-14
    count = min(len(share), _INDEPENDENT_RUNS) - 2
    gain_error = np.minimum(np.sqrt(misses / spread / count), most / 2)
    average = Average.by_evidence(np.log(gain_error) - count / 2 * np.log(misses), 1e-7)
    columns = [values[average.kept] for values in (steepness, midpoint, centre, gain, gain_error)]
    return _Curves(level, *[*columns, average.weights])


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A metric as a monotone function of ln(loss). Call it with losses.

    Attributes:
      form: "sigmoid" for a share such as accuracy or error, "power" for another positive
        quantity such as a rejection, and "line" for the rest.
      losses, values: The runs that it was fitted to.
      widening: A further deviation, as a share of the change predicted beyond the best run.
    """

    column: str
    form: str
    losses: Floats
    values: Floats
    top: float  # What a share is out of: 1 or 100.
    curves: _Curves
    widening: float

    def __call__(self, loss: ArrayLike) -> Array:
        return self._to_metric(self._response(positive("loss", loss)))[()]

    @property
    def rises_with_loss(self) -> bool:
        responses = _to_response(self.form, self.top, self.values)
        return bool(np.cov(np.log(self.losses), responses)[0, 1] > 0)

    @property
    def warnings(self) -> list[str]:
        responses = _to_response(self.form, self.top, self.values)
        explained = 1 - np.var(self._residuals()) / np.var(responses)
        if explained >= 0.7:
            return []
        return [
            f"The loss explains only {max(explained, 0):.0%} of the variation in {self.column!r}, "
            "so it says little about that metric."
        ]

    def carry(self, loss: Array, low: Array, high: Array, level: float) -> MetricPrediction:
        """Maps a loss interval through the link, and adds the link's own error in quadrature."""
        centre, variance = self.curves.at(-np.log(loss))
        ends = np.sort([self._response(low), self._response(high)], axis=0)
        change = centre - self._response(np.clip(loss, self.losses.min(), self.losses.max()))
        scatter = np.sum(self._residuals() ** 2) / (len(self.losses) - 2)
        own = np.sqrt(variance + scatter + (self.widening * change) ** 2)
        below, above = np.hypot(ends - centre, own * intervals.half_width(level))
        responses = (centre, centre - below, centre + above)
        return MetricPrediction(
            self.column, *(self._to_metric(response)[()] for response in responses)
        )

    def _response(self, loss: Array) -> Floats:
        return self.curves.at(-np.log(loss))[0]

    def _residuals(self) -> Floats:
        return self._response(self.losses) - _to_response(self.form, self.top, self.values)

    def _to_metric(self, response: Floats) -> Floats:
        if self.form == "sigmoid":
            return np.asarray(self.top * np.clip(response, 0, 1))
        return np.asarray(np.exp(np.minimum(response, 700)) if self.form == "power" else response)


def _to_response(form: str, top: float, values: Floats) -> Floats:
    return np.log(values) if form == "power" else values / top


def fit_link(runs: Runs, name: str, widening: float) -> Link:
    if runs.table is None:
        raise InputError(
            f"The metric {name!r} needs a table. Pass fit a file, a DataFrame or read_runs(…)."
        )
    column = runs.table.column(name)
    values = runs.table.numbers(column)
    if _SHARE_NAMES.search(column):
        refuse_mixed_percentages(runs, column, values)
    losses, values = runs.loss[np.isfinite(values)], values[np.isfinite(values)]
    if len(set(losses)) < _MIN_RUNS or len(set(values)) < 2:
        raise InputError(
            f"{runs.source}: the column {column!r} has {len(set(values))} different values in "
            f"{len(values)} runs. Evaluate it on at least {_MIN_RUNS} runs of different loss."
        )
    top = 100 if values.max() > 1 and _SHARE_NAMES.search(column) else 1
    if values.min() >= 0 and values.max() <= top:
        form = "sigmoid"
    else:
        form, top = "power" if values.min() > 0 else "line", 1
    position, response = -np.log(losses), _to_response(form, top, values)
    curves, t_statistic = _fit_line(position, response)
    if form == "sigmoid" and t_statistic > _STRAIGHT:
        sample = np.argsort(position)[:: 1 + len(position) // _MOST_RUNS]
        curves = _fit_sigmoids(position[sample], response[sample], np.sign(curves.gain[0]))
    if form == "sigmoid" and len(losses) >= _ENOUGH_RUNS:
        line = dataclasses.replace(_fit_line(-losses, response)[0], steepness=np.array([-1.0]))
        straight, curved = (np.std(c.at(position)[0] - response) for c in (line, curves))
        curves = line if straight < _CLEARLY_BETTER * curved else curves
    return Link(column, form, losses, values, top, curves, widening)
