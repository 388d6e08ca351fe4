"""`forecast`, `rank`, `evaluate` and `losses`."""

from typing import Annotated

import typer

from foretrain.io import outputs, terminal
from foretrain.io.errors import InputError, suggest
from foretrain.io.numbers import parse_number
from launch.commands import log_answers, logs
from launch.commands.logs import History, Logs, LossName, Options, Out, Schedule, log_options
from launch.commands.options import Json, option, with_options

app = typer.Typer()

_SHIPPED, _SHIPPED_FOR_HISTORY = "neuneu-small", "neuneu-siblings"
Model = Annotated[
    str, option("A run's folder, released weights, hf://owner/name or a .pt file.", "CHECKPOINT")
]
Losses = Annotated[
    str | None,
    option("Loss vectors, for a model that reads them: .npy, .npz or a folder.", "PATH"),
]


def model_options(
    schedule: Schedule = None,
    history: History = None,
    model: Model = _SHIPPED,
    history_model: Annotated[
        str, option("The network that reads a history of scores.", "CHECKPOINT")
    ] = _SHIPPED_FOR_HISTORY,
    losses: Losses = None,
) -> Options:
    """The arguments that `neuneu_jax.forecast` and `neuneu_jax.rank` share."""
    return locals()


@app.command()
@with_options(given=model_options, reading=log_options)
def forecast(
    log: Logs,
    given: Options,
    reading: Options,
    to: Annotated[
        list[str] | None,
        option("The step to forecast, like 143k. Repeatable. By default, the log's end.", "STEP"),
    ] = None,
    at: Annotated[str | None, option("A table of run, task and step to forecast.", "TABLE")] = None,
    on: Annotated[str | None, option("accuracy, the default, or loss.", "NAME")] = None,
    loss_name: LossName = None,
    out: Out = None,
    report: Annotated[str | None, option("Write a page of fan charts.", "FILE.html")] = None,
    as_json: Json = False,
) -> None:
    """Forecast where a running model's benchmark scores, or its loss, will end."""
    steps = [parse_number(step, "--to") for step in to] if to else None
    if on not in (None, "accuracy", "loss"):
        raise InputError(f"--on is {on!r}. {suggest(on or '', ('accuracy', 'loss'))}")
    on_loss = on == "loss" or (on is None and loss_name is not None)
    if loss_name and not on_loss:
        raise InputError("--loss-name chooses the loss to forecast. Add --on loss.")
    if on_loss and (given["losses"] or given["model"] != _SHIPPED):
        raise InputError("--model and --losses are for scores. Leave them out with --on loss.")
    earlier = logs.read_history(given.pop("history"), reading)
    inputs = [at, *given.values(), *(earlier.files if earlier else ())]
    found = logs.read(log, reading, inputs, out, report, on_loss)

    import neuneu_jax

    result: neuneu_jax.Forecast | neuneu_jax.LossForecast
    if on_loss:
        result = neuneu_jax.forecast_loss(
            found, steps, at=at, schedule=given["schedule"], history=earlier, loss_name=loss_name
        )
    else:
        result = neuneu_jax.forecast(found, steps, at=at, history=earlier, **given)
    logs.show(found, "forecasts", result, log_answers.of_forecast(result), out, as_json)
    if report:
        result.report(report)
        logs.wrote(report)


