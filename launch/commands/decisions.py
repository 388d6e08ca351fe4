"""`compare` and `tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foretrain.io import terminal
from launch.commands.options import option, with_options
from launch.commands.run_tables import (
    Json,
    Options,
    Report,
    RunsTable,
    numbers,
    print_answer,
    sweep_options,
    table_options,
)

if TYPE_CHECKING:
    from fitting import Comparison, Tuning

app = typer.Typer()


def _target_options(
    params: Annotated[str | None, option("The large run's size, such as 7B.", "N")] = None,
    tokens: Annotated[str | None, option("Its training tokens or jets.", "D")] = None,
    flops: Annotated[str | None, option("Or its budget, spent on the best size.", "C")] = None,
    level: Annotated[str, option("The probability of intervals.", "P")] = "0.8",
) -> dict[str, Any]:
    return numbers(params=params, tokens=tokens, flops=flops, level=level)


def _prepare(table: str, report: Path | None) -> None:
    from foretrain.io import outputs

    if report is not None:
        outputs.check_output(report, outputs.PAGES, [table])


def _write_report(answer: "Comparison | Tuning", path: Path | None) -> None:

    if path is not None:
        answer.write_report(path)
        terminal.say(f"Wrote {path}.")


@app.command()
@with_options(target=_target_options, reading=table_options)
def compare(
    runs: RunsTable,
    by: Annotated[str, option("The column that names each run's recipe.", "COLUMN")],
    target: Options,
    reading: Options,
    baseline: Annotated[
        str | None, option("The recipe to beat. By default the table's first.", "NAME")
    ] = None,
    metric: Annotated[
        str | None, option("Compare this column, such as a score, and not the loss.", "COLUMN")
    ] = None,
    better: Annotated[
        str | None, option("higher or lower, if the metric's name and trend do not say.", "WAY")
    ] = None,
    prior: Annotated[
        str | None, option("language or general. By default the table's units choose.", "NAME")
    ] = None,
    setting: Annotated[
        list[str] | None, option("A column that holds a setting. Repeatable.", "COLUMN")
    ] = None,
    repeat: Annotated[
        list[str] | None, option("A column that numbers repeats. Repeatable.", "COLUMN")
    ] = None,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Say which recipe wins at a larger scale, and by how much.

    Losses on different validation sets or tokenisers cannot be compared: use --metric for those.
    """
    import fitting
    from fitting.compare.summaries import of_comparison

    _prepare(runs, report)
    reading |= {"setting": setting or (), "repeat": repeat or ()}
    recipes = fitting.read_recipes(runs, by, metric=metric, better=better, **reading)
    terminal.say_what_was_read(recipes.runs.reading)
    comparison = fitting.compare(recipes, baseline=baseline, prior=prior, **target)
    _write_report(comparison, report)
    print_answer(comparison.to_dict(), of_comparison(comparison), as_json)


@app.command()
@with_options(target=_target_options, reading=table_options, swept=sweep_options)
def tune(
    sweep: Annotated[
        str,
        typer.Argument(
            metavar="SWEEP", help="A table of runs, as for fit, with lr and perhaps batch."
        ),
    ],
    target: Options,
    reading: Options,
    swept: Options,
    batch: Annotated[str | None, option("Hold the batch size at this.", "B")] = None,
    using: Annotated[
        list[str] | None, option("Tune this setting too. Repeatable.", "COLUMN", "--with")
    ] = None,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Give a large run its learning rate and batch size, from a sweep of small ones."""
    import fitting
    from fitting.tune.summaries import of_tuning

    _prepare(sweep, report)
    table = fitting.read_sweep(sweep, using=using or (), **swept, **reading)
    terminal.say_what_was_read(table.runs.reading)
    tuning = fitting.tune(table, **target, **numbers(batch=batch), using=using or ())
    _write_report(tuning, report)
    print_answer(tuning.to_dict(), [of_tuning(tuning)], as_json)
