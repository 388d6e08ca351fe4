"""Is a running model on track for the loss that was predicted of it?"""

import dataclasses
import statistics
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats.intervals import NORMAL_80
from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import Number, as_number, step_text
from foretrain.logs import Log, LogLike
from foretrain.logs.reading import read_with_history
from loss_curves import health
from loss_curves.forecasts import LossForecast, forecast_wanted, is_short
from loss_curves.health import Health
from loss_curves.predictions import Prediction, PredictionLike, predictions_for
from loss_curves.reading import Losses
from loss_curves.schedules.plans import Planner, ScheduleLike
from loss_curves.targets import read_wanted, whole_if_possible

ON_TRACK, OFF_TRACK, TOO_EARLY, DIVERGED = "on track", "off track", "too early to tell", "diverged"
FAR_BELOW = "far below"
TOLERANCE = 0.03
_FAR = 2  # Tolerances.
_ALARM = 2.0  # Deviations. A run is looked at many times, and each look could raise a false one.
_EARLIEST = 0.1  # Of the run. No forecast from less has been tested.
_FEW_STEPS = 0.001  # Of the run.
_ENDED = 0.97  # Of the run. From there it has ended, if no further loss is due.


@dataclasses.dataclass(frozen=True)
class Watch:
    # run, step (the latest), end, latest, forecast, low, high, predicted, predicted_low,
    # predicted_high, excess (forecast / predicted - 1), verdict, health
    table: pd.DataFrame
    notes: list[str]
    warnings: list[str]
    log: Log
    _: dataclasses.KW_ONLY
    losses: Losses
    forecast: LossForecast | None
    tolerance: float

    @property
    def has_ended(self) -> bool:
        """Whether no run has anything left to watch."""
        table = self.table
        return bool(
            (
                _ended(self.losses, table.set_index("run")) | (table["verdict"] == DIVERGED).values
            ).all()
        )

    def lines(self) -> list[str]:
        """A sentence for each run."""
        return [
            f"{row.run} has diverged."
            if row.verdict == DIVERGED
            else f"{row.run}, at step {step_text(row.step)}: {row.verdict}"
            + f", and {row.health}" * (row.health != health.HEALTHY)
            + f". It should end at {row.forecast:.4f} ({row.low:.4f} to {row.high:.4f})"
            + (f", {row.excess:+.1%} from its prediction." if np.isfinite(row.excess) else ".")
            for row in self.table.itertuples()
        ]

    def report(self, path: paths.PathLike, refresh: float | None = None) -> None:
        """Writes a page. A browser reloads it every `refresh` seconds."""
        from loss_curves.report import Fans, write_loss_page

        found = self.forecast
        fans = Fans(found.curves, found.leans_on, found.fan) if found else None
        write_loss_page(path, self, self.table, fans, refresh)


