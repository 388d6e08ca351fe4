"""The baselines: the training mean, the logistic law and the broken scaling law.

The first two learn each task from other runs. The laws are fitted by `fitting`'s batched solver.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fitting import solve
from foretrain.logs import Log
from neuneu_jax.evaluation.protocol import Holdout, with_losses
from neuneu_jax.forecasting.forecaster import Questions

FOLDS = 5
_FEWEST_POINTS = 4  # The logistic has four parameters.
# accuracy = b + a / (1 + exp(-k (x - x0))), with x the log of the loss. The bounds are the paper's.
# In the order a, k, x0, b.
_LOGISTIC_BOUNDS: dict[str, Any] = {"lower": (-2, -100, -10, 0), "upper": (2, 100, 10, 1)}
# 1 - accuracy = a + b x^-c0 (1 + (x/d)^(1/f))^(-c1 f), with x the step over the last observed one.
# The paper does not give its bounds or starts. Ours keep the break among the observations.
# In the order a, ln b, c0, c1, ln d, f.
_BNSL_BOUNDS: dict[str, Any] = {"lower": (0, -9, 0, -1, -5, 0.1), "upper": (1, 1, 2, 2, 0, 2)}
# a's share of the error, c0, c1 and ln d.
_BNSL_STARTS = ((0.5, 0.05, 0.1, -3.0), (0.9, 0.3, 0.0, -1.0))


def _padded(*columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A mask, then each column, as (problems, rows). Few widths occur, since each compiles anew."""
    lengths = np.array([len(rows) for rows in columns[0]])
    real = np.arange(4 ** int(np.ceil(np.log2(max(lengths.max(), 16)) / 2))) < lengths[:, None]
    arrays = np.zeros((len(columns), *real.shape))
    arrays[:, real] = [np.concatenate(column) for column in columns]
    return [real, *arrays]


def _logistic(p: jax.Array, x: jax.Array) -> jax.Array:
    return p[3] + p[0] * jax.nn.sigmoid(p[1] * (x - p[2]))


def _logistic_residuals(p: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return _logistic(p, x) - y


def fit_logistic(losses: Sequence[np.ndarray], accuracies: Sequence[np.ndarray]) -> np.ndarray:
    """One curve (a, k, x0, b) for each pair of arrays, from the paper's starting point."""
    xs = [np.log(loss + 1e-8) for loss in losses]
    starts = [(np.ptp(y), -1, np.median(x), y.min()) for x, y in zip(xs, accuracies, strict=True)]
    weights, x, y = _padded(xs, accuracies)
    data = {"x": x, "y": y}
    return solve(
        _logistic_residuals, starts, weights=weights, data=data, loss="squares", **_LOGISTIC_BOUNDS
    ).x


def logistic(curves: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """The accuracy that each of `curves` (n, 4) gives its `loss` (n,), unclipped."""
    return np.asarray(_logistic(jnp.asarray(curves.T), jnp.log(loss + 1e-8)), float)


def _bnsl(p: jax.Array, log_x: jax.Array) -> jax.Array:
    bend = p[5] * jax.nn.softplus((log_x - p[4]) / p[5])
    return 1 - p[0] - jnp.exp(p[1] - p[2] * log_x - p[3] * bend)


def _bnsl_residuals(p: jax.Array, log_x: jax.Array, y: jax.Array) -> jax.Array:
    return _bnsl(p, log_x) - y


def bnsl(questions: Questions) -> np.ndarray:
    """A broken neural scaling law (Caballero et al., 2022) with one break, through each history."""
    histories = questions.histories
    curves = np.empty((len(histories), 6))
    error = np.clip(1 - histories.value[histories.last], 1e-3, 1)
    # Short histories are fitted apart from long ones, or they would be mostly padding.
    sizes = np.ceil(np.log(np.maximum(histories.count, 16)) / np.log(4))
    for size in np.unique(sizes):
        (group,) = np.nonzero(sizes == size)
        rows = [histories.rows(series) for series in group]
        weights, log_x, y = _padded(
            [np.log(histories.elapsed[one]) for one in rows], [histories.value[one] for one in rows]
        )
        starts = [
            [(share * e, np.log((1 - share) * e), *shape, 0.5) for share, *shape in _BNSL_STARTS]
            for e in error[group]
        ]
        curves[group] = solve(
            _bnsl_residuals,
            starts,
            weights=weights,
            data={"log_x": log_x, "y": y},
            loss="squares",
            max_iterations=100,
            **_BNSL_BOUNDS,
        ).x
    predicted = _bnsl(jnp.asarray(curves[questions.series].T), jnp.log(questions.ratio))
    return np.clip(np.asarray(predicted, float), 0, 1)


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
