"""Which recipe is the best, how surely, and the cheapest runs that would settle it."""

import dataclasses

import numpy as np

from fitting import student
from fitting.gaps import Gap
from fitting.laws import Floats
from fitting.rivals import Field, Rival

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
        cost less than the target would do better.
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


def judge(field: Field, heights: dict[str, float], level: float) -> Verdict:
    """`heights` are the recipes' ln(loss) at the target, from any zero."""
    leader, *others = sorted(field.rivals, key=lambda rival: heights[rival.name])
    margins = np.array([heights[rival.name] - heights[leader.name] for rival in others])
    gaps = [field.between(rival, leader) for rival in others]
    # A gap to the baseline is read where the other recipe's run lies, as its difference is.
    runs = [leader if rival is field.first else rival for rival in others]
    deviations = []
    for rival, gap, run in zip(others, gaps, runs, strict=True):
        budget = np.array([run.flops])
        direct, deviation = gap.predict(run.places(budget))
        # The margin goes by way of the baseline. What that changes is doubt too.
        detour = rival.gaps(budget)[0] - leader.gaps(budget)[0] - direct
        deviations.append(np.hypot(deviation, detour * (field.first not in (rival, leader)))[0])
    scales = student.scale_of(np.array(deviations))
    clarity = margins / scales
    close = [i for i in np.argsort(clarity) if clarity[i] < student.half_width(level)]
    names = [rival.name for rival in (leader, *others)]
    return Verdict(
        leader.name,
        dict(zip(names, _chances_of_being_best(margins, scales).tolist(), strict=True)),
        tuple(others[i].name for i in close),
        tuple(
            _deciding_run((leader.name, others[i].name), runs[i], gaps[i], margins[i], level)
            for i in close[:_MOST_CONTESTS]
        ),
    )


def _chances_of_being_best(margins: Floats, scales: Floats) -> Floats:
    """The leader's, and then the others'. Half of each margin's variance is the leader's own."""
    random = np.random.default_rng(0)
    normal = random.normal(size=(len(margins) + 1, _DRAWS))
    tails = np.sqrt(_FREEDOM / random.chisquare(_FREEDOM, _DRAWS))
    behind = margins[:, None] + scales[:, None] * tails * (normal[1:] - normal[0]) / np.sqrt(2)
    winners = np.vstack([np.zeros(_DRAWS), behind]).argmin(axis=0)
    return np.bincount(winners, minlength=len(normal)) / _DRAWS


def _deciding_run(
    names: tuple[str, str], run: Rival, gap: Gap, margin: float, level: float
) -> DecidingRun:
    """The gap is taken as normal, so what a pair of runs would teach is known before its losses."""
    shares = 0.5 ** np.arange(_HALVINGS)  # Of the target's compute.
    places = run.places(run.flops * shares)
    _, covariance, noise = gap.belief(places)
    learnt = covariance[0] ** 2 / (np.diag(covariance) + noise / _REPEATS[:, None])
    left = np.sqrt(np.maximum(covariance[0, 0] - learnt, 0) + noise[0])
    needed, moves = student.half_width(level) * student.scale_of(left), np.sqrt(learnt) + 1e-12
    chances = sum(student.cdf((m - needed) / student.scale_of(moves)) for m in (margin, -margin))

    work, seen = places.sum(axis=0), gap.pairs.places.sum(axis=0)
    costs = 2 * _REPEATS[:, None] * shares
    # A target among the runs can simply be trained again. One beyond them is what is being spared.
    affordable = (costs <= 1) | (work <= seen.max())
    chances = np.where(affordable & (work >= min(seen.min(), work[1])), chances, -1)
    enough = chances >= min(ENOUGH_CHANCE, 0.95 * chances.max())
    repeats, at = np.unravel_index(np.where(enough, costs, np.inf).argmin(), costs.shape)
    params, tokens = (float(f"{value:.3g}") for value in np.exp(places[:, at]))
    flops = run.flops * params * tokens / (run.params * run.tokens)
    return DecidingRun(
        names, params, tokens, flops, int(_REPEATS[repeats]), float(chances[repeats, at])
    )