def watch(
    log: LogLike,
    prediction: PredictionLike | None = None,
    to: Number | None = None,
    *,
    schedule: ScheduleLike = None,
    history: LogLike | None = None,
    loss_name: str | None = None,
    tolerance: Number = TOLERANCE,
    **reading: Any,
) -> Watch:
    """Takes one look at each run: on track, off track, far below, too early to tell, or diverged.

    Args:
      prediction: A loss, a file from `predict --json`, or a study's folder or seal. Without one,
        only a divergence gets a verdict.
      to: The step at which the runs end. By default, the end of each one's schedule.
      tolerance: How far above the prediction a run is off track, as a share of the loss.
      log, schedule, history, loss_name, reading: As for `forecast_loss`.
    """
    if not 0 < (allowed := as_number(tolerance, "tolerance")) < 1:
        raise InputError(f"--tolerance is {allowed:g}. Give a share of the loss, such as 0.03.")
    (log, earlier), planner = read_with_history(log, history, reading), Planner.of(schedule)
    losses = Losses.of(log, loss_name)
    runs = list(dict.fromkeys([*losses.series, *losses.diverged]))
    stated = dict.fromkeys(losses.diverged, np.nan) | planner.stated_ends(log, runs)
    ends = read_wanted(pd.DataFrame({"run": runs}), stated, to, None).set_index("run")["step"]
    table = losses.latest().reindex(ends.index)
    table.insert(1, "end", ends)
    is_sound = ~table.index.isin(losses.diverged)
    for column in ("forecast", "low", "high"):
        table[column] = table["latest"].where(is_sound)

    found, notes, warnings = None, [], [*log.warnings, *losses.warnings]
    is_early, has_ended = table["step"] < _EARLIEST * ends, _ended(losses, table)
    if (running := is_sound & ~has_ended).any():
        found = forecast_wanted(log, losses, ends[running].reset_index(), planner, earlier)
        table.loc[running, ["forecast", "low", "high"]] = found.table[["q50", "q10", "q90"]].values
        is_early[running] |= np.array(list(map(is_short, found.curves.running.values())))
        is_early |= table.index.isin(found.too_early)
        notes, warnings = found.notes, list(found.warnings)
    if losses.diverged:
        warnings.append(losses.divergence_of(list(losses.diverged)))

    expected = {} if prediction is None else predictions_for(prediction, log, ends.to_dict())
    if unjudged := [run for run in table.index[is_sound] if run not in expected]:
        warnings.append(
            f"No prediction is for {listing(unjudged)}, so only a divergence can be told. Give "
            "--prediction."
        )
    rows = [expected[run][:3] if run in expected else (np.nan,) * 3 for run in runs]
    table[["predicted", "predicted_low", "predicted_high"]] = rows
    table["excess"] = table["forecast"] / table["predicted"] - 1
    table["verdict"] = np.where(is_sound, TOO_EARLY, DIVERGED)
    for run in table.index[is_sound & ~is_early & table.index.isin(expected)]:
        band = table.loc[run, ["low", "forecast", "high"]].to_numpy(float)
        table.loc[run, "verdict"] = _given_health(
            verdict(band, expected[run], allowed), losses.health[run], has_ended[run]
        )
    table["health"] = list(map(losses.state_of, table.index))
    if low := list(table.index[table["verdict"] == FAR_BELOW]):
        warnings.append(
            f"{listing(low)} will end far below the prediction. Check for a leak of the validation "
            "data, and that both are of the same loss."
        )
    for row in table[has_ended & is_sound & table["predicted"].notna()].itertuples():
        inside = "inside" if row.predicted_low <= row.latest <= row.predicted_high else "outside"
        interval = f", {inside} its interval of {row.predicted_low:.4f} to {row.predicted_high:.4f}"
        notes = [
            *notes,
            f"{row.Index} ended at {row.latest:.4f}. The prediction of {row.predicted:.4f} was "
            f"{row.predicted / row.latest - 1:+.1%} off"
            f"{interval * (row.predicted_low < row.predicted_high)}.",
        ]
    table = table.assign(step=whole_if_possible(table["step"]), end=whole_if_possible(ends))
    return Watch(
        table.reset_index(),
        notes,
        warnings,
        log,
        losses=losses,
        forecast=found,
        tolerance=allowed,
    )


def _ended(losses: Losses, table: pd.DataFrame) -> pd.Series:
    """A last evaluation often comes a little before the last step."""
    waits = {run: np.diff(step[-2:]).sum() for run, (step, _) in losses.series.items()}
    left, wait = table["end"] - table["step"], table.index.map(waits).to_numpy(float)
    is_near = table["step"] >= _ENDED * table["end"]
    return (left <= _FEW_STEPS * table["end"]) | (is_near & (left < wait))


def _given_health(said: str, own: Health, has_ended: bool) -> str:
    """A loss that is in doubt is never on track. One that keeps rising can be off it."""
    is_settled = own.state == health.RISING or (has_ended and own.state != health.STALLED)
    return said if not own.is_in_doubt or (is_settled and said == OFF_TRACK) else TOO_EARLY


def verdict(band: np.ndarray, prediction: Prediction, tolerance: float) -> str:
    """`band` is the forecast's 10, 50 and 90% quantiles.

    A run is off track if it is over two thirds of the way to the tolerance, and neither's
    uncertainty explains that. It is on track if it is unlikely to end beyond both the tolerance
    and the prediction's interval, and far below if even its band is twice as far under.
    """
    low, excess, high = np.log(band / prediction.loss)
    allowed, margin = np.log1p(tolerance), np.log(prediction.high / prediction.loss)
    # Only the forecast changes from look to look, so the prediction keeps its own level.
    doubt = _ALARM * (excess - low) / NORMAL_80
    own = margin * NORMAL_80 / statistics.NormalDist().inv_cdf((1 + prediction.level) / 2)
    if excess > max(2 / 3 * allowed, np.hypot(doubt, own)):
        return OFF_TRACK
    if high < -_FAR * max(allowed, own):
        return FAR_BELOW
    return ON_TRACK if high <= max(allowed, own) else TOO_EARLY
