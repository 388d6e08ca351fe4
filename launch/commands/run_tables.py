"""The options and the printed answer of every command that reads a table of runs."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foretrain.io import terminal
from foretrain.io.numbers import parse_number
from launch.commands.options import Encoding, option

if TYPE_CHECKING:
    from fitting.reports.wording import Summary

_reading = functools.partial(option, panel="Reading the table")
output_option = functools.partial(option, panel="Output")


def _column(holds: str) -> Any:
    return _reading(f"The column of {holds}.", "NAME")


Options = dict[str, Any]
Json = Annotated[bool, output_option("Print one JSON document.", None, "--json")]
Report = Annotated[Path | None, output_option("Write a page of figures.", "FILE.html")]
NamePattern = Annotated[
    str | None, _reading("For a folder: named groups in the runs' names are columns.", "REGEX")
]
PerStep = Annotated[str | None, _reading("For a folder of runs that count only steps.", "N")]


def numbers(**texts: str | None) -> dict[str, Any]:
    """The options that were given, which may be typed like 210M or 40%."""
    return {
        name: parse_number(text, f"--{name.replace('_', '-')}")
        for name, text in texts.items()
        if text is not None
    }


RunsTable = Annotated[
    str,
    typer.Argument(
        metavar="RUNS",
        help="A table of params, loss, and tokens or flops: CSV, TSV, Parquet, JSONL or xlsx. "
        "Or a folder of runs.",
    ),
]


def table_options(
    params_column: Annotated[str | None, _column("model sizes")] = None,
    tokens_column: Annotated[str | None, _column("training tokens, or jets")] = None,
    flops_column: Annotated[str | None, _column("training compute")] = None,
    loss_column: Annotated[
        list[str] | None,
        _reading("The final losses, error rates or accuracies. 'loss_*' takes a mean.", "NAME"),
    ] = None,
    loss_weights: Annotated[
        list[str] | None, _reading("A weight in that mean. Repeatable.", "NAME=X", "--loss-weight")
    ] = None,
    unique_tokens_column: Annotated[str | None, _column("distinct tokens")] = None,
    name_column: Annotated[str | None, _column("run names")] = None,
    sheet: Annotated[str | None, _reading("The sheet of a workbook.", "NAME")] = None,
    where: Annotated[
        list[str] | None, _reading("Keep rows such as 'width >= 64'. Repeatable.", "TEST")
    ] = None,
    best_per_cell: Annotated[
        bool, _reading("Keep the best run of each size and data.", None, "--best-per-cell")
    ] = False,
    flops_factor: Annotated[
        str | None, _reading("FLOPs per parameter per datum: the table's, or 6.", "K")
    ] = None,
    name_pattern: NamePattern = None,
    tokens_per_step: PerStep = None,
    encoding: Encoding = "utf-8",
) -> dict[str, Any]:
    """The arguments of `read_runs`."""
    counts = {"flops_factor": flops_factor, "tokens_per_step": tokens_per_step}
    return (
        {k: v for k, v in locals().items() if k != "counts"}
        | {"where": where or ()}
        | numbers(**counts)
    )


def sweep_options(
    lr_column: Annotated[str | None, _column("peak learning rates")] = None,
    batch_column: Annotated[str | None, _column("batch sizes")] = None,
) -> dict[str, Any]:
    """What `read_sweep` adds to those."""
    return locals()


def print_answer(document: dict[str, Any], parts: Iterable["Summary"], as_json: bool) -> None:
    if as_json:
        terminal.print_json(document)
        return
    parts, is_verbose = list(parts), terminal.is_verbose()
    for index, part in enumerate(p for p in parts if is_verbose or not p.is_aside):
        terminal.print_text("\n" * bool(index) + part.lead)
        if part.rows and (is_verbose or not part.lead_suffices):
            print()
            terminal.print_table(part.header, part.rows)
        if part.remarks:
            terminal.print_text("\n".join(["", *part.remarks]))
    for message in document["warnings"]:
        if message != parts[0].lead:
            terminal.warn(message)
