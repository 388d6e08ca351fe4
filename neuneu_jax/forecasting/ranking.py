"""Which runs of a sweep will finish among the best, and which can be stopped."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats import intervals
from fitting.stats.best import probability_of_being_best
from foretrain.io import paths
from foretrain.io.errors import InputError, counted, listing, suggest
from foretrain.io.numbers import Number, as_number, step_text
from foretrain.io.tables import TableLike
from foretrain.logs import Log, LogLike
from foretrain.logs.formats.tabular import read_targets
from foretrain.logs.histories import SERIES, Histories
from foretrain.logs.reading import read_with_history
from loss_curves import health
from loss_curves.forecasts import forecast_wanted, is_short
from loss_curves.health import Health
from loss_curves.reading import Losses
from loss_curves.schedules.plans import Planner, ScheduleLike
from loss_curves.targets import finite_steps, require_ends, whole_if_possible
from neuneu_jax.forecasting import forecasts
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.loading import SHIPPED, SHIPPED_FOR_HISTORY
from neuneu_jax.forecasting.with_history import History

KEEP, STOP, UNDECIDED = "keep", "stop", "too early to say"
CRITERIA = ("accuracy", "loss")
_SURE = 0.8  # The probability from which a run is kept.
_TASK_CORRELATION = 0.3  # Between the errors of one run's forecasts for two tasks.
# The shares of an error's variance that the sweep's other runs do not have too: one is the task's
# own, and the other is common to the run's tasks. Both are rounded from eight real families.
_OWN_TO_TASK, _OWN_TO_RUN = 0.63, 0.07
_ROUNDING = 0.002  # Of a logged score.


@dataclasses.dataclass(frozen=True)
class Ranking:
    # run, step, latest, forecast, low, high (an 80% band), probability, verdict, health.
    # The best is first. An unhealthy run has no probability, and takes none from the others.
    # Ranked on the loss, it also has backtest_error.
    table: pd.DataFrame
    criterion: str  # What the runs were compared on, in words.
    warnings: list[str]


def rank(
    log: LogLike,
    to: Number | None = None,
    *,
    at: TableLike | None = None,
    best: int = 1,
    on: str | None = None,
    loss_name: str | None = None,
    risk: Number = 0.05,
    model: paths.PathLike | Forecaster = SHIPPED,
    losses: Any = None,
    schedule: ScheduleLike = None,
    history: LogLike | None = None,
    history_model: paths.PathLike | Forecaster = SHIPPED_FOR_HISTORY,
    **reading: Any,
) -> Ranking:
    """Forecasts each run to its own end, and gives its probability of being among the `best`.

    Args:
      log: What `read_log` returns, or anything that it takes.
      to: The step at which every run ends. By default, the end of each one's schedule.
      at: In place of `to`, a table of each `run` and the `step` at which it ends.
      on: "accuracy" is the mean of the tasks that every run has. "loss" is the validation loss,
        or else a perplexity, bits per byte or the training loss. The default is "accuracy" if the
        log has scores.
      loss_name: Which loss, if the log has several.
      risk: The accepted chance of stopping a winner, over all the times that this is asked.
      model, losses, history, history_model, reading: As for `forecast`.
      schedule: As for `forecast_loss`.
    """
    if on is not None and on not in CRITERIA:
        raise InputError(f"Runs cannot be ranked on {on!r}. {suggest(on, CRITERIA)}")
    if loss_name is not None and on == "accuracy":
        raise InputError("--loss-name chooses the loss to rank on. Add --on loss.")
    end, chance = as_number(to, "to"), as_number(risk, "risk")
    if not 0 <= chance <= 0.5:
        raise InputError(f"--risk is {chance:g}. Give a probability from 0 to 0.5, such as 0.05.")
    log, history = read_with_history(log, history, reading)
    has_only_losses = log.scores.empty and not log.all_losses.empty
    on = on or ("loss" if loss_name or has_only_losses else "accuracy")
    planner, found = Planner.of(schedule), Losses.of(log, loss_name) if on == "loss" else None
    if found and found.series.keys() <= found.diverged.keys():  # Then one is still the best.
        found = dataclasses.replace(found, diverged=log.diverged)
    examined = found.health if found else health.behind_scores(log)
    diverged = list(found.diverged if found else log.diverged | health.diverged_at(examined))
    log = _without_diverged(log, diverged)
    rows = log.validation_loss(found.name) if found else _shared_tasks(log)
    runs = pd.Index(rows["run"].unique(), name="run")
    if not 1 <= best < len(runs) + len(diverged):
        raise InputError(
            f"{log.source} has {counted(len(runs) + len(diverged), 'run')} to rank, and "
            f"--best is {best}. "
            "Give more runs than that, and a --best of at least 1."
        )
    stated = planner.stated_ends(log, [*runs, *diverged])
    ends = _ends(stated, runs, end, at)
    if found:
        table, correlations, warnings = _loss_outcomes(log, found, ends, planner, history)
        # The band of an assumed schedule is lopsided, so its middle counts.
        criterion, merit = found.name, -(table["low"] + table["high"]) / 2
    else:
        earlier = forecasts.history_of(history, log, history_model)
        table, correlations, warnings = _score_outcomes(log, rows, ends, model, losses, earlier)
        terms = [f"1 - {t}" if t in log.error_rates else t for t in rows["task"].unique()]
        criterion = terms[0] if len(terms) == 1 else f"the mean of {listing(terms)}"
        merit = table["forecast"]
        warnings += health.sentences(examined)
    if not found and (absent := sorted({*log.scores["run"], *log.all_losses["run"]} - set(runs))):
        warnings.append(f"Not ranked, for lack of {criterion}: {listing(absent)}.")

    states = pd.Series({run: each.state for run, each in examined.items()}, ends.index, object)
    states = states.fillna(health.HEALTHY)
    sound = (states == health.HEALTHY).to_numpy() | _share_their_steps(examined, states)
    judged = table.pop("judged").to_numpy(bool) | (len(runs) <= best)
    table["probability"], table["verdict"], table["health"] = np.nan, UNDECIDED, states
    if places := min(best, sound.sum()):
        scales = (table["high"] - table["low"]).to_numpy() / 2 / intervals.half_width(0.8)
        among = correlations[np.ix_(sound, sound)] if correlations.ndim else correlations
        chances = probability_of_being_best(merit.to_numpy()[sound], scales[sound], among, places)
        table.loc[sound, "probability"] = chances
        table.loc[sound, "verdict"] = verdicts(chances, judged[sound], chance, places)
    table.insert(0, "step", whole_if_possible(ends))
    order = np.lexsort((-merit, -table["probability"]))
    table = table.iloc[order].reset_index()
    if diverged:
        steps = [end if end is not None else stated.get(run, np.nan) for run in diverged]
        stopped = pd.DataFrame(
            {"run": diverged, "step": steps, "probability": 0.0, "verdict": STOP}
        ).assign(health=health.DIVERGED)
        table = pd.concat([table, stopped], ignore_index=True)
        table["step"] = whole_if_possible(table["step"])
        warnings.append(f"Diverged, to NaN or far above the best loss so far: {listing(diverged)}.")
    return Ranking(table, criterion, warnings)


def _share_their_steps(examined: dict[str, Health], states: pd.Series) -> np.ndarray:
    """A step in every run at once is a change of the recipe, and the runs still compare."""
    is_stepped = (states == health.STEPPED).to_numpy()
    if (states == health.HEALTHY).any() or is_stepped.sum() < 2:
        return np.zeros(len(states), bool)
    at, size = np.array([examined[run].steps[-1] for run in states.index[is_stepped]]).T
    return is_stepped & (np.ptp(at) <= 0.05 * at.max() and np.ptp(size) <= np.abs(size).min())


def _without_diverged(log: Log, diverged: list[str]) -> Log:
    if not diverged:
        return log
    scores, losses, others = (
        None if rows is None else rows[~rows["run"].isin(diverged)]
        for rows in (log.scores, log.losses, log.other_losses)
    )
    sound = dataclasses.replace(log, scores=scores, losses=losses, other_losses=others)
    if sound.scores.empty and sound.all_losses.empty:
        raise InputError(
            f"Every run of {log.source} has diverged: {listing(diverged)}. Stop them, or cut "
            "the log short with --until."
        )
    return sound


def verdicts(probability: np.ndarray, judged: np.ndarray, risk: float, best: int) -> np.ndarray:
    """Each run that can lose has an equal share of the risk.

    A run is stopped only once, so however often this is asked, the chances of the stopped runs add
    up to at most `risk`. Runs that are not `judged` have too little history for either verdict.
    """
    stopped = probability <= risk / max(len(probability) - best, 1)
    return np.select([~judged, stopped, probability >= _SURE], [UNDECIDED, STOP, KEEP], UNDECIDED)


def _shared_tasks(log: Log) -> pd.DataFrame:
    if log.scores.empty and not log.all_losses.empty:
        raise InputError(f"{log.source} has losses but no scores. Give --on loss.")
    log.require_scores()
    runs = log.scores.groupby("task")["run"].transform("nunique")
    rows = log.scores[runs == log.scores["run"].nunique()]
    if rows.empty:
        raise InputError(
            f"The runs of {log.source} have no task in common. Choose one with --task, which "
            "leaves out the runs without it, or give --on loss."
        )
    return rows[~rows["task"].isin(_subtasks(rows))]


def _subtasks(scores: pd.DataFrame) -> set[str]:
    """The tasks named like `mmlu_law`, beside an `mmlu` that always lies among two or more such.

    A table, unlike a harness's results, does not list them.
    """
    tasks = set(scores["task"].unique())
    members: dict[str, list[str]] = {}
    for task in tasks:
        for group in tasks.intersection(task[: at.start()] for at in re.finditer(r"[_/:-]", task)):
            members.setdefault(group, []).append(task)
    found = set()
    for group, own in members.items():
        rows = scores[scores["task"].isin([group, *own])]
        wide = rows.pivot(index=["run", "step"], columns="task", values="accuracy").dropna()
        lowest, highest = wide[own].min(axis=1) - _ROUNDING, wide[own].max(axis=1) + _ROUNDING
        if len(own) > 1 and len(wide) and wide[group].between(lowest, highest).all():
            found.update(own)
    return found


def _ends(
    stated: dict[str, float], runs: pd.Index, to: float | None, at: TableLike | None
) -> pd.Series:
    if to is not None and at is not None:
        raise InputError("Both --to and --at were given. Give one of them.")
    if to is not None:
        return pd.Series(finite_steps(to)[0], runs)
    ends = dict(stated)
    if at is not None:
        given = read_targets(at, ("run",)).drop_duplicates()
        if "run" not in given or given["run"].duplicated().any():
            raise InputError("--at must give one end for each run. Use the columns run and step.")
        ends |= dict(zip(given["run"], given["step"], strict=True))
    require_ends(ends, runs, "--to STEP, or a row for each run in --at TABLE")
    return pd.Series(ends, dtype=float).reindex(runs)


def _running(runs: pd.Index, last: np.ndarray, ends: pd.Series) -> np.ndarray:
    """Which series, of these `runs` and `last` steps, have yet to reach their run's end."""
    end = ends[runs].to_numpy()
    if (past := end < last).any():
        first = past.argmax()
        raise InputError(
            f"The end of {runs[first]}, step {step_text(end[first])}, is in the past: its log "
            f"reaches step {step_text(last[first])}. Give a later one, or cut the log with --until."
        )
    return end > last


