"""Subcommands that run a scaling study."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from foretrain.io import InputError
from launch import distributed
from launch.commands.options import WITH_OVERRIDES, Json, Workdir, configured

app = typer.Typer()

Until = Annotated[str, typer.Option(help="The last stage: design, prediction or result.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Runs to train at once on a CPU. Default: one per core.")
]
OneRun = Annotated[str | None, typer.Option(help="Train only the run of this name or number.")]
Train = Annotated[
    bool, typer.Option(help="With --no-train, only fit and report what other jobs trained.")
]
Print = Annotated[bool, typer.Option("--print", help="List the runs and their cost, and stop.")]


@app.command(context_settings=WITH_OVERRIDES)
def demo(
    context: typer.Context,
    workdir: Workdir = "foretrain-demo",
    until: Until = "result",
    workers: Workers = None,
    run: OneRun = None,
    train: Train = True,
    print_only: Print = False,
    as_json: Json = False,
) -> None:
    """Predict a large model from small ones, then train it: a few minutes, on embedded jets."""
    config = demo_config(workdir, context.args)
    study(context, config, workdir, until, workers, run, train, print_only, as_json)


def demo_config(workdir: str, overrides: list[str]) -> str:
    """Release 0.1's demo was `jets_demo`, and a folder that it began goes on with that."""
    from foretrain.io import paths
    from foretrain.training.config import refuse_changes
    from scaling_study import seal

    if (record := paths.as_path(workdir) / seal.RECORD).exists():
        stored = paths.read_versioned(record, seal.FORMAT_VERSION)["config"]
        with contextlib.suppress(InputError):
            refuse_changes(stored, configured("jets_demo", overrides), workdir)
            return "jets_demo"
    return "demo"


@app.command(context_settings=WITH_OVERRIDES)
def study(
    context: typer.Context,
    config: Annotated[
        str,
        typer.Option(
            help="A ladder.toml for any trainer, or a config. --config.KEY=VALUE sets a key."
        ),
    ] = "ladder.toml",
    workdir: Workdir = "",
    until: Until = "result",
    workers: Workers = None,
    run: OneRun = None,
    train: Train = True,
    print_only: Print = False,
    as_json: Json = False,
    accelerator: Annotated[
        str, typer.Option(help="For --print: such as a100 or tpu-v5e.")
    ] = "h100",
    devices: Annotated[int, typer.Option(help="For --print: how many each run has.")] = 8,
    init: Annotated[
        bool, typer.Option("--init", help="Write a ladder.toml to start from.")
    ] = False,
) -> None:
    """Train a ladder of small models, seal a prediction, then train the large ones."""
    if init:
        from scaling_study.trainers.ladder_file import write_example

        write_example(config)
        print(
            f"Wrote {config}. Edit it, and check it with: foretrain study --config {config} --print"
        )
        return
    if not (workdir or print_only):
        raise InputError("A study needs a folder. Give --workdir, or --print to list its runs.")
    if distributed.is_distributed() and run is None:
        raise InputError(
            "Several processes share one run, not a study. Add --run NAME, or use launch slurm."
        )
    needs_no_gpu = print_only or config.lower().endswith(".toml")
    with _on_the_cpu() if needs_no_gpu else distributed.joined():
        from foretrain.io import terminal
        from scaling_study import list_runs, open_study, run_study

        settings = configured(config, context.args, is_study=True)
        if print_only:
            document = list_runs(settings, accelerator=accelerator, devices=devices)
        elif run is None:
            document = run_study(settings, workdir, until=until, workers=workers, train=train)
        else:
            open_study(settings, workdir).train_run(run)
            return
    if as_json:
        terminal.print_json(document)
    elif "runs" in document:
        _print_runs(document)
    elif "baseline" in document:
        _print_differences(document, until == "result")
    else:
        terminal.print_text(_outcome(document) + "\n")
        header = ["target", "compute", "predicted", f"{document['level']:.0%} interval"]
        header += ["observed", "error"] if until == "result" else []
        terminal.print_table(header, map(_target_row, document["targets"]))


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """The GPUs are left to others. An environment variable would reach the trainer too."""
    import jax

    if distributed.is_distributed():
        raise InputError("A command runs as one process on one node. Leave out --nodes.")
    jax.config.update("jax_platforms", "cpu")
    yield


