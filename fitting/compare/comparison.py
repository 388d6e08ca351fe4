"""`compare`: which recipe wins at a target, and by how much."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fitting.compare.decision import judge
from fitting.compare.gaps import GapPrior
from fitting.compare.model import Field
from fitting.compare.standings import Standings, standing_of
from fitting.compare.summaries import of_comparison
from fitting.laws.targets import Target
from fitting.predict import trust
from fitting.predict.calibration import decades_beyond
from fitting.tables.recipes import Recipes, read_recipes
from fitting.tables.runs import check_level
from foretrain.io.errors import InputError, listing
from foretrain.io.paths import PathLike
from foretrain.io.tables import TableLike

if TYPE_CHECKING:
    from fitting.compare.figures import ComparisonFigures

_FEW_PAIRS = 4
_SUSPECT_GAP = 0.15  # In ln(loss): more than a better optimiser or block has ever been worth.
SAME_YARDSTICK = (
    "Losses on different validation sets or tokenisers cannot be compared. If the recipes differ "
    "in either, compare a score or bits per byte on one common set, with --metric."
)


class Comparison(Standings):
    """The recipes at a target. `compare` makes it."""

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


def compare(
    runs: Recipes | TableLike,
    by: str | None = None,
    *,
    baseline: str | None = None,
    params: float | None = None,
    tokens: float | None = None,
    flops: float | None = None,
    sizes: Mapping[str, tuple[float, float]] | None = None,
    metric: str | None = None,
    prior: str | None = None,
    level: float = 0.8,
    constants: GapPrior | None = None,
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
    """
    target, level = Target(params, tokens, flops), check_level(level)
    if isinstance(runs, Recipes) and by is None and metric is None:
        table = runs
    elif not isinstance(runs, Recipes) and by is not None:
        table = read_recipes(runs, by, metric=metric)
    else:
        raise InputError(
            "Give a table and its column of recipes as `by`, or read_recipes(…) alone."
        )
    constants = constants or GapPrior()
    constants = constants.for_scores() if table.scale.better == "higher" else constants
    if sizes and flops is None:
        raise InputError("sizes say how a budget is spent. Give it as flops.")
    own = {table.find(name): Target(n, d, None) for name, (n, d) in (sizes or {}).items()}
    field = Field.of(table, table.find(baseline), target, own, prior, constants)
    first, budget = field.first, np.array([field.first.flops])
    leads = {rival.name: field.lead(rival, budget, level)[:, 0] for rival in field.rivals}
    verdict = judge(field, {name: lead[0] for name, lead in leads.items()}, level)
    standings = [
        standing_of(
            table, field, rival, leads[rival.name], verdict.probabilities[rival.name], level
        )
        for rival in sorted(field.rivals, key=lambda rival: leads[rival.name][0])
    ]
    run = np.array([[first.params], [first.tokens], [first.flops]])
    reach = 10 ** decades_beyond(first.ladder.runs, *run)
    return Comparison(
        recipes=tuple(standings),
        baseline=first.name,
        best=verdict.best,
        decided=not verdict.close,
        close=verdict.close,
        next_runs=verdict.next_runs,
        params=first.params,
        tokens=first.tokens,
        flops=first.flops,
        reach=float(reach[0]),
        level=level,
        predictor=first.baseline.name,
        warnings=[
            *_about_yardsticks(table, {name: lead[0] for name, lead in leads.items()}),
            *_about_pairs(field),
            *trust.cautions(first.ladder.runs, run[0], run[1], reach),
            *table.runs.warnings,
        ],
        table=table,
        field=field,
    )


def _about_yardsticks(table: Recipes, leads: dict[str, float]) -> Iterator[str]:
    if table.metric is not None:
        return
    far = [name for name, lead in leads.items() if abs(lead) > _SUSPECT_GAP]
    if table.yardsticks:
        yield f"The runs differ in {listing(map(repr, table.yardsticks))}. {SAME_YARDSTICK}"
    elif far:
        yield f"The loss of {listing(far)} is very far from the baseline's. {SAME_YARDSTICK}"
    else:
        yield SAME_YARDSTICK


def _about_pairs(field: Field) -> Iterator[str]:
    pairs = {rival.name: rival.gap.pairs for rival in field.rivals if rival.gap}
    if few := [name for name, own in pairs.items() if len(own.gaps) < _FEW_PAIRS]:
        yield (
            f"Under {_FEW_PAIRS} runs of {listing(few)} pair with the baseline's, so how the "
            "difference moves with scale is mostly the prior's guess. Train both at more sizes."
        )
    if moved := [name for name, own in pairs.items() if np.median(own.doubts) > 1e-3]:
        yield (
            f"The runs of {listing(moved)} have other sizes or data than the baseline's, and were "
            "moved along its law to pair them. Runs at the same sizes would narrow the interval."
        )
    odd = [name for own in pairs.values() for name in own.odd]
    if odd := list(dict.fromkeys([*odd, *field.first.baseline.diverged.names])):
        yield f"Left out, as diverged or far from the rest ({len(odd):,}): {listing(odd, 8)}."