def _score_outcomes(
    log: Log, rows: pd.DataFrame, ends: pd.Series, model: Any, losses: Any, history: History | None
) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """The table, the correlation of any two runs' errors, and warnings."""
    histories, names = Histories.from_table(rows)
    running = _running(names.get_level_values("run"), histories.step[histories.last], ends)
    latest = histories.value[histories.last]
    series = pd.DataFrame({"latest": latest, "forecast": latest, "width": 0.0}, names)
    warnings = list(log.warnings)
    if running.any():
        targets = names[running].to_frame(index=False)
        targets["step"] = ends[targets["run"]].to_numpy()
        answer = forecasts.forecast_targets(log, targets, model, losses, history)
        found, warnings = answer.table.set_index(SERIES), answer.warnings
        series.loc[running, "forecast"] = found["q50"]
        series.loc[running, "width"] = (found["q90"] - found["q10"]) / 2
    if unshared := sorted(set(log.scores["task"]) - set(rows["task"])):
        warnings.append(
            f"Not counted, because some runs lack them or their group counts: {listing(unshared)}."
        )

    series["square"] = series["width"] ** 2
    series["judged"] = ~running | (histories.count >= forecasts.FEWEST_OBSERVATIONS)
    means = series.groupby("run", sort=False).mean().reindex(ends.index)
    apart = means["square"] / rows["task"].nunique()
    variance = (1 - _TASK_CORRELATION) * apart + _TASK_CORRELATION * means["width"] ** 2
    judged = means["judged"] >= 0.5
    if forecasts.at_chance(histories, names, log)[running].all() and running.any():
        judged[:] = False
        warnings.append("Every score is still at chance, so none can decide. Try --on loss.")
    low, high = ((means["forecast"] + sign * np.sqrt(variance)).clip(0, 1) for sign in (-1, 1))
    table = means[["latest", "forecast"]].assign(low=low, high=high, judged=judged)
    own = (_OWN_TO_TASK * apart + _OWN_TO_RUN * means["width"] ** 2).sum()
    return table, np.array(1 - own / variance.sum() if running.any() else 0), warnings


def _loss_outcomes(
    log: Log, losses: Losses, ends: pd.Series, planner: Planner, history: Log | None
) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """The table, the correlations of its errors, and warnings."""
    step, latest = losses.latest().loc[ends.index].to_numpy().T
    running = _running(ends.index, step, ends)
    columns = {"latest": latest, "forecast": latest, "low": latest, "high": latest}
    table = pd.DataFrame(columns | {"backtest_error": np.nan, "judged": True}, ends.index)
    correlations, warnings = np.eye(len(ends)), [*log.warnings, *losses.warnings]
    if running.any():
        wanted = ends[running].rename("step").reset_index()
        found = forecast_wanted(log, losses, wanted, planner, history)
        curves = list(found.curves.running.values())
        table.loc[running, ["forecast", "low", "high"]] = found.table[["q50", "q10", "q90"]].values
        table.loc[running, "backtest_error"] = list(found.backtest_errors.values())
        table.loc[running, "judged"] = [
            not (is_short(c) or c.run in found.too_early) for c in curves
        ]
        correlations[np.ix_(running, running)] = found.correlations()
        warnings = found.warnings
    return table, correlations, warnings
