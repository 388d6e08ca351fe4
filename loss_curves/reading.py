"""From a log, a schedule and a history to the curves that the law is fitted to."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from foretrain.io import kinds
from foretrain.io.errors import InputError, listing
from foretrain.io.numbers import step_text
from foretrain.logs import Log
from foretrain.logs.names import is_of_training
from loss_curves import smoothing
from loss_curves.earlier import without_the_running
from loss_curves.law import USUAL_PEAK, Curve
from loss_curves.schedules.plans import Planner
from loss_curves.schedules.schedule import Schedule

# Those that the law was fitted on. Other optimisers' rates count only against each other.
_TESTED_PEAKS = (1e-4, 2e-3)
_BATCH_POWER = 1.4  # From the two ladders whose batch changes with size.
_USUAL_GROWTH = 0.3  # The power of the parameters that a batch is taken to grow with.


@dataclasses.dataclass(frozen=True)
class Losses:
    """One loss of a log's runs. That of a perplexity is its logarithm."""

    name: str
    is_perplexity: bool
    series: dict[str, tuple[np.ndarray, np.ndarray]]  # Steps and log losses, spikes and all.
    diverged: dict[str, float]  # The step, by run.

    @classmethod
    def of(cls, log: Log, name: str | None) -> "Losses":
        known = list(log.all_losses["task"].unique())
        if not known and log.diverged:
            return cls("loss", False, {}, log.diverged)
        if not known:
            raise InputError(
                f"{log.source} has no validation loss. Add a val_loss column, name one with --kind "
                "NAME=loss, or use --on accuracy."
            )
        if name is None and log.losses.empty:
            name = min(known, key=is_of_training)
        rows = log.validation_loss(name)
        name = rows["task"].iloc[0]
        kind = log.kinds.get(name, kinds.LOSS)
        if (bad := rows["loss"] <= kind.lowest).any():
            raise InputError(
                f"The {name} of {listing(rows.loc[bad, 'run'].unique())} is not above "
                f"{kind.lowest:g} throughout. Correct it, or choose another loss with --loss-name."
            )
        is_perplexity = kind is kinds.PERPLEXITY
        rows = rows.assign(loss=np.log(np.log(rows["loss"]) if is_perplexity else rows["loss"]))
        series = {
            str(run): tuple(own.sort_values("step")[["step", "loss"]].to_numpy(float).T)
            for run, own in rows.groupby("run", sort=False)
        }
        risen = {run: smoothing.divergence(*pair) for run, pair in series.items()}
        diverged = {run: step for run, step in risen.items() if step is not None}
        return cls(name, is_perplexity, series, diverged | log.diverged)

    def as_logged(self, log_loss: np.ndarray) -> np.ndarray:
        return np.exp(np.exp(log_loss)) if self.is_perplexity else np.exp(log_loss)

    def latest(self) -> pd.DataFrame:
        """Each run's last `step`, and its loss there."""
        last = {
            run: (step[-1], self.as_logged(smoothing.level_at(step, y, step[-1:])[0]))
            for run, (step, y) in self.series.items()
        }
        return pd.DataFrame(last, ["step", "latest"], dtype=float).T

    def curve(self, run: str, schedule: Schedule) -> Curve:
        step, log_loss = self.series[run]
        kept = ~smoothing.spikes(step, log_loss)
        return Curve(run, step[kept], log_loss[kept], schedule)

    def divergence_of(self, runs: list[str]) -> str:
        named = listing(f"{run} (from step {step_text(self.diverged[run])})" for run in runs)
        return f"Diverged, with a loss that ends in NaN or stays far above its best: {named}."


@dataclasses.dataclass(frozen=True)
class Curves:
    running: dict[str, Curve]
    others: dict[str, tuple[Schedule, ...]]  # What each schedule might be, if it was assumed.
    finished: list[Curve]
    notes: list[str]
    warnings: list[str]


def read_curves(
    log: Log, losses: Losses, ends: Mapping[str, float], planner: Planner, history: Log | None
) -> Curves:
    """`ends` has the farthest step of interest of each run that is wanted."""
    running, others, finished, warnings = {}, {}, [], list[str]()
    for run, end in ends.items():
        schedule, others[run] = planner.running(log, run, losses.series[run][0][-1], end)
        running[run] = losses.curve(run, schedule)
    if history is not None and running:
        earlier = _same_loss(history, losses)
        runs, warnings = without_the_running(earlier.series, losses.series)
        like = next(iter(running.values())).schedule
        finished = [
            earlier.curve(run, planner.finished(history, run, earlier.series[run][0][-1], like))
            for run in runs
            if run not in earlier.diverged
        ]
        if earlier.diverged:
            warnings.append(
                f"Left out of the history. {earlier.divergence_of([*earlier.diverged])}"
            )

    peaks = [c.schedule.peak for c in running.values() if c.schedule.has_unit]
    usual = float(np.exp(np.median(np.log(peaks)))) if peaks else USUAL_PEAK
    unit = float(np.clip(usual, *_TESTED_PEAKS)) / usual

    sizes = _sizes([(log, run) for run in running] + [(history or log, c.run) for c in finished])

    def with_peak(curve: Curve, size: float) -> Curve:
        peak = curve.schedule.peak if curve.schedule.has_unit and peaks else usual
        return dataclasses.replace(curve, peak=peak * unit, size=size)

    notes, doubts = planner.sentences()
    if spiky := [r for r, c in running.items() if len(c.step) < len(losses.series[r][0])]:
        notes.append(f"Passed over spikes in the loss of {listing(spiky)}.")
    curves = list(map(with_peak, [*running.values(), *finished], sizes))
    running, finished = dict(zip(running, curves, strict=False)), curves[len(running) :]
    return Curves(running, others, finished, notes, [*doubts, *warnings])


def _sizes(runs: list[tuple[Log, str]]) -> np.ndarray:
    """Log parameters, less what a larger batch makes up for."""
    params, batch = (
        np.log([getattr(log.settings, name).get(run, np.nan) for log, run in runs])
        for name in ("params", "batch")
    )
    if np.isnan(params).any():
        return np.zeros(len(runs))
    return params - _BATCH_POWER * (_USUAL_GROWTH * params if np.isnan(batch).any() else batch)


def _same_loss(history: Log, losses: Losses) -> Losses:
    known = list(history.all_losses["task"].unique())
    if losses.name not in known and len(known) != 1:
        raise InputError(
            f"The history {history.source} has no {losses.name}, but {listing(known) or 'none'}. "
            "Give runs that logged the same loss, or choose one of both with --loss-name."
        )
    return Losses.of(history, losses.name if losses.name in known else known[0])
