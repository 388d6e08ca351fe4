"""Predictions and back-tests as sentences and small tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fitting.predict.backtests import Backtest
from fitting.predict.multipliers import Effect
from fitting.predict.prediction import Prediction
from fitting.reports.wording import (
    Summary,
    compute,
    count,
    span_text,
    value_text,
    variables_text,
    with_interval,
)

if TYPE_CHECKING:
    from fitting.plan.planning import Plan

_LAWS = {
    "language": "language models",
    "general": "other fields",
    "plateau": "curves that leave a plateau",
    "exact": "an exact Chinchilla law",
}
BY_THE_LAW = "by the Chinchilla law"


def grounds(answer: "Prediction | Plan") -> list[str]:
    """Which predictor answered, and how it did on this table."""
    used = f"Predicted by the {answer.predictor} alone. The interval allows for its being wrong."
    if answer.weights:
        likeliest = max(answer.weights, key=answer.weights.__getitem__)
        used = (
            f"Predicted with the {answer.predictor} (--prior changes it). The runs look most like "
            f"those of {_LAWS[likeliest]}, at {answer.weights[likeliest]:.0%}."
        )
    return [used, *([str(answer.track_record)] if answer.track_record else [])]


def of_prediction(prediction: Prediction) -> Summary:
    interval = f"{100 * prediction.level:g}% interval"
    header = ["parameters", "tokens", "FLOPs", "beyond the runs", prediction.quantity, interval]
    law_differs = prediction.law_differs
    header += [BY_THE_LAW] * law_differs
    header += [title for metric in prediction.metrics for title in (metric.column, interval)]
    rows, found = [], prediction.to_dict()["predictions"]
    header += ["with"] * any(at.get("variables") for at in found)
    for at in found:
        reach = f"{at['reach']:,.{int(at['reach'] < 10)}f}x" if at["reach"] > 1.05 else "within"
        row = [count(at["params"]), count(at["tokens"]), compute(at["flops"]), reach]
        row += [f"{at['loss']:#.4g}", span_text(at["low"], at["high"])]
        row += [f"{at['law_loss']:#.4g}"] * law_differs
        for metric in at.get("metrics", {}).values():
            row += [f"{metric['value']:.4g}", span_text(metric["low"], metric["high"])]
        rows.append([*row, variables_text(at["variables"])] if at.get("variables") else row)
    last = max(found, key=lambda at: at["flops"])
    lead = (
        f"Predicted {prediction.quantity} "
        f"{with_interval(last['loss'], last['low'], last['high'], prediction.level)} for "
        f"{count(last['params'])} parameters on {count(last['tokens'])} tokens"
        + f", the largest of {len(found):,} runs"
        * (len(found) > 1)
    )
    remarks = grounds(prediction)
    if is_whole := len(found) == 1 and not prediction.metrics and not last.get("variables"):
        reach = f"{last['reach']:,.{int(last['reach'] < 10)}f} times beyond"
        reach = reach if last["reach"] > 1.05 else "within"
        where = f"It costs {rows[0][2]} FLOPs, and lies {reach} the runs."
        remarks.insert(
            0, where + f" The Chinchilla law gives {last['law_loss']:#.4g}." * law_differs
        )
    return Summary(f"{lead}.", header, rows, remarks, lead_suffices=is_whole)


def of_effects(effects: Sequence[Effect], level: float) -> Summary:
    """A number is shown at its ends and its middle."""
    rows, has_compute = [], effects[0].multiplier is not None
    for effect in effects:
        last = len(effect.values) - 1
        for at in (
            range(last + 1) if isinstance(effect.values[0], str) else sorted({0, last // 2, last})
        ):
            row = [effect.name, value_text(effect.values[at])]
            row += ["{:+.1%} ({:+.1%} to {:+.1%})".format(*effect.change[:, at])]
            if effect.multiplier is not None:
                row += ["{:.2g} ({:.2g} to {:.2g})".format(*effect.multiplier[:, at])]
            rows.append(row)
    return Summary(
        f"What each variable is worth against its typical value, with {100 * level:g}% intervals.",
        ["variable", "value", "change in loss", *["times the compute"] * has_compute],
        rows,
    )


def of_backtests(backtests: Sequence[Backtest], level: float) -> Summary:
    rows = []
    for test in backtests:
        largest = test.held_out.flops.argmax()
        at = test.prediction
        rows.append(
            (
                f"1/{test.reach:g}: {len(test.fit.runs):,} runs",
                f"{test.covered.sum():,} of {len(test.covered):,}",
                f"{np.median(np.abs(test.errors)):.1%}",
                f"{at.loss[largest]:#.4g}",
                span_text(at.low[largest], at.high[largest]),
                f"{test.held_out.loss[largest]:#.4g}",
            )
        )
    remarks = [
        "Each row is fitted up to that share of the largest compute. Its last three columns are "
        "for the largest run. A row's runs tend to miss together."
    ]
    remarks += grounds(backtests[0].prediction) if backtests else []
    lead = "The table is too small for a back-test."
    if backtests:
        inside, tested = (sum(f(t.covered) for t in backtests) for f in (np.sum, len))
        lead = (
            f"From its cheaper runs, the table's larger ones are predicted with a median error of "
            f"{np.median(np.abs(np.concatenate([t.errors for t in backtests]))):.1%}, and "
            f"{inside:,} of {tested:,} lie inside their {100 * level:g}% intervals."
        )
    return Summary(
        lead,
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