@app.command()
@with_options(given=model_options, reading=log_options)
def rank(
    log: Logs,
    given: Options,
    reading: Options,
    to: Annotated[
        str | None, option("The step at which every run ends. By default, the log's.", "STEP")
    ] = None,
    at: Annotated[str | None, option("A table of each run and its last step.", "TABLE")] = None,
    best: Annotated[int, option("How many runs you want in the end.", "K")] = 1,
    on: Annotated[
        str | None, option("accuracy, the mean of the tasks, or loss if there are none.", "NAME")
    ] = None,
    loss_name: LossName = None,
    risk: Annotated[str, option("The accepted chance of ever stopping a winner.", "P")] = "0.05",
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Say which runs of a sweep to keep and which to stop."""
    end, accepted = None if to is None else parse_number(to, "--to"), parse_number(risk, "--risk")
    earlier = logs.read_history(given.pop("history"), reading)
    inputs = [at, *given.values(), *(earlier.files if earlier else ())]
    found = logs.read(log, reading, inputs, out, on_loss=on == "loss")

    import neuneu_jax

    result = neuneu_jax.rank(
        found,
        end,
        at=at,
        best=best,
        on=on,
        loss_name=loss_name,
        risk=accepted,
        history=earlier,
        **given,
    )
    terminal.say(f"Ranked on {result.criterion}.")
    logs.show(found, "runs", result, log_answers.of_ranking(result, best), out, as_json)


@app.command()
@with_options(reading=log_options)
def evaluate(
    log: Logs,
    reading: Options,
    model: Model = _SHIPPED,
    baselines: Annotated[
        str, option("Any of these, or none.", "NAMES")
    ] = "mean,last,logistic,bnsl,lcpfn",
    observed: Annotated[str, option("The fraction of each series that is shown.", "F")] = "0.2",
    cut: Annotated[
        str, option("count of checkpoints, as in the paper, or step.", "NAME")
    ] = "count",
    mode: Annotated[str, option("anchored, sequential or sequential-real.", "NAME")] = "anchored",
    train: Annotated[
        str | None, option("Runs for the mean and the logistic. By default, other folds.", "LOG")
    ] = None,
    losses: Losses = None,
    out: Annotated[str | None, option("Write every prediction here.", "FILE.csv")] = None,
    as_json: Json = False,
) -> None:
    """Score a forecaster beside the baselines, on finished runs."""
    fraction = parse_number(observed, "--observed")
    names = [name.strip() for name in baselines.split(",") if name.strip() not in ("", "none")]
    found = logs.read(log, reading, [train, losses, model], out)
    training_log = logs.read([train], reading, [], out) if train else None

    import neuneu_jax

    result = neuneu_jax.evaluate(
        found,
        model,
        baselines=names,
        observed=fraction,
        cut=cut,
        mode=mode,
        train=training_log,
        losses=losses,
    )
    parts = {f"mae_by_{group}": result.mae_by(group).reset_index() for group in ("task", "horizon")}
    parts["methods"] = result.summary().reset_index()
    if as_json:
        records = {key: logs.records_of(part) for key, part in parts.items()}
        terminal.print_json(
            records | {"warnings": result.warnings, "read": found.reading.to_dict()}
        )
    else:
        terminal.print_text(log_answers.of_evaluation(parts["methods"]))
        titles = ("Mean absolute error by task", "By the fifth of the run", "Over all series")
        for title, part in zip(titles, parts.values(), strict=True):
            print(f"\n{title}")
            log_answers.print_rows(part, decimals=4)
    logs.warn_and_write(result.warnings, result.predictions, out)


@app.command()
def losses(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal model: a folder or hub id.")],
    text: Annotated[str, option("Plain text, or JSON Lines with a text field.", "FILE")],
    out: Annotated[
        str | None, option("By default word_losses.npy, or token_losses.npy.", "FILE.npy")
    ] = None,
    unit: Annotated[str, option("word or token.", "NAME")] = "word",
    alignment: Annotated[
        str, option("correct, or authors: one token off, as their weights expect.", "NAME")
    ] = "correct",
    limit: Annotated[int, option("Stop after this many losses.", "N")] = 256_000,
    context: Annotated[int, option("The most tokens in one pass.", "N")] = 1024,
    revision: Annotated[str | None, option("A branch on the hub, like step1000.", "NAME")] = None,
    as_json: Json = False,
) -> None:
    """Compute a language model's word or token losses, for NeuNeu's loss encoder."""
    out = out or f"{unit}_losses.npy"

    from neuneu_jax.token_losses import language_model

    outputs.check_output(out, (".npy", ""), [text])
    values = language_model.compute_losses(
        model, text, unit=unit, alignment=alignment, limit=limit, context=context, revision=revision
    )
    language_model.save_losses(out, values)
    mean = float(values.mean())
    if as_json:
        terminal.print_json({"out": out, "unit": unit, "count": len(values), "mean": mean})
    else:
        print(f"Wrote {len(values):,} {unit} losses to {out}. Their mean is {mean:.4f} nats.")
    if len(values) < limit:
        terminal.warn(
            f"The text ran out before {limit:,} losses. The authors' model reads 256,000."
        )
