"""Widens a forecast of scores where the run's own past, or its epochs, show it to be too sure."""

import dataclasses

import numpy as np

from foretrain.logs import Log
from foretrain.logs.histories import Histories
from neuneu_jax.forecasting.forecaster import (
    Forecaster,
    Questions,
    RelativeForecaster,
    ShippedForecaster,
    tidy_quantiles,
)
from neuneu_jax.forecasting.with_history import History

_SHARES = np.array([-1, -0.5, 0, 0.5, 1])  # Of the 80% band's half width.
_LATEST = 3  # Scores, which must all miss on one side. One alone is often noise.
_ROUNDING, _MOST = 0.01, 0.25
# A classifier's cool-down, after many epochs, can remove half of the errors left at a fifth.
_LEFT_OF_THE_ERRORS, _AT = 0.5, 0.2

MISSED = "A forecast of the latest scores from earlier ones missed for {}. The band is wider by it."
REPEATED = (
    "Training goes on for many epochs in {}. The network only knows runs of one, so the band "
    "reaches as high as a cool-down may lead. --history with finished runs narrows it."
)


def answer_of(
    questions: Questions, forecaster: Forecaster, history: History | None
) -> tuple[np.ndarray, dict[str, dict[str, float]], dict[str, np.ndarray]]:
    """The quantiles, the finished runs' weights in them, and the series with widened bands."""
    answers, weights = forecaster.answer(questions), dict[str, dict[str, float]]()
    if history:
        answers, weights = history.correct(questions, answers)
    answers, widenings = _widened(questions, answers, forecaster, any(weights.values()))
    return answers, weights, widenings


def _widened(
    questions: Questions, answers: np.ndarray, forecaster: Forecaster, has_history: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The quantiles (questions, 5), and for each warning the series that it is about."""
    answers, said = tidy_quantiles(answers), {}
    middle, reach = answers[:, 2:3], np.zeros_like(answers)
    if isinstance(forecaster, RelativeForecaster):  # The papers' networks answer as published.
        growth = _backtest(questions.histories, forecaster)
        reach += (
            _SHARES * (growth[questions.series] * np.log(questions.ratio)).clip(0, _MOST)[:, None]
        )
        said[MISSED] = growth > 0
    answers = middle + np.sign(_SHARES) * np.hypot(answers - middle, reach)
    if isinstance(forecaster, ShippedForecaster) and questions.log and not has_history:
        said[REPEATED] = repeats = _repeats_data(questions, questions.log)
        histories, rows = questions.histories, repeats[questions.series]
        seen = histories.step[histories.last][questions.series]
        ahead = (questions.step - seen) / questions.end[questions.series] / (1 - _AT)
        errors = (1 - histories.value[histories.last])[questions.series]
        best = (1 - errors * _LEFT_OF_THE_ERRORS**ahead)[:, None]
        answers[rows, 3:] = np.maximum(answers, middle + _SHARES * (best - middle))[rows, 3:]
    return tidy_quantiles(answers), said


def _backtest(histories: Histories, forecaster: Forecaster) -> np.ndarray:
    """How far the latest scores lie outside twice a band from half of the steps, by log step."""
    is_early, growth = histories.elapsed <= 0.5, np.zeros(len(histories))
    early = histories.total(is_early.astype(int))
    tested = np.flatnonzero((early >= _LATEST) & (histories.count - early >= _LATEST))
    if not len(tested):
        return growth
    whole = histories.take(tested)
    kept = whole.elapsed <= 0.5
    half = dataclasses.replace(
        whole, series=whole.series[kept], step=whole.step[kept], value=whole.value[kept]
    )
    latest = (whole.last[:, None] - np.arange(_LATEST)).ravel()
    asked = Questions(half, tested, whole.series[latest], whole.step[latest])
    low, _, middle, _, high = tidy_quantiles(forecaster.answer(asked)).T
    value = whole.value[latest]
    room = 2 * np.where(value > middle, high - middle, middle - low) + _ROUNDING
    outside = np.sqrt(np.maximum((value - middle) ** 2 - room**2, 0)) / np.log(asked.ratio)
    signed = (np.sign(value - middle) * outside).reshape(-1, _LATEST)
    growth[tested] = np.maximum(signed.min(axis=1), -signed.max(axis=1)).clip(0)
    return growth


def _repeats_data(questions: Questions, log: Log) -> np.ndarray:
    histories, runs = questions.histories, questions.names.get_level_values("run")
    return np.array(
        [
            log.settings.repeats_data(run, histories.step[histories.rows(series)], end)
            for series, (run, end) in enumerate(zip(runs, questions.end, strict=True))
        ]
    )
