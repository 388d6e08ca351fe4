"""What a path is read as: a table of finished runs, or a log."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import fitting
from fitting.tables.columns import EXPECTED, candidates_for
from foretrain.io import InputError, paths
from foretrain.io.errors import suggest
from foretrain.io.readings import Reading
from foretrain.io.tables import read_table
from foretrain.logs import columns as log_columns
from foretrain.logs import read_log

FORMS = ("runs", "log")


def inspect(
    path: paths.PathLike,
    form: str | None = None,
    *,
    as_runs: Mapping[str, Any] | None = None,
    as_log: Mapping[str, Any] | None = None,
    **options: Any,
) -> Reading:
    """`options` are those of `read_runs` or `read_log`. `as_runs` and `as_log` go to one alone."""
    if form not in (None, *FORMS):
        raise InputError(f"Nothing is read --as {form}. {suggest(str(form), FORMS)}")
    of_logs = signature(read_log).parameters
    as_runs = {k: v for k, v in options.items() if k not in of_logs or k == "encoding"} | {
        **(as_runs or {})
    }
    as_log = {k: v for k, v in options.items() if k in of_logs} | {**(as_log or {})}
    if form == "runs" or (form is None and _holds_runs(path, as_runs, as_log)):
        return fitting.read_runs(path, **as_runs).reading
    log = read_log(path, **as_log)
    if log.all_losses.empty and not log.diverged:
        log.require_scores()
    return log.reading


def _holds_runs(
    path: paths.PathLike, as_runs: Mapping[str, Any], as_log: Mapping[str, Any]
) -> bool:
    """A table of runs has their sizes, and is not a few runs followed over their steps."""
    if any(value for name, value in as_runs.items() if name != "encoding"):
        return True
    if any(name != "encoding" for name in as_log):
        return False
    try:
        expect = (*EXPECTED, *log_columns.EXPECTED)
        table = read_table(path, expect=expect, encoding=as_runs.get("encoding"))
        has_steps = log_columns.step_column_of(table) is not None
    except InputError:
        return False  # A folder or a tool's own file. If it is neither, the log's reader says why.
    if not has_steps:
        return any(candidates_for(table, role) for role in ("params", "flops", "loss"))
    names = [c for c in table.matching("run", "name", "model") if table.columns.count(c) == 1]
    is_repeated = any(2 * len(set(table.text(column))) <= len(table) for column in names)
    has_amounts = candidates_for(table, "tokens") or candidates_for(table, "flops")
    is_repeated &= bool(
        table.matching(*set(log_columns.STEP) - {"tokens"}) or not candidates_for(table, "loss")
    )
    return bool(candidates_for(table, "params") and has_amounts and not is_repeated)
