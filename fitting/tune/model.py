"""The learning rate and batch size to give a run of any size, from the trials of small ones."""

import dataclasses
from typing import Any

import numpy as np

from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.tables.sweeps import Trials
from fitting.tune.divergence import Divergence
from fitting.tune.response_surface import ResponseSurface, TuningPrior

TOLERANCE = 0.0025  # Of the loss: what a setting may give up and still count as tuned.
MOST_RISK = 0.05  # Of diverging.

_RISK_IN_RANGE = 0.2
_FEW_DRAWS, _MANY_DRAWS = 128, 4000
_RATES, _BATCHES = np.linspace(-4, 0.5, 181), np.linspace(-0.75, 0.75, 31)
_AROUND = np.linspace(-5, 5, 2001)

Range = tuple[float, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """A learning rate and a batch size, in the table's units.

    The batch's ranges are None unless it was tuned.

    Attributes:
      lr_interval, batch_interval: Where the best of each lies.
      lr_range, batch_range: What loses under 0.25% if the optimum is where it is expected. The
        rates are for this batch, and each batch is at its own best rate. They always hold the
        setting itself, and stop where a fifth of runs would diverge.
      probability_within: That this setting loses under 0.25% against the best.
      expected_loss_given_up: As a share of the loss, if the run does not diverge.
      cliff_lr: The rate at which half of such runs diverge. None if no run of the sweep did.
      divergence_risk: The probability that this one does, or None likewise.
      held_back: Whether that risk lowered the rate.
    """

    lr: float
    batch: float | None
    lr_interval: Range
    batch_interval: Range | None
    lr_range: Range
    batch_range: Range | None
    probability_within: float
    expected_loss_given_up: float
    cliff_lr: float | None
    divergence_risk: float | None
    held_back: bool


@dataclasses.dataclass(frozen=True, eq=False)
class TuningModel:
    """Its methods take and give plain numbers, where its parts have logarithms."""

    trials: Trials
    surface: ResponseSurface
    divergence: Divergence | None

    @classmethod
    def of(cls, trials: Trials, prior: TuningPrior) -> "TuningModel":
        surface = ResponseSurface.of(trials, prior)
        return cls(trials, surface, Divergence.of(trials, surface.origin, prior))

    def points(self, *values: Any) -> list[Any]:
        """Of params, tokens, rate and batch, or of the first few."""
        return [np.log(v) - zero for v, zero in zip(values, self.surface.origin, strict=False)]

    def given_up(self, params: float, tokens: float, lr: Any, batch: Any) -> Floats:
        """The share of the loss that settings give up, if the optimum is where it is expected."""
        points = self.points(params, tokens, lr, batch)
        return np.expm1(self.surface.shape.excess(points, self.surface.batch_counts).clip(max=5))

    def risk(self, points: Any) -> Floats:
        return (
            np.zeros(np.broadcast(*points).shape)
            if not self.divergence
            else self.divergence.risk(points)
        )

    def setting(self, params: float, tokens: float, batch: float | None, level: float) -> Setting:
        """That of lowest expected loss, among those that are unlikely to diverge.

        The rate is tuned for `batch`. If that is None, the batch is tuned too.
        """
        shape, (size, data) = self.surface.shape, self.points(params, tokens)
        zero_rate, zero_batch = self.surface.origin[2:]
        is_free = batch is None
        batches = shape.best_batch(size, data) + _BATCHES
        batches = batches if batch is None else np.array([np.log(batch) - zero_batch])
        rate, chosen, held_back = self._choose(size, data, batches)

        tried = self.trials.logs[3] - zero_batch
        untried = 0 if is_free else abs(chosen - np.clip(chosen, tried.min(), tried.max()))
        draws = self.surface.draws(_MANY_DRAWS, size, data, untried)
        excess = draws.excess((size, data, rate, chosen), is_free).clip(max=5)
        risk = float(self.risk((size, data, rate, chosen)))
        rates, batches = shape.best_rate(size, data, chosen) + _AROUND, chosen + _AROUND
        along = (size, data, rates, chosen)
        good_rates = rates[
            (shape.excess(along, False) <= TOLERANCE) & (self.risk(along) <= _RISK_IN_RANGE)
        ]
        valley = (size, data, shape.best_rate(size, data, batches), batches)
        good_batches = batches[shape.excess(valley, True) <= TOLERANCE]
        best_rates = intervals.of_draws(draws.best_rate(size, data, chosen), level)
        best_batches = intervals.of_draws(draws.best_batch(size, data), level)
        cliff_lr = None
        if self.divergence is not None:
            cliff_lr = float(np.exp(zero_rate + self.divergence.rate(size, data, chosen)))
        return Setting(
            lr=float(np.exp(zero_rate + rate)),
            batch=float(np.exp(zero_batch + chosen)) if is_free else batch,
            lr_interval=_ends(zero_rate + best_rates),
            batch_interval=_ends(zero_batch + best_batches) if is_free else None,
            lr_range=_ends(zero_rate + np.append(good_rates, rate)),
            batch_range=_ends(zero_batch + np.append(good_batches, chosen)) if is_free else None,
            probability_within=float(np.mean(excess <= TOLERANCE) * (1 - risk)),
            expected_loss_given_up=float(np.expm1(excess.mean())),
            cliff_lr=cliff_lr,
            divergence_risk=None if cliff_lr is None else risk,
            held_back=held_back,
        )

    def _choose(self, size: float, data: float, batches: Floats) -> tuple[float, float, bool]:
        rates = self.surface.shape.best_rate(size, data, batches) + _RATES[:, None]
        points = np.reshape(np.broadcast_arrays(size, data, rates, batches), (4, -1))
        draws = self.surface.draws(_FEW_DRAWS, size, data)
        expected = draws.excess(points[..., None], len(batches) > 1).mean(axis=1)
        excess_risk = np.maximum(self.risk(points) - MOST_RISK, 0)
        best = np.lexsort((expected, excess_risk))[0]
        return points[2, best], points[3, best], bool(best != expected.argmin())


def _ends(logs: Floats) -> Range:
    return float(np.exp(logs.min())), float(np.exp(logs.max()))
