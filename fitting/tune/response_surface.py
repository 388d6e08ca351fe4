"""The loss over rate and batch: one lopsided bowl for all cells, whose bottom moves with scale.

Points are (4, …): ln N, ln D, ln rate and ln batch, about an origin among the cells' best runs.
Heights are ln(loss) above the bottom of the bowl.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fitting.stats.arrays import Floats
from fitting.tables.cells import Labels
from fitting.tables.sweeps import Trials

_MOST_CELLS = 48  # The dearest.
_FEWEST_RUNS, _MOST_RUNS = 5, 48  # Of a cell: its best, however high or low they lie.
_NOISE, _NOISE_WEIGHT = 0.001, 4  # A guess at one run's scatter, and how many runs it is worth.
_FREEDOM = 4  # Of the Student's t that runs scatter by.
_ROUNDS, _MOST_STEPS, _SETTLED, _NUDGE = 5, 40, 1e-3, 1e-6

Belief = tuple[float, float]  # A mean and a deviation.


@dataclasses.dataclass(frozen=True)
class TuningPrior:
    """What sweeps usually look like, before a table's own runs are seen."""

    # The best rate and the best batch follow these powers of N and D.
    rate_by_size: Belief = (-0.5, 0.2)
    rate_by_data: Belief = (0.1, 0.15)
    batch_by_size: Belief = (0.0, 0.1)
    batch_by_data: Belief = (0.5, 0.15)
    rate_by_batch: Belief = (0.5, 0.2)  # At another batch, the best rate follows this power of it.
    stray: float = 0.15  # How far one cell's best lies from those laws, in ln.
    near: float = 0.02  # The greatest height of a run that shapes the bowl.
    misfit: float = 0.25  # How far a run lies from the bowl, as a share of its height.


class Shape(NamedTuple):
    """Each field is a number, or an array of draws."""

    rate: Any
    rate_by_size: Any
    rate_by_data: Any
    batch: Any
    batch_by_size: Any
    batch_by_data: Any
    rate_by_batch: Any
    rate_bend: Any  # ln(curvature).
    rate_skew: Any
    batch_bend: Any
    batch_skew: Any
    bend_by_data: Any  # Longer runs forgive more.

    def best_batch(self, size: Any, data: Any) -> Any:
        return self.batch + self.batch_by_size * size + self.batch_by_data * data

    def best_rate(self, size: Any, data: Any, batch: Any) -> Any:
        at_best = self.rate + self.rate_by_size * size + self.rate_by_data * data
        return at_best + self.rate_by_batch * (batch - self.best_batch(size, data))

    def heights(self, points: Any, batch_counts: bool) -> Floats:
        size, data, rate, batch = points
        by_rate = _wall(rate - self.best_rate(size, data, batch), self.rate_skew)
        by_batch = _wall(batch - self.best_batch(size, data), self.batch_skew) * batch_counts
        both = np.exp(self.rate_bend) * by_rate + np.exp(self.batch_bend) * by_batch
        return np.exp(self.bend_by_data * data) * both

    def strayed(self, rate: Any, batch: Any) -> "Shape":
        """The bowl of a cell whose best lies so far from the laws."""
        return self._replace(rate=self.rate + rate, batch=self.batch + batch)


def _wall(x: Floats, skew: Floats) -> Floats:
    """x^2 / 2 near 0. With a positive skew it is straight below, and exponential above."""
    z = np.clip(skew * x, -1e3, 12)
    z = np.where(np.abs(z) < 1e-4, 1e-4, z)
    return x**2 * (np.expm1(z) - z) / z**2


def _beliefs(prior: TuningPrior, cells: int) -> Floats:
    """(2, unknowns): the shape's, then each cell's stray in rate, in batch, and its floor."""
    anywhere, bend = (0, 2), (np.log(0.015), 1)
    powers = {name: value for name, value in vars(prior).items() if name in Shape._fields}
    shape = Shape(
        rate=anywhere,
        batch=anywhere,
        rate_bend=bend,
        rate_skew=(1, 0.5),
        batch_bend=bend,
        batch_skew=(0.3, 0.4),
        bend_by_data=(-0.2, 0.15),
        **powers,
    )
    return np.array([*shape, *[(0, prior.stray)] * (2 * cells), *[(0, 0.1)] * cells]).T


def _near_the_best(trials: Trials, near: float) -> Labels:
    sound = np.flatnonzero(np.isfinite(trials.heights) & ~trials.diverged)
    cells, heights = trials.cells[sound], trials.heights[sound]
    ranks = pd.Series(heights).groupby(cells).rank(method="first").to_numpy()
    # A cell with one setting says nothing of the bowl.
    swept = np.flatnonzero((trials.counts("lr") > 1) | (trials.counts("batch") > 1))
    dearest = swept[np.argsort(-trials.logs[:2, trials.best[swept]].sum(axis=0))[:_MOST_CELLS]]
    wanted = (ranks <= _FEWEST_RUNS) | ((heights <= near) & (ranks <= _MOST_RUNS))
    return sound[wanted & np.isin(cells, dearest)]


