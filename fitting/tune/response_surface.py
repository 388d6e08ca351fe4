"""The loss over learning rate and batch size: one shape for all cells, which moves with scale.

    ln(loss) = cell's floor + curvature x (wall(lr - best lr) + wall(batch - best batch)) + noise

A wall is a lopsided parabola. The best learning rate and batch size follow power laws in N and D,
from which each cell may stray. Points are (4, …): the logarithms of N, D, the learning rate and the
batch size, about an origin among the cells' best runs.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from fitting.stats.arrays import Floats
from fitting.stats.laplace import Gaussian, Laplace, Normal, fit_laplace, student_weights
from fitting.stats.threads import one_thread
from fitting.tables.cells import Labels
from fitting.tables.sweeps import Trials

_UNTRIED_POWER = 0.25  # Beyond the sweep's batches, the rate may rise as their root or not at all.
_MOST_CELLS = 48  # The most expensive.
_FEWEST_RUNS, _MOST_RUNS = 5, 48  # Of a cell: its best, however high or low they lie.
_EM_ROUNDS = 5

Belief = tuple[float, float]  # A mean and a deviation.


@dataclasses.dataclass(frozen=True)
class TuningPrior:
    """What sweeps usually look like, before a table's own runs are seen."""

    # The best learning rate and the best batch size follow these powers of N and D.
    rate_by_size: Belief = (-0.5, 0.2)
    rate_by_data: Belief = (0.1, 0.15)
    batch_by_size: Belief = (0.0, 0.1)
    batch_by_data: Belief = (0.5, 0.15)
    rate_by_batch: Belief = (0.5, 0.2)  # At another batch, the best rate follows this power of it.
    stray: float = 0.15  # How far one cell's best lies from those laws, in ln.
    near: float = 0.02  # How far above its cell's best a run may lie, and still shape the surface.
    misfit: float = 0.25  # How far a run lies from the surface, as a share of that excess.
    noise: float = 0.001  # A guess at one run's scatter, ...
    noise_weight: float = 4  # ... and how many runs it is worth.
    # The rest of `Shape`.
    rate: Belief = (0, 2)
    batch: Belief = (0, 2)
    rate_curvature: Belief = (np.log(0.015), 1)
    batch_curvature: Belief = (np.log(0.015), 1)
    rate_skew: Belief = (1, 0.5)
    batch_skew: Belief = (0.3, 0.4)
    curvature_by_data: Belief = (-0.2, 0.15)
    # ln(the rate at which half of the runs diverge / the best), and its powers of N, D and batch.
    divergence: tuple[Belief, ...] = ((1.2, 1.0), (-0.6, 0.25), (0.0, 0.15), (0.25, 0.25))
    softness: float = 0.2  # In ln(rate): the odds of diverging grow by e over this much.


class Shape(NamedTuple):
    """Each field is a number, or an array of draws. Curvatures are logarithms."""

    rate: Any
    rate_by_size: Any
    rate_by_data: Any
    batch: Any
    batch_by_size: Any
    batch_by_data: Any
    rate_by_batch: Any
    rate_curvature: Any
    rate_skew: Any
    batch_curvature: Any
    batch_skew: Any
    curvature_by_data: Any  # Longer runs forgive more.

    def best_batch(self, size: Any, data: Any) -> Any:
        return self.batch + self.batch_by_size * size + self.batch_by_data * data

    def best_rate(self, size: Any, data: Any, batch: Any) -> Any:
        at_best = self.rate + self.rate_by_size * size + self.rate_by_data * data
        return at_best + self.rate_by_batch * (batch - self.best_batch(size, data))

    def excess(self, points: Any, batch_counts: bool) -> Floats:
        """ln(loss) above that of the best setting."""
        size, data, rate, batch = points
        by_rate = _wall(rate - self.best_rate(size, data, batch), self.rate_skew)
        by_batch = _wall(batch - self.best_batch(size, data), self.batch_skew) * batch_counts
        both = np.exp(self.rate_curvature) * by_rate + np.exp(self.batch_curvature) * by_batch
        return np.exp(self.curvature_by_data * data) * both

    def strayed(self, rate: Any, batch: Any) -> "Shape":
        """That of a cell whose best lies so far from the laws."""
        return self._replace(rate=self.rate + rate, batch=self.batch + batch)


_SHAPE = len(Shape._fields)


def _wall(x: Floats, skew: Floats) -> Floats:
    """x^2 / 2 near 0. With a positive skew it is straight below, and exponential above."""
    z = np.clip(skew * x, -1e3, 12)
    z = np.where(np.abs(z) < 1e-4, 1e-4, z)
    return x**2 * (np.expm1(z) - z) / z**2


