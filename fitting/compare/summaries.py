"""A comparison as sentences and small tables."""

import math
from typing import TYPE_CHECKING

from fitting.compare.decision import ENOUGH_CHANCE
from fitting.reports.wording import Summary, compute, count, span_text
from foretrain.io.errors import listing

if TYPE_CHECKING:
    from fitting.compare.comparison import Comparison, Standing


def of_comparison(comparison: "Comparison") -> list[Summary]:
    interval, figure = f"{100 * comparison.level:g}% interval", comparison.table.metric or "loss"
    header = [comparison.table.by, figure, interval, "difference", interval, "chance of best"]
    rows = [
        _row(standing, standing.recipe == comparison.baseline) for standing in comparison.recipes
    ]
    header.append("compute multiplier")
    if len({count(standing.params) for standing in comparison.recipes}) > 1:
        header.append("best size")
        for row, standing in zip(rows, comparison.recipes, strict=True):
            row.append(count(standing.params))
    remarks = [
        f"The difference is from {comparison.baseline}, and {comparison.table.scale.better} is "
        f"better. The multiplier is the compute that {comparison.baseline} needs to match each.",
        *(_crossing(comparison, each) for each in comparison.recipes if each.crossing_flops),
    ]
    first = Summary(verdict(comparison) + _margin(comparison), header, rows, remarks)
    return [first, _next_runs(comparison)] if comparison.next_runs else [first]


def verdict(comparison: "Comparison") -> str:
    at = f"{compute(comparison.flops)} FLOPs"
    if len({count(standing.params) for standing in comparison.recipes}) == 1:
        at = f"{count(comparison.params)} parameters on {count(comparison.tokens)} tokens ({at})"
    chance = _chance(comparison.recipes[0].probability_best)
    unstable = [each.recipe for each in comparison.unstable]
    if doubted := [name for name in (comparison.best, *comparison.close) if name in unstable]:
        return (
            f"The largest runs of {listing(doubted, 6)} failed, so at {at} the runs cannot decide. "
            f"The likeliest to be best is {comparison.best}, at {chance}."
        )
    if comparison.decided:
        return f"At {at}, {comparison.best} is the best, with a probability of {chance}."
    return (
        f"At {at}, the runs cannot decide: {comparison.best} is not clearly better than "
        f"{listing(comparison.close, 6)}. "
        f"The likeliest to be best is {comparison.best}, at {chance}."
    )


def _margin(comparison: "Comparison") -> str:
    """Of the best recipe other than the baseline."""
    other = next(each for each in comparison.recipes if each.recipe != comparison.baseline)
    difference, interval = _row(other, False)[3:5]
    return (
        f" The difference of {other.recipe} from {comparison.baseline} is {difference} "
        f"({100 * comparison.level:g}% interval {interval})."
    )


def _chance(probability: float) -> str:
    return (
        "under 1%"
        if probability < 0.01
        else "over 99%"
        if probability > 0.99
        else f"{probability:.0%}"
    )


def _row(standing: "Standing", is_baseline: bool) -> list[str]:
    level = [standing.recipe, f"{standing.loss:#.4g}", span_text(standing.low, standing.high)]
    if is_baseline:
        return [*level, "baseline", "", _chance(standing.probability_best), ""]
    low, high = standing.difference_low, standing.difference_high
    places = max(0, 1 - math.floor(math.log10((high - low) / 2 + 1e-12)))

    def times(multiplier: float | None, beyond: str) -> str:
        return beyond if multiplier is None else f"{float(f'{multiplier:.3g}'):g}"

    multiplier = "out of reach"
    if standing.compute_multiplier is not None:
        least = times(standing.compute_multiplier_low, "0")
        most = times(standing.compute_multiplier_high, "no limit")
        multiplier = f"{times(standing.compute_multiplier, '')}x ({least} to {most})"
    return [
        *level,
        f"{standing.difference:+.{places}f}",
        f"{low:+.{places}f} to {high:+.{places}f}",
        _chance(standing.probability_best),
        multiplier,
    ]


def _crossing(comparison: "Comparison", standing: "Standing") -> str:
    names = standing.recipe, comparison.baseline
    winner, loser = names if standing.leads_after_crossing else names[::-1]
    budget = float(f"{standing.crossing_flops:.2g}")
    return f"The curves cross: {winner} overtakes {loser} near {compute(budget)} FLOPs."


def _next_runs(comparison: "Comparison") -> Summary:
    rows = [
        (
            " and ".join(run.recipes),
            *(count(run.params), count(run.tokens), str(run.repeats)),
            *(compute(2 * run.repeats * run.flops), f"{run.chance:.0%}"),
        )
        for run in comparison.next_runs
    ]
    remarks = []
    if any(run.chance < ENOUGH_CHANCE for run in comparison.next_runs):
        remarks.append(
            "Where the chance is under a half, no runs for half the target's compute do much "
            "better. Such recipes are close enough to choose between on other grounds."
        )
    header = ("train", "parameters", "tokens", "seeds", "FLOPs in all", "chance of deciding")
    return Summary("These are the cheapest runs that may decide it.", header, rows, remarks)
