"""`inspect`."""

from typing import Annotated, Any

import typer

from foretrain.io import terminal
from launch.commands.logs import log_options
from launch.commands.options import Json, option, with_options
from launch.commands.run_tables import table_options

app = typer.Typer()


@app.command()
@with_options(as_table=table_options, as_log=log_options)
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A table of runs, or a log.")],
    as_table: dict[str, Any],
    as_log: dict[str, Any],
    form: Annotated[
        str | None, option("runs or log. By default, the columns decide.", "FORM", "--as")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what a table or a log is read as, and what is left out of it."""
    from launch import inspection

    reading = inspection.inspect(path, form, as_runs=as_table, as_log=as_log)
    if as_json:
        terminal.print_json(reading.to_dict())
    else:
        terminal.print_text("\n".join(reading.lines(terminal.LISTED)))
    terminal.release()
    for warning in reading.warnings:
        terminal.warn(warning)
