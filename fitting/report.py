"""One self-contained page about a fit, a comparison or a tuning."""

import pathlib
from typing import Any

from fitting import summaries
from fitting.answers import Answers, Metrics
from fitting.comparison_summaries import of_comparison
from fitting.comparisons import Comparison
from fitting.planning import Plan
from fitting.predictions import Prediction
from fitting.runs import IN_MEMORY, Runs
from fitting.tunings import Tuning
from foretrain.io import outputs
from foretrain.io.pages import write_page
from foretrain.io.paths import PathLike
from foretrain.io.tables import DATAFRAME


def write_report(
    fit: Answers, path: PathLike, plan: Plan | None, prediction: Prediction | None, metric: Metrics
) -> None:
    answers, cautions = [], []
    if plan is not None:
        answers += summaries.of_plan(plan)
        cautions += plan.warnings if plan.reachable else []
    if prediction is not None:
        answers.append(summaries.of_prediction(prediction))
        cautions += prediction.warnings
    target = plan or prediction
    metrics = [metric] if isinstance(metric, str) else metric
    metrics = metrics or [each.column for each in (target.metrics if target else ())]
    _write(
        path,
        "fit.html",
        fit.runs,
        fit=fit,
        target=target,
        metrics=metrics,
        tuning=plan and plan.tuning,
        answers=answers,
        warnings=[*cautions, *fit.warnings],
        law=summaries.of_fit(fit),
        backtests=summaries.of_backtests(fit.backtests, fit.level),
    )


def write_comparison(comparison: Comparison, path: PathLike) -> None:
    answers = of_comparison(comparison)
    _write(path, "compare.html", comparison.table.runs, comparison=comparison, answers=answers)


def write_tuning(tuning: Tuning, path: PathLike) -> None:
    _write(path, "tune.html", tuning.sweep.runs, tuning=tuning, answer=summaries.of_tuning(tuning))


def _write(path: PathLike, template: str, runs: Runs, **context: Any) -> None:
    outputs.check_output(path, outputs.PAGES, [runs.source])
    in_memory = runs.source in (IN_MEMORY, DATAFRAME)
    write_page(
        path,
        "fitting",
        template,
        name="your runs" if in_memory else pathlib.PurePath(runs.source).name,
        reading=runs.reading.lines(20),
        count=summaries.count,
        compute=summaries.compute,
        **context,
    )
