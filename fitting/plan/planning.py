"""From a budget, a wanted loss or a wanted metric to a model size and an amount of data."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fitting.laws.frontier import Frontier, crossing
from fitting.laws.targets import require_budget
from fitting.plan.best_size import size_ranges, size_warnings
from fitting.plan.choices import Choices, Gain
from fitting.plan.constraints import Constraints
from fitting.plan.next_runs import NextRun, suggest_runs
from fitting.predict import trust
from fitting.predict.links import MetricPrediction
from fitting.predict.posterior import Posterior
from fitting.predict.prediction import Basis, Prediction, predict
from fitting.predict.track_record import TrackRecord
from fitting.stats.arrays import Floats
from fitting.stats.threads import one_thread
from fitting.tables.runs import UNIQUE_TOKENS, positive
from fitting.tune.tuning import Tuning
from foretrain.io import InputError
from foretrain.io.accelerators import check_utilisation, find_accelerator
from foretrain.io.numbers import as_number, parse_number, readings

_TOLERANCE = 0.01
# A goal that needs more than this many times the largest run's compute is out of reach.
_FURTHEST = 1e12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What to train. If the goal is not `reachable`, the numbers are None and a warning says why.

    Attributes:
      low, high: The interval of the loss of this run.
      params_range: The sizes that are expected to lose under 1% at this budget.
      params_interval: Where the best size lies, with probability `level`.
      params_as_good: The sizes that may be no worse than `params`, within the uncertainty.
      flops_low, flops_high: For a wanted loss or metric, the budgets at which the near and the far
        end of its interval reach it. `flops_high` is None if the far end never does.
      hours: Accelerator hours, at `flops_per_hour`. `hours_low` and `hours_high` follow the FLOPs.
      flops_factor: FLOPs per parameter per datum.
      predictor, law_loss, metrics, track_record, diverged, quantity, weights: As in `Prediction`.
      flops: Of training. `total_flops` adds the `serving_flops`, and is what a budget pays for.
      constraints: What they cost, if there are any.
      lr, batch: For a sweep, those of the `tuning` of this run.
      variables, mixture: The value of each further variable, and the weights, by column.
      gain: Of those that the plan chose, over the obvious choice.
    """

    reachable: bool
    params: float | None = None
    tokens: float | None = None
    flops: float | None = None
    loss: float | None = None
    low: float | None = None
    high: float | None = None
    params_range: tuple[float, float] | None = None
    params_interval: tuple[float, float] | None = None
    params_as_good: tuple[float, float] | None = None
    flops_low: float | None = None
    flops_high: float | None = None
    hours: float | None = None
    hours_low: float | None = None
    hours_high: float | None = None
    metric: MetricPrediction | None = None
    metrics: tuple[MetricPrediction, ...] = ()
    next_runs: tuple[NextRun, ...] = ()
    predictor: str = ""
    law_loss: float | None = None
    track_record: TrackRecord | None = None
    diverged: tuple[str, ...] = ()
    quantity: str = "loss"
    weights: dict[str, float] = dataclasses.field(default_factory=dict)
    serving_flops: float | None = None
    total_flops: float | None = None
    constraints: Constraints | None = None
    lr: float | None = None
    batch: float | None = None
    tuning: Tuning | None = None
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    mixture: dict[str, float] = dataclasses.field(default_factory=dict)
    gain: Gain | None = None
    level: float
    accelerator: str
    utilisation: float
    flops_per_hour: float
    flops_factor: float
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        document = dataclasses.asdict(dataclasses.replace(self, tuning=None))
        document["tuning"] = self.tuning and self.tuning.to_dict()
        metric = document.pop("metric") or dict.fromkeys(("column", "value", "low", "high"))
        document["metric"] = metric.pop("value")
        document["metrics"] = {each.pop("column"): each for each in document["metrics"]}
        return document | {f"metric_{name}": value for name, value in metric.items()}


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    utilisation: float
    flops_per_hour: float

    @classmethod
    def of(cls, accelerator: str | float, utilisation: float) -> "Hardware":
        check_utilisation(utilisation)
        if readings(str(accelerator)):
            peak = parse_number(str(accelerator), "--accelerator")
            if peak < 1e6:
                raise InputError(f"--accelerator is {peak:g}. Give a peak FLOP/s, such as 312T.")
            name = f"{peak:.3g} FLOP/s"
        else:
            name, (_, peak, *_) = find_accelerator(str(accelerator))
        return cls(name, utilisation, 3600 * peak * utilisation)


