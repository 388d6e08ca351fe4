"""`fit`, `predict`, `plan` and `backtest`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foretrain.io import InputError, terminal
from launch.commands.options import option, with_options
from launch.commands.run_tables import (
    Json,
    Options,
    Report,
    RunsTable,
    numbers,
    output_option,
    print_answer,
    sweep_options,
    table_options,
)

if TYPE_CHECKING:
    from fitting import Fit, Plan

app = typer.Typer()

_fitting = functools.partial(option, panel="Fitting")
_limit = functools.partial(option, panel="Constraints")
_variable = functools.partial(option, panel="Further variables")
Metric = Annotated[list[str] | None, option("Also predict this column. Repeatable.", "COLUMN")]
Set = Annotated[
    list[str] | None, _variable("The new run's value. Repeatable.", "NAME=VALUE", "--set")
]
Unique = Annotated[str | None, option("The distinct data, which a longer run repeats.", "U")]


def _variable_options(
    using: Annotated[
        list[str] | None, _variable("A further variable to use. Repeatable.", "COLUMN", "--with")
    ] = None,
    mixture: Annotated[
        list[str] | None, _variable("A data mixture's weights, such as 'w_*'.", "PATTERN")
    ] = None,
) -> dict[str, Any]:
    return {"using": using or (), "mixture": mixture or ()}


def _fit_options(
    law: Annotated[
        str | None,
        _fitting("Predict by this law alone: chinchilla, tied, data-constrained, FILE.py.", "NAME"),
    ] = None,
    prior: Annotated[
        str | None, _fitting("language or general. By default the table's units choose.", "NAME")
    ] = None,
    chance: Annotated[
        str | None,
        _fitting("What an untrained model scores, such as ln K.", "X", "--chance", "--ceiling"),
    ] = None,
    objective: Annotated[str, _fitting("huber, squares or soft-l1.", "NAME")] = "huber",
    delta: Annotated[str, _fitting("Where Huber's loss turns linear.", "X")] = "1e-3",
    pin: Annotated[
        list[str] | None, _fitting("Hold a coefficient, like E=0. Repeatable.", "NAME=X")
    ] = None,
    resamples: Annotated[
        str | None,
        _fitting("Refits for the coefficients: 1000, wherever their intervals are shown.", "K"),
    ] = None,
    resampling: Annotated[
        str, _fitting("bootstrap, or subsample for 80% subsets.", "NAME")
    ] = "bootstrap",
    level: Annotated[str, _fitting("The probability of intervals.", "P")] = "0.8",
    seed: Annotated[int, _fitting("Of the resampling.", "N")] = 0,
) -> dict[str, Any]:
    """The arguments of `fitting.fit`."""
    return (
        {"law": law, "prior": prior, "objective": objective, "resampling": resampling, "seed": seed}
        | {"pin": pin}
        | numbers(delta=delta, resamples=resamples, level=level, chance=chance)
    )


def _command(show: Callable[..., None]) -> None:
    app.command()(
        with_options(reading=table_options, further=_variable_options, settings=_fit_options)(show)
    )


def _fit(
    runs: str,
    reading: Options,
    settings: Options,
    report: Path | None,
    at: str | None = None,
    swept: Options | None = None,
) -> "Fit":
    """With `swept`, the table may be a sweep."""
    import fitting
    from fitting.fits import with_law_variables
    from fitting.laws.forms import find_law
    from fitting.tables.sweeps import Sweep, read_ladder_or_sweep
    from foretrain.io import outputs

    law = settings["law"]
    if report is not None:
        outputs.check_output(report, outputs.PAGES, [runs, at, law])
    if law is not None:
        settings["law"] = find_law(law)
        reading = with_law_variables(settings["law"], reading)
    elif not (report or settings["pin"]):  # Then no answer rests on the refits, which need JAX.
        settings.setdefault("resamples", 0)
    read = fitting.read_runs if swept is None else read_ladder_or_sweep
    table = read(runs, **reading, **swept or {})
    terminal.say_what_was_read((table.best_runs if isinstance(table, Sweep) else table).reading)
    return fitting.fit(table, **settings)


def _write_report(result: "Fit", path: Path | None, **contents: Any) -> None:
    if path is not None:
        result.write_report(path, **contents)
        terminal.say(f"Wrote {path}.")


def _write_config(chosen: "Plan", result: "Fit", config: str | None, out: str) -> None:
    from fitting.predict.priors import choose_kind
    from foretrain.io import paths
    from launch.config_files import load_config
    from scaling_study import seal, write_planned_config
    from scaling_study.planned import planned_command

    study, name = paths.as_path(result.runs.source).parent, config or "jets_pretrain"
    if (study / seal.RECORD).exists():
        if command := planned_command(chosen, study):
            terminal.say(
                "A study of a command has no config to write. This spends the budget on the "
                f"nearest of its sizes:\n{command}"
            )
            return
    elif config is None and choose_kind(result.runs, result.prior) == "language":
        raise InputError(
            "These look like a language model's runs, and --write-config would write a jet "
            "tagger's. Name the recipe with --config, or leave --write-config out."
        )
    base = load_config(name)
    # A study's folder cannot say what its family is, so a fork's own config stands in for that.
    is_fork = not base.family.startswith("particlevit_jax.")
    if (config is None or is_fork) and (study / seal.RECORD).exists():
        write_planned_config(chosen, study, out, base)
        terminal.say(f"Wrote {out}, with the recipe of the study in {study}.")
    else:
        write_planned_config(chosen, base, out)
        terminal.say(
            f"Wrote {out}, with the recipe of {name}. Check its data and its learning rate."
        )


def _with_fit(document: dict[str, Any], result: "Fit") -> dict[str, Any]:
    """Adds what a reader of any answer must know about the fit behind it."""
    about = result.to_dict()
    # A misread table spoils everything, and the law's own troubles matter least.
    ordered = *result.runs.warnings, *document.get("warnings", ()), *result.warnings
    warnings = list(dict.fromkeys(ordered))
    shared = {key: about[key] for key in ("format_version", "law", "runs", "read")}
    diverged = [{"run": name, "reason": "looks diverged"} for name in document.get("diverged", ())]
    return document | shared | {"warnings": warnings, "left_out": about["left_out"] + diverged}


@_command
def fit(
    runs: RunsTable,
    reading: Options,
    further: Options,
    settings: Options,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Fit a scaling law to a table of runs."""
    result = _fit(runs, reading | further, {"resamples": 1000} | settings, report)
    from fitting.laws import summaries
    from fitting.predict.summaries import of_effects

    _write_report(result, report)
    document, parts = result.to_dict(), [summaries.of_fit(result)] * (not result.runs.is_swarm)
    if result.runs.variables and (effects := result.effects()):
        document["effects"] = [effect.to_dict() for effect in effects]
        parts.append(of_effects(effects, result.level))
    print_answer(document, parts or [summaries.of_fit(result)], as_json)


