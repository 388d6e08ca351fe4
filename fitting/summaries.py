"""A fit and its answers as sentences and small tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitting.answers import Answers
from fitting.plan.planning import Plan
from fitting.predict.backtests import Backtest
from fitting.predict.prediction import Prediction
from fitting.reports.wording import Summary, compute, count, span_text
from fitting.stats.solver import Status
from fitting.tune.summaries import of_tuning

_DERIVED_TITLES = {
    "A_at_pivot": "size term at the pivot",
    "B_at_pivot": "data term at the pivot",
    "params_exponent": "best N grows as compute^",
    "tokens_exponent": "best D grows as compute^",
}


_PRIORS = {
    "language": "learnt from ladders of language models",
    "general": "for classifiers, regressions and very small models",
}
_PAPERS = "by the paper's law"


def _hours(hours: float) -> str:
    return f"{float(f'{hours:.3g}'):,.0f}" if 100 <= hours < 1e9 else compute(hours)


def of_fit(fit: Answers) -> Summary:
    rows = []
    for name, value in {**fit.law, **fit.derived}.items():
        interval = span_text(*fit.intervals[name]) if fit.intervals else ""
        if name in fit.problem.pins:
            interval = "pinned"
        elif name == "E" and fit.floor_limit is not None:
            interval = f"not resolved: at most {fit.floor_limit:.3g}"
        rows.append((_DERIVED_TITLES.get(name, name), f"{value:.5g}", interval))
    remarks = [
        f"Objective ({fit.problem.objective}) {fit.objective:.7g}. The law misses the median run "
        f"by {np.median(np.abs(fit.residuals)):.2%}."
    ]
    if fit.derived:
        remarks.append(f"The pivot is N = {count(fit.pivot[0])}, D = {count(fit.pivot[1])}.")
    if fit.isoflops is not None:
        remarks.append(
            f"IsoFLOP parabolas at {len(fit.isoflops.parabolas)} budgets, which assume no law, "
            f"give a best N that grows as compute^{fit.isoflops.params_exponent:.3f}."
        )
    if fit.intervals:
        ended = [(int(np.sum(fit.refits.status == status)), status.name) for status in Status]
        listed = ", ".join(f"{n:,} {name.lower().replace('_', ' ')}" for n, name in ended if n)
        remarks.append(f"Intervals are from {fit.resampling} refits: {listed}.")
    lead = f"{fit.problem.law.formula}, fitted to {len(fit.runs):,} runs."
    return Summary(lead, ("", "value", f"{100 * fit.level:g}% interval"), rows, remarks)


def _grounds(answer: Prediction | Plan) -> list[str]:
    """Which predictor answered, and how it did on this table."""
    kind = answer.predictor.removesuffix(" prior")
    used = f"Predicted by the {answer.predictor} alone."
    if kind in _PRIORS:
        used = f"Predicted with the {answer.predictor}, {_PRIORS[kind]} (--prior changes it)."
    return [used, *([str(answer.track_record)] if answer.track_record else [])]


def of_prediction(prediction: Prediction) -> Summary:
    interval = f"{100 * prediction.level:g}% interval"
    header = ["params", "tokens", "FLOPs", "beyond the runs", "loss", interval]
    law_differs = prediction.law_differs
    header += [_PAPERS] * law_differs
    header += [title for metric in prediction.metrics for title in (metric.column, interval)]
    rows = []
    for at in prediction.to_dict()["predictions"]:
        reach = f"{at['reach']:,.{int(at['reach'] < 10)}f}x" if at["reach"] > 1.05 else "within"
        row = [count(at["params"]), count(at["tokens"]), compute(at["flops"]), reach]
        row += [f"{at['loss']:#.4g}", span_text(at["low"], at["high"])]
        row += [f"{at['law_loss']:#.4g}"] * law_differs
        for metric in at.get("metrics", {}).values():
            row += [f"{metric['value']:.4g}", span_text(metric["low"], metric["high"])]
        rows.append(row)
    return Summary("The loss to expect of a new run.", header, rows, _grounds(prediction))


def of_plan(plan: Plan) -> list[Summary]:
    if not plan.reachable:
        return [Summary(plan.warnings[0])]
    at = plan.to_dict()
    flops_span = hours_span = ""
    if plan.flops_low is not None:
        bounded = plan.flops_high is not None
        flops_span, hours_span = (
            f"{show(at[f'{name}_low'])} to {show(at[f'{name}_high']) if bounded else 'no limit'}"
            for name, show in (("flops", compute), ("hours", _hours))
        )
    rows = [
        ("params", count(at["params"]), " to ".join(map(count, at["params_interval"]))),
        ("tokens", count(at["tokens"]), ""),
        ("loss", f"{plan.loss:#.4g}", span_text(at["low"], at["high"])),
        ("FLOPs", compute(at["flops"]), flops_span),
        ("accelerator hours", _hours(at["hours"]), hours_span),
    ]
    rows[3:3] = [(m.column, f"{m.value:.4g}", span_text(m.low, m.high)) for m in plan.metrics]
    if plan.serving_flops:
        rows.insert(-1, ("FLOPs with serving", compute(at["total_flops"]), ""))
    if not at["low"] <= at["law_loss"] <= at["high"]:
        rows.insert(3, (f"loss {_PAPERS}", f"{plan.law_loss:#.4g}", ""))
    smallest, largest = map(count, at["params_range"])
    remarks: Sequence[str] = (
        f"Sizes from {' to '.join(map(count, at['params_as_good']))} are as good, within the "
        f"uncertainty. Any from {smallest} to {largest} is expected to lose under 1%.",
        *_grounds(plan),
        f"Compute is {plan.flops_factor:.4g} x params x tokens. Hours are for {plan.accelerator} "
        f"at {plan.utilisation:.0%} utilisation.",
    )
    lead = f"Train {count(at['params'])} parameters on {count(at['tokens'])} tokens."
    if smallest == largest:  # A constraint has fixed the size.
        rows[0], remarks = (*rows[0][:2], ""), remarks[1:]
    summaries = [Summary(lead, ("", "plan", f"{100 * plan.level:g}% interval"), rows, remarks)]
    summaries += [_of_constraints(at)] if plan.constraints else []
    summaries += [of_tuning(plan.tuning)] if plan.tuning else []
    if plan.next_runs:
        suggestions = [
            (
                *(count(run.params), count(run.tokens), compute(run.flops)),
                *(f"{share:.1%}" for share in (run.loss_narrowing, run.size_narrowing)),
            )
            for run in plan.next_runs
        ]
        summaries.append(
            Summary(
                "These small runs would narrow the answer most for their cost.",
                ("params", "tokens", "FLOPs", "narrows loss by", "narrows size by"),
                suggestions,
                ["Narrowings add up down the list, and count only what more runs can settle."],
            )
        )
    return summaries


def _of_constraints(plan: dict[str, Any]) -> Summary:
    cost, serves = plan["constraints"], bool(plan["serving_flops"])
    per_parameter = plan["serving_flops"] / plan["params"]
    if cost["compute_ratio"] < 1.005 and not serves:
        return Summary("The constraints cost nothing: the free optimum meets them.")

    def row(name: str, params: float, tokens: float, flops: float, loss: float) -> list[str]:
        total = [compute(flops + per_parameter * params)] * serves
        return [name, count(params), count(tokens), f"{loss:#.4g}", compute(flops), *total]

    matching = cost["matching_params"], cost["matching_tokens"], cost["matching_flops"]
    free = cost["free_params"], cost["free_tokens"], plan["flops"], cost["free_loss"]
    rows = [
        row("this plan", *(plan[key] for key in ("params", "tokens", "flops", "loss"))),
        row("free, with the same training compute", *free),
        row("free, with the same loss", *matching, plan["loss"]),
    ]
    lead = (
        f"Against the free optimum, this costs {cost['extra_loss']:.2g} in loss, or "
        f"{cost['compute_ratio']:.3g} times the training compute."
    )
    if serves:
        lead += f" With serving, it takes {cost['total_ratio']:.3g} times the compute."
    return Summary(
        lead, ["", "params", "tokens", "loss", "FLOPs", *["with serving"] * serves], rows
    )


def of_backtests(backtests: Sequence[Backtest[Any]], level: float) -> Summary:
    def defaults(test: Backtest[Any]) -> bool:
        return test.fit.prior is None and not test.prediction.backtested

    rows = []
    for test in backtests:
        dearest = test.held_out.flops.argmax()
        at = test.prediction
        rows.append(
            (
                f"1/{test.reach:g}: {len(test.fit.runs):,} runs" + "*" * defaults(test),
                f"{test.covered.sum():,} of {len(test.covered):,}",
                f"{np.median(np.abs(test.errors)):.1%}",
                f"{at.loss[dearest]:#.4g}",
                span_text(at.low[dearest], at.high[dearest]),
                f"{test.held_out.loss[dearest]:#.4g}",
            )
        )
    remarks = [
        "The last three columns are for the largest run. The runs of one back-test tend to miss "
        "together, so coverage scatters widely."
    ]
    remarks += _grounds(backtests[0].prediction) if backtests else []
    if any(map(defaults, backtests)):
        remarks.append("* Too few runs for a back-test of their own: the default width.")
    return Summary(
        "Fitted on the runs up to a share of the largest compute, and tested on the rest.",
        (
            "fitted on",
            "covered",
            "median error",
            "predicted",
            f"{100 * level:g}% interval",
            "observed",
        ),
        rows,
        remarks,
    )
