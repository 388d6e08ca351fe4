"""From a log, a schedule and a history to the curves that the law is fitted to."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from foretrain.io import kinds
from foretrain.io.errors import InputError, listing
from foretrain.io.numbers import step_text
from foretrain.logs import Log
from foretrain.logs.names import is_held_out, is_of_training
from foretrain.logs.settings import Settings
from loss_curves import health, smoothing
from loss_curves.earlier import without_the_running
from loss_curves.errors import History
from loss_curves.health import Health
from loss_curves.law import USUAL_PEAK, Curve
from loss_curves.schedules.plans import Planner
from loss_curves.schedules.schedule import Schedule

# Between families, a higher peak goes with a larger batch or another optimiser, and gains no more.
# Beyond these, rates count only against each other, and up to a factor.
_TESTED_PEAKS, _HIGHEST_PEAK = (1e-4, 1e-3), 4e-3
_BYTES_OF_A_TOKEN = 4.5
_FINISHED = 0.85  # Of its planned steps. A sparse log stops well before the last.
_BATCH_POWER = 1.4  # From the two ladders whose batch changes with size.
_USUAL_GROWTH = 0.3  # The power of the parameters that a batch is taken to grow with.


@dataclasses.dataclass(frozen=True)
class Losses:
    """One loss of a log's runs. That of a perplexity is its logarithm."""

    name: str
    is_perplexity: bool
    series: dict[str, tuple[np.ndarray, np.ndarray]]  # Steps and log losses, spikes and all.
    diverged: dict[str, float]  # The step, by run.
    health: dict[str, Health] = dataclasses.field(default_factory=dict)
    lacking: tuple[str, ...] = ()  # The log's runs that do not have this loss.
    nats: float = 1.0  # Of a token, in one unit of the loss.
    settings: Settings = dataclasses.field(default_factory=Settings)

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
        series = health.log_losses(log, rows)
        found = health.of_runs(log, name, series)
        diverged = health.diverged_at(found) | log.diverged
        runs = dict.fromkeys([*log.all_losses["run"].unique(), *log.scores["run"].unique()])
        lacking = tuple(run for run in runs if run not in series and run not in diverged)
        nats = _BYTES_OF_A_TOKEN * np.log(2) if kind is kinds.BITS else 1.0
        return cls(
            name, kind is kinds.PERPLEXITY, series, diverged, found, lacking, nats, log.settings
        )

    def state_of(self, run: str) -> str:
        return health.DIVERGED if run in self.diverged else self.health[run].state

    @property
    def warnings(self) -> list[str]:
        """Of runs that are unhealthy, but have not diverged."""
        said = health.sentences({r: h for r, h in self.health.items() if r not in self.diverged})
        lacking = f"No {self.name} in {listing(self.lacking)}. --loss-name chooses another loss."
        return said + [lacking] * bool(self.lacking)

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
        level = self.health[run].on_one_level(schedule.at)
        repeats = self.settings.repeats_data(run, self.series[run][0], schedule.end)
        return Curve(
            run, self.health[run].step, level, schedule, nats=self.nats, repeats_data=repeats
        )

    def divergence_of(self, runs: list[str]) -> str:
        def why(run: str) -> str:
            if run in self.health and self.health[run].finding.since == self.diverged[run]:
                return self.health[run].finding.reason
            return f"its log ends in NaN, from step {step_text(self.diverged[run])}"

        return f"Diverged. {listing((f'{run}: {why(run)}' for run in runs), 3, '; ')}."


@dataclasses.dataclass(frozen=True)
class Curves:
    running: dict[str, Curve]
    others: dict[str, tuple[Schedule, ...]]  # What each schedule might be, if it was assumed.
    history: History
    epochs_per_step: dict[str, float]  # Where the loss is that of the training data.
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
        short = [
            r for r in runs if earlier.series[r][0][-1] < _FINISHED * history.planned_end.get(r, 0)
        ]
        runs = [run for run in runs if run not in short]
        warnings += [f"Left out of the history, as unfinished: {listing(short)}."] * bool(short)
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

    owners = [(log, run) for run in running] + [(history or log, c.run) for c in finished]
    curves = _with_peaks_and_sizes([*running.values(), *finished], owners, len(running))
    notes, doubts = planner.sentences()
    if spiky := [r for r, c in running.items() if len(c.step) < len(losses.series[r][0])]:
        notes.append(f"Passed over spikes in the loss of {listing(spiky)}.")
    running, finished = dict(zip(running, curves, strict=False)), curves[len(running) :]
    epochs = {} if is_held_out(losses.name) else log.settings.epochs_per_step
    return Curves(running, others, History(finished), epochs, notes, [*doubts, *warnings])


def _with_peaks_and_sizes(
    curves: list[Curve], owners: list[tuple[Log, str]], running: int
) -> list[Curve]:
    """The first `running` curves are still running. A size is less what a larger batch makes up."""
    params, batch = (
        np.log([getattr(log.settings, name).get(run, np.nan) for log, run in owners])
        for name in ("params", "batch")
    )
    params = np.zeros(len(curves)) if np.isnan(params).any() else params
    sizes = params - _BATCH_POWER * (_USUAL_GROWTH * params if np.isnan(batch).any() else batch)
    peaks = np.log([c.schedule.peak if c.schedule.has_unit else np.nan for c in curves])
    if np.isnan(peaks[:running]).all():
        peaks[:] = np.log(USUAL_PEAK)
    elif np.ptp(params[known := np.isfinite(peaks)]) and len(curves) > running:
        # A family lowers its rate with size so that the rate does the same, and gains the same.
        slope = np.clip(np.polyfit(params[known], peaks[known], 1)[0], -1, 0)
        peaks -= slope * (params - np.median(params[:running]))
    usual = np.nanmedian(peaks[:running]) if running else 0
    peaks = np.exp(np.nan_to_num(peaks - usual)) * np.clip(np.exp(usual), *_TESTED_PEAKS)
    return [
        dataclasses.replace(curve, peak=min(float(peak), _HIGHEST_PEAK), size=float(size))
        for curve, peak, size in zip(curves, peaks, sizes, strict=True)
    ]


def _same_loss(history: Log, losses: Losses) -> Losses:
    known = list(history.all_losses["task"].unique())
    if losses.name not in known and len(known) != 1:
        raise InputError(
            f"The history {history.source} has no {losses.name}, but {listing(known) or 'none'}. "
            "Give runs that logged the same loss, or choose one of both with --loss-name."
        )
    return Losses.of(history, losses.name if losses.name in known else known[0])
