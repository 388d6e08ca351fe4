"""`tune`: the learning rate and the batch size for a large run, from a sweep of small ones."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fitting.laws.targets import Target
from fitting.predict.posterior import Posterior
from fitting.predict.priors import choose_kind, shipped_prior
from fitting.tables.runs import check_level, count_distinct, decades_beyond, positive
from fitting.tables.sweeps import Edge, Sweep, read_sweep
from fitting.tables.variables import matching
from fitting.tune.further import FurtherSetting, tune_further
from fitting.tune.model import Setting, TuningModel
from fitting.tune.response_surface import TuningPrior
from fitting.tune.summaries import of_tuning
from foretrain.io import InputError
from foretrain.io.errors import counted
from foretrain.io.numbers import Number
from foretrain.io.paths import PathLike
from foretrain.io.readings import refuse_reading_again
from foretrain.io.tables import TableLike

if TYPE_CHECKING:
    from fitting.tune.figures import TuningFigures

FORMAT_VERSION = 1
_TESTED_REACH = 16
_FAR_BATCH = 4  # Times the largest that was swept, or less than the smallest.
_NAMES = {"lr": "rate", "batch": "batch"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning(Setting):
    """The `Setting` for a run of `params` on `tokens`. `tune` makes it.

    Attributes:
      reach: How many times beyond the sweep that run lies, in compute, size or data.
      powers: Those of N and D that the best rate and the best batch follow.
      edges: The cells whose best run is at an edge of their grid.
      further: The other settings that were tuned, by column.
    """

    params: float
    tokens: float
    flops: float
    reach: float
    level: float
    powers: dict[str, float]
    edges: tuple[Edge, ...]
    warnings: list[str]
    sweep: Sweep = dataclasses.field(repr=False)
    tuner: TuningModel = dataclasses.field(repr=False)
    further: dict[str, FurtherSetting] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """What `foretrain tune --json` prints."""
        own = {name: value for name, value in vars(self).items() if name not in ("sweep", "tuner")}
        return {
            "format_version": FORMAT_VERSION,
            **own,
            "edges": [edge._asdict() for edge in self.edges],
            "variables": {name: each.value for name, each in self.further.items()},
            "further": {name: dataclasses.asdict(each) for name, each in self.further.items()},
            "runs": len(self.sweep.runs),
            "cells": len(self.sweep.trials.best),
            "diverged": int(self.sweep.trials.diverged.sum()),
            "read": self.sweep.runs.reading.to_dict(),
        }

    @property
    def plot(self) -> "TuningFigures":
        """Matplotlib figures: `tuning.plot.landscape()`, `.trends()` and `.cells()`."""
        from fitting.tune.figures import TuningFigures  # Matplotlib is slow to import.

        return TuningFigures(self)

    def write_report(self, path: PathLike) -> None:
        """Writes one self-contained page."""
        from fitting.reports.pages import write_about

        write_about(path, "tune.html", self.sweep.runs, tuning=self, answer=of_tuning(self))


def tune(
    sweep: Sweep | TableLike,
    *,
    params: Number | None = None,
    tokens: Number | None = None,
    flops: Number | None = None,
    batch: Number | None = None,
    level: Number = 0.8,
    constants: TuningPrior | None = None,
    using: str | Sequence[str] = (),
    **reading: Any,
) -> Tuning:
    """The learning rate and the batch size of lowest expected loss, clear of divergence.

    Args:
      sweep: A path or a DataFrame with params, tokens or flops, loss, lr and perhaps batch. Or
        `read_sweep(…)`.
      params, tokens: The run to tune.
      flops: Or its budget, which goes to the best size for the sweep's best runs.
      batch: Tune the rate for this batch alone.
      level: The probability of intervals.
      constants: In place of the shipped prior.
      using: The columns of further settings to tune, such as weight decay.
      reading: For a table, the options of `read_sweep`, such as `lr_column` and `where`.
    """
    target, level = Target(params, tokens, flops), check_level(level)
    if isinstance(sweep, Sweep):
        refuse_reading_again(reading)
    else:
        sweep = read_sweep(sweep, using=using, **reading)
    runs, trials = sweep.runs, sweep.trials
    if batch is not None and not sweep.has_batch:
        raise InputError(
            f"{runs.source} has no batch column, so --batch has nothing to go by. Add one, or name "
            "it with --batch-column."
        )
    tuner = TuningModel.of(trials, constants or TuningPrior())
    size, data = target.params, target.tokens
    if target.flops is not None:
        best = sweep.best_runs
        surface = Posterior.unchecked(best, shipped_prior(), choose_kind(best, None)).loss
        size, data = target.run(surface, runs.flops_factor)
    cost = runs.flops_factor * size * data
    if batch is not None:
        batch = float(positive("batch", batch))
    elif not tuner.surface.batch_counts:
        batch = float(trials.batch[np.argmax(trials.params * trials.tokens)])
    setting = vars(tuner.setting(size, data, batch, level))
    if not sweep.has_batch:
        setting["batch"] = None
    elif batch is None and not (trials.batch % 1).any():
        setting["batch"] = max(1, round(setting["batch"]))
    reach = float(10 ** decades_beyond(runs, *np.array([size, data, cost])))
    edges, run = tuple(trials.edges), np.array([size, data, setting["lr"], setting["batch"] or 1])
    names = matching(runs.table, using, "--with") if runs.table else []
    for name in set(names) - runs.variables.keys():
        raise InputError(
            f"The sweep was read without {name!r}. Give read_sweep using={name!r} too."
        )
    further = {name: tune_further(sweep, name, run, np.log10(reach), level) for name in names}
    return Tuning(
        **setting,
        params=size,
        tokens=data,
        flops=cost,
        reach=reach,
        level=level,
        powers=_powers(tuner),
        edges=edges,
        warnings=[
            *_about_edges(sweep, edges),
            *(
                f"The best {name} lies beyond those tried, so the nearest is given. Try more."
                for name, each in further.items()
                if each.is_at_an_edge
            ),
            *_cautions(sweep, tuner, reach, batch),
            *runs.warnings,
        ],
        sweep=sweep,
        tuner=tuner,
        further=further,
    )


def _powers(tuner: TuningModel) -> dict[str, float]:
    """If the batch was not swept, the rate's are those at a fixed batch."""
    shape, powers = tuner.surface.shape, dict[str, float]()
    for name, of_rate, of_batch in (
        ("params", shape.rate_by_size, shape.batch_by_size),
        ("tokens", shape.rate_by_data, shape.batch_by_data),
    ):
        if tuner.surface.batch_counts:
            powers |= {f"lr_{name}": float(of_rate), f"batch_{name}": float(of_batch)}
        else:
            powers[f"lr_{name}"] = float(of_rate - shape.rate_by_batch * of_batch)
    return powers


