"""Scores as something like a loss: positive, and falling as models improve."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from fitting.stats.arrays import Floats
from foretrain.io import kinds
from foretrain.io.errors import InputError, listing, suggest

if TYPE_CHECKING:
    from fitting.tables.runs import Runs

CHANCE_LOSS = "chance_loss"  # The column in which a table may state it.
_LEAST = 1e-4  # Of a score's range: a perfect score still has a logarithm.
_UNBOUNDED = re.compile(r"rejection|(?<![a-z])r\d\d(?!\d)", re.I)


@dataclasses.dataclass(frozen=True)
class Scale:
    """A loss stays as it is, a bounded score becomes its distance from `top`, and an unbounded one,
    such as a rejection, its reciprocal.
    """

    better: str = "lower"
    top: float | None = None

    @classmethod
    def of(cls, runs: "Runs", better: str | None) -> "Scale":
        values, column = runs.loss, runs.columns["loss"]
        better = better or _direction(runs)
        if better not in ("higher", "lower"):
            raise InputError(f"--better cannot be {better}. {suggest(better, ('higher', 'lower'))}")
        if better == "higher":
            for top in () if _UNBOUNDED.search(column) else (0, 1, 100):
                if values.max() <= top:
                    refuse_mixed_percentages(runs, column, values)
                    return cls(better, top)
        if values.min() <= 0:
            raise InputError(
                f"{runs.source}: {column!r} reaches {values.min():g}, and a figure with no upper "
                "limit, or one where lower is better, must be positive. Choose another --metric."
            )
        return cls(better)

    def to_loss(self, values: Floats) -> Floats:
        if self.top is not None:
            return np.maximum((self.top - values) / max(self.top, 1), _LEAST)
        return values if self.better == "lower" else 1 / values

    def from_loss(self, loss: Any) -> Any:
        if self.top is not None:
            return self.top - loss * max(self.top, 1)
        return loss if self.better == "lower" else 1 / loss


def _direction(runs: "Runs") -> str:
    """By the column's name, or else by how it moves with compute."""
    column = runs.columns["loss"]
    if kind := kinds.kind_of(column):
        return kind.better
    compute = np.log(runs.flops)
    if np.ptp(compute) > 0.5 and np.ptp(runs.loss) > 0:
        trend = np.corrcoef(compute, runs.loss)[0, 1]
        if abs(trend) > 0.3:
            return "higher" if trend > 0 else "lower"
    if {"score", "core", "reward"} & set(kinds.words_of(column)):
        return "higher"
    raise InputError(
        f"{runs.source}: neither its name nor its trend says whether a higher {column!r} is "
        "better. Give --better higher or --better lower."
    )


def refuse_mixed_percentages(runs: "Runs", column: str, values: Floats) -> None:
    """Values up to 1 among percentages are fractions, if they fit the trend far better as such."""
    known = np.isfinite(values)
    small = known & (values > 0) & (values <= 1)
    if not (small.any() and 1 < values[known].max() <= 100):
        return
    design = np.column_stack([np.ones(len(runs)), np.log(runs.params), np.log(runs.tokens)])[known]
    both = np.column_stack([values, np.where(small, 100 * values, values)])[known]
    as_given, as_fractions = np.std(both - design @ np.linalg.lstsq(design, both)[0], axis=0)
    if as_fractions < as_given / 2:
        raise InputError(
            f"{runs.source}: {column!r} holds percentages, but looks like a fraction in "
            f"{listing(runs.names[small])}. Put all its rows on one scale."
        )


def chance_of(runs: "Runs", given: float | None) -> float | None:
    """The loss of an untrained model. `given` is in the column's own units.

    Without it, an error rate starts at its whole range, and a loss where its table says.
    """
    if given is None:
        kind = kinds.kind_of(runs.columns.get("loss", ""))
        if kind and kind.is_share:
            return next((top for top in (1.0, 100.0) if runs.loss.max() <= top), None)
        if runs.table is None or kind is not kinds.LOSS or not runs.table.matching(CHANCE_LOSS):
            return None
        stated = runs.table.numbers(runs.table.column(CHANCE_LOSS)).max()
        return float(stated) if runs.loss.min() < stated < np.inf else None
    chance = float(runs.scale.to_loss(np.asarray(given, float)))
    if not runs.loss.min() < chance < np.inf:
        raise InputError(
            f"{runs.source}: no run is better than the chance level of {given:g}. Give what an "
            "untrained model scores, in the column's units: ln K for a loss over K classes."
        )
    return chance
