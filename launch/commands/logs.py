"""What the commands that take a log share: their options, reading it, and showing a table."""

import functools
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foretrain.io import outputs, paths, terminal
from foretrain.io.errors import counted, listing
from foretrain.io.numbers import parse_number
from launch.commands.log_answers import print_rows
from launch.commands.options import Encoding, option

if TYPE_CHECKING:
    import pandas as pd

    from foretrain.logs import Log

_LEANING_RUNS = 5
_reading = functools.partial(option, panel="Reading the log")

Logs = Annotated[
    list[str],
    typer.Argument(
        metavar="LOG...",
        help="Tables, W&B exports, results of lm-evaluation-harness or lighteval, "
        "trainer_state.json, TensorBoard events or downloads, folders of runs, MLflow or W&B, the "
        "output of Megatron, torchtitan, nanoGPT or llm.c, or other text with --pattern. "
        "The word sample is an invented sweep to try things on.",
    ),
]
Out = Annotated[
    str | None, option("Write the whole table: CSV, TSV, xlsx, Parquet or JSON.", "FILE.csv")
]
LossName = Annotated[str | None, option("Which loss, if the log has several.", "NAME")]
Schedule = Annotated[
    str | None,
    option(
        "The learning rate: a table of run, step and lr, or constant, cosine, linear, wsd, "
        "inverse_sqrt, exponential or cooldown, as in wsd:warmup=2000,decay=20%. hf:NAME and "
        "megatron:NAME have those trainers' defaults. By default, what the log says.",
        "TABLE|WORDS",
    ),
]
History = Annotated[
    list[str] | None, option("Finished runs of the same family. Repeatable.", "LOG")
]
Options = dict[str, Any]


def log_options(
    tasks: Annotated[
        list[str] | None,
        _reading("Take only this series; * is a wildcard. Repeatable.", "NAME", "--task"),
    ] = None,
    kind: Annotated[
        list[str] | None,
        _reading("accuracy, error, loss, perplexity or bpb, if unclear. Repeatable.", "NAME=KIND"),
    ] = None,
    metric: Annotated[
        str | None, _reading("Of a harness or a long table: acc_norm, then acc.", "NAME")
    ] = None,
    scale: Annotated[
        str | None, _reading("fraction, percent or mixed. By default, worked out.", "NAME")
    ] = None,
    step_column: Annotated[str | None, _reading("A table's column of steps.", "NAME")] = None,
    until: Annotated[
        str | None, _reading("Ignore what was logged after this step.", "STEP")
    ] = None,
    pattern: Annotated[
        list[str] | None,
        option("Named groups for the step and metrics. Repeatable.", "REGEX", panel="Reading text"),
    ] = None,
    encoding: Encoding = "utf-8",
) -> Options:
    """The arguments of `read_log`."""
    given = {name: value for name, value in locals().items() if value is not None}
    return given | ({} if until is None else {"until": parse_number(until, "--until")})


def read(
    log: list[str],
    reading: Options,
    inputs: list[str | None],
    out: str | None,
    report: str | None = None,
    on_loss: bool = False,
) -> "Log":
    """Reads the log and says so. A name that cannot be written fails before the work is done."""
    from foretrain.logs import read_log

    # Of a checkpoint's folder, these are the files whose names an output could have.
    folders = [
        path
        for name in inputs
        if name and "hf://" not in name and (path := paths.as_path(name)).is_dir()
    ]
    inputs = [*inputs, *(str(f) for folder in folders for f in paths.matching(folder, "*.json*"))]

    def check_outputs(*files: str) -> None:
        if out is not None:
            outputs.check_output(out, outputs.TABLES, [*files, *inputs])
        if report is not None:
            outputs.check_output(report, outputs.PAGES, [*files, *inputs, out])

    check_outputs(*log)
    found = read_log(log, **reading)
    check_outputs(*found.files)
    terminal.say_what_was_read(found.loss_reading if on_loss else found.reading)
    return found


def read_history(history: list[str] | None, reading: Options) -> "Log | None":
    if not history:
        return None
    from foretrain.logs.reading import read_history

    found = read_history(history, reading)
    terminal.say(f"The history has {counted(len(found.reading.runs), 'run')}.")
    for warning in found.warnings:
        terminal.warn(f"In the history: {warning}")
    return found


def wrote(path: str) -> None:
    terminal.say(f"Wrote {path}.")


def records_of(table: "pd.DataFrame") -> Any:
    return json.loads(table.to_json(orient="records", double_precision=15))


def show(log: "Log", key: str, result: Any, lead: str, out: str | None, as_json: bool) -> None:
    """`result` has a table and warnings, and may have notes and the runs that it leans on."""
    notes = getattr(result, "notes", [])
    leans_on: Any = getattr(result, "leans_on", ())
    for note in notes:
        terminal.say(note)
    if len(leans_on):
        for run, own in list(leans_on.groupby("run", sort=False))[:_LEANING_RUNS]:
            weights = (f"{row.earlier_run} ({row.weight:.0%})" for row in own.itertuples())
            terminal.say(f"{run} leans on {listing(weights, 3)}.")
    if as_json:
        more = {"notes": notes} if notes else {}
        more |= {"leans_on": records_of(leans_on)} if len(leans_on) else {}
        more |= {"too_early": result.too_early} if getattr(result, "too_early", None) else {}
        said = {"warnings": result.warnings, "read": log.reading.to_dict()}
        terminal.print_json({key: records_of(result.table)} | said | more)
    else:
        terminal.print_text(f"{lead}\n")
        print_rows(result.table, decimals=3)
    warn_and_write(result.warnings, result.table, out)


def warn_and_write(warnings: list[str], table: "pd.DataFrame", out: str | None) -> None:
    for warning in warnings:
        terminal.warn(warning)
    if out:
        outputs.write_table(out, table)
        wrote(out)
