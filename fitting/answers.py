"""What a table of runs can answer: predictions, plans and back-tests, all from one predictor."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.laws.diagnostics import diagnose
from fitting.laws.frontier import Frontier
from fitting.laws.law_fit import LawFit
from fitting.plan import planning
from fitting.predict import prediction as predictions
from fitting.predict.backtests import Backtest
from fitting.predict.calibration import Calibration, smaller_parts
from fitting.predict.links import Link, fit_link
from fitting.predict.posterior import Posterior
from fitting.predict.priors import Prior, shipped_prior
from fitting.predict.trust import TrackRecord
from fitting.tables.reading import read_targets
from fitting.tables.runs import check_level, positive
from fitting.tables.sweeps import Sweep
from fitting.tune.tuning import tune
from foretrain.io import InputError
from foretrain.io.tables import TableLike

Metrics = str | Sequence[str] | None

_RECORD_REACH = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Answers(LawFit):
    """`prior` is the kind of prior that predictions use, or None if they use the law alone.

    With a `sweep`, the runs are the best of its cells, and a plan has a rate and a batch.
    """

    prior: str | None = None
    constants: Prior = dataclasses.field(default_factory=shipped_prior)
    sweep: Sweep | None = None

    @functools.cached_property
    def warnings(self) -> list[str]:
        return diagnose(self)

    @functools.cached_property
    def calibration(self) -> Calibration:
        return Calibration.of(self.problem, self.x)

    @functools.cached_property
    def predictor(self) -> Posterior | Calibration:
        if self.prior is None:
            return self.calibration
        return Posterior.of(self.runs, self.constants, self.prior)

    def predict(
        self,
        params: ArrayLike,
        tokens: ArrayLike,
        flops: ArrayLike | None = None,
        *,
        unique_tokens: ArrayLike | None = None,
        metric: Metrics = None,
        level: float | None = None,
    ) -> predictions.Prediction:
        """The loss of new runs, with an interval.

        Args:
          params, tokens: Numbers, or arrays that broadcast.
          flops: Their compute, if it does not follow from the table's FLOPs per parameter per
            datum. It only sets how far beyond the fitted runs they lie.
          unique_tokens: For a law of repeated data. The default is no repetition.
          metric: One or more columns of the table to predict too, through `link`.
        """
        level = self.level if level is None else level
        return predictions.predict(self._basis(metric), params, tokens, flops, unique_tokens, level)

    def predict_table(
        self, table: TableLike, *, metric: Metrics = None, level: float | None = None
    ) -> predictions.Prediction:
        """`predict` for each row of a table with params, and tokens or flops, in its order."""
        at = read_targets(table, self.runs.flops_factor, self.runs.columns)
        unique = at.get("unique_tokens")
        return self.predict(
            at["params"], at["tokens"], unique_tokens=unique, metric=metric, level=level
        )

    def predict_best(self, flops: ArrayLike) -> predictions.Prediction:
        """`predict` for the run that `plan` would choose at each budget."""
        frontier = Frontier(self.predictor.loss, self.runs.flops_factor)
        params = frontier.params(budgets := positive("flops", flops))
        return self.predict(params, frontier.tokens(budgets, params), budgets)

    def plan(
        self,
        flops: float | None = None,
        *,
        hours: float | None = None,
        loss: float | None = None,
        metric: Metrics = None,
        target: float | None = None,
        max_tokens: float | None = None,
        unique_tokens: float | None = None,
        flops_factor: float | None = None,
        accelerator: str | float = "h100",
        utilisation: float = 0.4,
        level: float | None = None,
        params: float | None = None,
        max_params: float | None = None,
        tokens_per_param: float | None = None,
        serve_tokens: float | None = None,
    ) -> planning.Plan:
        """The best run for one goal: `flops`, `hours`, `loss`, or a `target` of `metric`.

        Args:
          metric: Columns of the table to predict too, or the one to aim at with `target`.
          max_tokens: The most data that the run may see.
          unique_tokens: The data that exists, which a law of repeated data may repeat.
          flops_factor: FLOPs per parameter per datum. The default is the table's.
          accelerator: A name such as "a100" or "tpu-v5e", or a peak in FLOP/s.
          utilisation: The share of that peak that training reaches.
          params, max_params: A fixed size, or the largest allowed.
          tokens_per_param: A fixed ratio of data to size.
          serve_tokens: What the model will process once trained, at a third of the cost of
            training on them. A budget then pays for both, and a wanted loss minimises their sum.
        """
        if unique_tokens is not None and not self.problem.law.uses_unique_tokens:
            raise InputError(
                f"The {self.problem.law.name} law knows nothing of repeated data. Cap the data "
                "with --max-tokens, or use --law data-constrained."
            )
        limits = {"max_tokens": max_tokens, "unique_tokens": unique_tokens, "factor": flops_factor}
        limits |= {"params": params, "max_params": max_params, "tokens_per_param": tokens_per_param}
        limits["serve_tokens"] = serve_tokens or None
        given: dict[str, Any] = {
            name: float(positive(name, value))
            for name, value in limits.items()
            if value is not None
        }
        for name in ("max_tokens", "params", "max_params"):
            if given.get(name, 1) < 1:
                raise InputError(f"{name} is {given[name]:g}. Give a count, such as 2e9.")
        if "params" in given:
            if given.keys() & {"max_params", "tokens_per_param"}:
                raise InputError(
                    "--params fixes the size, and the goal then fixes the data. Leave out "
                    "--max-params and --tokens-per-param."
                )
            given["min_params"] = given["max_params"] = given.pop("params")
        frontier = Frontier(self.predictor.loss, **{"factor": self.runs.flops_factor} | given)
        hardware = planning.Hardware.of(accelerator, utilisation)
        goals = {"flops": flops, "hours": hours, "loss": loss, "target": target}
        level = check_level(self.level if level is None else level)
        plan = planning.plan(self._basis(metric), frontier, hardware, goals, level)
        if self.sweep is None or not plan.reachable:
            return plan
        tuning = tune(self.sweep, params=plan.params, tokens=plan.tokens, level=level)
        doubts = [message for message in tuning.warnings if message not in self.warnings]
        return dataclasses.replace(
            plan, lr=tuning.lr, batch=tuning.batch, tuning=tuning, warnings=plan.warnings + doubts
        )

    def link(self, metric: str) -> Link:
        """The monotone curve from loss to the table's column `metric`."""
        runs = self.runs if self.prior is None else self.predictor.runs
        return fit_link(runs, metric, self.constants.metric_widening)

    def part(self, keep: NDArray[Any]) -> Self:
        """The same law, objective and prior fitted afresh, without resamples, to a mask of runs."""
        problem = dataclasses.replace(self.problem, runs=self.runs.select(keep))
        prior: dict[str, Any] = {"prior": self.prior, "constants": self.constants}
        return self._of(problem, 0, self.resampling, 0, self.level, **prior)

    @functools.cached_property
    def backtests(self) -> list[Backtest[Self]]:
        """Fits of the runs up to 1/3, 1/10… 1/1000 of the largest compute, each predicting the
        rest. Empty if no such part has 8 runs of 3 sizes."""
        return [self._backtest(*pair, ~pair[1]) for pair in smaller_parts(self.problem).items()]

    @functools.cached_property
    def track_record(self) -> TrackRecord | None:
        """How the runs up to a tenth of the largest compute, or else a third, predict the top."""
        parts, runs = smaller_parts(self.problem), self.runs
        reach = max((reach for reach in parts if reach <= _RECORD_REACH), default=None)
        if reach is None:
            return None
        sound = np.isin(runs.loss, self.predictor.runs.loss) & ~parts[reach]
        if not sound.any():
            return None
        test = self._backtest(
            reach, parts[reach], sound & (runs.flops > runs.flops[sound].max() / 3)
        )
        return TrackRecord(
            reach=float(test.held_out.flops.max() / test.fit.runs.flops.max()),
            fitted=len(test.fit.runs),
            predicted=len(test.held_out),
            covered=int(test.covered.sum()),
            error=float(np.median(test.errors)),
            half_width=test.half_width,
        )

    def _backtest(
        self, reach: float, part: NDArray[np.bool_], held_out: NDArray[np.bool_]
    ) -> Backtest[Self]:
        earlier, later = self.part(part), self.runs.select(held_out)
        basis = predictions.Basis(earlier, earlier.predictor, (), None)
        sizes = (later.params, later.tokens, later.flops, later.unique_tokens)
        return Backtest(reach, earlier, later, predictions.predict(basis, *sizes, self.level))

    def _basis(self, metric: Metrics) -> predictions.Basis:
        names = [metric] if isinstance(metric, str) else metric or ()
        links = {link.column: link for link in map(self.link, names)}
        return predictions.Basis(self, self.predictor, tuple(links.values()), self.track_record)
