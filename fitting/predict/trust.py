"""Warnings of what makes a ladder's predictions fail."""

from collections.abc import Iterator

import numpy as np

from fitting.stats.arrays import Floats
from fitting.tables.columns import SWEPT
from fitting.tables.runs import SPARSITY, Runs, Variables, count_distinct
from fitting.tables.variables import TOTAL_PARAMS
from foretrain.io.errors import InputError, listing

# The furthest reach at which the intervals' coverage has been measured on many tables.
_TESTED_REACH = 100
_RATIO_MARGIN = 3
ONE_SIZE = (
    "The runs are all of one size and length, so they cannot give a loss at another size. These "
    "losses are at theirs. They put the choices in order, which tends to hold for larger runs."
)


def _one_rate(runs: Runs) -> Iterator[str]:
    table = runs.table
    if table is None or count_distinct(runs.params) < 3:
        return
    for column in table.matching(*SWEPT["lr"])[:1]:
        try:
            rates = table.numbers(table.column(column))
        except InputError:
            continue  # Not a column of rates, after all.
        if np.ptp(rates) == 0 and rates[0] > 0:
            yield (
                f"Every size has the same learning rate ({column} = {rates[0]:g}). The best rate "
                "moves with size, so some sizes are badly tuned, and that bends the law. Tune it "
                "for each size."
            )


def _off_balance(runs: Runs, params: Floats, tokens: Floats) -> Iterator[str]:
    seen, asked = runs.tokens / runs.params, np.ravel(tokens / params)
    beyond = np.maximum(asked / seen.max(), seen.min() / asked)
    if np.any(beyond > _RATIO_MARGIN):
        yield (
            f"The target has {asked[beyond.argmax()]:.3g} tokens per parameter, far from the "
            f"table's {seen.min():.3g} to {seen.max():.3g}. Add small runs nearer to that balance."
        )


def untried_values(runs: Runs, variables: Variables) -> Iterator[str]:
    if SPARSITY in runs.variables.keys() - variables.keys() and np.ptp(runs.variables[SPARSITY]):
        column = runs.columns[TOTAL_PARAMS]
        yield (
            f"The runs differ in {column!r}, and the new run's is not given, so the interval "
            f"allows for any of theirs. Give --set {column}=N."
        )
    beyond = []
    for name in variables.keys() & set(runs.further_variables) - runs.labels.keys():
        asked, tried = variables[name], runs.variables[name]
        margin = 0.02 if name in runs.mixture else 0.03 * np.abs(asked)
        beyond += [name] * bool(
            np.any(np.abs(asked - asked.clip(tried.min(), tried.max())) > margin)
        )
    if beyond:
        yield (
            f"No run has tried such a value of {listing(sorted(beyond), 4)}. The interval is wider "
            "for it. Add a small run there."
        )


def cautions(runs: Runs, params: Floats, tokens: Floats, reach: Floats) -> list[str]:
    messages = [*_one_rate(runs), *_off_balance(runs, params, tokens)]
    if np.any(reach > 1.02 * _TESTED_REACH):
        far = (
            f"The prediction lies far beyond the data: {np.max(reach):,.0f} times past the fitted "
            f"runs. Intervals are calibrated up to {_TESTED_REACH} times. Add a larger run first."
        )
        messages.insert(0, far)
    return messages


def about_diverged(diverged: Runs) -> list[str]:
    if not len(diverged):
        return []
    named = (
        f"{n} (loss {loss:.4g})" for n, loss in zip(diverged.names, diverged.loss, strict=True)
    )
    return [
        f"Left out of the prediction, because they look diverged ({len(diverged):,}): "
        f"{listing(named, 8)}. Check their logs."
    ]
