"""The band around a forecast: the law's, or a wide one where the curve cannot tell yet."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fitting.stats.intervals import NORMAL_80
from loss_curves import constants, errors
from loss_curves.law import Curve, extrapolate
from loss_curves.reading import Curves

_QUANTILES = np.array([-NORMAL_80, -0.63, 0, 0.63, NORMAL_80])  # With heavier tails than a normal.
_OTHER_PEAKS = (0.5, 2)  # Times the usual one, for a run whose peak rate is not known.
_PAST_WARMUP = 1.25  # Times its steps.
_FLAT, _FLAT_SINCE = 0.015, 0.25  # A fall in log loss since that share of the steps.
_FEW_EPOCHS = 8  # After so many, the fall from one epoch to the next is part of the curve.
_WIDEST = 0.2  # Of a deviation that still says something.
# A loss that cannot be forecast may fall as this power of the steps, but not beyond that logarithm.
_STEEPEST, _DEEPEST = 1.3, 2.5


class Band(NamedTuple):
    quantiles: np.ndarray  # (steps, 5), in log loss.
    outlook: errors.Outlook
    too_early: str  # Why, or nothing.


def band_of(curves: Curves, run: str, steps: np.ndarray) -> Band:
    """It stretches to wherever another schedule or peak would lead."""
    curve = curves.running[run]
    outlook = errors.outlook(curve, steps, curves.history, constants.SHIPPED)
    alternatives = [curve, *(dataclasses.replace(curve, schedule=s) for s in curves.others[run])]
    if not (curve.schedule.has_unit or outlook.leans_on):
        alternatives += [dataclasses.replace(curve, peak=k * curve.peak) for k in _OTHER_PEAKS]
    moves = np.array([extrapolate(c, steps, constants.SHIPPED).log_loss for c in alternatives])
    moves -= moves[0]
    reach = np.where(_QUANTILES < 0, moves.min(axis=0)[:, None], moves.max(axis=0)[:, None])
    deviation = np.hypot(outlook.deviation[:, None], reach)
    reason = _why_too_early(curve, outlook, steps.max(), curves.epochs_per_step.get(run, 0))
    if reason:
        return Band(_wide(curve, outlook, steps), outlook, reason)
    return Band(outlook.log_loss[:, None] + _QUANTILES * deviation, outlook, "")


def _why_too_early(curve: Curve, outlook: errors.Outlook, end: float, per_step: float) -> str:
    now, bins = curve.step[-1], curve.bins
    if per_step * now < _FEW_EPOCHS and per_step * end > np.ceil(per_step * now) + 0.05:
        return (
            "the target is in a later epoch, and a training loss drops when it sees its data again"
        )
    if now < _PAST_WARMUP * curve.schedule.warmup:
        return "it is barely out of its warm-up, if at all"
    if curve.step[0] <= _FLAT_SINCE * now and end > 1.25 * now and len(curve.step) > 3:
        fall = np.median(curve.log_loss[: 1 + len(curve.step) // 10]) - bins.log_loss[0]
        if fall < _FLAT:
            return "the loss is on a plateau, and nothing in it says when it will leave"
    if curve.repeats_data and outlook.deviation.max() > _WIDEST / 3:
        return "it trains for many epochs, and its cool-down may gain far more than in one"
    if outlook.deviation.max() > _WIDEST:
        if abs(outlook.backtest_error) > 0.03:
            miss = np.expm1(outlook.backtest_error)
            return f"a forecast of its latest loss from half of its steps is {miss:+.0%} off"
        return "its losses are too few or too unsteady to reach so far"
    return ""


def _wide(curve: Curve, outlook: errors.Outlook, steps: np.ndarray) -> np.ndarray:
    """From no further gain to a steep fall, with the law's forecast between them."""
    level, decades = curve.bins.log_loss[0], np.log(steps / curve.step[-1])
    noise = min(2 * curve.bins.scatter + 0.01, 0.5)
    high, low = (
        level + noise + 0 * decades,
        level - noise - np.minimum(_STEEPEST * decades, _DEEPEST),
    )
    middle = np.clip(outlook.log_loss, (low + high) / 2, level)
    return np.column_stack([low, (low + middle) / 2, middle, (middle + high) / 2, high])