def _about_edges(sweep: Sweep, edges: tuple[Edge, ...]) -> Iterator[str]:
    for (setting, side), cells in collections.Counter(edge[2:] for edge in edges).items():
        swept, name = np.count_nonzero(sweep.trials.counts(setting) > 1), _NAMES[setting]
        yield (
            f"The best {name} is at the edge of the grid, the {side} that was tried, in {cells} of "
            f"{counted(int(swept), 'cell')}. Their optimum is extrapolated: "
            f"try a {side[:-3]}er {name} there."
        )


def _cautions(sweep: Sweep, tuner: TuningModel, reach: float, batch: float | None) -> Iterator[str]:
    sizes, data = np.exp(tuner.surface.cells[:2])
    lone = [n for n, v in (("size", sizes), ("amount of data", data)) if count_distinct(v) == 1]
    if lone:
        yield (
            f"The sweep has one {' and one '.join(lone)}, so how the best setting moves with "
            f"{'them' if lone[1:] else 'it'} is the prior's guess. Sweep a second."
        )
    if not tuner.surface.batch_counts and count_distinct(sweep.trials.batch) > 1:
        yield (
            "No cell tried two batch sizes, so that is not tuned. Unless --batch gives another, "
            "the learning rate is for that of the largest run."
        )
    low, high = sweep.trials.batch.min(), sweep.trials.batch.max()
    if batch is not None and not low / _FAR_BATCH <= batch <= high * _FAR_BATCH:
        yield (
            f"A batch of {batch:,.10g} is far outside the sweep's, {low:,.10g} to {high:,.10g}, so "
            "its learning rate is a guess. "
            "Check that both count the same thing, sequences or tokens."
        )
    if reach > 1.02 * _TESTED_REACH:
        yield (
            f"The target lies {reach:,.0f} times beyond the sweep, and this was tested only to "
            f"{_TESTED_REACH} times. Check the setting on a run in between."
        )
