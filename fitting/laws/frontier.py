"""The efficient frontier: the best model size for each budget, by any predictor."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.stats.arrays import Floats
from fitting.tables.runs import Variables

_GRID = np.linspace(0, 1, 41)


def crossing(
    reached: Callable[[Floats], NDArray[np.bool_]], start: float, stop: float
) -> float | None:
    """The first value from `start` towards `stop`, both positive, at which `reached` holds."""
    grid = np.geomspace(start, stop, 65)
    for _ in range(7):
        hits = np.flatnonzero(reached(grid))
        if not len(hits):
            return None if grid[0] == start and grid[-1] == stop else float(grid[-1])
        if hits[0] == 0:
            return float(grid[0])
        grid = np.geomspace(grid[hits[0] - 1], grid[hits[0]], 17)
    return float(grid[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Frontier:
    """Training costs `factor` x params x tokens. A budget also pays for `serve_tokens`."""

    surface: Callable[..., Floats]  # The loss of params, tokens and variables.
    factor: float
    max_tokens: float = np.inf
    variables: Variables = dataclasses.field(default_factory=dict)
    min_params: float = 1
    max_params: float = np.inf
    tokens_per_param: float | None = None
    serve_tokens: float = 0

    @property
    def free(self) -> "Frontier":
        """With no constraint, and nothing to serve."""
        return Frontier(self.surface, self.factor, variables=self.variables)

    @property
    def is_constrained(self) -> bool:
        return vars(self) != vars(self.free)

    def serving(self, params: float) -> float:
        return self.factor * params * self._serving_as_tokens

    @property
    def _serving_as_tokens(self) -> float:
        """A forward pass is a third of a training step."""
        return self.serve_tokens / 3

    def tokens(self, flops: ArrayLike, params: ArrayLike) -> Floats:
        tokens = np.divide(flops, self.factor) / params - self._serving_as_tokens
        if self.tokens_per_param is not None:
            tokens = np.minimum(tokens, np.multiply(self.tokens_per_param, params))
        return np.clip(tokens, 1e-3, self.max_tokens)

    def loss(self, flops: ArrayLike, params: ArrayLike) -> Floats:
        return self.surface(params, self.tokens(flops, params), self.variables)

    def size_limits(self, flops: ArrayLike) -> tuple[Floats, Floats]:
        """The sizes that can spend the budget: at least one parameter and one datum.

        Where the constraints allow none, both are the size that spends the most of it.
        """
        product, served = np.maximum(np.divide(flops, self.factor), 1), self._serving_as_tokens
        ends = product / (self.max_tokens + served), product / (1 + served)
        if ratio := self.tokens_per_param:
            size = 2 * product / (served + np.sqrt(served**2 + 4 * ratio * product))
            ends = (np.minimum(size, self.max_tokens / ratio),) * 2
        smallest, largest = np.clip(ends, self.min_params, self.max_params)
        return smallest, largest

    def params(self, flops: ArrayLike) -> Floats:
        """The best size, by narrowing a grid. That needs no closed form and no derivative."""
        budgets = np.asarray(flops, np.float64)[..., None]
        smallest, largest = np.log(self.size_limits(budgets))
        low, high = smallest, largest
        for _ in range(6):
            sizes = low + (high - low) * _GRID
            losses = self.loss(budgets, np.exp(sizes))
            at = np.where(losses > 0, losses, np.inf).argmin(axis=-1)[..., None]
            best, step = low + (high - low) * _GRID[at], (high - low) * _GRID[1]
            low, high = np.maximum(best - step, smallest), np.minimum(best + step, largest)
        return np.exp(best[..., 0])

    def near_best(self, flops: float, tolerance: float) -> tuple[float, float]:
        """The sizes whose loss at this budget is within `tolerance` of the best."""
        best = float(self.params(flops))
        limit = self.loss(flops, best) * (1 + tolerance)
        smaller, larger = (
            crossing(lambda sizes: self.loss(flops, sizes) > limit, best, end) or end
            for end in map(float, self.size_limits(flops))
        )
        return smaller, larger