def _on_frontier(basis: Basis, frontier: Frontier, flops: Any, level: float) -> Prediction:
    params = frontier.params(flops)
    # The distance is counted in the table's own FLOPs, even if the plan counts them otherwise.
    return predict(basis, params, frontier.tokens(flops, params), None, frontier.variables, level)


def _training(frontier: Frontier, budget: float) -> float:
    """The part of a budget that its best run spends on training."""
    params = frontier.params(budget)
    spent = float(frontier.factor * params * frontier.tokens(budget, params))
    return budget if math.isclose(spent, budget) else spent


def _budgets_for(
    outcomes: Callable[[Floats], Floats], goal: float, least: float, most: float
) -> tuple[float, float, float | None] | None:
    """Where the expected, the best and the worst outcome each come down to `goal`."""
    flops = crossing(lambda budgets: outcomes(budgets)[0] <= goal, least, most)
    if flops is None:
        return None
    low = crossing(lambda budgets: outcomes(budgets)[1] > goal, flops, least) or least
    return flops, low, crossing(lambda budgets: outcomes(budgets)[2] <= goal, flops, most)


def _common(basis: Basis, frontier: Frontier, hardware: Hardware, level: float) -> dict[str, Any]:
    return {
        "predictor": basis.predictor.name,
        "track_record": basis.track_record,
        "quantity": basis.quantity,
        "level": level,
        "accelerator": hardware.name,
        "utilisation": hardware.utilisation,
        "flops_per_hour": hardware.flops_per_hour,
        "flops_factor": frontier.factor,
    }


def _choices(
    predictor: Any, choices: Choices, limits: Frontier, chosen: Frontier, flops: float, level: float
) -> dict[str, Any]:
    shown = choices.shown(chosen.variables, *choices.run(chosen, flops))
    mixture = {name: shown.pop(name) for name in choices.runs.mixture}
    can_tell = isinstance(predictor, Posterior)
    gain = choices.gain(predictor, limits, chosen, flops, level) if can_tell else None
    return {"variables": shown, "mixture": mixture, "gain": gain}


def _for_a_swarm(
    basis: Basis,
    limits: Frontier,
    choices: Choices,
    hardware: Hardware,
    goals: dict[str, Any],
    level: float,
) -> Plan:
    """Only the variables are chosen. The size and the loss are the swarm's own."""
    if goals.keys() & {"loss", "target"}:
        raise InputError(f"{trust.ONE_SIZE} Leave out the goal to get the best choice.")
    predictor: Any = basis.predictor
    frontier = choices.chosen(predictor, limits, flops := float(choices.runs.flops[0]))
    at = predict(basis, *choices.run(frontier, flops), None, frontier.variables, level)
    numbers = ("params", "tokens", "flops", "loss", "low", "high", "law_loss")
    return Plan(
        reachable=True,
        warnings=at.warnings,
        metrics=at.metrics,
        **{name: float(getattr(at, name)) for name in numbers},  # type: ignore[arg-type]
        **_choices(predictor, choices, limits, frontier, flops, level),
        **_common(basis, frontier, hardware, level),
    )


