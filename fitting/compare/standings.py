"""The answer of `compare`, as data."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitting.compare.decision import DecidingRun
from fitting.compare.model import Field, Rival
from fitting.stats.arrays import Floats
from fitting.tables.recipes import Recipes
from fitting.tables.runs import positive

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standing:
    """One recipe at the target. With a metric, the losses and differences are the metric's.

    Attributes:
      difference: Its loss minus the baseline's.
      compute_multiplier: How many times this compute the baseline needs to match it. None, like
        either end of its interval, if that is beyond 10,000 times either way.
      crossing_flops: The last budget at which its curve crosses the baseline's, if it does from the
        smallest runs to 100 times the target. `leads_after_crossing` says which way.
      pairs: How many pairs of its runs and the baseline's the difference rests on.
    """

    recipe: str
    params: float
    tokens: float
    loss: float
    low: float
    high: float
    difference: float
    difference_low: float
    difference_high: float
    probability_best: float
    compute_multiplier: float | None
    compute_multiplier_low: float | None
    compute_multiplier_high: float | None
    crossing_flops: float | None
    leads_after_crossing: bool | None
    pairs: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Standings:
    """`recipes` are the best first, and `comparison[name]` is one of them.

    Attributes:
      params, tokens, flops: The baseline's run. Given a budget, each recipe has its own best size.
      decided: Whether the interval of the `best` recipe's lead over each other one excludes zero.
      close: The recipes for which it does not. `next_runs` would settle the closest.
      reach: How many times beyond the baseline's runs the target lies.
    """

    recipes: tuple[Standing, ...]
    baseline: str
    best: str
    decided: bool
    close: tuple[str, ...]
    next_runs: tuple[DecidingRun, ...]
    params: float
    tokens: float
    flops: float
    reach: float
    level: float
    predictor: str
    warnings: list[str]
    table: Recipes = dataclasses.field(repr=False)
    field: Field = dataclasses.field(repr=False)

    def __getitem__(self, recipe: str) -> Standing:
        name = self.table.find(recipe)
        return next(standing for standing in self.recipes if standing.recipe == name)

    def differences(self, recipe: str, flops: ArrayLike) -> Floats:
        """(3, budgets): the difference and its interval, at the target's tokens per parameter."""
        budgets = np.atleast_1d(positive("flops", flops))
        return _differences(self.table, self.field, self._rival(recipe), budgets, self.level)

    def observed(self, recipe: str) -> Floats:
        """(3, pairs): the params, FLOPs and difference of the pairs of runs that it rests on."""
        rival = self._rival(recipe)
        if rival.gap is None:
            return np.empty((3, 0))
        params, tokens = np.exp(rival.gap.pairs.places)
        loss, unscaled = rival.baseline.loss(params, tokens), self.table.scale.from_loss
        flops = rival.flops * params * tokens / (rival.params * rival.tokens)
        return np.array(
            [params, flops, unscaled(loss * np.exp(rival.gap.pairs.gaps)) - unscaled(loss)]
        )

    def to_dict(self) -> dict[str, Any]:
        """What `foretrain compare --json` prints."""
        own = {name: value for name, value in vars(self).items() if name not in ("table", "field")}
        return {
            "format_version": FORMAT_VERSION,
            **own,
            "recipes": list(map(dataclasses.asdict, self.recipes)),
            "next_runs": list(map(dataclasses.asdict, self.next_runs)),
            "by": self.table.by,
            "metric": self.table.metric,
            "better": self.table.scale.better,
            "runs": len(self.table.runs),
            "read": self.table.runs.reading.to_dict(),
        }

    def _rival(self, recipe: str) -> Rival:
        name = self.table.find(recipe)
        return next(rival for rival in self.field.rivals if rival.name == name)


def _differences(table: Recipes, field: Field, rival: Rival, flops: Floats, level: float) -> Floats:
    height, unscaled = field.first.baseline_heights(flops), table.scale.from_loss
    own = unscaled(np.exp(height + field.lead(rival, flops, level).clip(-50, 50)))
    middle, *ends = own - unscaled(np.exp(height))
    return np.array([middle, *np.sort(ends, axis=0)])


def standing_of(
    table: Recipes, field: Field, rival: Rival, lead: Floats, probability: float, level: float
) -> Standing:
    budget, first = np.array([rival.flops]), field.first
    span = np.hypot(first.baseline_span(budget, level)[:, 0], lead[2] - lead[0]).clip(max=50)
    heights = first.baseline_heights(budget) + lead[0] + np.array([0, -span[0], span[1]])
    loss, *ends = table.scale.from_loss(np.exp(heights)).tolist()
    difference = _differences(table, field, rival, budget, level)[:, 0].tolist()
    multiplier, most, least = map(field.multiplier, lead.tolist())
    crossing = field.crossing(rival, level) or (None, None)
    return Standing(
        recipe=rival.name,
        params=rival.params,
        tokens=rival.tokens,
        loss=loss,
        low=min(ends),
        high=max(ends),
        difference=difference[0],
        difference_low=difference[1],
        difference_high=difference[2],
        probability_best=probability,
        compute_multiplier=multiplier,
        compute_multiplier_low=least,
        compute_multiplier_high=most,
        crossing_flops=crossing[0],
        leads_after_crossing=crossing[1],
        pairs=len(rival.gap.pairs.gaps) if rival.gap else len(rival.ladder.runs),
    )
