"""From a log and the steps of interest to quantiles of the loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats.intervals import NORMAL_80
from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import Number, step_text
from foretrain.io.tables import TableLike
from foretrain.logs import Log, LogLike
from foretrain.logs.reading import read_with_history
from loss_curves import constants, errors
from loss_curves.bands import band_of
from loss_curves.law import Curve
from loss_curves.reading import Curves, Losses, read_curves
from loss_curves.schedules.plans import Planner, ScheduleLike
from loss_curves.targets import COLUMNS, leaning_table, read_wanted, whole_if_possible

FEWEST_VALUES = 4  # After the warm-up.
_TESTED_RATIO = 10


@dataclasses.dataclass(frozen=True)
class LossForecast:
    table: pd.DataFrame  # run, step, q10, q25, q50, q75, q90
    notes: list[str]  # What each schedule was taken to be.
    warnings: list[str]
    leans_on: pd.DataFrame  # run, earlier_run, weight: the finished runs behind each forecast.
    log: Log
    _: dataclasses.KW_ONLY
    losses: Losses
    curves: Curves
    backtest_errors: dict[str, float]
    # Why, by run. Its band then only spans what a loss can do.
    too_early: dict[str, str] = dataclasses.field(default_factory=dict)

    def report(self, path: paths.PathLike) -> None:
        """Writes a page with a fan chart for each run."""
        from loss_curves.report import Fans, write_loss_page

        ends = self.table.loc[self.table.groupby("run", sort=False)["step"].idxmax()]
        ends = ends.rename(columns={"step": "end", "q10": "low", "q50": "forecast", "q90": "high"})
        fans = Fans(self.curves, self.leans_on, self.fan)
        write_loss_page(path, self, ends.join(self.losses.latest(), on="run"), fans)

    def correlations(self) -> np.ndarray:
        """Between the runs' errors at their farthest steps. What they share leaves their order."""
        ends = self.table.groupby("run", sort=False)["step"].max().to_numpy(float)
        running = list(self.curves.running.values())
        found = errors.correlations(running, ends, self.curves.history, constants.SHIPPED)
        # Each run may have another schedule than the assumed one, whatever the others have.
        known = np.ones(len(running))
        for index, (curve, end) in enumerate(zip(running, ends, strict=True)):
            if self.curves.others[curve.run] or curve.run in self.too_early:
                band, outlook, _ = band_of(self.curves, curve.run, end[None])
                known[index] = min(2 * NORMAL_80 * outlook.deviation[0] / np.ptp(band), 1)
        return found * np.outer(known, known) + np.diag(1 - known**2)

    def fan(self, run: str, steps: np.ndarray) -> np.ndarray:
        """The quantiles (steps, 5) of one of the runs, at other steps."""
        return self.losses.as_logged(band_of(self.curves, run, steps).quantiles)


def forecast_loss(
    log: LogLike,
    to: Number | Sequence[Number] | None = None,
    *,
    at: TableLike | None = None,
    schedule: ScheduleLike = None,
    history: LogLike | None = None,
    loss_name: str | None = None,
    **reading: Any,
) -> LossForecast:
    """Forecasts each run's loss. A run that cannot be forecast gets a warning and no row.

    Args:
      log: What `read_log` returns, or anything that it takes.
      to: One or more steps, for every run. By default, the end of the run or of its schedule.
      at: In place of `to`, a table of `run` and `step`. Its order is kept.
      schedule: A table of `run`, `step` and `lr`, or words such as "wsd:warmup=2000,decay=20%".
        By default, the run's own config or its logged rates say.
      history: Finished runs of the same family, in any form that `read_log` takes.
      loss_name: Which loss. By default the validation loss, or else any other.
      reading: The options of `read_log`, such as `until`.
    """
    (log, earlier), planner = read_with_history(log, history, reading), Planner.of(schedule)
    losses = Losses.of(log, loss_name)
    runs = list(dict.fromkeys([*losses.series, *losses.diverged]))
    ends = planner.stated_ends(log, runs) | dict.fromkeys(losses.diverged, np.inf)
    wanted = read_wanted(pd.DataFrame({"run": runs}), ends, to, at)
    return forecast_wanted(log, losses, wanted, planner, earlier)


