"""From a user's table to runs."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fitting.stats.arrays import Floats
from fitting.tables import plausibility
from fitting.tables.collecting import collect
from fitting.tables.columns import (
    EXPECTED,
    candidates_for,
    describe_column,
    find_columns,
    perhaps,
    read_positive,
)
from fitting.tables.filters import apply_conditions
from fitting.tables.runs import (
    DEFAULT_FLOPS_FACTOR,
    MAX_RUNS,
    UNIQUE_TOKENS,
    Runs,
    Variables,
    in_range,
    positive,
)
from fitting.tables.scales import Scale
from fitting.tables.variables import (
    given_in,
    matching,
    read_pairs,
    sizes_of_experts,
    with_mean_loss,
    with_variables,
)
from foretrain.io import kinds, paths
from foretrain.io.errors import InputError, counted, listing
from foretrain.io.numbers import Number
from foretrain.io.tables import Table, TableLike, read_table
from foretrain.io.tables.stray_rows import HALF_WRITTEN, SUMMARY, is_summary
from foretrain.io.tables.units import split_unit
from foretrain.io.text_files import UTF8

# The states of W&B, Slurm and Optuna, and the words that people add.
_DIVERGED = ("diverged", "nan")
_CRASHED = ("crashed", "failed", "fail", "error")
_UNFINISHED = frozenset(
    {*_DIVERGED, *_CRASHED, "killed", "running", "pending", "preempted", "preempting", "cancelled"}
    | {"canceled", "timeout", "stopped", "queued", "waiting", "pruned", "aborted", "out_of_memory"}
)
_FINISHED = ("", "finished", "complete", "completed", "done", "success", "succeeded", "ok")
_ROLES = ("params", "tokens", "flops", "loss")
_NOMINAL_PARAMS, _NOMINAL_RATIO = 1e8, 20
_NO_LOSS = "no finite loss"
_FAILURES = (_NO_LOSS, *(f"marked {state}" for state in (*_DIVERGED, *_CRASHED)))


def _names(table: Table, column: str | None) -> NDArray[np.object_]:
    """A name for each row, with the row's number wherever the name alone would not find it."""
    given = [""] * len(table) if column is None else list(table.text(column))
    counts = collections.Counter(given)
    names = [
        f"row {row}" if not name else name if counts[name] == 1 else f"{name} (row {row})"
        for name, row in zip(given, table.rows, strict=True)
    ]
    return np.array(names, dtype=object)


def _summary_rows(table: Table, columns: Mapping[str, str]) -> NDArray[np.bool_]:
    """Rows with a label such as Average, in the first column or in one that is read."""
    found = np.zeros(len(table), bool)
    for column in {table.columns[0], *columns.values()}:
        if table.columns.count(column) == 1 and not table.is_numeric(column):
            labels = table.text(column)
            # A word on many rows is a setting, such as pooling by the mean.
            rare = collections.Counter(filter(is_summary, labels))
            found |= np.isin(labels, [k for k, n in rare.items() if n <= max(1, len(table) / 4)])
    return found


def _ends_in_a_summary(table: Table, columns: Mapping[str, str]) -> bool:
    """Whether the last row, whatever its label, is the sum or the mean of the others."""
    values = np.array([table.numbers(c) for role, c in columns.items() if role != "name"])
    values = values[:, np.isfinite(values).all(axis=0) | (np.arange(len(table)) == len(table) - 1)]
    rest, last = values[:, :-1], values[:, -1]
    if rest.shape[1] < 4 or (rest[:-1] == last[:-1, None]).all(axis=0).any():
        return False
    return any(np.allclose(last, sum_up(rest, axis=1), rtol=5e-3) for sum_up in (np.sum, np.mean))


