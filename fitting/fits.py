"""`fit`, and its result, which predicts, plans, back-tests and plots with one predictor."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.laws.diagnostics import diagnose
from fitting.laws.forms import LAWS, Law, find_law, read_pins
from fitting.laws.frontier import Frontier
from fitting.laws.law_fit import LawFit
from fitting.laws.problem import Problem, check_resampling, padded_length
from fitting.plan import planning
from fitting.plan.choices import Choices
from fitting.plan.constraints import constrained
from fitting.plan.planning import Plan
from fitting.predict.backtests import Backtest
from fitting.predict.calibration import Calibration
from fitting.predict.epochs import PUBLISHED, most_epochs
from fitting.predict.links import Link, fit_link
from fitting.predict.multipliers import Effect, effects_at
from fitting.predict.posterior import Posterior, thinned
from fitting.predict.prediction import Basis, Prediction, predict
from fitting.predict.priors import Prior, choose_kind, shipped_prior
from fitting.predict.track_record import TrackRecord, smaller_parts
from fitting.predict.unused import unused_columns
from fitting.stats.arrays import Mask
from fitting.stats.gauss_newton import Status
from fitting.tables.reading import read_runs, read_targets
from fitting.tables.runs import (
    SPARSITY,
    UNIQUE_TOKENS,
    Runs,
    Variables,
    check_level,
    positive,
    runs_from_arrays,
)
from fitting.tables.scales import chance_of
from fitting.tables.sweeps import Sweep
from fitting.tables.variables import EPOCHS, TOTAL_PARAMS, by_name, coded, read_pairs, resolved
from fitting.tune.tuning import tune
from foretrain.io import InputError
from foretrain.io.errors import listing
from foretrain.io.numbers import Number, as_number
from foretrain.io.paths import PathLike
from foretrain.io.readings import refuse_reading_again
from foretrain.io.tables import TableLike

if TYPE_CHECKING:
    from fitting.figures import Figures

FORMAT_VERSION = 1
_RUNS_TO_CHECK = 1000  # For columns that are not used.
Metrics = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(LawFit):
    """A fitted law, and the predictor for the same runs. `fit` makes it.

    `prior` is the kind of prior that predictions use, or None if they use the law alone. `chance`
    is the loss of an untrained model, if it is known.

    With a `sweep`, the runs are the best of its cells, and a plan has a rate and a batch.
    """

    prior: str | None = None
    constants: Prior = dataclasses.field(default_factory=shipped_prior)
    sweep: Sweep | None = None
    chance: float | None = None
    # With further variables, the law is fitted to what the runs would reach at typical values.
    observed: Runs | None = None

    @property
    def runs(self) -> Runs:
        return self.problem.runs if self.observed is None else self.observed

    def __repr__(self) -> str:
        law = ", ".join(f"{name}={value:.4g}" for name, value in self.law.items())
        return f"Fit({law}; {len(self.runs)} runs, {len(self.warnings)} warnings)"

    @functools.cached_property
    def warnings(self) -> list[str]:
        if self.runs.is_swarm:
            return list(self.runs.warnings)
        return diagnose(self, self._unused)

    @functools.cached_property
    def calibration(self) -> Calibration:
        return Calibration.of(self.problem, self.x, self._posterior)

    @functools.cached_property
    def predictor(self) -> Posterior | Calibration:
        return (
            self.calibration
            if self.prior is None
            else self._heeding_unused(self._posterior(self.runs))
        )

    def predict(
        self,
        params: ArrayLike,
        tokens: ArrayLike,
        flops: ArrayLike | None = None,
        *,
        unique_tokens: ArrayLike | None = None,
        metric: Metrics = None,
        level: Number | None = None,
        variables: Variables | None = None,
    ) -> Prediction:
        """The loss of new runs, with an interval.

        Args:
          params, tokens: Numbers, or arrays that broadcast.
          flops: Their compute, if it does not follow from the table's FLOPs per parameter per
            datum. It only sets how far beyond the fitted runs they lie.
          unique_tokens: The distinct data among `tokens`. The default is the runs', if they all
            have the same, and otherwise no repetition.
          metric: One or more columns of the table to predict too, through `link`.
          variables: The values of the further variables, by column, such as {"experts": 64}.
        """
        level = check_level(self.level if level is None else level)
        given = {UNIQUE_TOKENS: unique_tokens, **read_pairs(variables, "--set")}
        given = resolved(self.runs, given, positive("params", params), positive("tokens", tokens))
        return predict(self._basis(metric, level), params, tokens, flops, given, level)

    def predict_table(
        self, table: TableLike, *, metric: Metrics = None, level: Number | None = None
    ) -> Prediction:
        """`predict` for each row of a table with params, and tokens or flops, in its order."""
        params, tokens, variables = read_targets(table, self.runs)
        return self.predict(params, tokens, metric=metric, level=level, variables=variables)

    def predict_best(self, flops: ArrayLike) -> Prediction:
        """`predict` for the run that `plan` would choose at each budget."""
        typical = self.runs.typical_variables
        frontier = Frontier(self.predictor.loss, self.runs.flops_factor, variables=typical)
        params = frontier.params(budgets := positive("flops", flops))
        run = params, frontier.tokens(budgets, params), budgets, typical
        return predict(self._basis(None, self.level), *run, self.level)

    def effects(self, params: Number | None = None, tokens: Number | None = None) -> list[Effect]:
        """What each further variable is worth to a run of this size, or else to the largest."""
        if not (isinstance(self.predictor, Posterior) and self.predictor.effects):
            return []
        runs, largest = self.runs, self.runs.flops.argmax()
        size, data = (
            float(positive(name, getattr(runs, name)[largest] if given is None else given))
            for name, given in (("params", params), ("tokens", tokens))
        )
        return effects_at(self.predictor, size, data, self.level)

    def plan(
        self,
        flops: Number | None = None,
        *,
        hours: Number | None = None,
        loss: Number | None = None,
        metric: Metrics = None,
        target: Number | None = None,
        max_tokens: Number | None = None,
        unique_tokens: Number | None = None,
        flops_factor: Number | None = None,
        accelerator: str | float = "h100",
        utilisation: Number = 0.4,
        level: Number | None = None,
        params: Number | None = None,
        max_params: Number | None = None,
        tokens_per_param: Number | None = None,
        serve_tokens: Number | None = None,
        variables: Variables | None = None,
        ranges: Variables | None = None,
        max_total_params: Number | None = None,
        domain_tokens: Variables | None = None,
        max_epochs: Number | None = None,
    ) -> Plan:
        """The best run for one goal: `flops`, `hours`, `loss`, or a `target` of `metric`.

        Args:
          metric: Columns of the table to predict too, or the one to aim at with `target`.
          max_tokens: The most data that the run may see.
          unique_tokens: The data that exists, which the run may repeat.
          flops_factor: FLOPs per parameter per datum. The default is the table's.
          accelerator: A name such as "a100" or "tpu-v5e", or a peak in FLOP/s.
          utilisation: The share of that peak that training reaches.
          params, max_params: A fixed size, or the largest allowed.
          tokens_per_param: A fixed ratio of data to size.
          serve_tokens: What the model will process once trained, at a third of the cost of
            training on them. A budget then pays for both, and a wanted loss minimises their sum.
          variables: Values to hold, by column. The plan chooses those of the other variables.
          ranges: The lowest and highest value to choose from, by column. By default, the runs'.
          max_total_params: Of a mixture of experts.
          domain_tokens: The data that each domain of a mixture has.
          max_epochs: The most passes over `unique_tokens`, or over a domain: 4 by default.
        """
        counts_repeats = self.prior is not None or self.problem.law.uses_unique_tokens
        if unique_tokens is not None and not counts_repeats:
            raise InputError(
                f"The {self.problem.law.name} law knows nothing of repeated data. Cap the data "
                "with --max-tokens, or use --law data-constrained."
            )
        limits = {"max_tokens": max_tokens, "factor": flops_factor, "serve_tokens": serve_tokens}
        limits |= {"params": params, "max_params": max_params, "tokens_per_param": tokens_per_param}
        held = {UNIQUE_TOKENS: unique_tokens, **read_pairs(variables, "--set")}
        held = coded(self.runs, by_name(self.runs, held))
        if {EPOCHS, TOTAL_PARAMS} & held.keys():
            raise InputError(
                "A plan chooses the epochs and the total parameters. Limit them with "
                "--unique-tokens, --max-epochs or --max-total-params."
            )
        if max_epochs is not None and not (domain_tokens or UNIQUE_TOKENS in held):
            raise InputError("--max-epochs needs --unique-tokens or --domain-tokens.")
        choices = Choices.of(self.runs, ranges, domain_tokens, max_epochs, max_total_params)
        free = Frontier(self.predictor.loss, self.runs.flops_factor, variables=held)
        frontier = constrained(free, limits)
        hardware = planning.Hardware.of(accelerator, as_number(utilisation, "utilisation"))
        goals = {"flops": flops, "hours": hours, "loss": loss, "target": target}
        level = check_level(self.level if level is None else level)
        plan = planning.plan(self._basis(metric, level), frontier, choices, hardware, goals, level)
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
        problem = dataclasses.replace(self.problem, runs=self.problem.runs.select(keep))
        prior = {name: getattr(self, name) for name in ("prior", "constants", "chance")}
        prior["observed"] = self.observed and self.observed.select(keep)
        return self._of(problem, 0, self.resampling, 0, self.level, **prior)

    @functools.cached_property
    def backtests(self) -> list[Backtest]:
        """Fits of the runs up to 1/3, 1/10… 1/1000 of the largest compute, each predicting the
        rest. Empty if no such part has 8 runs of 3 sizes."""
        parts = smaller_parts(self.runs, self.problem.free)
        return [self._backtest(reach, part) for reach, part in parts.items()]

    @property
    def track_record(self) -> TrackRecord | None:
        """How the runs up to a tenth of the largest compute, or else a third, predict the top."""
        return self._basis(None, self.level).track_record

    @property
    def plot(self) -> "Figures":
        """Matplotlib figures: `fit.plot.contours()`, `.frontier()`, `.isoflops()`, `.residuals()`,
        `.degeneracies()`, `.backtest()`, `.effects()` and `.metric(column)`."""
        from fitting.figures import Figures  # Matplotlib is slow to import.

        return Figures(self)

    def write_report(
        self,
        path: PathLike,
        *,
        plan: Plan | None = None,
        prediction: Prediction | None = None,
        metric: Metrics = None,
    ) -> None:
        """Writes one self-contained page, which leads with `plan` or `prediction` if given."""
        from fitting.report import write_report

        write_report(self, path, plan, prediction, metric)

    def to_dict(self) -> dict[str, Any]:
        """What `foretrain fit --json` prints. Numbers keep their full precision."""
        problem, statuses = self.problem, self.refits.status
        return {
            "format_version": FORMAT_VERSION,
            "law": dict(self.law),
            "objective": self.objective,
            "runs": len(self.runs),
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "warnings": self.warnings,
            "derived": dict(self.derived),
            "pivot": dict(zip(("params", "tokens"), self.pivot, strict=True)),
            "floor_resolved": self.floor_resolved,
            "floor_limit": self.floor_limit,
            "r_squared": self.r_squared,
            "flops_factor": self.runs.flops_factor,
            "isoflops": self.isoflops and dataclasses.asdict(self.isoflops),
            "status": self.status.name.lower(),
            "refits": {status.name.lower(): int(np.sum(statuses == status)) for status in Status},
            "left_out": [{"run": name, "reason": reason} for name, reason in self.runs.left_out],
            "notes": list(self.runs.notes),
            "read": self.runs.reading.to_dict(),
            "settings": {
                "law": problem.law.name,
                "prior": self.prior,
                "objective": problem.objective,
                "delta": problem.delta,
                "pins": dict(problem.pins),
                "resampling": self.resampling,
                "level": self.level,
            },
        }

    def _posterior(self, runs: Runs) -> Posterior:
        return Posterior.of(runs, self.constants, choose_kind(runs, self.prior), self.chance)

    @functools.cached_property
    def _unused(self) -> tuple[str, ...]:
        """The predictor has looked for such columns, if it was needed. Else the law does."""
        if isinstance(predictor := vars(self).get("predictor"), Posterior):
            return predictor.unused.warnings
        return unused_columns(self.runs, -self.residuals).warnings

    def _heeding_unused(self, posterior: Posterior) -> Posterior:
        runs = thinned(self.runs, _RUNS_TO_CHECK)
        residuals = np.log(runs.loss / posterior.loss(runs.params, runs.tokens, runs.variables))
        return dataclasses.replace(posterior, unused=unused_columns(runs, residuals))

    def _backtest(self, reach: float, part: Mask) -> Backtest:
        earlier, later = self.part(part), self.runs.select(~part)
        basis = Basis(earlier, earlier.predictor, (), None)
        sizes = (later.params, later.tokens, later.flops, later.variables)
        return Backtest(reach, earlier, later, predict(basis, *sizes, self.level))

    def _basis(self, metric: Metrics, level: float) -> Basis:
        names = [metric] if isinstance(metric, str) else metric or ()
        links = {link.column: link for link in map(self.link, names)}
        backtest, widening = self.predictor.backtest, self.predictor.backtest_widening
        record = backtest and backtest.record(level, widening)
        return Basis(self, self.predictor, tuple(links.values()), record, self.runs.scale)


def fit(
    params: ArrayLike | Runs | Sweep | TableLike,
    tokens: ArrayLike | None = None,
    loss: ArrayLike | None = None,
    *,
    flops: ArrayLike | None = None,
    unique_tokens: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    law: PathLike | Law | None = None,
    prior: str | None = None,
    objective: str = "huber",
    delta: Number = 1e-3,
    pin: Mapping[str, Number] | str | Sequence[str] | None = None,
    resamples: int | str = 1000,
    resampling: str = "bootstrap",
    level: Number = 0.8,
    seed: int = 0,
    variables: Variables | None = None,
    chance: Number | None = None,
    **reading: Any,
) -> Fit:
    """Fits a scaling law, by default L = E + A / N^alpha + B / D^beta. No start is needed.

    Args:
      params: N for each run. Alone, it is a whole table: a path, a DataFrame or `read_runs(…)`.
        Of `read_sweep(…)`, the best run of each cell is fitted, and plans get a rate and a batch.
      tokens: D for each run. For jets, the number of jets.
      loss: Each run's final loss. A run where it is NaN is left out.
      flops: Each run's compute. The default is 6 x params x tokens.
      unique_tokens: The distinct data in each run, for a law of repeated data.
      names: What to call the runs in warnings.
      law: "chinchilla", "tied" (alpha = beta), "data-constrained", or your own `Law` or its file.
        If you name one, or pin a coefficient, it also predicts. Otherwise a prior does.
      prior: "language" or "general". By default the table's sizes and units choose.
      objective: What is summed over ln(predicted / observed): "huber", "squares" or "soft-l1".
      delta: The residual at which Huber and soft-L1 turn from quadratic to linear.
      pin: Coefficients to hold, such as {"E": 0} or "E=0".
      resamples: How many refits give the coefficients' intervals.
      resampling: "bootstrap", or "subsample" for the ParticleViT paper's 80% subsets.
      level: The probability of intervals.
      seed: Of the resampling.
      variables: Each run's values of further variables, by name. For a table, see `read_runs`.
      chance: What an untrained model scores, such as ln K for K classes. Predictions stay better.
      reading: For a table, the options of `read_runs`, such as `where` and `loss_column`.
    """
    form = find_law("chinchilla" if law is None else law)
    sweep = params if isinstance(params, Sweep) else None
    runs: Any = params if sweep is None else sweep.best_runs
    is_table = isinstance(runs, Runs | str | os.PathLike) or hasattr(runs, "columns")
    arrays = (tokens, loss, flops, unique_tokens, names, variables)
    if tokens is not None and loss is not None:
        given = {UNIQUE_TOKENS: unique_tokens, **(variables or {})}
        runs = runs_from_arrays(runs, tokens, loss, flops, given, names)
    elif not is_table or any(array is not None for array in arrays):
        raise InputError("Give params, tokens and loss, or else one table that holds them all.")
    if isinstance(runs, Runs):
        refuse_reading_again(reading)
    else:
        runs = read_runs(runs, **with_law_variables(form, reading))
    check_resampling(count := as_number(resamples, "resamples"), resampling, seed)
    by_law = law is not None or bool(pin)
    if by_law and prior is not None:
        raise InputError("A named law or a pin predicts by that law alone. Leave out --prior.")
    if by_law and (more := set(runs.further_variables) - {*form.variables, SPARSITY}):
        raise InputError(
            f"The {form.name} law has no place for {listing(sorted(more))}. Leave out --law and "
            "--pin, and the predictor will use them."
        )
    delta, pins = float(positive("delta", delta)), form.pins(read_pins(pin or {}))
    if form is LAWS["data-constrained"] and most_epochs(runs) < 1.03:
        note = "No run repeats its data, so R_D and R_N are those of Muennighoff et al. (2023)."
        pins, runs = PUBLISHED | pins, dataclasses.replace(runs, notes=(*runs.notes, note))
    problem = Problem(form, runs, objective, delta, pins, padded_length(len(runs)))
    if len(runs) > 1 and np.ptp(runs.loss) <= 1e-9 * runs.loss.max():
        raise InputError(
            f"{runs.source}: the loss does not vary: it is {runs.loss[0]:g} in every run. "
            "Choose the column of final losses with --loss-column."
        )
    kind = None if by_law else choose_kind(runs, prior)
    level = check_level(level)
    ceiling = chance_of(runs, None if chance is None else as_number(chance, "chance"))
    settings = {"prior": kind, "sweep": sweep, "chance": ceiling}
    if kind is None or not runs.further_variables:
        return Fit._of(problem, int(count), resampling, seed, level, **settings)
    posterior = Posterior.of(runs, shipped_prior(), kind, ceiling)
    sizes = runs.params, runs.tokens
    usual = posterior.loss(*sizes, {UNIQUE_TOKENS: runs.unique_tokens})
    adjusted = runs.loss * usual / posterior.loss(*sizes, runs.variables)
    problem = dataclasses.replace(problem, runs=dataclasses.replace(runs, loss=adjusted))
    found = Fit._of(problem, int(count), resampling, seed, level, observed=runs, **settings)
    vars(found)["predictor"] = found._heeding_unused(posterior)
    return found


def with_law_variables(law: Law | None, reading: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `read_runs`, which then also reads the variables that a law takes."""
    using = reading.get("using") or ()
    own = [name for name in (law.variables if law else ()) if name != UNIQUE_TOKENS]
    return {**reading, "using": [*([using] if isinstance(using, str) else using), *own]}
