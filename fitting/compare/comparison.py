"""`compare`: which recipe wins at a target, and by how much."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fitting.compare.decision import DecidingRun, decide
from fitting.compare.gaps import GapPrior
from fitting.compare.model import ComparisonModel, Recipe
from fitting.compare.stability import Instability, find_instabilities
from fitting.compare.summaries import of_comparison
from fitting.laws.targets import Target
from fitting.predict import trust
from fitting.stats.arrays import Floats
from fitting.stats.outliers import DIVERGED
from fitting.stats.threads import one_thread
from fitting.tables.recipes import Recipes, read_recipes
from fitting.tables.runs import check_level, decades_beyond, positive
from foretrain.io.errors import InputError, listing
from foretrain.io.numbers import Number
from foretrain.io.paths import PathLike
from foretrain.io.readings import refuse_reading_again
from foretrain.io.tables import TableLike

if TYPE_CHECKING:
    from fitting.compare.figures import ComparisonFigures

FORMAT_VERSION = 1
_FEW_PAIRS = 4
_SUSPECT_GAP = 0.15  # In ln(loss): more than a better optimiser or block has ever been worth.
SAME_YARDSTICK = (
    "Losses on different validation sets or tokenisers cannot be compared. If the recipes differ "
    "in either, compare a score or bits per byte on one common set, with --metric."
)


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
class Comparison:
    """The recipes at a target. `compare` makes it.

    `recipes` are the best first, and `comparison[name]` is one of them.

    Attributes:
      params, tokens, flops: The baseline's run. Given a budget, each recipe has its own best size.
      decided: Whether the interval of the `best` recipe's lead over each other one excludes zero.
      close: The recipes for which it does not. `next_runs` would settle the closest.
      reach: How many times beyond the baseline's runs the target lies.
      unstable: The recipes whose largest runs failed. Each comes last, and its loss and difference
        are for a run that does not.
      field: The model that all this comes from.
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
    field: ComparisonModel = dataclasses.field(repr=False)
    unstable: tuple[Instability, ...] = ()

    def __getitem__(self, recipe: str) -> Standing:
        name = self.table.find(recipe)
        return next(standing for standing in self.recipes if standing.recipe == name)

    def differences(self, recipe: str, flops: ArrayLike) -> Floats:
        """(3, budgets): the difference and its interval, at the target's tokens per parameter."""
        budgets = np.atleast_1d(positive("flops", flops))
        gaps = self.field.difference(self._recipe(recipe), budgets, self.level)
        return _differences(self.table, self.field, gaps, budgets)

    def observed(self, recipe: str) -> Floats:
        """(3, pairs): the params, FLOPs and difference of the pairs of runs that it rests on."""
        own = self._recipe(recipe)
        if own.gap is None:
            return np.empty((3, 0))
        params, tokens = np.exp(own.gap.pairs.log_sizes)
        loss, unscaled = own.baseline.loss(params, tokens), self.table.scale.from_loss
        flops = own.flops * params * tokens / (own.params * own.tokens)
        return np.array(
            [params, flops, unscaled(loss * np.exp(own.gap.pairs.gaps)) - unscaled(loss)]
        )

    @property
    def plot(self) -> "ComparisonFigures":
        """Matplotlib figures: `comparison.plot.differences()` and `.standings()`."""
        from fitting.compare.figures import ComparisonFigures  # Matplotlib is slow to import.

        return ComparisonFigures(self)

    def write_report(self, path: PathLike) -> None:
        """Writes one self-contained page."""
        from fitting.reports.pages import write_about

        answers = of_comparison(self)
        write_about(path, "compare.html", self.table.runs, comparison=self, answers=answers)

    def to_dict(self) -> dict[str, Any]:
        """What `foretrain compare --json` prints."""
        own = {name: value for name, value in vars(self).items() if name not in ("table", "field")}
        return {
            "format_version": FORMAT_VERSION,
            **own,
            "recipes": list(map(dataclasses.asdict, self.recipes)),
            "next_runs": list(map(dataclasses.asdict, self.next_runs)),
            "unstable": list(map(dataclasses.asdict, self.unstable)),
            "by": self.table.by,
            "metric": self.table.metric,
            "better": self.table.scale.better,
            "runs": len(self.table.runs),
            "read": self.table.runs.reading.to_dict(),
        }

    def _recipe(self, recipe: str) -> Recipe:
        name = self.table.find(recipe)
        return next(each for each in self.field.recipes if each.name == name)


