"""Subcommands that train and export a model."""

from typing import Annotated, Any

import typer

from launch.commands.options import (
    WITH_OVERRIDES,
    Checkpoint,
    Config,
    FamilyConfig,
    Json,
    Workdir,
    configured,
    print_summary,
)

app = typer.Typer()


@app.command(context_settings=WITH_OVERRIDES)
def train(
    context: typer.Context,
    config: Config,
    workdir: Workdir,
    init_from: Annotated[
        str | None, typer.Option(help="Continue from this checkpoint's weights and architecture.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Capture a trace of a few steps for TensorBoard.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train the model that a config describes, or resume its run."""
    from launch import distributed

    with distributed.joined() as leader:
        from foretrain.io import terminal
        from launch import experiments

        options: dict[str, Any] = {"init_from": init_from, "logging.profile": profile or None}
        settings = configured(config, context.args, **options)
        summary = experiments.train(settings, workdir)
    if not leader:
        return
    if as_json:
        terminal.print_json(summary)
        return
    print_summary(summary)
    skipped = summary["steps"] * settings.batch_size - summary["examples"]
    if skipped and settings.data.get("skip_bad_jets"):
        terminal.warn(f"{skipped:,} bad jets were skipped. `foretrain jets inspect` names them.")
    terminal.say(f"The run is in {workdir}.")


@app.command()
def export(
    checkpoint: Checkpoint,
    out: Annotated[str, typer.Option(help="The folder to write.")],
    format: Annotated[
        str, typer.Option(help="safetensors, or onnx for ONNX models as well.")
    ] = "safetensors",
    config: FamilyConfig = None,
) -> None:
    """Write released weights: config.json, model.safetensors and a model card."""
    from foretrain.io import terminal
    from launch import experiments

    family = configured(config, []) if config else None
    folder = experiments.export(checkpoint, out, format=format.lower(), family=family)
    terminal.say(f"Wrote {folder}.")
