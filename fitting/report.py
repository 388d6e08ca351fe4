"""One self-contained page about a fit."""

from fitting import summaries
from fitting.answers import Answers, Metrics
from fitting.plan.planning import Plan
from fitting.predict.prediction import Prediction
from fitting.reports.pages import write_about
from foretrain.io.paths import PathLike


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
    write_about(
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
