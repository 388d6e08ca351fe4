"""A law at its optimum: the coefficients, their intervals and the residuals."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fitting.laws.forms import Coefficients
from fitting.laws.frontier import Frontier
from fitting.laws.isoflops import IsoFlops, fit_isoflops
from fitting.laws.problem import Problem
from fitting.stats.arrays import Floats
from fitting.stats.gauss_newton import Status
from fitting.stats.intervals import of_draws
from fitting.stats.solver import Solution
from fitting.tables.runs import UNIQUE_TOKENS, Runs, Variables, check_variables, positive


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LawFit:
    """Attributes:
    objective: The summed loss of the residuals at the optimum.
    status: How the solver ended.
    refits: The fits on resampled runs, each with its `objective`, `status` and `iterations`.
    level: The probability of every interval, unless a call gives another.
    """

    problem: Problem
    x: Floats
    objective: float
    status: Status
    refits: Solution
    resampling: str
    level: float

    @classmethod
    def _of(
        cls, problem: Problem, resamples: int, resampling: str, seed: int, level: float, **more: Any
    ) -> Self:
        best = problem.best()
        x, objective, status = best.x[0], float(best.objective[0]), Status(best.status[0])
        refits = problem.resample(x, resamples, resampling, seed)
        return cls(problem, x, objective, status, refits, resampling, level, **more)

    @property
    def runs(self) -> Runs:
        return self.problem.runs

    @functools.cached_property
    def law(self) -> Coefficients:
        values = self.problem.law.values(self.x, self.problem.pivot)
        return Coefficients({**values, **self.problem.pins})

    @property
    def pivot(self) -> tuple[float, float]:
        """The geometric means of the runs' params and tokens."""
        params, tokens = np.exp(self.problem.centre).tolist()
        return params, tokens

    @functools.cached_property
    def derived(self) -> Coefficients:
        """For a built-in law: `A_at_pivot` and `B_at_pivot`, its two terms at the pivot, and
        `params_exponent` and `tokens_exponent`, the powers of compute that the best run follows."""
        return Coefficients(self._derived(self.x))

    def _derived(self, x: Floats) -> dict[str, Floats]:
        return self.problem.law.derived(x, self.problem.centre - self.problem.pivot)

    @functools.cached_property
    def samples(self) -> dict[str, Floats]:
        """Each coefficient and derived quantity in each refit."""
        x = self.refits.x.T
        return self.problem.law.values(x, self.problem.pivot) | self._derived(x)

    @functools.cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The central `level` of the refits, for each of `samples`. Empty without resamples.

        The bootstrap is too narrow beside a bound. So if E may be zero, its intervals also hold
        those of refits with E at zero.
        """
        groups, count = [self.samples], min(len(self.refits.x), 1000)
        if count and not self.floor_resolved and self.resampling == "bootstrap":
            floorless = dataclasses.replace(self.problem, pins={**self.problem.pins, "E": 0.0})
            groups.append(self._of(floorless, count, "bootstrap", 0, self.level).samples)
        names = self.samples if count else {}
        ends = {n: np.array([of_draws(g[n], self.level) for g in groups]) for n in names}
        return {name: (float(both.min()), float(both.max())) for name, both in ends.items()}

    @property
    def floor_resolved(self) -> bool:
        """False if the law has a free E, and it or the low end of its refits is zero."""
        if self.problem.law.ranges.get("E", (None,))[0] != 0 or "E" in self.problem.pins:
            return True
        lowest = self.law["E"]
        if len(self.refits.x):
            lowest = min(lowest, float(of_draws(self.samples["E"], self.level)[0]))
        return lowest > 1e-6 * float(self.runs.loss.min())

    @property
    def floor_limit(self) -> float | None:
        """The upper limit of an E that is not resolved."""
        return None if self.floor_resolved or not self.intervals else self.intervals["E"][1]

    @functools.cached_property
    def residuals(self) -> Floats:
        """ln(predicted / observed) for each run."""
        return self.problem.residuals(self.x)

    @property
    def r_squared(self) -> float | None:
        """The share of the variance of the loss itself that the law explains."""
        loss = self.problem.runs.loss
        misses = loss * np.expm1(self.residuals)
        return float(1 - np.mean(misses**2) / np.var(loss)) if np.ptp(loss) else None

    @functools.cached_property
    def isoflops(self) -> IsoFlops | None:
        """A cross-check of the best size, if the runs were trained at several fixed budgets."""
        return fit_isoflops(self.problem.runs)

    def loss(
        self,
        params: ArrayLike,
        tokens: ArrayLike,
        unique_tokens: ArrayLike | None = None,
        *,
        variables: Variables | None = None,
    ) -> Any:
        """The law's value alone, for arguments that broadcast. `predict` may differ."""
        given = check_variables({UNIQUE_TOKENS: unique_tokens, **(variables or {})})
        size, data = positive("params", params), positive("tokens", tokens)
        return np.array(self.problem.loss(self.x, size, data, given))[()]

    def optimal_params(self, flops: ArrayLike) -> Any:
        """The law's best size at each budget: its efficient frontier. `plan` may differ."""
        surface = functools.partial(self.problem.loss, self.x)
        frontier = Frontier(surface, self.runs.flops_factor, variables=self.typical_variables)
        return frontier.params(positive("flops", flops))[()]

    @property
    def typical_variables(self) -> dict[str, float]:
        return self.problem.typical_variables