@dataclasses.dataclass(frozen=True, eq=False)
class Bowl:
    """The Laplace approximation of the posterior.

    Attributes:
      covariance: Of `shape`.
      batch_counts: False if no cell tried two batches. The batch then only moves the best rate.
      cells: (4, cells): the bottom of each cell's own bowl.
    """

    origin: Floats
    shape: Shape
    covariance: Floats
    stray: float
    batch_counts: bool
    cells: Floats

    @classmethod
    def of(cls, trials: Trials, prior: TuningPrior) -> "Bowl":
        used = _near_the_best(trials, prior.near)
        labels, cells = np.unique(trials.cells[used], return_inverse=True)
        bests = trials.logs[:, trials.best[labels]]
        origin, batch_counts = bests.mean(axis=1), bool(trials.counts("batch").max() > 1)
        points, bests = trials.logs[:, used] - origin[:, None], bests - origin[:, None]
        x, covariance = _Fit(points, trials.heights[used], cells, batch_counts, prior).mode()
        shape, (rates, batches, _) = Shape(*x[:_SHAPE]), x[_SHAPE:].reshape(3, -1)
        own, (size, data, _, batch) = shape.strayed(rates, batches), bests
        batch = own.best_batch(size, data) if batch_counts else batch
        bottoms = np.array([size, data, own.best_rate(size, data, batch), batch])
        return cls(origin, shape, covariance[:_SHAPE, :_SHAPE], prior.stray, batch_counts, bottoms)

    def draws(self, count: int, size: float, data: float) -> Shape:
        """The bowls that a new cell may have. Only where they lie is drawn, and not their form."""
        normal = np.random.default_rng(0).normal(size=(_SHAPE + 2, count // 2))
        normal = np.hstack([normal, -normal])
        moves = np.linalg.cholesky(self.covariance) @ normal[2:]
        moves[Shape._fields.index("rate_bend") :] = 0
        # The power laws hold less well beyond the cells.
        decades = max(size + data - self.cells[:2].sum(axis=0).max(), 0) / np.log(10)
        strays = self.stray * np.sqrt(1 + decades) * normal[:2]
        return Shape(*(np.array(self.shape)[:, None] + moves)).strayed(*strays)


_SHAPE = len(Shape._fields)


@dataclasses.dataclass(frozen=True, eq=False)
class _Fit:
    points: Floats
    heights: Floats  # Above the best run of each one's cell.
    cells: Labels
    batch_counts: bool
    prior: TuningPrior

    def expected(self, x: Floats) -> Floats:
        rate, batch, floor = x[_SHAPE:].reshape(3, -1)[:, self.cells]
        shape = Shape(*x[:_SHAPE]).strayed(rate, batch)
        return floor + shape.heights(self.points, self.batch_counts)

    def slopes(self, x: Floats) -> Floats:
        """(runs, unknowns). A cell's strays move its runs as the whole shape's place does."""
        nudges = _NUDGE * np.eye(_SHAPE, len(x))
        shared = (np.array([self.expected(x + nudge) for nudge in nudges]) - self.expected(x)).T
        shared, member = shared / _NUDGE, np.eye(self.cells.max() + 1)[self.cells]
        own = (member * shared[:, [Shape._fields.index(name)]] for name in ("rate", "batch"))
        return np.hstack([shared, *own, member])

    def mode(self) -> tuple[Floats, Floats]:
        """With its covariance. Between rounds, the noise and each run's weight are set by EM."""
        mean, deviation = _beliefs(self.prior, self.cells.max() + 1)
        x, noise, weights = mean, _NOISE, np.ones(len(self.heights))
        for _ in range(_ROUNDS):
            scales = noise + self.prior.misfit * self.heights
            errors = scales / np.sqrt(weights)
            x, slopes, covariance = self._least_squares(x, errors, mean, deviation)
            explained = np.sum(slopes @ covariance * slopes, axis=1)
            squares = ((self.expected(x) - self.heights) / scales) ** 2
            weights = (_FREEDOM + 1) / (_FREEDOM + squares)
            spare = _NOISE_WEIGHT + np.sum(1 - explained)
            guess = _NOISE_WEIGHT * (_NOISE / noise) ** 2
            noise *= np.sqrt((guess + weights @ squares) / spare)
        return x, covariance

    def _least_squares(
        self, x: Floats, errors: Floats, mean: Floats, deviation: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Gauss-Newton. Returns the mode, the runs' slopes in `errors`, and the covariance."""

        def residuals(x: Floats) -> Floats:
            return np.append((self.expected(x) - self.heights) / errors, (x - mean) / deviation)

        for _ in range(_MOST_STEPS):
            slopes, now = self.slopes(x) / errors[:, None], residuals(x)
            jacobian = np.vstack([slopes, np.diag(1 / deviation)])
            curvature, pull = jacobian.T @ jacobian, -jacobian.T @ now
            step = np.linalg.solve(curvature, pull)
            step /= max(1, np.abs(step).max())
            while step @ pull > _SETTLED and np.sum(residuals(x + step) ** 2) > now @ now:
                step /= 2
            if step @ pull <= _SETTLED:
                break
            x = x + step
        return x, slopes, np.linalg.inv(curvature).astype(np.float64)
