"""The loss of runs that have not been trained, with its interval."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitting.laws.law_fit import LawFit
from fitting.predict import trust
from fitting.predict.calibration import Calibration
from fitting.predict.epochs import epochs_of, most_epochs
from fitting.predict.links import Link, MetricPrediction
from fitting.predict.posterior import Posterior
from fitting.predict.track_record import TrackRecord, smaller_parts
from fitting.stats.arrays import Array, Floats
from fitting.stats.threads import one_thread
from fitting.tables.runs import (
    UNIQUE_TOKENS,
    Runs,
    Variables,
    check_level,
    check_variables,
    decades_beyond,
    positive,
)
from fitting.tables.scales import Scale
from fitting.tables.variables import as_shown
from foretrain.io import InputError, paths, seals

_NUMBERS = ("params", "tokens", "flops", "loss", "low", "high", "reach")


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """What an answer rests on."""

    fit: LawFit
    predictor: Posterior | Calibration
    links: tuple[Link, ...]
    track_record: TrackRecord | None
    scale: Scale = dataclasses.field(default_factory=Scale)  # That the answer is given on.

    @property
    def quantity(self) -> str:
        return "loss" if self.scale.better == "lower" else self.fit.runs.columns["loss"]


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """Floats for one run, or arrays of the shape that was asked for.

    Attributes:
      low, high: The interval that holds a new run's loss with probability `level`.
      reach: How many times beyond the fitted runs the target lies, in compute, size or data.
      backtested: False if the table was too small.
      metric: The first of `metrics`.
      predictor: Which made it, such as "language prior" or "tied law".
      law_loss: What the fitted law alone gives.
      diverged: The names of the runs that were left out because they look diverged.
      quantity: What `loss` is: "loss", or the column's name if it is an accuracy.
      weights: The probability of each of the prior's laws, given the runs.
      variables: The new runs', coded as those of the `fitted` runs are.
    """

    params: Array
    tokens: Array
    flops: Array
    loss: Array
    low: Array
    high: Array
    reach: Array
    level: float
    backtested: bool
    metric: MetricPrediction | None
    warnings: list[str]
    predictor: str = ""
    law_loss: Array = np.nan
    metrics: tuple[MetricPrediction, ...] = ()
    track_record: TrackRecord | None = None
    diverged: tuple[str, ...] = ()
    quantity: str = "loss"
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    variables: Variables = dataclasses.field(default_factory=dict, repr=False)
    fitted: Runs | None = dataclasses.field(default=None, repr=False)

    @property
    def law_differs(self) -> bool:
        """Whether the law alone lies outside any of the intervals."""
        return bool(np.any((self.law_loss < self.low) | (self.law_loss > self.high)))

    def seal(self, path: paths.PathLike) -> None:
        """Writes it to a new file, with the time, the version and the hash of the runs' table."""
        assert self.fitted is not None
        if (file := paths.as_path(self.fitted.source)).exists() and not file.is_dir():
            content = file.read_bytes()
        else:
            content = np.column_stack([self.fitted.design, self.fitted.loss]).tobytes()
        document = self.to_dict() | {"table": self.fitted.source}
        seals.write_sealed(path, document, hashlib.sha256(content).hexdigest())

    def to_dict(self) -> dict[str, Any]:
        rows = _rows({name: getattr(self, name) for name in (*_NUMBERS, "law_loss")})
        if self.fitted is not None and self.fitted.further_variables:
            for row, own in zip(rows, _rows(dict(self.variables)) or [{}] * len(rows), strict=True):
                row["variables"] = as_shown(self.fitted, own, row["params"], row["tokens"])
        for metric in self.metrics:
            ends = _rows({"value": metric.value, "low": metric.low, "high": metric.high})
            for row, own in zip(rows, ends, strict=True):
                row.setdefault("metrics", {})[metric.column] = own
                if metric is self.metric:
                    row.update(metric=own["value"], metric_low=own["low"], metric_high=own["high"])
        return {
            "predictions": rows,
            "level": self.level,
            "quantity": self.quantity,
            "predictor": self.predictor,
            "weights": dict(self.weights),
            "backtested": self.backtested,
            "track_record": self.track_record and dataclasses.asdict(self.track_record),
            "diverged": list(self.diverged),
            "metric_column": self.metric and self.metric.column,
            "warnings": self.warnings,
        }


def _rows(columns: dict[str, Array]) -> list[dict[str, Any]]:
    rows = zip(*(np.ravel(values).tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=False)) for row in rows]


