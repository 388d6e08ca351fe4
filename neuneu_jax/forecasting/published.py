"""Forecasts from the published variants, which count checkpoints and may read losses."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foretrain.io import InputError
from foretrain.io.numbers import step_text
from foretrain.logs import Log
from neuneu_jax.forecasting.forecaster import Forecaster, Questions
from neuneu_jax.networks import layers
from neuneu_jax.token_losses.loss_vectors import LossInput, LossVectors

_TOKENS_PER_CALL = 1024  # Enough for efficient products, and few enough to stay in the cache.


class MeanLosses:
    """What the Average variant reads: the log's validation loss, or else the vectors' means."""

    def __init__(self, log: Log | None, vectors: LossVectors) -> None:
        self._vectors = vectors
        runs = log.validation_loss().groupby("run") if log else ()
        self._logged = {run: rows.set_index("step")["loss"] for run, rows in runs}

    def steps(self, run: str) -> list[float]:
        return list(self._logged[run].index) if run in self._logged else self._vectors.steps(run)

    def average(self, run: str, until: float) -> np.ndarray:
        """(1,). The encoder is linear, so the mean of the means gives the same token as they do."""
        steps = [step for step in self.steps(run) if 0 < step <= until]
        if not steps:
            raise InputError(
                f"The Average variant needs the mean validation losses of {run} up to step "
                f"{step_text(until)}. Add a val_loss column to the log, or give a folder of "
                "checkpoints' losses with --losses."
            )
        if run in self._logged:
            return np.array([self._logged[run][steps].mean()], np.float32)
        return np.array([np.mean([self._vectors.mean(run, step) for step in steps])], np.float32)


class PublishedForecaster(Forecaster):
    def model(
        self,
        probabilities: ArrayLike | None,
        accuracies: ArrayLike,
        gaps: ArrayLike,
        mask: ArrayLike | None = None,
    ) -> Any:
        given = (probabilities, accuracies, gaps, mask)
        return self._run(
            "__call__", *(a if a is None else np.asarray(a, np.float32) for a in given)
        )

    def answer(self, questions: Questions) -> np.ndarray:
        if tuple(self.config["model"]["quantiles"]) != layers.QUANTILES:
            raise InputError(
                f"{self.name} predicts the quantiles {self.config['model']['quantiles']}, and "
                f"forecasts need {layers.QUANTILES}. Call its .model from Python."
            )
        histories, end = questions.histories, questions.end
        contexts, spacing = {}, np.ones(len(histories))
        for series in np.unique(questions.series):
            steps = histories.step[histories.rows(series)]
            values = histories.value[histories.rows(series)]
            if questions.ahead is None:
                spacing[series] = self._spacing(steps, end[series])
                contexts[series] = resample(steps, values, float(spacing[series]))
            else:
                contexts[series] = (values, np.ones(len(values) - 1))
        ahead = questions.ahead
        if ahead is None:
            distance = questions.step - histories.step[histories.last][questions.series]
            ahead = np.maximum(np.rint(distance / spacing[questions.series]), 1)

        tokens = self._loss_tokens(questions, list(contexts))
        lengths = np.array([_padded(len(contexts[series][0])) for series in questions.series])
        answers = np.empty((len(ahead), len(layers.QUANTILES)), np.float32)
        for length in np.unique(lengths):
            (group,) = np.nonzero(lengths == length)
            inputs = functools.partial(
                _inputs, contexts, tokens, questions.series[group], ahead[group], length
            )
            size = max(_TOKENS_PER_CALL // (length + 2), 1)
            answers[group] = self._in_chunks("predict", len(group), size, inputs)
        return answers

    def _spacing(self, steps: np.ndarray, end: float) -> float:
        """The log's own spacing if it gives as many checkpoints as a training run had."""
        fewest, most = self.config["inputs"]["checkpoints_per_run"]
        own = np.median(np.diff(steps, prepend=0))
        return own if fewest <= round(end / own) <= most else end / np.sqrt(fewest * most)

    def _loss_tokens(self, questions: Questions, asked: list[int]) -> dict[int, np.ndarray]:
        """By series. Each checkpoint's losses are encoded once, for all its tasks and horizons."""
        architecture = self.config["model"]
        if architecture["variant"] == "noloss":
            return {}
        loss_input, log = LossInput(**self.config["inputs"]["losses"]), questions.log
        runs = questions.names.get_level_values("run")
        if questions.losses is not None:
            vectors = LossVectors.open(questions.losses, list(runs.unique()), loss_input.files)
        else:
            vectors = LossVectors.in_folders(
                "The log", log.folders if log else {}, loss_input.files
            )
            if architecture["variant"] == "cnn" and not vectors.files():
                raise InputError(
                    f"{self.name} reads the validation losses of the last observed checkpoint. "
                    "Give them with --losses (`foretrain losses` computes them), or leave out "
                    "--model: the shipped forecaster needs none."
                )
        means = MeanLosses(log, vectors) if architecture["variant"] == "average" else None

        @functools.cache
        def token(run: str, step: float) -> np.ndarray:
            if means:
                values = means.average(run, step)
            else:
                source = f"{vectors.source}, for {run} at step {step_text(step)},"
                values = loss_input.prepare(
                    vectors.vector(run, step), architecture["loss_values"], source
                )
            return np.asarray(self._run("loss_token", values[None]))[0]

        last = questions.histories.step[questions.histories.last]
        return {series: token(runs[series], last[series]) for series in asked}


def resample(
    steps: np.ndarray, values: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """The observation nearest each point of a grid that ends on the last, and the gaps between.

    Nothing is interpolated: where the log is sparse, gaps exceed 1, as they did in training.
    """
    back = (steps[-1] - steps) / spacing
    grid = np.rint(back)
    order = np.lexsort((np.abs(back - grid), -grid))
    nearest = order[np.unique(-grid[order], return_index=True)[1]]
    return values[nearest], -np.diff(grid[nearest])


def _padded(length: int) -> int:
    """One of a few lengths, since each compiles anew."""
    return length + -length % (4 if length <= 16 else 16)


def _inputs(
    contexts: dict[int, tuple[np.ndarray, np.ndarray]],
    tokens: dict[int, np.ndarray],
    series: np.ndarray,
    ahead: np.ndarray,
    length: int,
    rows: np.ndarray,
) -> tuple[Any, ...]:
    accuracies, gaps, mask = np.zeros((3, len(rows), length), np.float32)
    for place, row in enumerate(rows):
        values, between = contexts[series[row]]
        filled = slice(len(values))
        accuracies[place, filled], mask[place, filled] = values, 1
        gaps[place, filled] = np.append(between, ahead[row])
    token = np.stack([tokens[one] for one in series[rows]]) if tokens else None
    return token, accuracies, gaps, mask
