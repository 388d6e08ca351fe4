"""The figures that taggers are compared by."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from foretrain.io import InputError

__all__ = [
    "Rejection",
    "Tagging",
    "class_rejections",
    "one_versus_one_auc",
    "rejection",
    "roc",
    "tagging",
]

# Seeing no background jet rules out a mean above this, at 90% confidence.
_POISSON_LIMIT = -math.log(0.1)
_NORMAL_LIMIT = 1.2816  # Standard deviations, for the same confidence.
_ROUNDING = 1e-12  # Of a sum of weights, which must not lift an efficiency above its target.


@dataclasses.dataclass(frozen=True)
class Tagging:
    """R50 and R30 are 1 / background efficiency, at 50% and 30% signal efficiency.

    Their errors come from counting the background jets that survive. When none does, the
    rejection is a 90% lower limit, `*_is_limit` is set, and the error is None.
    """

    accuracy: float
    auc: float
    r50: float
    r30: float
    r50_error: float | None
    r30_error: float | None
    r50_is_limit: bool
    r30_is_limit: bool
    signal_jets: int
    background_jets: int


@dataclasses.dataclass(frozen=True)
class Rejection:
    """As R50 in `Tagging`, at any signal `efficiency`. Jets pass from the score `threshold` up."""

    efficiency: float
    value: float
    error: float | None
    is_limit: bool
    threshold: float


class Passing(NamedTuple):
    """The share of some jets that passes a cut. If none does, or their weights cancel, it is a
    90% upper limit."""

    share: float
    error: float | None
    is_limit: bool


def tagging(
    labels: ArrayLike, scores: ArrayLike, threshold: float = 0.5, weights: ArrayLike | None = None
) -> Tagging:
    """`labels` are 1 for signal and 0 for background. `scores` are the signal's probabilities,
    or both classes' as (jets, 2). For the accuracy, a score above `threshold` means signal.
    `weights` may be negative, as a generator's can be."""
    is_signal, score, weight = _checked(labels, scores, weights)
    rejections: dict = {}
    for name, efficiency in (("r50", 0.5), ("r30", 0.3)):
        found = rejection(is_signal, score, efficiency, weight)
        rejections |= {name: found.value, f"{name}_error": found.error}
        rejections[f"{name}_is_limit"] = found.is_limit
    return Tagging(
        accuracy=float(np.average((score > threshold) == is_signal, weights=weight)),
        auc=_auc(is_signal, score, weight),
        signal_jets=int(is_signal.sum()),
        background_jets=int((~is_signal).sum()),
        **rejections,
    )


def rejection(
    labels: ArrayLike, scores: ArrayLike, efficiency: float, weights: ArrayLike | None = None
) -> Rejection:
    """At the first point strictly above `efficiency`, as OmniLearned and LorentzNet take it."""
    check_efficiency(efficiency)
    is_signal, score, weight = _checked(labels, scores, weights)
    _, signal, thresholds = _roc(is_signal, score, weight)
    cut = thresholds[np.argmax(signal[1:] > min(efficiency + _ROUNDING, 1 - _ROUNDING))]
    share, error, is_limit = passing(score[~is_signal] >= cut, weight[~is_signal])
    return Rejection(efficiency, 1 / share, error and error / share**2, is_limit, float(cut))


def class_rejections(
    labels: ArrayLike,
    probabilities: ArrayLike,
    efficiency: float,
    background: int = 0,
    weights: ArrayLike | None = None,
) -> dict[int, Rejection]:
    """Of the label `background`, for each other label, as JetClass defines it: on the jets of the
    two classes, with the score p_signal / (p_signal + p_background)."""
    label, p = np.asarray(labels), np.asarray(probabilities, np.float64)
    weight, found = _weights(weights, label), {}
    if p.ndim != 2 or len(p) != len(label) or not 0 <= label.min() <= label.max() < p.shape[1]:
        raise InputError(
            f"The probabilities have shape {p.shape}. Give a row for each jet and a column for "
            "each label, and leave out the jets in no class."
        )
    for signal in (k for k in np.unique(label).astype(int).tolist() if k != background):
        pair = (label == signal) | (label == background)
        own, total = p[pair, signal], p[pair, signal] + p[pair, background]
        scores = np.divide(own, total, out=np.full(len(own), 0.5), where=total != 0)
        found[signal] = rejection(label[pair] == signal, scores, efficiency, weight[pair])
    return found