@one_thread()
def compare(
    runs: Recipes | TableLike,
    by: str | None = None,
    *,
    baseline: str | None = None,
    params: Number | None = None,
    tokens: Number | None = None,
    flops: Number | None = None,
    sizes: Mapping[str, tuple[float, float]] | None = None,
    metric: str | None = None,
    prior: str | None = None,
    level: Number = 0.8,
    constants: GapPrior | None = None,
    **reading: Any,
) -> Comparison:
    """Each recipe's loss at a target, and its difference from the baseline's with an interval.

    Args:
      runs: A path or a DataFrame. Or `read_recipes(…)`, which takes `by`, `metric` and options.
      by: The column that names each run's recipe.
      baseline: By default a recipe called baseline, or else the table's first.
      params, tokens: The run to compare them at.
      flops: Or a budget, which each recipe spends on its own best size.
      sizes: With `flops`, the params and tokens that some recipes spend it on instead.
      metric: A column to compare in place of the loss, such as a benchmark's score.
      prior: For the baseline's loss, as in `fit`.
      level: The probability of intervals.
      constants: In place of the shipped prior of the gaps.
      reading: For a table, the options of `read_recipes`, such as `better` and `where`.
    """
    target, level = Target(params, tokens, flops), check_level(level)
    if isinstance(runs, Recipes) and by is None and metric is None:
        refuse_reading_again(reading)
        table = runs
    elif not isinstance(runs, Recipes) and by is not None:
        table = read_recipes(runs, by, metric=metric, **reading)
    else:
        raise InputError(
            "Give a table and its column of recipes as `by`, or read_recipes(…) alone."
        )
    constants = constants or GapPrior()
    constants = constants.for_scores() if table.scale.better == "higher" else constants
    if sizes and flops is None:
        raise InputError("sizes say how a budget is spent. Give it as flops.")
    own = {table.find(name): Target(n, d, None) for name, (n, d) in (sizes or {}).items()}

    def answer(recipes: Recipes) -> Comparison:
        model = ComparisonModel.of(recipes, table.find(baseline), target, own, prior, constants)
        return _comparison(recipes, model, level)

    found = answer(table)
    if table.otherwise is not None:
        other = answer(dataclasses.replace(table, ladders=table.otherwise))
        if other.best != found.best and (other.decided or found.decided):
            raise InputError(
                f"{table.runs.source}: {found.best} or {other.best} wins, by whether "
                f"{listing(map(repr, table.doubtful))} is a setting, whose best value counts, or "
                "numbers repeats, whose median does. Say which, with --setting or --repeat."
            )
    return found


