"""One self-contained page about a fit."""

from typing import TYPE_CHECKING

from fitting.laws.summaries import of_fit
from fitting.plan.planning import Plan
from fitting.plan.summaries import of_plan
from fitting.predict.prediction import Prediction
from fitting.predict.summaries import of_backtests, of_prediction
from fitting.reports.pages import write_about
from foretrain.io.paths import PathLike

if TYPE_CHECKING:
    from fitting.fits import Fit, Metrics


def write_report(
    fit: "Fit", path: PathLike, plan: Plan | None, prediction: Prediction | None, metric: "Metrics"
) -> None:
    answers, cautions = [], []
    if plan is not None:
        answers += of_plan(plan)
        cautions += plan.warnings if plan.reachable else []
    if prediction is not None:
        answers.append(of_prediction(prediction))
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
        has_effects=bool(getattr(fit.predictor, "effects", None)),
        law=of_fit(fit),
        backtests=of_backtests(fit.backtests, fit.level),
    )
