"""Which recipe is the best, how surely, and the cheapest runs that would settle it."""

import dataclasses

import numpy as np

from fitting.compare.gaps import Gap
from fitting.compare.model import ComparisonModel, Recipe
from fitting.stats import intervals
from fitting.stats.best import probability_of_being_best

_MOST_SUGGESTIONS = 3
_HALVINGS, _REPEATS = 16, np.array([1, 2, 4, 8])
ENOUGH_CHANCE = 0.5


@dataclasses.dataclass(frozen=True)
class DecidingRun:
    """Train each of `recipes` at this size `repeats` times, with other seeds each time.

    Attributes:
      flops: Of one run.
      chance: That the interval of their difference then excludes zero. Under a half, no runs that
        cost half the target or less would do much better.
    """

    recipes: tuple[str, str]
    params: float
    tokens: float
    flops: float
    repeats: int
    chance: float


@dataclasses.dataclass(frozen=True)
class Decision:
    """`close` are the recipes that the `best` is not clearly better than, the closest first."""

    best: str
    probabilities: dict[str, float]
    close: tuple[str, ...]
    next_runs: tuple[DecidingRun, ...]


@dataclasses.dataclass(frozen=True)
class _Margin:
    """The leader against one other recipe. `run` is where their gap is read."""

    names: tuple[str, str]
    run: Recipe
    gap: Gap
    margin: float
    detour: float  # The margin goes by way of the baseline. What that changes is uncertain too.
    scale: float

    @classmethod
    def of(cls, model: ComparisonModel, leader: Recipe, recipe: Recipe, margin: float) -> "_Margin":
        gap, run = model.between(recipe, leader), leader if recipe is model.first else recipe
        budget = np.array([run.flops])
        (direct,), (deviation,) = gap.predict(run.log_sizes(budget))
        detour = 0.0
        if model.first not in (recipe, leader):
            detour = float((recipe.gaps(budget)[0] - leader.gaps(budget)[0])[0] - direct)
        scale = float(intervals.scale_of(np.hypot(deviation, detour)))
        return cls((leader.name, recipe.name), run, gap, margin, detour, scale)


def decide(
    model: ComparisonModel, log_losses: dict[str, float], risks: dict[str, float], level: float
) -> Decision:
    """`log_losses` are the recipes' ln(loss) at the target, from any zero, if they do not fail.

    A recipe with a risk of failing never leads one without.
    """
    leader, *others = sorted(model.recipes, key=lambda r: (r.name in risks, log_losses[r.name]))
    leads = [
        _Margin.of(model, leader, recipe, log_losses[recipe.name] - log_losses[leader.name])
        for recipe in others
    ]
    margins, scales = np.transpose([(0, 0), *((each.margin, each.scale) for each in leads)])
    # Half of each margin's variance is the leader's own.
    failing = np.array([risks.get(recipe.name, 0) for recipe in (leader, *others)])
    chances = probability_of_being_best(-margins, scales, correlation=0.5, risks=failing)
    close = [each for each in leads if each.margin < intervals.half_width(level) * each.scale]
    close.sort(key=lambda each: each.margin / each.scale)
    open_ = [each for each in close if not risks.keys() & set(each.names)]
    return Decision(
        leader.name,
        {recipe.name: p for recipe, p in zip((leader, *others), chances.tolist(), strict=True)},
        tuple(each.names[1] for each in close),
        tuple(_deciding_run(each, level) for each in open_[:_MOST_SUGGESTIONS]),
    )


def _deciding_run(lead: _Margin, level: float) -> DecidingRun:
    """The gap is taken as normal, so what a pair of runs would teach is known before its losses."""
    run, gap, margin = lead.run, lead.gap, lead.margin
    shares = 0.5 ** np.arange(_HALVINGS)  # Of the target's compute.
    log_sizes = run.log_sizes(run.flops * shares)
    covariance, noise = gap.covariance(log_sizes)
    # Runs near the target would settle the detour too.
    covariance += lead.detour**2 * np.exp(-np.abs(np.log(shares / shares[:, None])) / 3)
    learnt = covariance[0] ** 2 / (np.diag(covariance) + noise / _REPEATS[:, None])
    left = np.sqrt(np.maximum(covariance[0, 0] - learnt, 0) + noise[0])
    needed, moves = intervals.half_width(level) * intervals.scale_of(left), np.sqrt(learnt) + 1e-12
    chances = sum(
        intervals.cdf((m - needed) / intervals.scale_of(moves)) for m in (margin, -margin)
    )

    work, seen = log_sizes.sum(axis=0), gap.pairs.log_sizes.sum(axis=0)
    costs = 2 * _REPEATS[:, None] * shares
    # A target among the runs can simply be trained again. One beyond them is what is being spared.
    affordable = (costs <= 0.5) | (work <= seen.max())
    chances = np.where(affordable & (work >= min(seen.min(), work[2])), chances, -1)
    enough = chances >= (ENOUGH_CHANCE if (most := chances.max()) >= ENOUGH_CHANCE else 0.75 * most)
    repeats, at = np.unravel_index(np.where(enough, costs, np.inf).argmin(), costs.shape)
    params, tokens = (float(f"{value:.3g}") for value in np.exp(log_sizes[:, at]))
    flops = run.flops * params * tokens / (run.params * run.tokens)
    return DecidingRun(
        lead.names, params, tokens, flops, int(_REPEATS[repeats]), float(chances[repeats, at])
    )
