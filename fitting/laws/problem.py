"""A law, some runs and an objective, laid out for the solver: the best fit and its refits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.laws.forms import LAWS, Law
from fitting.stats.arrays import Floats
from fitting.stats.gauss_newton import Status
from fitting.stats.solver import Solution, solve, solve_without_jax
from fitting.tables.runs import UNIQUE_TOKENS, Runs, as_variables
from foretrain.io.errors import InputError, suggest

MAX_RESAMPLES = 1_000_000
_RESAMPLINGS = ("bootstrap", "subsample")
_SUBSAMPLE_SHARE = 0.8
_BLOCK_ELEMENTS = 2**21
# A refit only feeds a quantile, so it may stop a step sooner than the fit.
_FIT_TOLERANCE, _REFIT_TOLERANCE = 1e-12, 1e-8
_MOST_ITERATIONS = 500
# On tables this small a refit can have a second optimum, which a warm start misses.
_SMALL_TABLE = 64
# Its optimum may also lie at the end of a long, flat valley, where each step gains next to nothing.
_SMALL_TABLE_TOLERANCE = 1e-5
_MOST_RUNS_WITHOUT_JAX = 1000  # Beyond it, compiled code makes up for importing JAX.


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
        for name in set(self.law.variables) - runs.variables.keys():
            option = "--unique-tokens-column" if name == UNIQUE_TOKENS else "read_runs(variables=…)"
            raise InputError(
                f"{runs.source}: the {self.law.name} law needs each run's "
                f"{name.replace('_', ' ')}. Add a column {name}, or name it with {option}."
            )

    @property
    def free(self) -> int:
        return len(self.law.ranges) - len(self.pins)

    @property
    def typical_variables(self) -> dict[str, float]:
        """Where a figure over N and D holds the law's variables: their medians, with fresh data."""
        names = set(self.law.variables) - {UNIQUE_TOKENS}
        return {name: float(np.median(self.runs.variables[name])) for name in names}

    @functools.cached_property
    def centre(self) -> Floats:
        """The logarithms of the runs' typical params and tokens."""
        return np.array([np.log(self.runs.params).mean(), np.log(self.runs.tokens).mean()])

    @functools.cached_property
    def pivot(self) -> Floats:
        return self.law.solver_pivot(self.centre, self.pins)

    @functools.cached_property
    def starts(self) -> Floats:
        typical = np.median(self._inputs["variables"], axis=1)
        return self.law.starts(float(np.median(self.runs.loss)), self.centre, self.pins, typical)

    @functools.cached_property
    def _inputs(self) -> dict[str, Floats]:
        """The law's, with ln(loss) beside them."""
        runs = self.runs
        variables = np.reshape(self._variables(runs.tokens, runs.variables), (-1, len(runs)))
        size, data, log_loss = np.log([runs.params, runs.tokens, runs.loss])
        return {"size": size, "data": data, "variables": variables, "log_loss": log_loss}

    def _variables(self, tokens: ArrayLike, variables: Any) -> list[Any]:
        """Those that the law takes. Data is fresh unless its unique tokens are fewer."""
        given = as_variables(variables)
        given[UNIQUE_TOKENS] = np.minimum(given.get(UNIQUE_TOKENS, np.inf), tokens)
        for name in set(self.law.variables) - given.keys():
            raise InputError(
                f"The {self.law.name} law needs the new run's {name}. Add that column to an --at "
                f"table, or in Python give variables={{{name!r}: …}}."
            )
        return [given[name] for name in self.law.variables]

    def loss(
        self, x: Floats, params: ArrayLike, tokens: ArrayLike, variables: Any = None
    ) -> Floats:
        """The law's loss. `x` is (coefficients, …), and the rest of its axes broadcast."""
        with np.errstate(all="ignore"):
            size, data = np.broadcast_arrays(np.log(params), np.log(tokens))
            loss = self.law.loss(
                x, self.pivot, size, data, None, self._variables(tokens, variables)
            )
        return np.broadcast_to(loss, np.broadcast_shapes(np.shape(loss), size.shape))

    def residuals(self, x: Floats) -> Floats:
        """ln(predicted / observed) for each run."""
        runs = self.runs
        return np.log(self.loss(x, runs.params, runs.tokens, runs.variables) / runs.loss)

    def solve(
        self,
        weights: NDArray[Any],
        starts: Floats,
        tolerance: float = _FIT_TOLERANCE,
        max_iterations: int = _MOST_ITERATIONS,
    ) -> Solution:
        """The best of `starts` (starts, coefficients) for each row of `weights` (fits, runs)."""
        padded = np.minimum(np.arange(self.length), len(self.runs) - 1)
        shared = {name: values[..., padded] for name, values in self._inputs.items()}
        lower, upper = self.law.bounds(self.pins)
        return solve(
            self.law.residuals,
            np.broadcast_to(starts, (len(weights), *starts.shape)),
            weights=np.pad(weights, ((0, 0), (0, self.length - len(self.runs)))),
            shared={**shared, "pivot": self.pivot},
            lower=lower,
            upper=upper,
            loss=self.objective,
            scale=self.delta,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )

    def best(self) -> Solution:
        """The default fit needs no JAX, which takes longer to import than to predict."""
        is_default = self.law is LAWS["chinchilla"] and self.objective == "huber"
        if is_default and len(self.runs) <= _MOST_RUNS_WITHOUT_JAX:
            residuals = functools.partial(self.law.residuals, pivot=self.pivot, **self._inputs)
            lower, upper = self.law.bounds(self.pins)
            limits = {"tolerance": _FIT_TOLERANCE, "max_iterations": _MOST_ITERATIONS}
            solution = solve_without_jax(
                residuals, self.starts, self.delta, lower=lower, upper=upper, **limits
            )
        else:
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
        iterations = 80 if len(self.runs) < 2 * self.free else _MOST_ITERATIONS
        solution = self.solve(weights, starts[: 1 + small], tolerance, iterations)
        failed = np.flatnonzero(solution.status != Status.CONVERGED)
        failed = failed[np.count_nonzero(weights[failed], axis=1) > self.free]
        if len(failed):
            for name, values in vars(self.solve(weights[failed], starts, tolerance)).items():
                getattr(solution, name)[failed] = values
        return solution

    def resample(self, x: Floats, count: int, resampling: str, seed: int) -> Solution:
        """Refits on resampled runs. Their weights are drawn a block at a time, to bound memory."""
        if not count:
            return Solution(np.empty((0, len(x))), np.empty(0), *np.empty((2, 0), np.int32))
        random, rows = np.random.default_rng(seed), len(self.runs)
        block = max(1, _BLOCK_ELEMENTS // self.length)
        parts = [
            self.refit(x, resample_weights(random, resampling, min(block, count - first), rows))
            for first in range(0, count, block)
        ]
        return Solution(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
