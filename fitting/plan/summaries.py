"""A plan as sentences and small tables."""

from collections.abc import Sequence
from typing import Any

from fitting.plan.planning import Plan
from fitting.predict.summaries import BY_THE_LAW, grounds
from fitting.reports.wording import (
    Summary,
    compute,
    count,
    span_text,
    value_text,
    variables_text,
    with_interval,
)
from fitting.tune.summaries import of_tuning


def _hours(hours: float) -> str:
    return f"{float(f'{hours:.3g}'):,.0f}" if 100 <= hours < 1e9 else compute(hours)


def of_plan(plan: Plan) -> list[Summary]:
    if not plan.reachable:
        return [Summary(plan.warnings[0])]
    if plan.params_range is None:  # The runs are of one size.
        return _of_choices(plan)
    at = plan.to_dict()
    flops_span = hours_span = ""
    if plan.flops_low is not None:
        bounded = plan.flops_high is not None
        flops_span, hours_span = (
            f"{show(at[f'{name}_low'])} to {show(at[f'{name}_high']) if bounded else 'no limit'}"
            for name, show in (("flops", compute), ("hours", _hours))
        )
    rows = [
        ("parameters", count(at["params"]), " to ".join(map(count, at["params_interval"]))),
        ("tokens", count(at["tokens"]), ""),
        (plan.quantity, f"{plan.loss:#.4g}", span_text(at["low"], at["high"])),
        ("FLOPs", compute(at["flops"]), flops_span),
        ("accelerator hours", _hours(at["hours"]), hours_span),
    ]
    rows[3:3] = [(m.column, f"{m.value:.4g}", span_text(m.low, m.high)) for m in plan.metrics]
    if plan.serving_flops:
        rows.insert(-1, ("FLOPs with serving", compute(at["total_flops"]), ""))
    if not at["low"] <= at["law_loss"] <= at["high"]:
        rows.insert(3, (f"{plan.quantity} {BY_THE_LAW}", f"{plan.law_loss:#.4g}", ""))
    smallest, largest = map(count, at["params_range"])
    remarks: Sequence[str] = (
        f"Sizes from {' to '.join(map(count, at['params_as_good']))} are as good, within the "
        f"uncertainty. Any from {smallest} to {largest} is expected to lose under 1%.",
        *grounds(plan),
        f"Compute is {plan.flops_factor:.4g} x params x tokens. Hours are for {plan.accelerator} "
        f"at {plan.utilisation:.0%} utilisation.",
    )
    lead = (
        f"Train {count(at['params'])} parameters on {count(at['tokens'])} tokens, for a predicted "
        f"{plan.quantity} of {with_interval(at['loss'], at['low'], at['high'], plan.level)}."
    )
    if smallest == largest:  # A constraint has fixed the size.
        rows[0], remarks = (*rows[0][:2], ""), remarks[1:]
    summaries = [Summary(lead, ("", "plan", f"{100 * plan.level:g}% interval"), rows, remarks)]
    summaries += _of_choices(plan)
    summaries += [_of_constraints(at)] if plan.constraints else []
    summaries += [of_tuning(plan.tuning)] if plan.tuning else []
    if plan.next_runs:
        suggestions = [
            (
                *(count(run.params), count(run.tokens), compute(run.flops)),
                *(f"{share:.1%}" for share in (run.loss_narrowing, run.size_narrowing)),
                *[variables_text(run.variables)] * bool(run.variables),
            )
            for run in plan.next_runs
        ]
        summaries.append(
            Summary(
                "These small runs would narrow the answer most for their cost.",
                (
                    "parameters",
                    "tokens",
                    "FLOPs",
                    "narrows loss by",
                    "narrows size by",
                    *["with"] * bool(plan.next_runs[0].variables),
                ),
                suggestions,
                ["Narrowings add up down the list, and count only what more runs can settle."],
                is_aside=not any("suggested runs" in warning for warning in plan.warnings),
            )
        )
    return summaries


def _of_choices(plan: Plan) -> list[Summary]:
    rows = [(name, value_text(value)) for name, value in plan.variables.items()]
    rows += [(name, f"{weight:.1%}") for name, weight in plan.mixture.items()]
    lead, gain = "Its further variables:", plan.gain
    if gain is not None:
        worth = (
            f" That is worth {gain.compute_ratio:.2g} times the compute."
            if gain.compute_ratio
            else ""
        )
        lead = (
            f"These choices lower the loss by {gain.gain:.1%} ({100 * plan.level:g}% interval "
            f"{gain.low:.1%} to {gain.high:.1%}) against {gain.obvious}.{worth}"
        )
    return [Summary(lead, ("variable", "plan"), rows)] * bool(rows)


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
        f"Against the free optimum, this costs {cost['extra_loss']:.2g} in {plan['quantity']}, or "
        f"{cost['compute_ratio']:.3g} times the training compute."
    )
    if serves:
        lead += f" With serving, it takes {cost['total_ratio']:.3g} times the compute."
    return Summary(
        lead,
        ["", "parameters", "tokens", plan["quantity"], "FLOPs", *["with serving"] * serves],
        rows,
        lead_suffices=True,
    )
