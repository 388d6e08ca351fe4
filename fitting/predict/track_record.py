"""A table's own back-test: how its cheaper runs predict its largest, and what that adds."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from fitting.stats import intervals
from fitting.stats.arrays import Floats, Mask
from fitting.tables.runs import Runs, count_distinct, decades_beyond

_REACHES = (3, 10, 30, 100, 300, 1000)
_RECORD_REACH = 10
_FEWEST_RUNS, _FEWEST_SIZES = 8, 3


def smaller_parts(runs: Runs, free: int = 0) -> dict[float, Mask]:
    """For each reach, the runs that are that many times cheaper than the largest, if enough are.

    `free` is the number of coefficients that they must fix.
    """
    parts = dict[float, Mask]()
    for reach in _REACHES:
        part = runs.flops <= 1.02 * runs.flops.max() / reach  # Budgets are met only roughly.
        enough = part.sum() >= max(_FEWEST_RUNS, free + 1)
        is_new = all(part.sum() != other.sum() for other in parts.values())
        if enough and is_new and count_distinct(runs.params[part]) >= _FEWEST_SIZES:
            parts[reach] = part
    return parts


@dataclasses.dataclass(frozen=True)
class TrackRecord:
    """The table's cheaper runs against its largest. `error` is the median, and signed.

    `widening` is what its miss adds to the deviation of ln(loss), for each decade beyond the runs.
    """

    reach: float
    fitted: int
    predicted: int
    covered: int
    error: float
    half_width: float
    widening: float = 0.0

    def __str__(self) -> str:
        return (
            f"Back-test: {self.fitted:,} cheaper runs predict the table's largest, at "
            f"{self.reach:,.0f} times their compute, with an error of {self.error:+.1%} "
            f"({self.covered:,} of {self.predicted:,} inside the interval)."
        ) + " The interval here is wider for it." * (self.widening > 1e-3)

    @property
    def warnings(self) -> list[str]:
        missed = abs(self.error) > max(0.01, self.half_width) and self.covered < self.predicted / 2
        if not (missed or abs(self.error) > 0.05):
            return []
        return [
            f"The table's own back-test went badly: it was {abs(self.error):.1%} too "
            f"{'high' if self.error > 0 else 'low'}, with an interval of ±{self.half_width:.1%}. "
            "The interval allows for such a miss. Check that the largest runs follow one recipe "
            "with the rest."
        ]


class OwnBacktest(NamedTuple):
    """`earlier` is a predictor that saw the runs up to a tenth of the compute, or else a third."""

    earlier: Any
    fitted: Runs
    later: Runs

    @classmethod
    def of(
        cls, runs: Runs, sound: Mask, refit: Callable[[Runs], Any], free: int = 0
    ) -> Self | None:
        parts = smaller_parts(runs, free)
        reach = max((reach for reach in parts if reach <= _RECORD_REACH), default=None)
        if reach is None or not (later := sound & ~parts[reach]).any():
            return None
        later &= runs.flops > runs.flops[later].max() / 3
        return cls(refit(fitted := runs.select(parts[reach])), fitted, runs.select(later))

    def predictions(self, level: float) -> Floats:
        """(3, runs): the loss, and the ends of its interval."""
        earlier, runs = self.earlier, self.later
        sizes = runs.params, runs.tokens, runs.variables
        return np.array([earlier.loss(*sizes), *earlier.interval(*sizes, runs.flops, level)])

    def unexpected_error(self) -> float:
        runs, (loss, low, high) = self.later, self.predictions(0.8)
        decades = decades_beyond(self.fitted, runs.params, runs.tokens, runs.flops)
        return intervals.unexpected_error(np.log(loss / runs.loss), np.log(high / low) / 2, decades)

    def record(self, level: float, widening: float) -> TrackRecord:
        observed, (loss, low, high) = self.later.loss, self.predictions(level)
        return TrackRecord(
            reach=float(self.later.flops.max() / self.fitted.flops.max()),
            fitted=len(self.fitted),
            predicted=len(observed),
            covered=int(np.sum((low <= observed) & (observed <= high))),
            error=float(np.median(loss / observed - 1)),
            half_width=float(np.median((high - low) / (2 * loss))),
            widening=widening,
        )
