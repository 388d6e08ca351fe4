"""Checks runs against the table's other columns and against common sense."""

from collections.abc import Iterator

import numpy as np

from fitting.tables.runs import Runs
from fitting.tables.scales import refuse_mixed_percentages
from foretrain.io import kinds
from foretrain.io.errors import InputError, listing
from foretrain.io.tables.units import split_unit

# FLOPs per parameter per datum: from a very sparse mixture of experts to a very long sequence.
_LEAST_FACTOR, _MOST_FACTOR = 0.02, 1e6
_ODD_FACTOR = 50  # Times the table's usual one.
_LARGEST = {"params": 2e13, "tokens": 1e16}
_TITLES = "Put each column's unit in its title, as in 'params (million)' or 'compute (PF-days)'"


def check(runs: Runs, factor_was_given: bool, is_loss: bool) -> list[str]:
    """Refuses what cannot be so, and returns the doubts that are left."""
    doubts = [*_sizes(runs), *([] if factor_was_given else _compute(runs))]
    return [*doubts, *_loss(runs)] if is_loss else doubts


def _sizes(runs: Runs) -> Iterator[str]:
    for role, most in _LARGEST.items():
        column, largest = runs.columns.get(role, ""), getattr(runs, role).max()
        if largest > most and split_unit(column).factor > 1:
            raise InputError(
                f"{runs.source}: with the unit in its title, {column!r} reaches {largest:g} "
                f"{role}. If the values are in full, take the unit out of the title."
            )
    if "tokens" not in runs.columns and np.median(runs.tokens) < 1:
        raise InputError(
            f"{runs.source}: the compute in {runs.columns['flops']!r} would train a typical run on "
            f"{np.median(runs.tokens):.2g} tokens, which is absurd. {_TITLES}."
        )
    per_parameter = np.median(runs.tokens / runs.params)
    if runs.params.max() < 1e5 and per_parameter > 1e5:
        yield (
            f"The largest model has {runs.params.max():g} parameters, and a typical run "
            f"{per_parameter:.2g} tokens for each. Is a unit missing? {_TITLES}."
        )
    elif per_parameter < 1e-4 or (
        runs.tokens.max() < 1e4
        and runs.params.max() < 1e4
        and ((runs.params % 1).any() and "tokens" in runs.columns)
    ):
        yield (
            f"The longest run has {runs.tokens.max():g} tokens, and the largest model "
            f"{runs.params.max():g} parameters. Is a unit missing? {_TITLES}."
        )


def _compute(runs: Runs) -> Iterator[str]:
    if not {"tokens", "flops"} <= runs.columns.keys():
        return
    factors = runs.flops / runs.params / runs.tokens
    usual = np.median(factors)
    if not _LEAST_FACTOR <= usual <= _MOST_FACTOR:
        flops, params, tokens = (runs.columns[role] for role in ("flops", "params", "tokens"))
        raise InputError(
            f"{runs.source}: {flops!r} is {usual:.2g} x {params!r} x {tokens!r}, which is absurd: "
            f"it is about 6 for a language model. {_TITLES}, or give --flops-factor."
        )
    odd = np.abs(np.log(factors / usual)) > np.log(_ODD_FACTOR)
    if odd.any():
        yield (
            f"Compute is {usual:.3g} x params x tokens in most runs, but far from that in "
            f"{listing(runs.names[odd])}. Check the units of those rows."
        )


def _loss(runs: Runs) -> Iterator[str]:
    column = runs.columns["loss"]
    kind = kinds.kind_of(column)
    if kind is kinds.ERROR:
        refuse_mixed_percentages(runs, column, runs.loss)
    if kind is kinds.PERPLEXITY:
        yield (
            f"{column!r} is a perplexity, so every loss here is one too. Laws and the predictor "
            "are made for its logarithm: add a column of that."
        )
    compute, loss = np.log(runs.flops), np.log(runs.loss)
    varies = len(runs) >= 5 and np.ptp(compute) > 1 and np.ptp(loss) > 1e-6
    if varies and np.corrcoef(compute, loss)[0, 1] > 0.7:
        trend = "rises with compute, as a score would and a loss should not"
        trend = "falls with compute, as an accuracy should not" if kind is kinds.ACCURACY else trend
        yield f"{column!r} {trend}. Choose the losses with --loss-column."
