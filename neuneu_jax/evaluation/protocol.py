"""The paper's test: show a forecaster the start of each finished series, and ask for the rest."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io import InputError
from foretrain.logs import Log
from foretrain.logs.histories import SERIES, Histories
from neuneu_jax.forecasting.forecaster import Forecaster, Questions

CUTS = ("count", "step")
MODES = ("anchored", "sequential", "sequential-real")


@dataclasses.dataclass(frozen=True)
class Holdout:
    questions: Questions
    # One row a question: family, run, task, step, accuracy, val_loss, and `ahead` in checkpoints.
    future: pd.DataFrame

    @property
    def last_value(self) -> np.ndarray:
        histories = self.questions.histories
        return histories.value[histories.last][self.questions.series]


def with_losses(log: Log) -> pd.DataFrame:
    """The scores with a `val_loss` column, which is NaN where none was logged."""
    losses = log.validation_loss()[["run", "step", "loss"]].rename(columns={"loss": "val_loss"})
    return log.scores.merge(losses, "left", on=["run", "step"])


def split_series(log: Log, observed: float, cut: str, losses: Any = None) -> Holdout:
    """By "count", the first floor(observed * n) + 1 of n checkpoints are shown, as in the paper.

    By "step", those up to `observed` times the series' last step are.
    """
    rows = with_losses(log)
    series = rows.groupby(SERIES, sort=False)
    if cut == "count":
        shown = series.cumcount() <= np.floor(observed * series["step"].transform("size") + 1e-9)
    else:
        shown = rows["step"] <= observed * series["step"].transform("max") * (1 + 1e-12)
    future = rows[~shown & shown.groupby(series.ngroup()).transform("any")].reset_index(drop=True)
    if future.empty:
        raise InputError(
            f"No series of {log.source} has checkpoints on both sides of {observed:.0%}. "
            "Give finished runs, or change --observed."
        )
    future["ahead"] = future.groupby(SERIES, sort=False).cumcount() + 1
    histories, names = Histories.from_table(rows[shown])
    asked = names.get_indexer(pd.MultiIndex.from_frame(future[SERIES]))
    ahead = future["ahead"].to_numpy() if cut == "count" else None
    steps = future["step"].to_numpy()
    return Holdout(Questions(histories, names, asked, steps, log, losses, ahead), future)


def predict(forecaster: Forecaster, holdout: Holdout, mode: str) -> np.ndarray:
    """The forecaster's quantiles (questions, 5), as it gives them.

    "anchored" asks everything of the same history. The sequential modes ask for one checkpoint at
    a time, then append the median, or the truth. They read that checkpoint's losses either way.
    """
    if mode == "anchored":
        return forecaster.answer(holdout.questions)
    questions, histories = holdout.questions, holdout.questions.histories
    answers, truth = np.empty((len(holdout.future), 5)), holdout.future["accuracy"].to_numpy()
    for _, rows in sorted(holdout.future.groupby("ahead").indices.items()):
        series, step = questions.series[rows], questions.step[rows]
        ahead = None if questions.ahead is None else np.ones(len(rows))
        answers[rows] = forecaster.answer(
            dataclasses.replace(
                questions, histories=histories, series=series, step=step, ahead=ahead
            )
        )
        value = truth[rows] if mode == "sequential-real" else answers[rows, 2]
        histories = histories.extended(series, step, value)
    return answers