def forecast_wanted(
    log: Log, losses: Losses, wanted: pd.DataFrame, planner: Planner, earlier: Log | None
) -> LossForecast:
    """`wanted` has a row of run and step for each forecast."""
    wanted, faults = _answerable(wanted, losses)
    if wanted.empty:
        raise InputError(" ".join([*faults, *log.warnings]))

    farthest = wanted.groupby("run", sort=False)["step"].max()
    curves = read_curves(log, losses, farthest.to_dict(), planner, earlier)
    steps, found = wanted["step"].to_numpy(float), np.empty((len(wanted), len(COLUMNS)))
    outlooks, reasons = {}, {}
    for run, rows in wanted.groupby("run", sort=False).indices.items():
        found[rows], outlooks[run], reasons[run] = band_of(curves, run, steps[rows])
    table = wanted.assign(step=whole_if_possible(wanted["step"]))
    table[COLUMNS] = losses.as_logged(found)
    leans_on = {run: outlook.leans_on for run, outlook in outlooks.items()}
    too_early = {run: reason for run, reason in reasons.items() if reason}
    warnings = [*log.warnings, *faults, *_too_early(too_early), *losses.warnings]
    warnings += [*curves.warnings, *_cautions(curves, farthest)]
    if earlier is not None and (alone := [run for run, found in leans_on.items() if not found]):
        warnings.append(f"No run of the history is like {listing(alone)}, so it plays no part.")
    has_several = log.all_losses["task"].nunique() > 1
    return LossForecast(
        table,
        [f"The loss is {losses.name}. --loss-name chooses another."] * has_several + curves.notes,
        warnings,
        leaning_table(leans_on),
        log,
        losses=losses,
        curves=curves,
        backtest_errors={run: outlook.backtest_error for run, outlook in outlooks.items()},
        too_early=too_early,
    )


def is_short(curve: Curve) -> bool:
    return bool(np.sum(curve.step >= curve.schedule.warmup) < FEWEST_VALUES)


def _answerable(wanted: pd.DataFrame, losses: Losses) -> tuple[pd.DataFrame, list[str]]:
    last = wanted["run"].map({run: step[-1] for run, (step, _) in losses.series.items()})
    diverged = wanted["run"].isin(losses.diverged)
    unknown, past = last.isna() & ~diverged, (wanted["step"] <= last) & ~diverged
    faults = []
    if diverged.any():
        faults.append(
            f"No forecast. {losses.divergence_of([*wanted['run'][diverged].unique()])} Restart "
            "from an earlier checkpoint, or cut the log short with --until."
        )
    if unknown.any():
        faults.append(
            f"No forecast for {listing(wanted['run'][unknown].unique())}: the log has no "
            f"{losses.name} of such a run. Spell it as the log does."
        )
    if past.any():
        faults.append(
            f"No forecast for {listing(wanted['run'][past].unique())}: the target is in the past, "
            f"as step {step_text(wanted['step'][past].iloc[0])} is for a log that reaches step "
            f"{step_text(last[past].iloc[0])}. Give a later step, or cut the log with --until."
        )
    return wanted[~(diverged | unknown | past)].reset_index(drop=True), faults


def _too_early(reasons: dict[str, str]) -> list[str]:
    return [
        f"Too early to tell for {listing(run for run in reasons if reasons[run] == reason)}: "
        f"{reason}. The band only spans what a loss can do."
        for reason in list(dict.fromkeys(reasons.values()))[:5]
    ]


def _cautions(curves: Curves, farthest: pd.Series) -> list[str]:
    cases = {
        f"The history is short, under {FEWEST_VALUES} losses after the warm-up, for {{}}. Such a "
        "forecast is mostly what other runs did. Ask again later.": is_short,
        f"The horizon is beyond what was tested, {_TESTED_RATIO} times the last observed step, for "
        "{}. The band may be too narrow: ask again later.": lambda curve: (
            farthest[curve.run] > 1.001 * _TESTED_RATIO * curve.step[-1]
        ),
    }
    found = {
        text: [c.run for c in curves.running.values() if is_so(c)] for text, is_so in cases.items()
    }
    return [text.format(listing(runs)) for text, runs in found.items() if runs]