def _reasons_to_leave_out(table: Table, columns: Mapping[str, str]) -> NDArray[np.object_]:
    reasons = np.full(len(table), "", dtype=object)
    states = np.full(len(table), "", dtype=object)
    for column in table.matching("state", "status"):
        for position, state in enumerate(map(str.lower, table.text(table.column(column)))):
            if state not in _FINISHED:
                states[position] = f"marked {state}"
            if state in _UNFINISHED:
                reasons[position] = states[position]
    reasons[_summary_rows(table, columns)] = SUMMARY
    rest = np.flatnonzero(reasons == "")
    lost = rest[~np.isfinite(table.select(rest).numbers(columns["loss"]))]
    # A state that we do not know, such as "to do", explains a missing loss better than a failure.
    reasons[lost] = np.where(states[lost] == "", _NO_LOSS, states[lost])
    rest = np.flatnonzero(reasons == "")
    if len(rest) and _ends_in_a_summary(table.select(rest), columns):
        reasons[rest[-1]] = SUMMARY
    return reasons


def _has_speeds(table: Table, columns: Mapping[str, str]) -> bool:
    """Whether a column such as `tflops`, which nobody chose, is a speed and not the compute."""
    if not ({"tokens", "flops"} <= columns.keys() and split_unit(columns["flops"]).factor != 1):
        return False
    flops, params, tokens = (table.numbers(columns[r]) for r in ("flops", "params", "tokens"))
    known = in_range(flops) & in_range(params) & in_range(tokens)
    if known.sum() < 2:
        return not known.all()
    work = np.log(params[known] * tokens[known])
    return np.ptp(np.log(flops[known]) - work) > np.ptp(work) / 2 + 0.5


def _sizes(table: Table, columns: Mapping[str, str], factor: float) -> dict[str, Floats]:
    sizes = {
        role: read_positive(table, column, role)
        for role, column in columns.items()
        if role in _ROLES
    }
    if "tokens" not in sizes:
        sizes["tokens"] = sizes["flops"] / (factor * sizes["params"])
    return sizes


def _variables(table: Table, columns: Mapping[str, str]) -> dict[str, Floats]:
    known = columns.keys() & {UNIQUE_TOKENS}
    return {name: read_positive(table, columns[name], name) for name in known}


def _with_nominal_sizes(table: Table, chosen: Mapping[str, str | None]) -> Table:
    """A swarm of mixtures has one size and one amount of data, which its table need not state."""

    def column_of(role: str) -> list[str]:
        return [table.column(own)] if (own := chosen[role]) else candidates_for(table, role)

    sizes, frame = column_of("params"), table.frame
    if column_of("tokens") or column_of("flops") or any(len(set(table.text(c))) > 1 for c in sizes):
        return table
    params = read_positive(table, sizes[0], "params") if sizes else _NOMINAL_PARAMS
    frame = frame.assign(**{} if sizes else {"params": params}, tokens=_NOMINAL_RATIO * params)
    note = "The runs are taken to be of one size and length. What they do not state is nominal."
    return dataclasses.replace(table, frame=frame, notes=(*table.notes, note))


def _as_error_rates(runs: Runs) -> Runs:
    column = runs.columns["loss"]
    if runs.loss.min() < 0 or runs.loss.max() > 100:
        raise InputError(
            f"{runs.source}: {column!r} is named as an accuracy, but runs from "
            f"{runs.loss.min():g} to {runs.loss.max():g}. Rename it, or choose a --loss-column."
        )
    note = (
        f"{column!r} is an accuracy. The law, its back-tests and its figures are of the error "
        "rate, and predictions and plans are accuracies again."
    )
    return dataclasses.replace(runs.scaled(Scale.of(runs, "higher")), notes=(*runs.notes, note))


def _best_of_each_cell(runs: Runs) -> Runs:
    order = np.argsort(runs.loss, kind="stable")
    cells = np.arcsinh(runs.design).round(9)[order]  # A logarithm that also takes zero.
    best = runs.select(np.sort(order[np.unique(cells, axis=0, return_index=True)[1]]))
    note = f"Kept the best run of each cell: {len(best):,} of {len(runs):,}."
    return dataclasses.replace(best, notes=(*runs.notes, note))