def _expected(
    x: Floats, points: Floats, cells: Labels, batch_counts: bool
) -> tuple[Floats, Floats]:
    """`x` is the shape, and then each cell's stray in rate, its stray in batch, and its floor."""
    rate, batch, floor = x[_SHAPE:].reshape(3, -1)[:, cells]

    def excess(shape: Floats) -> Floats:
        return Shape(*shape).strayed(rate, batch).excess(points, batch_counts)

    shared = Shape(*scipy.optimize.approx_fprime(x[:_SHAPE], excess, 1e-6).T)
    # A cell's strays move its runs as the whole shape's best rate and batch do.
    member = np.eye(cells.max() + 1)[cells].T
    jacobian = np.vstack([shared, member * shared.rate, member * shared.batch, member]).T
    return floor + excess(x[:_SHAPE]), jacobian


@one_thread()
def _fit(
    points: Floats, excess: Floats, cells: Labels, batch_counts: bool, prior: TuningPrior
) -> Laplace:
    """Between rounds, EM sets the noise and each run's weight."""
    expected = functools.partial(_expected, points=points, cells=cells, batch_counts=batch_counts)
    of_cells = np.repeat([(0, prior.stray), (0, prior.stray), (0, 0.1)], cells.max() + 1, axis=0)
    normal = Normal(*np.vstack([[getattr(prior, name) for name in Shape._fields], of_cells]).T)
    x, noise, weights = normal.mean, prior.noise, np.ones(len(excess))
    for _ in range(_EM_ROUNDS):
        scales = prior.misfit * excess + noise
        likelihood = Gaussian(excess, np.sqrt(weights) / scales)
        x, covariance, _ = fit = fit_laplace(expected, likelihood, normal, x)
        mean, jacobian = expected(x)
        weights = student_weights(squares := ((mean - excess) / scales) ** 2)
        spare_runs = len(excess) - np.sum(covariance * likelihood.information(mean, jacobian))
        guess = prior.noise_weight * (prior.noise / noise) ** 2
        noise *= math.sqrt((guess + weights @ squares) / (prior.noise_weight + spare_runs))
    return fit


def _near_the_best(trials: Trials, near: float) -> Labels:
    sound = np.flatnonzero(np.isfinite(trials.excess) & ~trials.diverged)
    cells, excess = trials.cells[sound], trials.excess[sound]
    ranks = pd.Series(excess).groupby(cells).rank(method="first").to_numpy()
    # A cell with one setting says nothing of the surface.
    swept = np.flatnonzero((trials.counts("lr") > 1) | (trials.counts("batch") > 1))
    largest = swept[np.argsort(-trials.logs[:2, trials.best[swept]].sum(axis=0))[:_MOST_CELLS]]
    wanted = (ranks <= _FEWEST_RUNS) | ((excess <= near) & (ranks <= _MOST_RUNS))
    return sound[wanted & np.isin(cells, largest)]


@dataclasses.dataclass(frozen=True, eq=False)
class ResponseSurface:
    """The Laplace approximation of the posterior.

    Attributes:
      covariance: Of `shape`.
      batch_counts: False if no cell tried two batches. The batch then only moves the best rate.
      cells: (4, cells): each cell's own optimum.
    """

    origin: Floats
    shape: Shape
    covariance: Floats
    stray: float
    batch_counts: bool
    cells: Floats

    @classmethod
    def of(cls, trials: Trials, prior: TuningPrior) -> "ResponseSurface":
        used = _near_the_best(trials, prior.near)
        labels, cells = np.unique(trials.cells[used], return_inverse=True)
        bests = trials.logs[:, trials.best[labels]]
        origin, batch_counts = bests.mean(axis=1), bool(trials.counts("batch").max() > 1)
        points, bests = trials.logs[:, used] - origin[:, None], bests - origin[:, None]
        x, covariance, _ = _fit(points, trials.excess[used], cells, batch_counts, prior)
        shape, (rates, batches, _) = Shape(*x[:_SHAPE]), x[_SHAPE:].reshape(3, -1)
        own, (size, data, _, batch) = shape.strayed(rates, batches), bests
        batch = own.best_batch(size, data) if batch_counts else batch
        optima = np.array([size, data, own.best_rate(size, data, batch), batch])
        return cls(origin, shape, covariance[:_SHAPE, :_SHAPE], prior.stray, batch_counts, optima)

    def draws(self, count: int, size: float, data: float, untried: float = 0) -> Shape:
        """The shapes that a new cell may have. Only their optimum is drawn, and not their form.

        `untried` is how far its ln(batch) lies outside the sweep's.
        """
        normal = np.random.default_rng(0).normal(size=(_SHAPE + 2, count // 2))
        normal = np.hstack([normal, -normal])
        moves = np.linalg.cholesky(self.covariance) @ normal[2:]
        moves[Shape._fields.index("rate_curvature") :] = 0
        # The power laws hold less well beyond the cells.
        decades = max(size + data - self.cells[:2].sum(axis=0).max(), 0) / np.log(10)
        stray = self.stray * np.sqrt(1 + decades)
        strays = np.array([[np.hypot(stray, _UNTRIED_POWER * untried)], [stray]]) * normal[:2]
        return Shape(*(np.array(self.shape)[:, None] + moves)).strayed(*strays)