@_command
def predict(
    runs: RunsTable,
    reading: Options,
    further: Options,
    settings: Options,
    params: Annotated[str | None, option("The new model's size, such as 7B.", "N")] = None,
    tokens: Annotated[str | None, option("Its training tokens or jets.", "D")] = None,
    at: Annotated[str | None, option("Or a table of params and tokens.", "TABLE")] = None,
    unique_tokens: Unique = None,
    variables: Set = None,
    metric: Metric = None,
    seal: Annotated[
        str | None,
        output_option("Record it with the time and the table's hash, for watch.", "FILE.json"),
    ] = None,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Predict the loss of a new run, with an interval."""
    target = numbers(params=params, tokens=tokens, unique_tokens=unique_tokens)
    from fitting.predict import summaries
    from fitting.verbs import check_target, predict_one
    from foretrain.io import outputs, seals

    if seal:
        seals.refuse_resealing(seal)
        outputs.check_output(seal, [".json"])
    if at or not any(further.values()):
        check_target(params or unique_tokens or variables if at else params, tokens, at)
    result = _fit(runs, reading | further, settings, report, at)
    if at is None:
        prediction = predict_one(result, **target, variables=variables, metric=metric)
    else:
        prediction = result.predict_table(at, metric=metric)
    _write_report(result, report, prediction=prediction)
    if seal:
        prediction.seal(seal)
        terminal.say(f"The prediction is sealed in {seal}.")
    print_answer(
        _with_fit(prediction.to_dict(), result), [summaries.of_prediction(prediction)], as_json
    )


@app.command()
@with_options(
    reading=table_options, further=_variable_options, swept=sweep_options, settings=_fit_options
)
def plan(
    runs: RunsTable,
    reading: Options,
    further: Options,
    swept: Options,
    settings: Options,
    flops: Annotated[str | None, option("A budget in FLOPs, such as 1e21.", "C")] = None,
    hours: Annotated[str | None, option("Or a budget in accelerator hours.", "H")] = None,
    loss: Annotated[str | None, option("Or a wanted loss.", "L")] = None,
    target: Annotated[str | None, option("Or a wanted value of --metric.", "X")] = None,
    metric: Metric = None,
    max_tokens: Annotated[str | None, _limit("A cap on the data.", "D")] = None,
    max_params: Annotated[str | None, _limit("A cap on the size.", "N")] = None,
    params: Annotated[str | None, _limit("A fixed size.", "N")] = None,
    tokens_per_param: Annotated[str | None, _limit("A fixed ratio of data to size.", "X")] = None,
    serve_tokens: Annotated[
        str | None, _limit("Inference to pay for too, over the model's life.", "T")
    ] = None,
    unique_tokens: Unique = None,
    variables: Set = None,
    ranges: Annotated[
        list[str] | None,
        _variable("What to choose from. By default, what was tried.", "NAME=LOW:HIGH", "--range"),
    ] = None,
    max_total_params: Annotated[str | None, _limit("A cap with all experts.", "N")] = None,
    domain_tokens: Annotated[
        list[str] | None, _limit("The data that a domain has. Repeatable.", "NAME=D")
    ] = None,
    max_epochs: Annotated[str | None, _limit("A cap on repeats: 4 for a domain.", "X")] = None,
    accelerator: Annotated[
        str, option("A name such as a100 or tpu-v5e, or a peak FLOP/s.", "NAME")
    ] = "h100",
    utilisation: Annotated[
        str, option("The share of that peak reached.", "X", "--utilisation", "--utilization")
    ] = "0.4",
    write_config: Annotated[
        str | None, output_option("Write the plan as a config for train.", "FILE.py")
    ] = None,
    config: Annotated[
        str | None,
        output_option("What that starts from: the table's study, or jets_pretrain.", "CONFIG"),
    ] = None,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Turn a budget, or a wanted loss or metric, into a model size and an amount of data."""
    goals = numbers(flops=flops, hours=hours, loss=loss, target=target)
    limits = numbers(max_tokens=max_tokens, unique_tokens=unique_tokens, utilisation=utilisation)
    limits |= numbers(max_params=max_params, params=params, tokens_per_param=tokens_per_param)
    limits |= numbers(
        serve_tokens=serve_tokens, max_total_params=max_total_params, max_epochs=max_epochs
    )
    limits |= {"variables": variables, "ranges": ranges, "domain_tokens": domain_tokens}
    result = _fit(runs, reading | further, settings, report, swept=swept)
    from fitting.plan import summaries

    chosen = result.plan(**goals, **limits, metric=metric, accelerator=accelerator)
    _write_report(result, report, plan=chosen, metric=metric)
    if write_config is not None:
        _write_config(chosen, result, config, write_config)
    print_answer(_with_fit(chosen.to_dict(), result), summaries.of_plan(chosen), as_json)


@_command
def backtest(
    runs: RunsTable,
    reading: Options,
    further: Options,
    settings: Options,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Show what each smaller part of the table would have predicted, and what happened."""
    result = _fit(runs, reading | further, settings, report)
    from fitting.predict import summaries
    from fitting.verbs import require_backtests

    require_backtests(result)
    _write_report(result, report)
    document: dict[str, Any] = {
        "backtests": [test.to_dict() for test in result.backtests],
        "level": result.level,
    }
    document["predictor"] = result.backtests[0].prediction.predictor
    summary = summaries.of_backtests(result.backtests, result.level)
    print_answer(_with_fit(document, result), [summary], as_json)
