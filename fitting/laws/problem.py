"""A law, some runs and an objective, laid out for the solver: the best fit and its refits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.laws.forms import Law
from fitting.stats.arrays import Floats
from fitting.stats.solver import Solution, Status, solve
from fitting.tables.runs import Runs
from foretrain.io.errors import InputError, suggest

MAX_RESAMPLES = 1_000_000
_RESAMPLINGS = ("bootstrap", "subsample")
_SUBSAMPLE_SHARE = 0.8
_BLOCK_ELEMENTS = 2**21
# A refit only feeds a quantile, so it may stop a step sooner than the fit.
_FIT_TOLERANCE, _REFIT_TOLERANCE = 1e-12, 1e-8
# On tables this small a refit can have a second optimum, which a warm start misses.
_SMALL_TABLE = 64
# Its optimum may also lie at the end of a long, flat valley, where each step gains next to nothing.
_SMALL_TABLE_TOLERANCE = 1e-5


def padded_length(rows: int) -> int:
    """64, 128, 192, 256, 320…, so that tables of similar size share one compiled program."""
    step = max(64, (1 << rows.bit_length()) // 16)
    return max(1, -(-rows // step)) * step


def resample_weights(
    random: np.random.Generator, resampling: str, count: int, rows: int
) -> NDArray[Any]:
    """(count, rows): how many times each resample holds each run."""
    weights = np.empty((count, rows), np.uint8)
    # In pieces that stay in the processor's cache.
    for piece in np.array_split(weights, 1 + min(count, weights.size // 2**13)):
        if resampling == "subsample":
            keys, last = random.random(piece.shape), round(_SUBSAMPLE_SHARE * rows) - 1
            piece[:] = keys <= np.partition(keys, last, axis=1)[:, last, None]
        else:
            drawn = random.integers(rows, size=piece.shape) + rows * np.arange(len(piece))[:, None]
            piece[:] = np.bincount(drawn.ravel(), minlength=piece.size).reshape(piece.shape)
    return weights


def check_resampling(resamples: int, resampling: str, seed: int) -> None:
    if not 0 <= resamples <= MAX_RESAMPLES or resamples != int(resamples):
        raise InputError(f"resamples is {resamples}. Give a count from 0 to {MAX_RESAMPLES:,}.")
    if resampling not in _RESAMPLINGS:
        raise InputError(
            f"There is no resampling {resampling!r}. {suggest(resampling, _RESAMPLINGS)}"
        )
    if seed < 0:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 up.")


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`length` is the padded number of rows. A part of a table keeps it, to compile nothing."""

    law: Law
    runs: Runs
    objective: str
    delta: float
    pins: Mapping[str, float]
    length: int

    def __post_init__(self) -> None:
        runs = self.runs
        if len(runs) < max(self.free, 1):
            dropped = f" ({len(runs.left_out)} more were left out)" if runs.left_out else ""
            raise InputError(
                f"{runs.source}: {len(runs)} runs{dropped} cannot fix the law's {self.free} free "
                "coefficients. Add runs, or hold coefficients with --pin."
            )
        if self.law.uses_unique_tokens and runs.unique_tokens is None:
            raise InputError(
                f"{runs.source}: the {self.law.name} law needs each run's unique tokens. Add a "
                "column unique_tokens, or name it with --unique-tokens-column."
            )

    @property
    def free(self) -> int:
        return len(self.law.ranges) - len(self.pins)

    @functools.cached_property
    def centre(self) -> Floats:
        """The logarithms of the runs' typical params and tokens."""
        return np.array([np.log(self.runs.params).mean(), np.log(self.runs.tokens).mean()])

    @functools.cached_property
    def pivot(self) -> Floats:
        return self.law.solver_pivot(self.centre, self.pins)

    @functools.cached_property
    def starts(self) -> Floats:
        return self.law.starts(float(np.median(self.runs.loss)), self.centre, self.pins)

    def loss(
        self, x: Floats, params: ArrayLike, tokens: ArrayLike, unique: ArrayLike | None = None
    ) -> Floats:
        """The law's loss. `x` is (coefficients, …), and the rest of its axes broadcast."""
        unique = tokens if unique is None else np.minimum(unique, tokens)
        with np.errstate(all="ignore"):
            size, data = np.broadcast_arrays(np.log(params), np.log(tokens))
            loss = self.law.loss(x, self.pivot, size, data, np.log(unique))
        return np.broadcast_to(loss, np.broadcast_shapes(np.shape(loss), size.shape))

    def residuals(self, x: Floats) -> Floats:
        """ln(predicted / observed) for each run."""
        runs = self.runs
        return np.log(self.loss(x, runs.params, runs.tokens, runs.unique_tokens) / runs.loss)

    def solve(
        self,
        weights: NDArray[Any],
        starts: Floats,
        tolerance: float = _FIT_TOLERANCE,
        max_iterations: int = 500,
    ) -> Solution:
        """The best of `starts` (starts, coefficients) for each row of `weights` (fits, runs)."""
        runs, padding = self.runs, self.length - len(self.runs)
        columns = {
            "size": runs.params,
            "data": runs.tokens,
            "unique": runs.tokens if runs.unique_tokens is None else runs.unique_tokens,
            "log_loss": runs.loss,
        }
        shared = {name: np.pad(np.log(v), (0, padding), "edge") for name, v in columns.items()}
        lower, upper = self.law.bounds(self.pins)
        return solve(
            self.law.residuals,
            np.broadcast_to(starts, (len(weights), *starts.shape)),
            weights=np.pad(weights, ((0, 0), (0, padding))),
            shared={**shared, "pivot": self.pivot},
            lower=lower,
            upper=upper,
            loss=self.objective,
            scale=self.delta,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )

    def best(self) -> Solution:
        solution = self.solve(np.ones((1, len(self.runs))), self.starts)
        if solution.status[0] == Status.NOT_FINITE:
            raise InputError(
                f"{self.runs.source}: the law {self.law.name} gives no positive, finite loss for "
                "these runs from any start. Check its function and its ranges."
            )
        return solution

    def refit(self, x: Floats, weights: NDArray[Any]) -> Solution:
        """Starts each fit from `x`. One that does not converge is tried from more starts."""
        starts = np.vstack([x, self.starts[:3]])
        small = len(self.runs) <= _SMALL_TABLE
        tolerance = _SMALL_TABLE_TOLERANCE if small else _REFIT_TOLERANCE
        # A resample with no more runs than coefficients has no one optimum to converge to, and
        # most resamples of a tiny table are such.
        iterations = 80 if len(self.runs) < 2 * self.free else 500
        solution = self.solve(weights, starts[: 1 + small], tolerance, iterations)
        failed = np.flatnonzero(solution.status != Status.CONVERGED)
        failed = failed[np.count_nonzero(weights[failed], axis=1) > self.free]
        if len(failed):
            for name, values in vars(self.solve(weights[failed], starts, tolerance)).items():
                getattr(solution, name)[failed] = values
        return solution

    def resample(self, x: Floats, count: int, resampling: str, seed: int) -> Solution:
        """Refits on resampled runs. Their weights are drawn a block at a time, to bound memory."""
        random, rows = np.random.default_rng(seed), len(self.runs)
        block = max(1, _BLOCK_ELEMENTS // self.length)
        parts = [
            self.refit(x, resample_weights(random, resampling, min(block, count - first), rows))
            for first in range(0, max(count, 1), block)
        ]
        return Solution(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
