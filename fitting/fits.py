"""`fit`, and its result, which predicts, plans and plots."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fitting.answers import Answers, Metrics
from fitting.laws.forms import Law, find_law
from fitting.laws.problem import Problem, check_resampling, padded_length
from fitting.plan import planning
from fitting.predict import prediction as predictions
from fitting.predict.priors import choose_kind
from fitting.stats.solver import Status
from fitting.tables.reading import read_runs
from fitting.tables.runs import Runs, check_level, positive, runs_from_arrays
from fitting.tables.sweeps import Sweep
from foretrain.io import InputError
from foretrain.io.paths import PathLike
from foretrain.io.tables import TableLike

if TYPE_CHECKING:
    from fitting.figures import Figures

FORMAT_VERSION = 1


class Fit(Answers):
    """A fitted law, and the predictor for the same runs. `fit` makes it."""

    def __repr__(self) -> str:
        law = ", ".join(f"{name}={value:.4g}" for name, value in self.law.items())
        return f"Fit({law}; {len(self.runs)} runs, {len(self.warnings)} warnings)"

    @property
    def plot(self) -> "Figures":
        """Matplotlib figures: `fit.plot.contours()`, `.frontier()`, `.isoflops()`, `.residuals()`,
        `.degeneracies()`, `.backtest()` and `.metric(column)`."""
        from fitting.figures import Figures  # Matplotlib is slow to import.

        return Figures(self)

    def write_report(
        self,
        path: PathLike,
        *,
        plan: planning.Plan | None = None,
        prediction: predictions.Prediction | None = None,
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


def fit(
    params: ArrayLike | Runs | Sweep | TableLike,
    tokens: ArrayLike | None = None,
    loss: ArrayLike | None = None,
    *,
    flops: ArrayLike | None = None,
    unique_tokens: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    law: str | Law | None = None,
    prior: str | None = None,
    objective: str = "huber",
    delta: float = 1e-3,
    pin: Mapping[str, float] | None = None,
    resamples: int = 1000,
    resampling: str = "bootstrap",
    level: float = 0.8,
    seed: int = 0,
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
      law: "chinchilla", "tied" (alpha = beta), "data-constrained", or a `Law` of your own. If you
        name one, or pin a coefficient, it also predicts. Otherwise a prior does.
      prior: "language" or "general". By default the table's sizes and units choose.
      objective: What is summed over ln(predicted / observed): "huber", "squares" or "soft-l1".
      delta: The residual at which Huber and soft-L1 turn from quadratic to linear.
      pin: Coefficients to hold, such as {"E": 0}.
      resamples: How many refits give the coefficients' intervals.
      resampling: "bootstrap", or "subsample" for the ParticleViT paper's 80% subsets.
      level: The probability of intervals.
      seed: Of the resampling.
    """
    sweep = params if isinstance(params, Sweep) else None
    table: Any = params if sweep is None else sweep.best_runs
    is_table = isinstance(table, Runs | str | os.PathLike) or hasattr(table, "columns")
    if tokens is not None and loss is not None:
        runs = runs_from_arrays(table, tokens, loss, flops, unique_tokens, names)
    elif is_table and all(array is None for array in (tokens, loss, flops, unique_tokens, names)):
        runs = table if isinstance(table, Runs) else read_runs(table)
    else:
        raise InputError("Give params, tokens and loss, or else one table that holds them all.")
    check_resampling(resamples, resampling, seed)
    by_law = law is not None or bool(pin)
    if by_law and prior is not None:
        raise InputError("A named law or a pin predicts by that law alone. Leave out --prior.")
    form = find_law("chinchilla" if law is None else law)
    delta, pins = float(positive("delta", delta)), form.pins(pin or {})
    problem = Problem(form, runs, objective, delta, pins, padded_length(len(runs)))
    if len(runs) > 1 and np.ptp(runs.loss) <= 1e-9 * runs.loss.max():
        raise InputError(
            f"{runs.source}: the loss does not vary: it is {runs.loss[0]:g} in every run. "
            "Choose the column of final losses with --loss-column."
        )
    kind = None if by_law else choose_kind(runs, prior)
    level = check_level(level)
    return Fit._of(problem, int(resamples), resampling, seed, level, prior=kind, sweep=sweep)
