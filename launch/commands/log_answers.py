"""The first line, and the table for people, of each command that takes a log."""

from typing import TYPE_CHECKING, Any

from foretrain.io import terminal
from foretrain.io.errors import listing
from foretrain.io.numbers import step_text

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_ROWS = 200
_TITLES = {
    "q50": "forecast",
    "backtest_error": "back-test error",
    "probability": "chance",
    "excess": "above it by",
    "mae": "mean error",
}
# The columns that end an interval, by the one that starts it.
_INTERVALS = {
    "q10": ("q90", "80% interval"),
    "q25": ("q75", "50% interval"),
    "low": ("high", "80% interval"),
    "predicted_low": ("predicted_high", "its interval"),
}
_PERCENT = {"backtest_error": 2, "horizon": 0}
_PERCENT |= dict.fromkeys(("probability", "coverage", "ranking", "excess"), 1)


def print_rows(table: "pd.DataFrame", decimals: int) -> None:
    def text(column: str, value: Any) -> str:
        if not isinstance(value, int | float):
            return str(value)
        if value != value:
            return ""
        if column in ("step", "end", "series"):
            return step_text(value)
        return f"{value:.{_PERCENT[column]}%}" if column in _PERCENT else f"{value:.{decimals}f}"

    rows, columns = table.head(_PRINTED_ROWS).to_dict("records"), {}
    ends = [end for end, _ in _INTERVALS.values()]
    order = sorted(table, key=lambda name: str(name).startswith("q") and name in _INTERVALS)
    for name in (name for name in order if name not in ends):
        if name not in _INTERVALS:
            title = _TITLES.get(name, str(name).replace("_", " "))
            columns[title] = [text(name, row[name]) for row in rows]
            continue
        end, title = _INTERVALS[name]
        if (table[name] < table[end]).any() or name != "predicted_low":
            pairs = ((text(name, row[name]), text(end, row[end])) for row in rows)
            columns[title] = [f"{low} to {high}" * bool(low) for low, high in pairs]
    terminal.print_table(list(columns), zip(*columns.values(), strict=True))
    if len(table) > len(rows):
        terminal.say(f"These are {len(rows)} of {len(table):,} rows. --out and --json have all.")


def _band(middle: float, low: float, high: float) -> str:
    return f"{middle:.3f} (80% interval {low:.3f} to {high:.3f})"


def of_forecast(result: Any) -> str:
    table, too_early = result.table, getattr(result, "too_early", {})
    if table.empty:
        return "There is nothing to forecast."
    last = table[table["step"] == table.groupby("run")["step"].transform("max")]
    sure = last[~last["run"].isin(too_early)]
    means = (sure if len(sure) else last).groupby("run")["q50"].mean()
    is_loss = "task" not in table
    row = next(last[last["run"] == (means.idxmin() if is_loss else means.idxmax())].itertuples())
    if row.run in too_early:
        return (
            f"It is too early to tell where {row.run} will end: its loss at step "
            f"{step_text(row.step)} may be anywhere from {row.q10:.3f} to {row.q90:.3f}."
        )
    band, runs = _band(row.q50, row.q10, row.q90), table["run"].nunique()
    highest = f", with the {'lowest' if is_loss else 'highest'} forecast of {runs:,} runs,"
    figure = f"a loss of {band}" if is_loss else f"{band} on {row.task}"
    return f"{row.run}{highest * (runs > 1)} should reach {figure} at step {step_text(row.step)}."


def of_ranking(result: Any, best: int) -> str:
    table = result.table
    stopped, first = list(table["run"][table["verdict"] == "stop"]), next(table.itertuples())
    advice = f"Stop {len(stopped):,} of the {len(table):,} runs" if stopped else "Stop no run yet"
    if not first.probability > 0:
        return f"{advice}."
    place = "the best" if best == 1 else f"among the best {best}"
    return (
        f"{advice}: {first.run} is {min(first.probability, 0.99):.0%} likely to be {place}, and "
        f"should end at {_band(first.forecast, first.low, first.high)}."
    )


def of_watch(result: Any) -> str:
    table = result.table
    if len(table) > 1:
        groups = table.groupby("verdict")["run"]
        order = sorted(
            groups.groups, key=lambda v: (v not in ("diverged", "off track"), v == "on track", v)
        )
        verdicts = (f"{len(groups.get_group(verdict))} {verdict}" for verdict in order)
        worst = listing(groups.get_group(order[0]), 3)
        named = f" {order[0].capitalize()}: {worst}." * (len(order) > 1)
        return f"Of {len(table):,} runs: {', '.join(verdicts)}.{named}"
    row = next(table.itertuples())
    if row.verdict == "diverged":
        return f"{row.run} has diverged."
    state = f"{row.run} is {row.verdict}".replace("far below", "far below its prediction")
    state = f"It is too early to tell for {row.run}" if row.verdict.startswith("too") else state
    if not row.forecast > 0:
        return f"{state}."
    against = f", against a predicted {row.predicted:.3f}" * (row.predicted > 0)
    return f"{state}: it should end at {_band(row.forecast, row.low, row.high)}{against}."


def of_evaluation(methods: "pd.DataFrame") -> str:
    errors = methods.set_index(methods.columns[0])["mae"]
    others = errors.iloc[1:].dropna()
    best = (
        f", against {others.min():.4f} for the best baseline, {others.idxmin()}"
        if len(others)
        else ""
    )
    return f"The forecaster's mean absolute error is {errors.iloc[0]:.4f}{best}."
