"""The study's three records: the ladder's table, the sealed prediction, and the result."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

import fitting
from fitting.tables.scales import CHANCE_LOSS
from foretrain.io import InputError, paths, seals
from foretrain.io.errors import listing
from foretrain.io.seals import digest
from scaling_study import forecasts, watching
from scaling_study.design.runs import Design
from scaling_study.downstream import DownstreamJob
from scaling_study.trainers.base import Run

FORMAT_VERSION = 1
TABLE, PREDICTION, RESULT = "runs.csv", "prediction.json", "result.json"
RECORD, REPORT, DECISIONS, FIGURES = "study.json", "report.html", "decisions", "figures"
VARIANTS = "variants"
CHECKSUM = f"{DECISIONS}/seal.json"
Outcomes = Mapping[str, Mapping[str, Any]]


def ladder_table(
    design: Design, ladder: Sequence[Run], evaluated: Sequence[DownstreamJob], outcomes: Outcomes
) -> pd.DataFrame:
    """One row per run. A run that diverged has no loss, so every reader leaves it out."""
    rows = {
        run.name: {
            "run": run.name,
            "params": run.params,
            "tokens": run.tokens,
            "flops": run.flops,
            "loss": outcomes[run.name].get(design.settings.loss, math.nan),
            "accuracy": outcomes[run.name].get("val_accuracy", math.nan),
            "train_loss": outcomes[run.name].get("train_loss", math.nan),
            "budget": run.cell.budget,
            **design.trainer.columns(run.cell.size),
            "seed": run.config.seed,
            "learning_rate": run.config.optimiser.learning_rate,
            "seconds": outcomes[run.name].get("seconds", math.nan),
            "diverged_at": outcomes[run.name].get("step", math.nan),
        }
        for run in ladder
    }
    for job in evaluated:
        figures = design.downstream.figures_of(outcomes[job.name])
        rows[job.backbone.name] |= {f"{job.task}_{name}": v for name, v in figures.items()}
    table, chance = pd.DataFrame(rows.values()), design.trainer.chance_loss
    if not design.trainer.takes_rate:
        del table["learning_rate"]
    if len(names := {outcomes[run.name].get("loss_name") or "" for run in ladder} - {""}) > 1:
        raise InputError(
            f"The runs end with different losses, {listing(sorted(names))}. Log one in all."
        )
    return table if chance is None else table.assign(**{CHANCE_LOSS: chance})


def refuse_variants(record: Mapping[str, Any], workdir: epath.Path) -> None:
    """For what needs the record of one recipe."""
    if VARIANTS in record:
        raise InputError(
            f"{workdir} holds a study of several recipes. Use one of them, such as "
            f"{workdir / VARIANTS / record[VARIANTS][0]}, or a config with study.variants."
        )


def read_ladder(workdir: epath.Path) -> pd.DataFrame:
    text = io.BytesIO((workdir / TABLE).read_bytes())
    return pd.read_csv(text, converters={"recipe": str})


def fit_table(table: pd.DataFrame, design: Design, resamples: int) -> fitting.Fit:
    study = design.settings
    if table.loss.count() < 5:
        raise InputError(
            f"{table.loss.isna().sum()} of the ladder's {len(table)} runs diverged, and the rest "
            "cannot be fitted. Lower the learning rate, in a new --workdir."
        )
    by_law = study.prior == "none" or study.law != "chinchilla"
    chosen: dict[str, Any] = {"law": study.law} if by_law else {"prior": study.prior or None}
    chosen |= {"params_column": "params", "tokens_column": "tokens", "loss_column": "loss"}
    using = [] if by_law else design.trainer.variables
    return fitting.fit(table, resamples=resamples, using=using, **chosen)


def predict(
    fit: fitting.Fit, table: pd.DataFrame, targets: Sequence[Run], design: Design
) -> dict[str, Any]:
    """The part of `prediction.json` that follows from the ladder's table."""
    params, tokens, flops = np.array([(run.params, run.tokens, run.flops) for run in targets]).T
    own = pd.DataFrame([design.trainer.columns(run.cell.size) for run in targets])
    known = {*fit.runs.variables, fit.runs.columns.get("total_params")}
    downstream, variables = design.downstream, {name: own[name] for name in own if name in known}
    predicted = fit.predict(params, tokens, flops, variables=variables)
    links, warnings = {}, fit.warnings + predicted.warnings
    columns = {f"{task}_{figure}" for task in downstream.tasks for figure in downstream.figures}
    for column in (name for name in table if name in columns):
        try:
            links[column] = fit.link(column)
            warnings += links[column].warnings
        except InputError:
            warnings.append(f"Too few models have a {column} of their own to predict it from.")
    carried = fit.predict(params, tokens, flops, metric=list(links), variables=variables).metrics
    worst = max((link.losses.max() for link in links.values()), default=0)
    losses = np.linspace(predicted.low.min(), worst, 48)
    fitted = fit.runs.flops
    return {
        "level": predicted.level,
        "predictor": predicted.predictor,
        "backtested": predicted.backtested,
        "track_record": predicted.track_record and str(predicted.track_record),
        "targets": [
            {
                "run": run.name,
                "size": run.cell.size,
                "settings": design.trainer.columns(run.cell.size),
                "budget": run.cell.budget,
                "params": run.params,
                "tokens": run.tokens,
                "flops": run.flops,
                "flops_ratio": run.flops / fitted.max(),
                **_interval(index, predicted.loss, predicted.low, predicted.high),
                "law_loss": float(predicted.law_loss[index]),
                downstream.key: {
                    m.column: _interval(index, m.value, m.low, m.high) for m in carried
                },
            }
            for index, run in enumerate(targets)
        ],
        "fit": fit.to_dict(),
        # The curves, so that the report needs no second fit.
        "frontier": _frontier(fit, fitted.min() / 1.5, max(*flops, fitted.max()) * 1.5),
        "links": {
            column: {"loss": losses.tolist(), "value": link(losses).tolist()}
            for column, link in links.items()
        },
        "diverged": list(table.run[table.loss.isna()]),
        "warnings": list(dict.fromkeys(warnings)),
    }