def _comparison(table: Recipes, model: ComparisonModel, level: float) -> Comparison:
    first, budget = model.first, np.array([model.first.flops])
    gaps = {recipe.name: model.difference(recipe, budget, level)[:, 0] for recipe in model.recipes}
    unstable = tuple(find_instabilities(model))
    risks = {each.recipe: each.risk for each in unstable}
    for name, gap in gaps.items():  # A run that fails ends at least this much higher.
        if name != first.name:
            gap += DIVERGED * np.array([0, -(first.name in risks), name in risks])
    decision = decide(model, {name: gap[0] for name, gap in gaps.items()}, risks, level)
    standings = [
        _standing(
            table, model, recipe, gaps[recipe.name], decision.probabilities[recipe.name], level
        )
        for recipe in sorted(model.recipes, key=lambda r: (r.name in risks, gaps[r.name][0]))
    ]
    run = np.array([[first.params], [first.tokens], [first.flops]])
    reach = 10 ** decades_beyond(first.ladder.runs, *run)
    return Comparison(
        recipes=tuple(standings),
        baseline=first.name,
        best=decision.best,
        decided=not decision.close and decision.best not in risks,
        close=decision.close,
        next_runs=decision.next_runs,
        params=first.params,
        tokens=first.tokens,
        flops=first.flops,
        reach=float(reach[0]),
        level=level,
        predictor=first.baseline.name,
        warnings=[
            *map(str, unstable),
            *_about_yardsticks(table, {name: gap[0] for name, gap in gaps.items()}),
            *_about_pairs(model),
            *trust.cautions(first.ladder.runs, run[0], run[1], reach),
            *table.runs.warnings,
        ],
        table=table,
        field=model,
        unstable=unstable,
    )


def _differences(table: Recipes, model: ComparisonModel, gaps: Floats, flops: Floats) -> Floats:
    """From gaps in ln(loss) to differences in the table's units."""
    log_loss, unscaled = model.first.baseline_log_loss(flops), table.scale.from_loss
    own = unscaled(np.exp(log_loss + gaps.clip(-50, 50)))
    middle, *ends = own - unscaled(np.exp(log_loss))
    return np.array([middle, *np.sort(ends, axis=0)])


def _standing(
    table: Recipes,
    model: ComparisonModel,
    recipe: Recipe,
    gap: Floats,
    probability: float,
    level: float,
) -> Standing:
    budget, first = np.array([recipe.flops]), model.first
    span = np.hypot(first.baseline_span(budget, level)[:, 0], np.abs(gap[1:] - gap[0])).clip(max=50)
    log_losses = first.baseline_log_loss(budget) + gap[0] + np.array([0, -span[0], span[1]])
    loss, *ends = table.scale.from_loss(np.exp(log_losses)).tolist()
    difference = _differences(table, model, gap[:, None], budget)[:, 0].tolist()
    multiplier, most, least = map(model.multiplier, gap.tolist())
    crossing = model.crossing(recipe, level) or (None, None)
    return Standing(
        recipe=recipe.name,
        params=recipe.params,
        tokens=recipe.tokens,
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
        pairs=len(recipe.gap.pairs.gaps) if recipe.gap else len(recipe.ladder.runs),
    )


def _about_yardsticks(table: Recipes, gaps: dict[str, float]) -> Iterator[str]:
    if table.metric is not None:
        return
    far = [name for name, gap in gaps.items() if abs(gap) > _SUSPECT_GAP]
    if table.yardsticks:
        yield f"The runs differ in {listing(map(repr, table.yardsticks))}. {SAME_YARDSTICK}"
    elif far:
        yield f"The loss of {listing(far)} is very far from the baseline's. {SAME_YARDSTICK}"


def _about_pairs(model: ComparisonModel) -> Iterator[str]:
    pairs = {recipe.name: recipe.gap.pairs for recipe in model.recipes if recipe.gap}
    if few := [name for name, own in pairs.items() if len(own.gaps) < _FEW_PAIRS]:
        yield (
            f"Under {_FEW_PAIRS} runs of {listing(few)} pair with the baseline's, so how the "
            "difference moves with scale is mostly the prior's guess. Train both at more sizes."
        )
    if moved := [name for name, own in pairs.items() if np.median(own.shift_errors) > 1e-3]:
        yield (
            f"The runs of {listing(moved)} have other sizes or data than the baseline's, and were "
            "moved along its law to pair them. Runs at the same sizes would narrow the interval."
        )
    odd = [name for own in pairs.values() for name in own.odd]
    if odd := list(dict.fromkeys([*odd, *model.first.baseline.diverged.names])):
        yield f"Left out, as diverged or far from the rest ({len(odd):,}): {listing(odd, 8)}."