def read_runs(
    table: TableLike,
    *,
    params_column: str | None = None,
    tokens_column: str | None = None,
    flops_column: str | None = None,
    loss_column: str | Sequence[str] | None = None,
    unique_tokens_column: str | None = None,
    name_column: str | None = None,
    where: str | Sequence[str] = (),
    best_per_cell: bool = False,
    flops_factor: float | None = None,
    sheet: str | None = None,
    encoding: str = UTF8,
    also: Sequence[str] = (),
    is_loss: bool = True,
    using: str | Sequence[str] = (),
    mixture: str | Sequence[str] = (),
    loss_weights: Mapping[str, Number] | Sequence[str] = (),
    name_pattern: str | None = None,
    tokens_per_step: Number | None = None,
) -> Runs:
    """Reads runs from a CSV, TSV, Parquet, JSON Lines or xlsx file, a DataFrame or run folders.

    Args:
      table: It needs params, loss, and tokens or flops. Columns with the usual names are found in
        any case, and the `…_column` arguments choose others. Runs with no finite loss, or whose
        state says that they did not finish, are left out, as are rows such as "Average". The
        result's `reading` lists them.
      where: Conditions that a row must meet, such as "width >= 64" or "arch = vit".
      best_per_cell: Of runs with equal params and tokens, keep the one of lowest loss.
      flops_factor: FLOPs per parameter per datum, which gives the flops, or the tokens if the
        table lacks them. By default the table's flops stand, and a missing column follows from 6.
      sheet: Which sheet of a workbook to read.
      encoding: Of a text file, such as Excel's "cp1252".
      also: The names of further columns that the caller will take from the result's `table`.
      is_loss: False if `loss_column` holds another figure, which may be any finite number.
      using: The columns of further variables, numbers or categories. Unique tokens, epochs and the
        total parameters of a mixture of experts are found without being named.
      mixture: The columns of a data mixture's weights, such as "w_*". Runs of one size then need
        no params or tokens.
      loss_weights: Where `loss_column` matches several, as "loss_*" does, the loss is their mean.
        Each has a weight of 1, unless this gives another.
      name_pattern, tokens_per_step: For a folder, as for `collect`.
    """
    factor = float(
        positive("flops_factor", DEFAULT_FLOPS_FACTOR if flops_factor is None else flops_factor)
    )
    losses = [loss_column] if isinstance(loss_column, str) else list(loss_column or ())
    if isinstance(table, str | os.PathLike) and (folder := paths.as_path(table)).is_dir():
        if (folder / "study.json").exists():
            table = folder / "runs.csv"
        else:
            keys = {"params_column": params_column, "tokens_column": tokens_column}
            keys |= {"flops_column": flops_column, "loss_column": next(iter(losses), None)}
            table = collect(
                table, name_pattern=name_pattern, tokens_per_step=tokens_per_step, **keys
            )
            params_column, tokens_column, flops_column, losses = "params", None, None, ["loss"]
    chosen = {
        "params": params_column,
        "tokens": tokens_column,
        "flops": flops_column,
        "loss": None,
        UNIQUE_TOKENS: unique_tokens_column,
        "name": name_column,
    }
    expect = (*EXPECTED, *also, *losses, *filter(None, chosen.values()))
    whole = read_table(table, expect=expect, max_rows=MAX_RUNS, sheet=sheet, encoding=encoding)
    further, weights = matching(whole, using, "--with"), matching(whole, mixture, "--mixture")
    last, losses = whole.columns[-1], matching(whole, losses, "--loss-column")
    if len(losses) > 1 or loss_weights:
        whole, chosen["loss"] = with_mean_loss(
            whole, losses, read_pairs(loss_weights, "--loss-weight")
        )
    elif losses:
        chosen["loss"] = losses[0]
    chosen["params"], total = sizes_of_experts(whole, params_column)
    whole = _with_nominal_sizes(whole, chosen) if weights else whole
    columns = find_columns(whole, chosen, needed=("params", "tokens", "loss"))
    used = [column for role, column in columns.items() if role != "name"]
    used += [*further, *weights, *losses]
    if last in (*used, *whole.matching(*also)):
        whole = whole.without_cut_row()
    rows, notes = apply_conditions(whole, where), list(whole.notes)
    if len(rows) < len(whole):
        unmet = np.setdiff1d(whole.rows, rows.rows)
        notes.append(f"--where left out {counted(len(unmet), 'row')}: {listing(unmet)}.")
    names = _names(rows, columns.get("name"))
    reasons = _reasons_to_leave_out(rows, columns)
    usable = reasons == ""
    rows, failed = rows.select(usable), rows.select(np.isin(reasons, _FAILURES))
    if flops_column is None and _has_speeds(rows, columns):
        notes.append(
            f"Passed over {columns.pop('flops')!r}, which does not follow params x tokens."
        )
    is_accuracy = is_loss and kinds.kind_of(columns["loss"]) is kinds.ACCURACY
    is_score = is_accuracy or not is_loss
    sizes = _sizes(rows, {r: c for r, c in columns.items() if r != "loss" or not is_score}, factor)

    if flops_factor is not None and "tokens" in columns and sizes.pop("flops", None) is not None:
        notes.append(f"Compute is {factor:g} x params x tokens, in place of {columns['flops']!r}.")
    if "tokens" not in columns:
        note = f"There is no tokens column, so tokens = flops / ({factor:g} x params)."
        hint = perhaps(rows, "tokens")
        notes.append(note + f" If there is one{hint}, give --tokens-column." * bool(hint))
    runs = Runs(
        params=sizes["params"],
        tokens=sizes["tokens"],
        flops=sizes.get("flops", factor * sizes["params"] * sizes["tokens"]),
        loss=rows.numbers(columns["loss"]) if is_score else sizes["loss"],
        names=names[usable],
        variables=_variables(rows, columns),
        source=whole.source,
        left_out=(*zip(names[~usable], reasons[~usable], strict=True), *whole.left_out),
        notes=tuple(notes),
        table=rows,
        columns=columns,
        quantities=tuple(describe_column(*pair) for pair in columns.items() if pair[0] != "name"),
        failed=failed,
    )
    runs = with_variables(runs, further, weights, total)
    if len(runs):
        runs = _as_error_rates(runs) if is_accuracy else runs
        doubts = plausibility.check(runs, flops_factor is not None, is_loss)
        runs = dataclasses.replace(runs, warnings=tuple(doubts))
    return _best_of_each_cell(runs) if best_per_cell and len(runs) else runs