def write_prediction(workdir: epath.Path, prediction: Mapping[str, Any]) -> None:
    """The caller makes sure that there is none."""
    document = {**seals.head(digest(workdir / TABLE)), **prediction}
    _write_checksum(workdir, document)  # First, so that no prediction is ever without one.
    paths.write_json(workdir / PREDICTION, document)


def read_prediction(workdir: epath.Path) -> dict[str, Any]:
    """Refuses one that was edited."""
    prediction = paths.read_versioned(workdir / PREDICTION, FORMAT_VERSION)
    if (workdir / CHECKSUM).exists():
        sealed = paths.read_versioned(workdir / CHECKSUM, FORMAT_VERSION)["content_sha256"]
        if sealed != seals.checksum(prediction):
            raise InputError(
                f"{workdir / PREDICTION} was edited after it was sealed, so it is no prediction. "
                "Restore it, or choose a new --workdir."
            )
    return prediction


def read_intact(workdir: epath.Path) -> dict[str, Any]:
    """The prediction, if it and its table are as they were sealed."""
    prediction = read_prediction(workdir)
    if not (workdir / TABLE).exists() or digest(workdir / TABLE) != prediction["table_sha256"]:
        raise InputError(f"{workdir / TABLE} is not the table that was fitted. Restore it.")
    if not (workdir / CHECKSUM).exists():  # The first release wrote none.
        _write_checksum(workdir, prediction)
    return prediction


def _write_checksum(workdir: epath.Path, prediction: Mapping[str, Any]) -> None:
    record = {"format_version": FORMAT_VERSION, "content_sha256": seals.checksum(prediction)}
    paths.write_json(workdir / CHECKSUM, record)


def write_result(
    workdir: epath.Path,
    design: Design,
    runs: Sequence[Run],
    evaluated: Sequence[DownstreamJob],
    outcomes: Outcomes,
    cost: Mapping[str, Any],
) -> dict[str, Any]:
    """Sets each target's outcome beside its sealed prediction. One that diverged has None."""
    prediction, downstream = read_prediction(workdir), design.downstream
    targets: list[dict[str, Any]] = []
    for target, run in zip(prediction["targets"], runs, strict=True):
        outcome, figures = outcomes[run.name], dict(target[downstream.key])
        for job in (job for job in evaluated if job.backbone.name == run.name):
            for name, value in downstream.figures_of(outcomes[job.name]).items():
                column = f"{job.task}_{name}"
                figures[column] = _judged(figures.get(column, {}), value)
                if counting := downstream.counting_error(outcomes[job.name], name):
                    figures[column]["counting_error"] = counting
        further = {
            "accuracy": outcome.get("val_accuracy"),
            downstream.key: figures,
            "forecasts": forecasts.outcomes(workdir, run, outcome),
            "watch": next(iter(watching.looks(workdir, run)), None),
        }
        targets.append(_judged(target, outcome.get(design.settings.loss)) | further)
    result = {
        "level": prediction["level"],
        "targets": targets,
        "forecast_errors": forecasts.errors([row for t in targets for row in t["forecasts"]]),
        **downstream.summary([(job.task, outcomes[job.name]) for job in evaluated]),
        "cost": cost,
    }
    return store_result(workdir, result)


def store_result(workdir: epath.Path, outcome: Mapping[str, Any]) -> dict[str, Any]:
    result = {"format_version": FORMAT_VERSION, "prediction_sha256": digest(workdir / PREDICTION)}
    result |= outcome
    if (workdir / RESULT).exists():
        stored = paths.read_versioned(workdir / RESULT, FORMAT_VERSION)
        if stored["prediction_sha256"] != result["prediction_sha256"]:
            raise InputError(f"{workdir / PREDICTION} was edited after the result. Restore it.")
    paths.write_json(workdir / RESULT, result)
    return result


def _interval(index: int, *arrays: np.ndarray) -> dict[str, float]:
    return {k: float(a[index]) for k, a in zip(("predicted", "low", "high"), arrays, strict=True)}


def _judged(sealed: Mapping[str, Any], observed: float | None) -> dict[str, Any]:
    if not (observed and sealed):
        return {**sealed, "observed": observed, "error": None, "inside": None}
    inside = sealed["low"] <= observed <= sealed["high"]
    error = sealed["predicted"] / observed - 1
    return {**sealed, "observed": observed, "error": error, "inside": inside}


def _frontier(fit: fitting.Fit, lowest: float, highest: float) -> dict[str, list[float]]:
    """The loss of the best size at each budget."""
    flops = np.geomspace(lowest, highest, 48)
    best = fit.predict_best(flops)
    return {k: getattr(best, k).tolist() for k in ("flops", "tokens", "loss", "low", "high")}
