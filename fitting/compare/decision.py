"""Which recipe is the best, how surely, and the cheapest runs that would settle it."""

import dataclasses

import numpy as np

from fitting.compare.gaps import Gap
from fitting.compare.model import Field, Rival
from fitting.stats import student
from fitting.stats.arrays import Floats

_DRAWS, _FREEDOM = 20_000, 4
_MOST_CONTESTS = 3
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
class Verdict:
    """`close` are the recipes that the `best` is not clearly better than, the closest first."""

    best: str
    probabilities: dict[str, float]
    close: tuple[str, ...]
    next_runs: tuple[DecidingRun, ...]


@dataclasses.dataclass(frozen=True)
class _Contest:
    """The leader against one rival. `run` is where their gap is read."""

    names: tuple[str, str]
    run: Rival
    gap: Gap
    margin: float
    detour: float  # The margin goes by way of the baseline. What that changes is doubt too.
    scale: float

    @classmethod
    def of(cls, field: Field, leader: Rival, rival: Rival, margin: float) -> "_Contest":
        gap, run = field.between(rival, leader), leader if rival is field.first else rival
        budget = np.array([run.flops])
        (direct,), (deviation,) = gap.predict(run.places(budget))
        detour = 0.0
        if field.first not in (rival, leader):
            detour = float((rival.gaps(budget)[0] - leader.gaps(budget)[0])[0] - direct)
        scale = float(student.scale_of(np.hypot(deviation, detour)))
        return cls((leader.name, rival.name), run, gap, margin, detour, scale)


def judge(field: Field, heights: dict[str, float], level: float) -> Verdict:
    """`heights` are the recipes' ln(loss) at the target, from any zero."""
    leader, *others = sorted(field.rivals, key=lambda rival: heights[rival.name])
    contests = [
        _Contest.of(field, leader, rival, heights[rival.name] - heights[leader.name])
        for rival in others
    ]
    chances = _chances_of_being_best(*np.transpose([(c.margin, c.scale) for c in contests]))
    close = [each for each in contests if each.margin < student.half_width(level) * each.scale]
    close.sort(key=lambda each: each.margin / each.scale)
    return Verdict(
        leader.name,
        {rival.name: p for rival, p in zip((leader, *others), chances.tolist(), strict=True)},
        tuple(each.names[1] for each in close),
        tuple(_deciding_run(each, level) for each in close[:_MOST_CONTESTS]),
    )


def _chances_of_being_best(margins: Floats, scales: Floats) -> Floats:
    """The leader's, and then the others'. Half of each margin's variance is the leader's own."""
    random = np.random.default_rng(0)
    normal = random.normal(size=(len(margins) + 1, _DRAWS))
    tails = np.sqrt(_FREEDOM / random.chisquare(_FREEDOM, _DRAWS))
    behind = margins[:, None] + scales[:, None] * tails * (normal[1:] - normal[0]) / np.sqrt(2)
    winners = np.vstack([np.zeros(_DRAWS), behind]).argmin(axis=0)
    return np.bincount(winners, minlength=len(normal)) / _DRAWS


def _deciding_run(contest: _Contest, level: float) -> DecidingRun:
    """The gap is taken as normal, so what a pair of runs would teach is known before its losses."""
    run, gap, margin = contest.run, contest.gap, contest.margin
    shares = 0.5 ** np.arange(_HALVINGS)  # Of the target's compute.
    places = run.places(run.flops * shares)
    _, covariance, noise = gap.belief(places)
    # Runs near the target would settle the detour too.
    covariance += contest.detour**2 * np.exp(-np.abs(np.log(shares / shares[:, None])) / 3)
    learnt = covariance[0] ** 2 / (np.diag(covariance) + noise / _REPEATS[:, None])
    left = np.sqrt(np.maximum(covariance[0, 0] - learnt, 0) + noise[0])
    needed, moves = student.half_width(level) * student.scale_of(left), np.sqrt(learnt) + 1e-12
    chances = sum(student.cdf((m - needed) / student.scale_of(moves)) for m in (margin, -margin))

    work, seen = places.sum(axis=0), gap.pairs.places.sum(axis=0)
    costs = 2 * _REPEATS[:, None] * shares
    # A target among the runs can simply be trained again. One beyond them is what is being spared.
    affordable = (costs <= 0.5) | (work <= seen.max())
    chances = np.where(affordable & (work >= min(seen.min(), work[2])), chances, -1)
    enough = chances >= (ENOUGH_CHANCE if (most := chances.max()) >= ENOUGH_CHANCE else 0.75 * most)
    repeats, at = np.unravel_index(np.where(enough, costs, np.inf).argmin(), costs.shape)
    params, tokens = (float(f"{value:.3g}") for value in np.exp(places[:, at]))
    flops = run.flops * params * tokens / (run.params * run.tokens)
    return DecidingRun(
        contest.names, params, tokens, flops, int(_REPEATS[repeats]), float(chances[repeats, at])
    )
