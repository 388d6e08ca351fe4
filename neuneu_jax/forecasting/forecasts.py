"""From a log and the steps of interest to forecasts, with the warnings that they need."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import Number, step_text
from foretrain.io.tables import TableLike
from foretrain.logs import Log, LogLike
from foretrain.logs.histories import SERIES, Histories
from foretrain.logs.names import chance_level
from foretrain.logs.reading import read_with_history
from loss_curves import health
from loss_curves.schedules.plans import Planner, ScheduleLike
from loss_curves.targets import COLUMNS, leaning_table, read_wanted, whole_if_possible
from neuneu_jax.forecasting.checks import answer_of
from neuneu_jax.forecasting.forecaster import Forecaster, Questions
from neuneu_jax.forecasting.loading import SHIPPED, SHIPPED_FOR_HISTORY, load
from neuneu_jax.forecasting.with_history import History

FEWEST_OBSERVATIONS = 3


@dataclasses.dataclass(frozen=True)
class Forecast:
    table: pd.DataFrame  # run, task, step, q10, q25, q50, q75, q90
    warnings: list[str]
    log: Log
    forecaster: Forecaster
    losses: Any = None
    _: dataclasses.KW_ONLY
    history: History | None = None
    # run, earlier_run, weight: the finished runs behind each run's forecasts.
    leans_on: pd.DataFrame = dataclasses.field(default_factory=lambda: leaning_table({}))

    def report(self, path: paths.PathLike) -> None:
        """Writes a page with a fan chart for each series."""
        from neuneu_jax.forecasting.report import write_forecast_page

        write_forecast_page(path, self)


def forecast(
    log: LogLike,
    to: Number | Sequence[Number] | None = None,
    *,
    at: TableLike | None = None,
    model: paths.PathLike | Forecaster = SHIPPED,
    losses: Any = None,
    history: LogLike | None = None,
    history_model: paths.PathLike | Forecaster = SHIPPED_FOR_HISTORY,
    schedule: ScheduleLike = None,
    **reading: Any,
) -> Forecast:
    """Forecasts each score of a log. A series that cannot be forecast gets a warning and no row.

    Args:
      log: What `read_log` returns, or anything that it takes.
      to: One or more steps, for every series. By default, the end that the log states.
      at: In place of `to`, a table of `run`, `task` and `step`. Its order is kept. Without a
        `run` or a `task` column, a row stands for every run or task.
      model: A checkpoint, or what `load` returns.
      losses: For a model with a loss encoder: the last checkpoint's losses as an array or a `.npy`
        file, a folder with `step<N>/word_losses*.npy`, or an `.npz` of `run`, `step` and `losses`.
      history: Finished runs of the same family, in any form that `read_log` takes.
      history_model: The network that reads them, and corrects `model`.
      schedule: As for `forecast_loss`. Scores take only each run's end from it.
      reading: The options of `read_log`, such as `until` and `tasks`.
    """
    log, earlier = read_with_history(log, history, reading)
    examined = health.behind_scores(log)
    log = dataclasses.replace(
        log,
        diverged=health.diverged_at(examined) | log.diverged,
        warnings=[*log.warnings, *health.sentences(examined)],
    )
    if log.diverged and log.scores["run"].isin(log.diverged).all():
        raise InputError(_diverged(log, log.diverged))
    log.require_scores()
    ends = Planner.of(schedule).stated_ends(log, list(log.scores["run"].unique()))
    log = dataclasses.replace(log, planned_end=ends) if schedule is not None else log
    targets = read_wanted(log.scores[SERIES].drop_duplicates(), ends, to, at)
    answer = forecast_targets(log, targets, model, losses, history_of(earlier, log, history_model))
    # Models forecast scores, and an error rate comes back as it was logged.
    table, errors = answer.table, answer.table["task"].isin(log.error_rates)
    table.loc[errors, COLUMNS] = (1 - table.loc[errors, COLUMNS[::-1]].to_numpy()).round(7)
    return answer


def history_of(history: Log | None, log: Log, model: paths.PathLike | Forecaster) -> History | None:
    return None if history is None else History.of(history, log, load(model))


def forecast_targets(
    log: Log,
    targets: pd.DataFrame,
    model: paths.PathLike | Forecaster,
    losses: Any,
    history: History | None = None,
) -> Forecast:
    """`targets` has a row of run, task and step for each forecast."""
    histories, names = Histories.from_table(log.scores)
    series = names.get_indexer(pd.MultiIndex.from_frame(targets[SERIES]))
    faults, usable = _unanswerable(targets, series, histories)
    if (diverged := targets["run"].isin(log.diverged).to_numpy()).any():
        faults.append(_diverged(log, targets.loc[diverged, "run"].unique()))
        usable = usable & ~diverged
    if not usable.any():
        raise InputError(" ".join([*faults, *log.warnings]))

    forecaster, targets = load(model), targets[usable].reset_index(drop=True)
    questions = Questions(histories, names, series[usable], targets["step"].to_numpy(), log, losses)
    table = targets.assign(step=whole_if_possible(targets["step"]))
    table[COLUMNS], weights, widenings = answer_of(questions, forecaster, history)
    warnings = [*log.warnings, *faults, *_cautions(questions, log, forecaster, widenings)]
    warnings += history.warnings if history else []
    leans_on = leaning_table(weights)
    return Forecast(table, warnings, log, forecaster, losses, history=history, leans_on=leans_on)


def _diverged(log: Log, runs: Iterable[str]) -> str:
    named = listing(f"{run} (from step {step_text(log.diverged[run])})" for run in runs)
    return (
        f"No forecast for {named}: the run has diverged, to NaN or to a loss far above its best. "
        "Restart it from an earlier checkpoint, or cut the log short with --until."
    )


def _unanswerable(
    targets: pd.DataFrame, series: np.ndarray, histories: Histories
) -> tuple[list[str], np.ndarray]:
    """Messages about the targets that cannot be forecast, and which ones can."""
    last = histories.step[histories.last][series]
    unknown = series < 0
    past = ~unknown & (targets["step"].to_numpy() <= last)

    def named(rows: np.ndarray) -> str:
        return listing(targets.loc[rows, SERIES].drop_duplicates().itertuples(index=False))

    faults = []
    if unknown.any():
        faults.append(
            f"No forecast for {named(unknown)}: the log has no such usable series. "
            "Spell the run and the task as the log does."
        )
    if past.any():
        first = past.argmax()
        faults.append(
            f"No forecast for {named(past)}: the target is in the past, as step "
            f"{step_text(targets['step'].iloc[first])} is for a log that reaches step "
            f"{step_text(last[first])}. Give a later step, or cut the log short with --until."
        )
    return faults, ~(unknown | past)


def at_chance(histories: Histories, names: pd.Index, log: Log) -> np.ndarray:
    """Whether each series' recent level is within its own scatter of guessing."""
    stated = log.scores.groupby(SERIES, sort=False)["chance"].first().reindex(names)
    tasks = names.get_level_values("task")
    usual = tasks.map({task: chance_level(task) for task in tasks.unique()}).to_numpy(float)
    chance = np.where(stated.isna(), usual, stated)
    chance = np.where(chance > 1, chance / 100, chance)
    recent = histories.elapsed**4
    level = histories.mean(histories.value, recent)
    scatter = np.sqrt(histories.mean((histories.value - level[histories.series]) ** 2, recent))
    return level <= chance + np.clip(2 * scatter, np.where(chance > 0, 0.015, 0.005), 0.03)


def _cautions(
    questions: Questions, log: Log, forecaster: Forecaster, widenings: dict[str, np.ndarray]
) -> list[str]:
    histories, names = questions.histories, questions.names
    asked, far = np.zeros((2, len(histories)), bool)
    asked[questions.series] = True
    far[questions.series[questions.ratio > 1.001 * forecaster.tested_ratio]] = True
    cases = {
        f"The history is short, under {FEWEST_OBSERVATIONS} evaluations, for {{}}. Such a forecast "
        "is mostly what other runs did. Ask again later.": histories.count < FEWEST_OBSERVATIONS,
        "Still at chance: {}. When a task will take off cannot be seen in its score. Try "
        "--on loss.": at_chance(histories, names, log),
        f"The horizon is beyond what was tested, {forecaster.tested_ratio:g} times the last "
        "observed step, for {}. The band may be too narrow: ask again later.": far,
    }
    return [
        message.format(listing(names[rows & asked]))
        for message, rows in (cases | widenings).items()
        if (rows & asked).any()
    ]