def _print_runs(document: Mapping[str, Any]) -> None:
    from foretrain.io import terminal

    runs, (width, at_twice) = document["runs"], document["expected"].values()
    terminal.print_text(
        f"Expect a sealed 80% interval of about ±{width:.1%} in loss, or ±{at_twice:.1%} for twice "
        "the budget.\n"
    )
    header = ["run", "number", "parameters", document["unit"], "FLOPs"]
    rows = [
        [r["run"], r["number"], f"{r['params']:,}", f"{r['tokens']:,}", f"{r['flops']:.2e}"]
        for r in runs
    ]
    totals = document["flops"] | {"all": sum(document["flops"].values())}
    stages = [[stage, f"{flops:.2e}"] for stage, flops in totals.items()]
    if is_sized := "hours" in runs[0]:
        for row, run in zip(rows, runs, strict=True):
            row += [run["accumulation"], "yes" if run["remat"] else "no"]
        for row in stages:
            row.append(f"{sum(r['hours'] for r in runs if row[0] in (r['stage'], 'all')):.4g}")
    terminal.print_table(header + ["accumulation", "remat"] * is_sized, rows)
    print()
    terminal.print_table(["stage", "FLOPs"] + ["accelerator hours"] * is_sized, stages)
    print("", *document["notes"], sep="\n")
    for warning in document["warnings"]:
        terminal.warn(warning)


def _print_differences(document: Mapping[str, Any], finished: bool) -> None:
    from foretrain.io import terminal

    header = [
        "recipe",
        "compute",
        f"minus {document['baseline']}",
        f"{document['level']:.0%} interval",
    ]
    header += ["chance of best", *["observed"] * finished]
    rows = [
        [
            each["recipe"],
            f"{target['flops_ratio']:.0f}x",
            f"{each['difference']:+.4f}",
            f"{each['difference_low']:+.4f} to {each['difference_high']:+.4f}",
            f"{each['probability_best']:.0%}",
            "diverged" if (seen := each.get("observed_difference")) is None else f"{seen:+.4f}",
        ][: len(header)]
        for target in document["targets"]
        for each in target["recipes"]
        if each["recipe"] != document["baseline"]
    ]
    far = max(document["targets"], key=lambda target: target["flops_ratio"])
    other = next(each for each in far["recipes"] if each["recipe"] != document["baseline"])
    terminal.print_text(
        f"At {far['flops_ratio']:.0f} times the compute, the sealed difference of "
        f"{other['recipe']} from {document['baseline']} is {other['difference']:+.4f} ({header[3]} "
        f"{other['difference_low']:+.4f} to {other['difference_high']:+.4f}).\n"
    )
    terminal.print_table(header, rows)


def _outcome(document: Mapping[str, Any]) -> str:
    target = max(document["targets"], key=lambda each: each["flops_ratio"])
    sealed = (
        f"At {target['flops_ratio']:.0f} times the compute, the sealed loss is "
        f"{target['predicted']:.4f} ({document['level']:.0%} interval {target['low']:.4f} to "
        f"{target['high']:.4f})"
    )
    if target.get("observed"):
        return f"{sealed}, and the run reached {target['observed']:.4f}."
    return sealed + ", and the run diverged" * ("observed" in target) + "."


def _target_row(target: Mapping[str, Any]) -> list[str]:
    row = [
        f"{target['params']:,} parameters",
        f"{target['flops_ratio']:.0f}x",
        f"{target['predicted']:.4f}",
        f"{target['low']:.4f} to {target['high']:.4f}",
    ]
    if target.get("observed"):
        return [*row, f"{target['observed']:.4f}", f"{target['error']:+.1%}"]
    return [*row, "diverged", ""] if "observed" in target else row
