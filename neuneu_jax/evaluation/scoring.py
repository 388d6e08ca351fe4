"""Scores a forecaster beside the baselines, on finished runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io import paths
from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.numbers import Number, as_number
from foretrain.logs import Log, LogLike
from foretrain.logs.histories import SERIES
from foretrain.logs.reading import read_with_history
from neuneu_jax.evaluation import protocol
from neuneu_jax.evaluation.baselines import bnsl, logistic_law, training_mean
from neuneu_jax.evaluation.protocol import Holdout
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.loading import SHIPPED, load

# Each gives a point (questions,) or quantiles (questions, 5), and NaN where it has no answer.
BASELINES: dict[str, Callable[[Holdout, Log | None], np.ndarray]] = {
    "mean": training_mean,
    "last": lambda holdout, _: holdout.last_value,
    "logistic": logistic_law,
    "bnsl": lambda holdout, _: bnsl(holdout.questions),
    "lcpfn": lambda holdout, _: load("lcpfn").answer(holdout.questions),
}
GROUPS = ("task", "horizon", "family", "run")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Errors are averaged within each series, then within each family, then over families."""

    # method, family, run, task, step, horizon, accuracy, q10, q50, q90
    predictions: pd.DataFrame
    warnings: list[str]

    def summary(self) -> pd.DataFrame:
        """By method: `mae`, `coverage` of the 10 to 90% band, `ranking`, and the `series` scored.

        `ranking` is how often two runs of a family are put in their true final order on a task.
        """
        rows = self.predictions
        inside = rows["accuracy"].between(rows["q10"], rows["q90"]).where(rows["q10"].notna())
        finals = rows.loc[rows.groupby(["method", *SERIES])["step"].idxmax()]
        pairs = finals.groupby(["method", "family", "task"]).apply(_pairs_in_order)
        pairs = pairs.groupby(["method", "family"]).sum()
        columns = {
            "mae": self._mean((rows["q50"] - rows["accuracy"]).abs(), []),
            "coverage": self._mean(inside.astype(float), []),
            "ranking": (pairs["right"] / pairs["all"]).groupby("method").mean(),
            "series": finals.groupby("method").size(),
        }
        return pd.DataFrame(columns).reindex(rows["method"].unique()).rename_axis("method")

    def mae_by(self, group: str) -> pd.DataFrame:
        """A row for each task, horizon, family or run, and a column for each method."""
        if group not in GROUPS:
            raise InputError(f"Errors cannot be grouped by {group!r}. {suggest(group, GROUPS)}")
        rows = self.predictions
        errors = self._mean((rows["q50"] - rows["accuracy"]).abs(), [group])
        return errors.unstack("method")[rows["method"].unique()]

    def _mean(self, values: pd.Series, by: list[str]) -> pd.Series:
        keys = list(dict.fromkeys(["method", *by, "family", *SERIES]))
        means = values.groupby([self.predictions[key] for key in keys]).mean()
        means = means.groupby(list(dict.fromkeys(["method", *by, "family"]))).mean()
        return means.groupby(["method", *by]).mean()


def _pairs_in_order(finals: pd.DataFrame) -> pd.Series:
    """Pairs that truly tie do not count. A predicted tie is half right."""
    truth, predicted = (
        np.sign(np.subtract.outer(values, values))
        for values in finals[["accuracy", "q50"]].to_numpy().T
    )
    return pd.Series(
        {"right": np.sum(np.abs(truth) + truth * predicted) / 2, "all": np.abs(truth).sum()}
    )


def prediction_rows(holdout: Holdout, method: str, answers: np.ndarray) -> pd.DataFrame:
    """A method's answers beside the truth, as rows of `Evaluation.predictions`."""
    rows = holdout.future[["family", *SERIES, "step", "accuracy"]].copy()
    rows.insert(0, "method", method)
    fifths = 5 * rows["step"] / rows.groupby(SERIES)["step"].transform("max")
    rows.insert(5, "horizon", np.ceil(fifths - 1e-9) / 5)  # The fifth of the run that it ends.
    if answers.ndim == 1:
        return rows.assign(q10=np.nan, q50=answers, q90=np.nan).dropna(subset="q50")
    return rows.assign(q10=answers[:, 0], q50=answers[:, 2], q90=answers[:, 4])


def evaluate(
    trajectories: LogLike,
    model: paths.PathLike | Forecaster = SHIPPED,
    *,
    baselines: Sequence[str] = tuple(BASELINES),
    observed: Number = 0.2,
    cut: str = "count",
    mode: str = "anchored",
    train: LogLike | None = None,
    losses: Any = None,
    **reading: Any,
) -> Evaluation:
    """Shows `model` and the baselines the start of each series, and scores them on the rest.

    Args:
      trajectories: Finished runs, in any form that `read_log` takes.
      baselines: Any of "mean", "last", "logistic", "bnsl" and "lcpfn".
      observed: The fraction that is shown: of the checkpoints, or with `cut="step"` of the steps.
      mode: "anchored", "sequential" or "sequential-real". It applies to `model` alone.
      train: The runs that the mean and the logistic learn from. By default, other runs of the
        same family, in five folds.
      losses: As for `forecast`, with a vector for every checkpoint that ends a history.
      reading: The options of `read_log`.
    """
    choices = [("cut", cut, protocol.CUTS), ("mode", mode, protocol.MODES)]
    for what, name, known in [*choices, *(("baseline", name, BASELINES) for name in baselines)]:
        if name not in known:
            raise InputError(f"There is no {what} {name!r}. {suggest(name, known)}")
    if not 0 < (shown := as_number(observed, "observed")) < 1:
        raise InputError(f"--observed is {observed}. Give a fraction between 0 and 1, such as 0.2.")
    log, train_log = read_with_history(trajectories, train, reading)
    log.require_scores()
    holdout, forecaster = protocol.split_series(log, shown, cut, losses), load(model)

    results = {
        "model": prediction_rows(holdout, "model", protocol.predict(forecaster, holdout, mode))
    }
    results |= {
        name: prediction_rows(holdout, name, BASELINES[name](holdout, train_log))
        for name in baselines
    }
    warnings = list(log.warnings)
    runs = set(holdout.future["run"])
    trained_on = forecaster.config.get("trained_on", [])
    # A run's name has its family in front only where two families share the name.
    if seen := runs & {*trained_on, *(run.partition("/")[2] for run in trained_on)}:
        warnings.append(
            f"{forecaster.name} was trained on runs called {listing(sorted(seen))}. "
            "If these are the same runs, its figures flatter it."
        )
    if partial := [name for name, rows in results.items() if len(rows) < len(holdout.future)]:
        warnings.append(
            f"Scored on fewer checkpoints than the model, or on none: {listing(partial)}. The mean "
            "needs other runs of the same task, and the logistic also needs a val_loss."
        )
    return Evaluation(pd.concat(results.values(), ignore_index=True), warnings)
