"""A fitted law as a sentence and a small table."""

import numpy as np

from fitting.laws.law_fit import LawFit
from fitting.reports.wording import Summary, count, span_text, with_interval
from fitting.stats.gauss_newton import Status

_DERIVED_TITLES = {
    "A_at_pivot": "size term at the pivot",
    "B_at_pivot": "data term at the pivot",
    "params_exponent": "best N grows as compute^",
    "tokens_exponent": "best D grows as compute^",
}


def of_fit(fit: LawFit) -> Summary:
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
    if fit.runs is not fit.problem.runs:
        remarks.append(
            "Each run was first moved to typical values of the variables. The intervals leave out "
            "the uncertainty of that."
        )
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
    names = [name for name in ("alpha", "beta") if name in fit.law] or list(fit.law)[:2]
    values = (
        f"{name} = {with_interval(fit.law[name], *fit.intervals[name], fit.level)}"
        if fit.intervals and name not in fit.problem.pins
        else f"{name} = {fit.law[name]:#.4g}"
        for name in names
    )
    lead = f"{fit.problem.law.formula} fits {len(fit.runs):,} runs with {' and '.join(values)}."
    return Summary(lead, ("", "value", f"{100 * fit.level:g}% interval"), rows, remarks)
