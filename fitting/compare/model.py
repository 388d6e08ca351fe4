"""Each recipe against the baseline, along the line of runs that leads to the target."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fitting.compare.gaps import Gap, GapPrior
from fitting.compare.pairs import pair_up
from fitting.laws.frontier import Frontier, crossing
from fitting.laws.targets import Target
from fitting.predict.posterior import Posterior
from fitting.predict.priors import choose_kind, shipped_prior
from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.tables.recipes import Ladder, Recipes
from fitting.tables.runs import Runs
from fitting.tables.scales import chance_of

_FURTHEST_MULTIPLIER = 1e4
_CROSSINGS_BEYOND = 100  # Times the target's compute.
_SAME_COST = 0.02
_OWN_SIZE = 2  # A gap may move the best size by this factor. Further out it is a guess.


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A recipe, whose run at the target has `params` and `tokens`. The baseline's `gap` is None.

    Other budgets scale the params and the tokens alike.
    """

    name: str
    ladder: Ladder
    baseline: Posterior
    gap: Gap | None
    params: float
    tokens: float
    flops: float

    def log_sizes(self, flops: Floats) -> Floats:
        """(2, budgets)."""
        return np.log([[self.params], [self.tokens]]) + np.log(flops / self.flops) / 2

    def baseline_log_loss(self, flops: Floats) -> Floats:
        return np.log(self.baseline.loss(*np.exp(self.log_sizes(flops))))

    def baseline_span(self, flops: Floats, level: float) -> Floats:
        """(2, budgets): how far the ends of the baseline's interval lie from its ln(loss)."""
        params, tokens = np.exp(self.log_sizes(flops))
        ends = self.baseline.interval(params, tokens, None, flops, level)
        return np.log(ends) - self.baseline_log_loss(flops)

    def gaps(self, flops: Floats) -> tuple[Floats, Floats]:
        """To the baseline at the same size and data: the centre and the scale of a Student's t."""
        if self.gap is None:
            return np.zeros_like(flops), np.zeros_like(flops)
        mean, deviation = self.gap.predict(self.log_sizes(flops))
        return mean, intervals.scale_of(deviation)


@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonModel:
    """All the recipes. `recipes` include the baseline, which is `first`."""

    first: Recipe
    recipes: list[Recipe]
    constants: GapPrior

    @classmethod
    def of(
        cls,
        table: Recipes,
        baseline: str,
        target: Target,
        sizes: Mapping[str, Target],
        prior: str | None,
        constants: GapPrior,
    ) -> "ComparisonModel":
        """`sizes` are the runs on which some recipes spend the target's budget."""
        base = table.ladders[baseline]
        predictor = Posterior.of(
            base.runs, shipped_prior(), choose_kind(base.runs, prior), chance_of(base.runs, None)
        )

        def make(name: str, ladder: Ladder) -> Recipe:
            is_first = name == baseline
            gap = None if is_first else Gap.of(pair_up(ladder, base, predictor.loss), constants)
            factor = base.runs.flops_factor * _relative_cost(ladder.runs, base.runs)
            params, tokens = (own := sizes.get(name, target)).run(predictor.loss, factor)
            if gap is not None and own.flops is not None:
                near: dict[str, Any] = {
                    "min_params": params / _OWN_SIZE,
                    "max_params": params * _OWN_SIZE,
                }
                frontier = Frontier(functools.partial(_surface, predictor, gap), factor, **near)
                params = float(frontier.params(own.flops))
                tokens = own.flops / factor / params
            flops = target.flops or base.runs.flops_factor * params * tokens
            return Recipe(name, ladder, predictor, gap, params, tokens, float(flops))

        recipes = {name: make(name, ladder) for name, ladder in table.ladders.items()}
        return cls(recipes[baseline], list(recipes.values()), constants)

    def between(self, one: Recipe, other: Recipe) -> Gap:
        """From their own pairs of runs. If `one` is the baseline, its sign is reversed."""
        if self.first in (one, other):
            gap = one.gap or other.gap
            assert gap is not None
            return gap
        return Gap.of(pair_up(one.ladder, other.ladder, self.first.baseline.loss), self.constants)

    def difference(self, recipe: Recipe, flops: Floats, level: float) -> Floats:
        """(3, budgets): its ln(loss) above the baseline's, and the ends of that interval."""
        mean, scale = recipe.gaps(flops)
        mean = mean + recipe.baseline_log_loss(flops) - self.first.baseline_log_loss(flops)
        # The same share of a higher loss is more nats.
        of_the_level = mean * np.ptp(self.first.baseline_span(flops, level), axis=0) / 2
        half = np.hypot(intervals.half_width(level) * scale, of_the_level)
        return np.array([mean, mean - half, mean + half])

    def multiplier(self, difference: float) -> float | None:
        """The baseline's compute that moves its ln(loss) by `difference`, over the target's."""
        first = self.first
        wanted = first.baseline_log_loss(np.array([first.flops]))[0] + difference
        sign = 1 if difference < 0 else -1
        flops = crossing(
            lambda budgets: sign * (first.baseline_log_loss(budgets) - wanted) <= 0,
            first.flops,
            first.flops * _FURTHEST_MULTIPLIER**sign,
        )
        return 1.0 if difference == 0 else flops and flops / first.flops

    def crossing(self, recipe: Recipe, level: float) -> tuple[float, bool] | None:
        """The last budget at which its curve crosses the baseline's, and if it then leads.

        Curves that cannot be told apart at any budget cross by chance, which does not count.
        """
        if recipe.gap is None:
            return None
        work = recipe.gap.pairs.log_sizes.sum(axis=0) - np.log(recipe.params * recipe.tokens)
        ends = min(work.min(), 0), max(work.max(), np.log(_CROSSINGS_BEYOND))
        logs = np.log(recipe.flops) + np.linspace(*ends, 97)
        mean, low, high = self.difference(recipe, np.exp(logs), level)
        clear = np.flatnonzero((low > 0) | (high < 0))
        changes = np.flatnonzero(mean[:-1] * mean[1:] < 0)
        if not (len(clear) and len(changes)):
            return None
        at = changes[-1]
        share = mean[at] / (mean[at] - mean[at + 1])
        return float(np.exp(logs[at] + share * (logs[1] - logs[0]))), bool(mean[at + 1] < 0)


def _surface(predictor: Posterior, gap: Gap, params: Floats, tokens: Floats, _: Any) -> Floats:
    loss = predictor.loss(params, tokens)
    log_sizes = np.log(np.reshape(np.broadcast_arrays(params, tokens), (2, -1)))
    return loss * np.exp(gap.mean(log_sizes).clip(-5, 5).reshape(loss.shape))


def _relative_cost(runs: Runs, baseline: Runs) -> float:
    """FLOPs per parameter per datum over the baseline's, at the largest size that both reach."""
    size = min(runs.params.max(), baseline.params.max())
    own, theirs = (
        (r.flops / r.params / r.tokens)[np.abs(np.log(r.params / size)).argmin()]
        for r in (runs, baseline)
    )
    return 1.0 if abs(np.log(own / theirs)) < _SAME_COST else float(own / theirs)
