"""Sets a running run's scores beside those of finished runs, at the same fractions of training."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from foretrain.logs.histories import Histories
from foretrain.logs.settings import Settings
from neuneu_jax.networks.features import UNIT

SIBLINGS = 10  # The nearest, which the network reads one by one.
TOKEN_SIZE, OFFERS, ESTIMATES, SUMMARY_SIZE = 12, 4, 6, 9
_GRID = np.linspace(0, 1, 65)
_NEARNESS = 0.02  # The gap in score over which a sibling's weight falls by a factor of e.
_RIDGE = 4.0


@dataclasses.dataclass(frozen=True)
class Finished:
    """Finished runs. Each series ends where its run did."""

    histories: Histories
    runs: pd.Index
    tasks: pd.Index
    series: np.ndarray  # (runs, tasks + 1), or -1. The last column is for tasks that none has.
    sizes: np.ndarray  # (runs, 3), as `sizes_of` gives them.

    @classmethod
    def of(cls, scores: pd.DataFrame, settings: Settings) -> "Finished":
        histories, names = Histories.from_table(scores)
        (run, runs), (task, tasks) = (pd.factorize(names.get_level_values(k)) for k in (0, 1))
        series = np.full((len(runs), len(tasks) + 1), -1)
        series[run, task] = np.where(histories.count > 1, np.arange(len(names)), -1)
        ends = scores.groupby("run")["step"].max()
        sizes = np.array([sizes_of(name, ends[name], settings) for name in runs])
        return cls(histories, pd.Index(runs), pd.Index(tasks), series, sizes)

    def smoothed_at(self, series: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        place = np.clip(fraction, 0, 1) * (len(_GRID) - 1)
        lower = np.minimum(place.astype(int), len(_GRID) - 2)
        below, above = self._smoothed[series, lower], self._smoothed[series, lower + 1]
        return below + (place - lower) * (above - below)

    @functools.cached_property
    def _smoothed(self) -> np.ndarray:
        """(series, grid), by local lines that widen along the run."""
        apart = _GRID - _GRID[:, None]
        weights = np.exp(-((apart / (0.02 + 0.16 * _GRID[:, None])) ** 2) / 2)
        first, second = (np.sum(weights * apart**n, axis=1, keepdims=True) for n in (1, 2))
        weights *= second - first * apart
        curves = self.histories.at(np.arange(len(self.histories))[:, None], _GRID)
        return curves @ (weights / weights.sum(axis=1, keepdims=True)).T


def sizes_of(run: str, end: float, settings: Settings) -> np.ndarray:
    """The logarithms of its parameters, tokens and steps, or NaN where the log does not say."""
    tokens = end * settings.tokens_per_step.get(run, np.nan)
    return np.log([settings.params.get(run, np.nan), tokens, end])


class Comparison(NamedTuple):
    """By question. Scores are in `UNIT`s from `level`. S is siblings."""

    level: np.ndarray
    summary: np.ndarray  # (questions, SUMMARY_SIZE)
    estimates: np.ndarray  # (questions, ESTIMATES), of the answer, from all the siblings.
    tokens: np.ndarray  # (questions, S, TOKEN_SIZE): how each sibling differs from the run.
    offers: np.ndarray  # (questions, S, OFFERS): what each says that the answer is.
    sibling: np.ndarray  # (questions, S): its number among the finished runs, or -1.


def compare(
    own: Histories,
    tasks: np.ndarray,
    ends: np.ndarray,
    asked: tuple[np.ndarray, np.ndarray],
    size: np.ndarray,
    finished: Finished,
    runs: np.ndarray,
) -> Comparison:
    """For one run's series, with their `tasks` among the finished runs' and their `ends`.

    `asked` has the series and the step of each question. In the names, R is `runs`, K is series
    and Q is questions.
    """
    series_Q, fraction_Q = asked[0], asked[1] / ends[asked[0]]
    theirs_RK = finished.series[runs][:, tasks]
    has_RK = theirs_RK >= 0
    seen = finished.histories.at(theirs_RK[:, own.series], own.step / ends[own.series])
    gaps = seen - own.value

    def mean(values: np.ndarray, memory: float) -> np.ndarray:
        weights = own.elapsed**memory
        return np.add.reduceat(values * weights, own.first, axis=-1) / own.total(weights)

    def over_tasks(values_RK: np.ndarray) -> np.ndarray:
        total = np.sum(values_RK * has_RK, axis=1, keepdims=True)
        return np.broadcast_to(total / np.maximum(has_RK.sum(1, keepdims=True), 1), has_RK.shape)

    level_K, level_RK = mean(own.value, 4), mean(seen, 4)
    gap_RK, broad_RK = level_RK - level_K, mean(gaps, 1)
    overall_RK, apart_RK = over_tasks(gap_RK), over_tasks(np.abs(gap_RK))
    jitter_RK = mean(np.abs(gaps - broad_RK[:, own.series]), 1)
    distance_RK = np.where(has_RK, (np.abs(gap_RK) + apart_RK) / 2, 9)
    weight_RK = np.exp((distance_RK.min(axis=0) - distance_RK) / _NEARNESS) * has_RK
    share_RK = weight_RK / np.maximum(weight_RK.sum(axis=0), 1e-9)
    params_R, tokens_R, steps_R = (finished.sizes[runs] - size).T[..., None]
    known_R = np.isfinite(params_R)
    params_R, length_R = np.nan_to_num(params_R), np.where(np.isnan(tokens_R), steps_R, tokens_R)

    later_RQ = finished.smoothed_at(theirs_RK[:, series_Q], fraction_Q)
    luck_RQ = finished.histories.at(theirs_RK[:, series_Q], fraction_Q) - later_RQ
    level_Q, move_RQ = level_K[series_Q], later_RQ - level_RK[:, series_Q]
    logit_move_RQ = _logit(later_RQ) - _logit(level_RK)[:, series_Q]

    def moved(logits: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-_logit(level_Q) - logits)) - np.clip(level_Q, 0.02, 0.98)

    def regressed(weights_RK: np.ndarray, *differences: np.ndarray) -> np.ndarray:
        """The move of a sibling that would differ from the run in none of these."""
        terms = np.stack(np.broadcast_arrays(np.ones_like(gap_RK), *differences), axis=-1)
        normal = np.einsum("rk,rki,rkj->kij", weights_RK, terms, terms)
        normal += np.diag([1e-6, *[_RIDGE] * len(differences)])
        shares = weights_RK * np.einsum("rki,ki->rk", terms, np.linalg.inv(normal)[:, 0])
        return moved(np.sum(shares[:, series_Q] * logit_move_RQ, axis=0))

    def weighed(values_RQ: np.ndarray) -> np.ndarray:
        return np.sum(share_RK[:, series_Q] * values_RQ, axis=0)

    logit_gaps = [(_logit(level_K + gap) - _logit(level_K)) / 0.04 for gap in (gap_RK, broad_RK)]
    sizes = 2 * params_R, 2 * length_R
    estimates = [
        regressed(weight_RK, *logit_gaps, *sizes),
        regressed(weight_RK**0.3, *logit_gaps, overall_RK / 0.003, *sizes),
        weighed(move_RQ),
        weighed(luck_RQ),
        own.value[own.last][series_Q] - level_Q,
        mean(own.value, 1)[series_Q] - level_Q,
    ]
    spread_Q = weighed(np.abs(move_RQ - estimates[2]))
    summary_K = [np.log1p(weight_RK.sum(0)) - 1, np.log(own.count).clip(max=4) - 2, 4 * level_K - 2]
    summary = [column[series_Q] for column in summary_K]
    summary += [np.log(asked[1] / own.step[own.last][series_Q]).clip(max=3) - 1, fraction_Q - 0.6]
    summary += [
        _squashed(scores)
        for scores in (
            spread_Q,
            3 * weighed(np.abs(luck_RQ)),
            weighed(distance_RK[:, series_Q]),
            3 * weighed(overall_RK[:, series_Q]),
        )
    ]

    nearest_SK = np.argsort(distance_RK, axis=0, kind="stable")[:SIBLINGS]
    gaps_RK = [gap_RK, broad_RK, np.abs(gap_RK), gaps[:, own.last] - gap_RK, 2 * jitter_RK]
    traits = [*map(_squashed, (*gaps_RK, 2 * overall_RK, apart_RK))]
    traits += [
        *(f(ratio.clip(-4, 4)) for ratio in (params_R, length_R) for f in (np.positive, np.abs))
    ]
    tokens_RKF = np.stack(np.broadcast_arrays(*traits, known_R), axis=-1)
    offers_RQF = np.stack([move_RQ, moved(logit_move_RQ), later_RQ - level_Q, luck_RQ], axis=-1)
    chosen_QS, questions = nearest_SK[:, series_Q].T, np.arange(len(series_Q))[:, None]
    sibling = np.where(has_RK[chosen_QS, series_Q[:, None]], runs[chosen_QS], -1)
    padding = ((0, 0), (0, SIBLINGS - len(nearest_SK)))
    return Comparison(
        level_Q.astype(np.float32),
        np.stack(summary, axis=-1).astype(np.float32),
        (np.stack(estimates, axis=-1) / UNIT).astype(np.float32),
        np.pad(tokens_RKF[chosen_QS, series_Q[:, None]], (*padding, (0, 0))).astype(np.float32),
        np.pad(offers_RQF[chosen_QS, questions] / UNIT, (*padding, (0, 0))).astype(np.float32),
        np.pad(sibling, padding, constant_values=-1).astype(np.int32),
    )


def _logit(score: np.ndarray) -> np.ndarray:
    score = np.clip(score, 0.02, 0.98)
    return np.log(score / (1 - score))


def _squashed(difference: np.ndarray) -> np.ndarray:
    return np.arcsinh(difference / UNIT)
