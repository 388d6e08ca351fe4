"""Baselines that learn each task from other runs: the training mean and the logistic law."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from foretrain.logs import Log
from neuneu_jax.evaluation.curve_baselines import fit_logistic, logistic
from neuneu_jax.evaluation.protocol import Holdout, with_losses

FOLDS = 5
_FEWEST_POINTS = 4  # The logistic has four parameters.


def run_folds(scores: pd.DataFrame) -> pd.Series:
    """Each run's fold. A family's runs are dealt out in the order of their names."""
    runs = scores[["family", "run"]].drop_duplicates("run").sort_values("run").set_index("run")
    return runs.groupby("family").cumcount() % FOLDS


def _training_sets(
    holdout: Holdout, train: Log | None
) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
    """Each task's questions, with the rows to learn them from: `train`'s, or other folds'."""
    if train is not None:
        training_sets = dict(list(with_losses(train).groupby("task")))
        for task, rows in holdout.future.groupby("task").indices.items():
            if task in training_sets:
                yield rows, training_sets[task]
        return
    assert holdout.questions.log is not None
    scores = with_losses(holdout.questions.log)
    folds = run_folds(scores)
    training_sets = dict(
        list(scores.assign(fold=scores["run"].map(folds)).groupby(["family", "task"]))
    )
    groups = holdout.future.groupby(["family", "task", holdout.future["run"].map(folds)])
    for (family, task, fold), rows in groups.indices.items():
        training_rows = training_sets[family, task]
        yield rows, training_rows[training_rows["fold"] != fold]


def training_mean(holdout: Holdout, train: Log | None) -> np.ndarray:
    """The task's mean accuracy over the training runs' checkpoints; NaN where there are none."""
    predicted = np.full(len(holdout.future), np.nan)
    for rows, training_rows in _training_sets(holdout, train):
        predicted[rows] = training_rows["accuracy"].mean()
    return predicted


def logistic_law(holdout: Holdout, train: Log | None) -> np.ndarray:
    """An oracle: the task's curve from loss to accuracy, read off at the true future loss."""
    predicted, loss = np.full(len(holdout.future), np.nan), holdout.future["val_loss"].to_numpy()
    fits = [
        (rows, training_rows[training_rows["val_loss"] > 0])
        for rows, training_rows in _training_sets(holdout, train)
        if np.isfinite(loss[rows]).any() and (training_rows["val_loss"] > 0).sum() >= _FEWEST_POINTS
    ]
    if fits:
        curves = fit_logistic(
            *([fit[c].to_numpy() for _, fit in fits] for c in ("val_loss", "accuracy"))
        )
        rows = np.concatenate([rows for rows, _ in fits])
        predicted[rows] = logistic(np.repeat(curves, [len(r) for r, _ in fits], axis=0), loss[rows])
    return predicted
