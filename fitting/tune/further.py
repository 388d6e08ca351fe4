"""A further setting, such as weight decay, beside the learning rate and the batch size.

Runs that differ only in it lie on a parabola in its logarithm. The lowest point moves with the
logarithms of size, data, learning rate and batch size, as a plane.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from fitting.predict.effects import Encoding
from fitting.stats import intervals
from fitting.stats.arrays import Floats
from fitting.stats.laplace import Gaussian, Normal, fit_laplace, student_weights
from fitting.stats.outliers import has_diverged
from fitting.tables.cells import group
from fitting.tables.runs import levels
from fitting.tables.sweeps import Sweep
from foretrain.io import InputError

# ln(curvature), the lowest point, and its four slopes, in deviations of the values that were tried.
_CURVATURE, _SLOPE = (np.log(0.005), 2.0), 0.5
_LEAST_NOISE, _ROUNDS = 3e-4, 5
_BY_DECADE = 0.2  # What the plane may miss by beyond the sweep, in the same deviations.


@dataclasses.dataclass(frozen=True)
class FurtherSetting:
    """`interval` is where the best value lies. A category has the labels that may be best."""

    value: Any
    interval: tuple[Any, ...]
    is_at_an_edge: bool = False


def tune_further(
    sweep: Sweep, name: str, target: Floats, decades: float, level: float
) -> FurtherSetting:
    """`target` has the run's params, tokens, learning rate and batch size."""
    runs, values = sweep.runs, sweep.runs.variables[name]
    logs = np.log([runs.params, runs.tokens, *sweep.of_each_run])
    others = [
        np.unique(own, return_inverse=True)[1] for n, own in runs.variables.items() if n != name
    ]
    twins = group(*map(levels, np.exp(logs)), *others)
    log_losses = pd.Series(np.log(runs.loss))
    is_sound = ~has_diverged((log_losses - log_losses.groupby(twins).transform("min")).to_numpy())
    kept = is_sound & (pd.Series(values).where(is_sound).groupby(twins).transform("nunique") > 1)
    if not kept.any():
        raise InputError(
            f"{runs.source}: no two runs differ only in {name!r}, so it cannot be tuned. Add runs "
            "that repeat one learning rate and batch size with other values of it."
        )
    twins, values, logs = twins[kept], values[kept], logs[:, kept]

    def centred(columns: Any) -> Floats:
        frame = pd.DataFrame(np.asarray(columns))
        return np.asarray(frame - frame.groupby(twins).transform("mean"))

    observed = centred(log_losses[kept])[:, 0]
    if name in runs.labels:
        return _best_label(runs.labels[name], values, observed, centred, level)
    encoding, origin = Encoding.of(runs, name, values), logs.mean(axis=1)
    z, plane = encoding.standard(values), np.vstack([np.ones(len(values)), logs - origin[:, None]])

    def parabola(x: Floats) -> tuple[Floats, Floats]:
        curvature, off = np.exp(x[0].clip(-30, 5)), z - x[1:] @ plane
        both = centred(curvature * np.vstack([off**2, -2 * off * plane]).T)
        return both[:, 0], both

    deviations = [_CURVATURE[1], 2, *[_SLOPE / encoding.spread] * 4]
    prior, noise = Normal(np.r_[_CURVATURE[0], np.zeros(5)], np.array(deviations)), observed.std()
    whitener = np.full(len(z), 1 / max(noise, _LEAST_NOISE))
    for _ in range(_ROUNDS):
        found = fit_laplace(parabola, Gaussian(observed, whitener), prior)
        misses = observed - parabola(found.x)[0]
        spare = max(len(z) - len(set(twins)) - 2, 1)
        noise = max(np.sqrt(np.sum(misses**2) / spare), _LEAST_NOISE)
        whitener = np.sqrt(student_weights((misses / noise) ** 2)) / noise
    at = np.r_[0, 1, np.log(target) - origin]
    deviation = np.hypot(np.sqrt(at @ found.covariance @ at), _BY_DECADE * decades)
    best = at @ found.x
    ends = best + intervals.half_width(level) * deviation * np.array([-1, 1])
    chosen = np.clip(best, encoding.lowest, encoding.highest)
    return FurtherSetting(
        encoding.value(chosen), tuple(map(encoding.value, ends)), bool(chosen != best)
    )


def _best_label(
    labels: tuple[str, ...], codes: Floats, observed: Floats, centred: Any, level: float
) -> FurtherSetting:
    tried = np.unique(codes).astype(int)
    design = centred(1.0 * (codes[:, None] == tried))
    inverse = np.linalg.pinv(design.T @ design)
    effects = inverse @ design.T @ observed
    noise, best = max(np.std(observed - design @ effects) * 2**0.5, _LEAST_NOISE), effects.argmin()
    gaps = noise * np.sqrt((inverse.diagonal() + inverse[best, best] - 2 * inverse[best]).clip(0))
    may_be_best = effects - effects[best] <= intervals.half_width(level) * gaps
    return FurtherSetting(labels[tried[best]], tuple(labels[code] for code in tried[may_be_best]))