def failed_sizes(runs: Runs, others: Mapping[str, str]) -> dict[str, Floats]:
    """The params and tokens of the runs that failed, and their values in `others`' columns."""
    table = runs.failed
    assert table is not None

    def lenient(column: str) -> Floats:
        """Rows that are left out need not be well formed."""
        try:
            return table.numbers(column)
        except InputError:
            return np.full(len(table), np.nan)

    found = {role: lenient(column) for role, column in others.items()}
    for role in runs.columns.keys() & {"params", "tokens", "flops"}:
        found[role] = lenient(runs.columns[role]) * split_unit(runs.columns[role]).factor
    with np.errstate(all="ignore"):
        if "tokens" not in found:
            found["tokens"] = found["flops"] / found["params"] / runs.flops_factor
    return found


def read_targets(table: TableLike, fitted: Runs) -> tuple[Floats, Floats, Variables]:
    """The params, tokens and variables of runs to predict.

    The columns that the `fitted` table used serve here too, where they exist.
    """
    hints = fitted.columns
    expect = (*EXPECTED, *hints.values(), *fitted.variables)
    rows = read_table(table, expect=expect, max_rows=MAX_RUNS)
    chosen = {
        role: hints[role] if hints.get(role) in rows.columns else None
        for role in ("params", "tokens", "flops", UNIQUE_TOKENS)
    }
    chosen["params"] = sizes_of_experts(rows, chosen["params"])[0]
    if fitted.is_swarm:  # Its own size serves.
        unstated = [r for r in ("params", "tokens") if not (chosen[r] or candidates_for(rows, r))]
        frame = rows.frame.assign(**{role: getattr(fitted, role)[0] for role in unstated})
        rows = dataclasses.replace(rows, frame=frame)
    columns = find_columns(rows, chosen, needed=("params", "tokens"))
    if "tokens" in columns:
        columns.pop("flops", None)
    if cut := [name for name, reason in rows.left_out if reason == HALF_WRITTEN]:
        raise InputError(f"{rows.source}: {cut[0]} is cut off. Complete it or remove it.")
    sizes = _sizes(rows, columns, fitted.flops_factor)
    return sizes["params"], sizes["tokens"], given_in(rows, fitted) | _variables(rows, columns)