def _unchecked(basis: Basis) -> list[str]:
    """A warning if the table is too small to back-test."""
    if smaller_parts(basis.fit.runs):
        return []
    return [
        "There are too few runs to back-test, so the interval leans on the prior, and nothing here "
        "checks it. It takes 8 runs of 3 sizes below a third of the largest run's compute."
    ]


def _about_epochs(basis: Basis, tokens: Floats, variables: Variables) -> list[str]:
    predictor, runs = basis.predictor, basis.predictor.runs
    epochs = np.max(epochs_of(runs, tokens, variables))
    if isinstance(predictor, Posterior) and epochs > 1.03 * most_epochs(runs):
        return [
            f"The target passes over its data {epochs:.3g} times, more than any of the runs. The "
            "repeats count as in Muennighoff et al. (2023), and the interval is wider for it. With "
            "more data than that, give --unique-tokens."
        ]
    if (
        isinstance(predictor, Calibration)
        and epochs > 1.03
        and not basis.fit.problem.law.uses_unique_tokens
    ):
        return [
            f"The {predictor.name} counts repeated data as fresh. "
            "Use --law data-constrained to account for the unique tokens."
        ]
    return []


@one_thread()
def predict(
    basis: Basis,
    params: ArrayLike,
    tokens: ArrayLike,
    flops: ArrayLike | None,
    variables: Variables,
    level: float | str,
) -> Prediction:
    given = {"params": params, "tokens": tokens, "flops": flops}
    arrays: dict[str, Any] = {
        name: positive(name, value) for name, value in given.items() if value is not None
    }
    level, variables = check_level(level), check_variables(variables)
    arrays |= variables
    try:
        arrays = dict(zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True))
    except ValueError as error:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"The shapes are {shapes}. Give one value of each a run.") from error
    fit, predictor = basis.fit, basis.predictor
    size, data = arrays["params"], arrays["tokens"]
    cost = arrays.get("flops", fit.runs.flops_factor * size * data)
    variables = {name: arrays[name] for name in variables}

    runs, about_variables = fit.runs, []
    if runs.is_swarm and isinstance(predictor, Posterior):
        size, data, cost = (
            np.full(np.shape(size), x[0]) for x in (runs.params, runs.tokens, runs.flops)
        )
        about_variables.append(trust.ONE_SIZE)
    if isinstance(predictor, Posterior):
        about_variables += [*predictor.unused.warnings, *trust.untried_values(runs, variables)]

    loss = predictor.loss(size, data, variables)
    if not np.all(np.isfinite(loss) & (loss > 0)):
        raise InputError(
            f"The {predictor.name} has no positive, finite loss there. "
            "Ask about runs nearer to the fitted ones."
        )
    low, high = predictor.interval(size, data, variables, cost, level)
    low, high = np.minimum(low, loss), np.maximum(high, loss)
    reach = 10 ** decades_beyond(predictor.runs, size, data, cost)

    unchecked = _unchecked(basis)
    warnings = [
        *about_variables,
        *unchecked * (not runs.is_swarm),
        *trust.cautions(predictor.runs, size, data, reach),
    ]
    warnings += basis.track_record.warnings if basis.track_record else []
    diverged = predictor.diverged if isinstance(predictor, Posterior) else None
    warnings += [] if diverged is None else trust.about_diverged(diverged)
    warnings += _about_epochs(basis, data, variables)
    metrics = tuple(link.carry(loss, low, high, level) for link in basis.links)
    law_loss = fit.loss(size, data, variables=variables)
    if isinstance(predictor, Posterior) and runs.further_variables:
        typical = {UNIQUE_TOKENS: variables.get(UNIQUE_TOKENS)}
        law_loss = loss if runs.is_swarm else law_loss * loss / predictor.loss(size, data, typical)
    unscaled = basis.scale.from_loss
    loss, (low, high) = unscaled(loss), np.sort([unscaled(low), unscaled(high)], axis=0)
    numbers = zip(_NUMBERS, (size, data, cost, loss, low, high, reach), strict=True)
    arrays = {name: np.array(values)[()] for name, values in numbers}
    return Prediction(
        **arrays,
        level=level,
        backtested=not unchecked,
        metric=metrics[0] if metrics else None,
        warnings=warnings + [message for link in basis.links for message in link.warnings],
        predictor=predictor.name,
        law_loss=unscaled(law_loss),
        variables=variables,
        fitted=runs,
        metrics=metrics,
        track_record=basis.track_record,
        diverged=() if diverged is None else tuple(diverged.names),
        quantity=basis.quantity,
        weights=predictor.weights if isinstance(predictor, Posterior) else {},
    )