def passing(passes: np.ndarray, weights: np.ndarray) -> Passing:
    """With the binomial error, in its form for weighted counts."""
    total, squares = weights.sum(), np.square(weights)
    share = float(weights[passes].sum() / total)
    noise = math.sqrt(squares[passes].sum()) / total
    if share <= 0 or (share < noise and (weights[passes] < 0).any()):
        # Weights that cancel leave their scatter, on top of the limit for seeing no jet at all.
        limit = _POISSON_LIMIT * squares.sum() / total**2 + max(share, 0) + _NORMAL_LIMIT * noise
        return Passing(min(float(limit), 1.0), None, True)
    return Passing(share, float(math.sqrt(squares @ np.square(passes - share)) / total), False)


def interval(share: float, error: float) -> tuple[float, float]:
    """Clopper and Pearson's 68% interval, for as many unweighted jets as would have that error."""
    from scipy.special import betaincinv

    if not (0 < share < 1 and error > 0):
        return share, share
    jets = share * (1 - share) / error**2
    passed, failed = share * jets, (1 - share) * jets
    return float(betaincinv(passed, failed + 1, 0.1587)), float(
        betaincinv(passed + 1, failed, 0.8413)
    )


def roc(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The background and the signal efficiency at every distinct threshold, from 0 to 1."""
    return _roc(*_checked(labels, scores, weights))[:2]


def one_versus_one_auc(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """The AUC of a class's probability against one other class, averaged over ordered pairs."""
    labels, probabilities = np.asarray(labels), np.asarray(probabilities)
    members = {label: np.flatnonzero(labels == label) for label in np.unique(labels).astype(int)}
    if len(members) < 2:
        raise InputError("The labels hold fewer than two classes. Give jets of at least two.")
    areas, weight = [], _weights(weights, labels)
    for signal, other in itertools.permutations(members, 2):
        both = np.concatenate([members[signal], members[other]])
        areas.append(_auc(labels[both] == signal, probabilities[both, signal], weight[both]))
    return float(np.mean(areas))


def check_efficiency(efficiency: float) -> None:
    if not 0 < efficiency < 1:
        raise InputError(
            f"The working point is {efficiency:g}. Give a signal efficiency between 0 and 1, such "
            "as 0.8."
        )


def _roc(
    is_signal: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Background and signal efficiency at each threshold, after a first 0, and the thresholds.

    Tied jets pass or fail together.
    """
    order = np.argsort(-scores)
    ranked = scores[order]
    last_of_tie = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    background, signal = (
        np.append(0, np.cumsum((weights * own)[order])[last_of_tie])
        for own in (~is_signal, is_signal)
    )
    if not (background[-1] > 0 and signal[-1] > 0):
        raise InputError("The weights of a class add up to 0 or less. Give more jets.")
    return background / background[-1], signal / signal[-1], ranked[last_of_tie]


def _weights(weights: ArrayLike | None, labels: np.ndarray) -> np.ndarray:
    weight = np.ones(labels.shape) if weights is None else np.asarray(weights, np.float64)
    if weight.shape != labels.shape or not np.isfinite(weight).all():
        raise InputError(f"Give one finite weight for each of the {len(labels):,} jets.")
    return weight


def _auc(is_signal: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    background, signal, _ = _roc(is_signal, scores, weights)
    return float(np.trapezoid(signal, background))


def _checked(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    label, score = np.asarray(labels), np.asarray(scores, np.float64)
    if score.ndim == 2 and score.shape[1] == 2:
        score = score[:, 1]
    if label.ndim != 1 or score.shape != label.shape:
        raise InputError(
            f"The labels have shape {label.shape} and the scores {score.shape}. "
            "Give one label and one score for each jet."
        )
    if set(np.unique(label).tolist()) != {0, 1}:
        raise InputError(
            f"The labels are {np.unique(label)[:5].tolist()}. Give both 0 (background) and "
            "1 (signal), and nothing else."
        )
    if np.isnan(score).any():
        raise InputError(
            f"The score of jet {np.isnan(score).argmax()} is NaN. Leave out the bad jets first."
        )
    return label == 1, score, _weights(weights, label)