@one_thread()
def plan(
    basis: Basis,
    frontier: Frontier,
    choices: Choices,
    hardware: Hardware,
    goals: dict[str, Any],
    level: float,
) -> Plan:
    given = {name: as_number(value, name) for name, value in goals.items() if value is not None}
    if choices.runs.is_swarm and isinstance(basis.predictor, Posterior):
        return _for_a_swarm(basis, frontier, choices, hardware, given, level)
    if len(given) != 1:
        raise InputError(
            "Give exactly one goal: a budget as --flops or --hours, a wanted --loss, or a --metric "
            "with its wanted --target."
        )
    [(kind, goal)] = given.items()
    if kind != "target":
        positive(kind, goal)
    elif len(basis.links) != 1 or not np.isfinite(goal):
        raise InputError("A --target is a finite value of a metric. Name it with one --metric.")
    predictor = basis.predictor
    common, limits = _common(basis, frontier, hardware, level), frontier
    warnings, bounds = [], dict[str, Any]()

    def chosen(flops: float) -> Frontier:
        if not isinstance(predictor, Posterior):
            return choices.within_limits(limits, limits.variables)
        return choices.chosen(predictor, limits, flops)

    if kind in ("flops", "hours"):
        flops = float(goal * (hardware.flops_per_hour if kind == "hours" else 1))
        require_budget(flops, frontier.factor)
        if flops < frontier.serving(frontier.min_params) + frontier.factor * frontier.min_params:
            raise InputError(
                f"A budget of {flops:g} FLOPs leaves nothing to train on, at this size and with "
                "these tokens to serve. Raise it, or ask for a --loss."
            )
        frontier = chosen(flops)
    else:
        watched = basis if kind == "target" else dataclasses.replace(basis, links=())
        rises = watched.links[0].rises_with_loss if watched.links else basis.scale.better == "lower"
        sign = 1 if rises else -1

        def outcomes(budgets: Floats) -> Floats:
            """The expected, best and worst outcome, signed so that lower is better."""
            at = _on_frontier(watched, frontier, budgets, level)
            middle, ends = (
                (at.loss, [at.low, at.high])
                if at.metric is None
                else (at.metric.value, [at.metric.low, at.metric.high])
            )
            return np.array([sign * middle, *np.sort(sign * np.array(ends), axis=0)])

        least, most = 100 * frontier.factor, _FURTHEST * float(predictor.runs.flops.max())
        most += frontier.serving(max(frontier.min_params, float(frontier.free.params(most))))
        budgets: Any = [float(predictor.runs.flops.max())]
        # The variables depend on the budget, which depends on them.
        for _ in range(3 if choices.runs.further_variables else 1):
            frontier = chosen(budgets[0] if budgets else most)
            budgets = _budgets_for(outcomes, sign * goal, least, most)
        if budgets is None:
            best = sign * outcomes(np.array([most]))[0, 0]
            capped = " and these constraints" * frontier.is_constrained
            if frontier.max_tokens < np.inf or UNIQUE_TOKENS in frontier.variables:
                capped = " and this much data"
            name = watched.links[0].column if watched.links else basis.quantity
            reason = (
                f"A value of {goal:g} for {name} is out of reach. With {_FURTHEST:.0e} times "
                f"the compute of the largest run{capped}, the {predictor.name} gives {best:.4g}."
            )
            return Plan(reachable=False, warnings=[reason], **common)
        flops = budgets[0]
        for end, budget in zip(("low", "high"), budgets[1:], strict=True):
            budget = budget and _training(frontier, budget)
            bounds[f"flops_{end}"] = budget
            bounds[f"hours_{end}"] = budget and budget / hardware.flops_per_hour
        if budgets[2] is None:
            warnings.append(
                "The goal may be out of reach: no budget brings the whole interval to it, so the "
                "cost has no upper limit. Add larger runs, or ask for less."
            )

    at = _on_frontier(basis, frontier, flops, level)
    params, tokens = float(at.params), float(at.tokens)
    best, as_good = size_ranges(predictor, frontier, flops, params, level)
    warnings += [*at.warnings, *size_warnings(predictor, frontier, flops, params, best)]
    training, serving = _training(frontier, flops), frontier.serving(params)
    if training + serving < 0.99 * flops:
        warnings.append(
            f"The constraints fix the whole run, which spends {(training + serving) / flops:.2%} "
            "of the budget. Loosen one to spend the rest."
        )
    return Plan(
        reachable=True,
        params=params,
        tokens=tokens,
        flops=training,
        serving_flops=serving,
        total_flops=training + serving,
        constraints=Constraints.of(frontier, params, tokens, basis.scale)
        if limits.is_constrained
        else None,
        loss=float(at.loss),
        low=float(at.low),
        high=float(at.high),
        params_range=frontier.near_best(flops, _TOLERANCE),
        params_interval=best,
        params_as_good=as_good,
        hours=training / hardware.flops_per_hour,
        metric=at.metric,
        metrics=at.metrics,
        next_runs=suggest_runs(predictor, frontier, params, tokens),
        **_choices(predictor, choices, limits, frontier, flops, level),
        law_loss=float(at.law_loss),
        diverged=at.diverged,
        weights=dict(at.weights),
        warnings=warnings,
        **bounds,
        **common,
    )
