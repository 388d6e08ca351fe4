"""`watch`."""

import time
from typing import Annotated

import typer

from foretrain.io import InputError, terminal
from foretrain.io.numbers import parse_number
from launch.commands import log_answers, logs
from launch.commands.logs import History, Logs, LossName, Options, Schedule, log_options
from launch.commands.options import Json, option, with_options

app = typer.Typer()

_STATUSES = {"off track": 3, "diverged": 4}
_PAGE = "watch.html"


@app.command()
@with_options(reading=log_options)
def watch(
    log: Logs,
    reading: Options,
    prediction: Annotated[
        str | None,
        option("A loss, the output of predict --json, or a study's folder.", "LOSS|PATH"),
    ] = None,
    to: Annotated[
        str | None, option("The step at which the run ends. By default, the log's.", "STEP")
    ] = None,
    on: Annotated[str, option("Only loss can be watched.", "NAME")] = "loss",
    loss_name: LossName = None,
    schedule: Schedule = None,
    history: History = None,
    tolerance: Annotated[str, option("How far above the prediction is off track.", "F")] = "0.03",
    once: Annotated[bool, typer.Option("--once", help="Look once, and exit.")] = False,
    every: Annotated[str, option("The time between looks.", "SECONDS")] = "60",
    report: Annotated[
        str | None, option(f"The page. By default {_PAGE}, or none with --once.", "FILE.html")
    ] = None,
    as_json: Json = False,
) -> None:
    """Follow a running job, and say whether its loss is on track.

    The exit status is 3 if a run is off track, 4 if one has diverged, and otherwise 0.
    """
    end = None if to is None else parse_number(to, "--to")
    allowed, seconds = parse_number(tolerance, "--tolerance"), parse_number(every, "--every")
    if on != "loss":
        raise InputError(f"--on is {on!r}, but only a loss is watched. `forecast` takes scores.")
    if not 0 < seconds <= 1e6:
        raise InputError(f"--every is {every}. Give a number of seconds, such as 60.")
    report = report or (None if once else _PAGE)
    earlier = logs.read_history(history, reading)
    inputs = [prediction, schedule, *(earlier.files if earlier else ())]
    found = logs.read(log, reading, inputs, None, report, on_loss=True)

    import loss_curves
    from foretrain.logs import Log, read_log
    from loss_curves.pulse import Pulse

    given: Options = {"schedule": schedule, "history": earlier, "loss_name": loss_name}

    def look(log: Log) -> loss_curves.Watch:
        result = loss_curves.watch(log, prediction, end, tolerance=allowed, **given)
        if report:
            result.report(report, None if once or result.has_ended else seconds)
        return result

    pulse = Pulse()
    result, said = look(pulse.noted(found)), list[str]()
    if report:
        logs.wrote(report)
    while not (once or result.has_ended):
        lines = [*result.lines(), *result.notes, *result.warnings]
        for line in (line for line in lines if line not in said):
            terminal.say(line)
        terminal.release()  # Nothing is held back while it waits.
        said = lines
        time.sleep(seconds)
        try:
            result = look(pulse.noted(read_log(log, **reading)))
        except InputError as error:  # A trainer may be halfway through writing it.
            terminal.warn(f"{error} Looking again in {seconds:g} s.")
    logs.show(result.log, "runs", result, log_answers.of_watch(result), None, as_json)
    raise typer.Exit(max(_STATUSES.get(verdict, 0) for verdict in result.table["verdict"]))
