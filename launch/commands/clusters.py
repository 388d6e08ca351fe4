"""Subcommands that size a run for a cluster, and start it there."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foretrain.io import InputError
from foretrain.io.errors import suggest
from foretrain.io.numbers import parse_number
from launch.commands.options import WITH_OVERRIDES, Config, Json, configured
from launch.commands.study import demo_config

if TYPE_CHECKING:
    from launch.slurm import Resources

app = typer.Typer()
launch_app = typer.Typer(help="Run a subcommand on several hosts.", no_args_is_help=True)
app.add_typer(launch_app, name="launch")

Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- train --config jets_tiny")
]
Print = Annotated[bool, typer.Option("--print", help="Show the commands, and run nothing.")]
SiteFile = Annotated[
    str | None, typer.Option(metavar="FILE.toml", help="The cluster's set-up lines and options.")
]


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=text)


def _parsed(context: typer.Context, command: list[str]) -> tuple[list[str], Any]:
    """The subcommand and its parsed options, so that a slip shows now and not after the queue."""
    from launch.config_files import parse_overrides

    command = command[1:] if command[0] == "foretrain" and command[1:] else command
    root: Any = context.find_root()
    known = set(root.command.list_commands(root)) - {"launch"}
    if command[0] not in known:
        raise InputError(f"There is no subcommand {command[0]}. {suggest(command[0], known)}")
    subcommand = root.command.get_command(root, command[0])
    options = subcommand.make_context(command[0], command[1:], parent=root)
    if options.ignore_unknown_options:
        parse_overrides(options.args)
    return command, options


@launch_app.command()
def local(
    context: typer.Context,
    command: Command,
    processes: Annotated[int, typer.Option(min=1, max=256, help="How many to start.")] = 2,
    gpus: Annotated[bool, typer.Option("--gpus", help="One GPU each, and not the CPU.")] = False,
    print_only: Print = False,
) -> None:
    """Several processes on this machine, to rehearse a run on many hosts."""
    from launch.local import launch

    command, _ = _parsed(context, command)
    raise typer.Exit(launch(command, processes, gpus=gpus, print_only=print_only))


@launch_app.command()
def slurm(
    context: typer.Context,
    command: Command,
    nodes: Annotated[int, _count("For each run.")] = 1,
    gpus_per_node: Annotated[int, _count("One process drives them all.", 0)] = 0,
    partition: str | None = None,
    account: str | None = None,
    time: Annotated[str, typer.Option(help="The limit, after which a run requeues.")] = "",
    cpus: Annotated[int, _count("For each process. By default, four for each GPU.", 0)] = 0,
    processes_per_node: Annotated[int, _count("On nodes without GPUs.")] = 1,
    site: SiteFile = None,
    print_only: Print = False,
) -> None:
    """Submit a run as a Slurm job, or a study as a chain of them."""
    from launch import distributed
    from launch.slurm import Queue, Resources, Site

    command, options = _parsed(context, command)
    given: dict[str, Any] = {"partition": partition, "account": account}
    place = Site.read(site) if site else Site()
    queue = Queue(dataclasses.replace(place, **{k: v for k, v in given.items() if v}), print_only)
    if not distributed.is_shared(command):
        nodes = processes_per_node = 1
    resources = Resources(nodes, gpus_per_node, processes_per_node, cpus, time)
    resources.options()
    if command[0] in ("study", "demo") and options.params.get("run") is None:
        queue.submit_study(command, resources, *_jobs_left(options, resources, print_only))
        return
    if "config" in options.params:
        configured(options.params["config"], options.args, command[0] == "study")
    queue.submit("run", command, resources)


def _jobs_left(options: Any, usual: "Resources", print_only: bool) -> tuple[Any, ...]:
    """With the overrides for jobs that have no GPU, and each run's own resources.

    This also indexes the corpus, once.
    """
    import jax

    from scaling_study.driver import jobs_left, needs_of

    jax.config.update("jax_platforms", "cpu")  # A login node's GPUs are not ours to claim.
    if not options.params["workdir"]:
        raise InputError("A study needs a folder. Give --workdir.")
    name = options.params.get("config") or demo_config(options.params["workdir"], options.args)
    config, own = configured(name, options.args, is_study=True), {}
    if needs_gpu := config.get("model", {}).get("attention") == "cudnn":
        config.model.attention = "xla"
    if "command" in config:
        if not config.command or usual.nodes * usual.processes_per_node > 1:
            raise InputError("On Slurm, a ladder.toml needs a command, which runs on one node.")
        for number, needs in needs_of(config, options.params["workdir"]).items():
            own[number] = usual.enough_for([(n * config.mesh.needs_gpus, t) for n, t in needs])
    left = jobs_left(config, options.params["workdir"], options.params["until"], not print_only)
    return left, ["--config.model.attention=xla"] * needs_gpu, own


@launch_app.command()
def tpu(
    context: typer.Context,
    command: Command,
    name: Annotated[str, typer.Option(help="Of the TPU VM, or of the queued resource.")],
    zone: Annotated[str, typer.Option(help="Such as us-west4-a.")],
    project: Annotated[str, typer.Option(help="By default, gcloud's.")] = "",
    accelerator_type: Annotated[str, typer.Option(help="Queue for this: v5litepod-256.")] = "",
    runtime_version: Annotated[str, typer.Option(help="Such as v2-alpha-tpuv5-lite.")] = "",
    slices: Annotated[int, _count("To queue for. Set config.mesh.slices to match.")] = 1,
    spot: Annotated[bool, typer.Option("--spot", help="Requested again when preempted.")] = False,
    setup: Annotated[
        list[str] | None, typer.Option(help="A shell line for each worker. Repeatable.")
    ] = None,
    code: Annotated[
        str, typer.Option(help="Install this checkout on every worker, and run in it.")
    ] = "",
    data_disk: Annotated[
        str, typer.Option(help="Mount projects/P/zones/Z/disks/NAME at /mnt/data, read-only.")
    ] = "",
    print_only: Print = False,
) -> None:
    """Run on every worker of a TPU VM slice, through gcloud."""
    from foretrain.io import terminal
    from launch.tpu import Pod, launch

    command, options = _parsed(context, command)
    if "://" not in options.params.get("workdir", "://"):
        terminal.warn("The workdir must be a gs:// path, or a disk that every worker mounts.")
    pod = Pod(name, zone, project, accelerator_type, runtime_version, slices, spot, data_disk)
    raise typer.Exit(launch(command, pod, setup or (), print_only=print_only, code=code))


@app.command("dry-run", context_settings=WITH_OVERRIDES)
def dry_run(
    context: typer.Context,
    config: Config,
    devices: Annotated[int, typer.Option(help="How many accelerators, over all hosts.")],
    accelerator: Annotated[str, typer.Option(help="Such as a100, h100 or tpu-v5e.")] = "h100",
    utilisation: Annotated[
        str | None,
        typer.Option(
            "--utilisation",
            "--utilization",
            help="The share of the peak reached. By default, estimated.",
        ),
    ] = None,
    hlo: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save the compiled program.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile a run for hardware that is not here: does it fit, and how long will it take?"""
    share = None if utilisation is None else parse_number(utilisation, "--utilisation")
    from foretrain.io import terminal
    from launch.dry_run import dry_run

    settings = configured(config, context.args)
    found = dry_run(settings, devices, accelerator=accelerator, utilisation=share, hlo=hlo)
    if as_json:
        terminal.print_json(found)
    else:
        _print_dry_run(found)


def _print_dry_run(found: Mapping[str, Any]) -> None:
    from rich.filesize import decimal

    from foretrain.io import terminal

    verdict, estimate = "yes" if found["fits"] else "no", found["estimate"] or {}
    terminal.print_text(
        f"It {'fits' if found['fits'] else 'does not fit'}, with "
        f"{decimal(found['bytes_per_device'])} on each device, and should take about "
        f"{found['hours']:,.3g} hours.\n"
    )
    step = [
        (f"estimated ms of a step, in {k}", f"{1e3 * s:.3g}")
        for k, s in estimate.get("seconds", {}).items()
    ]
    step += [("memory traffic of a step", decimal(round(estimate["bytes"])))] if estimate else []
    step += [
        (f"sent in a step, by {k}", decimal(round(n)))
        for k, n in estimate.get("collective_bytes", {}).items()
    ]
    terminal.print_table(
        [f"{found['devices']} x {found['accelerator']}", ""],
        [
            ("parameters", f"{found['params']:,}"),
            ("mesh", " x ".join(f"{axis} {size}" for axis, size in found["mesh"].items())),
            ("memory per device", decimal(found["bytes_per_device"])),
            ("of which weights and optimiser", decimal(found["state_bytes"])),
            (f"fits in the {decimal(found['usable_bytes'])} that JAX can use", verdict),
            *step,
            (f"FLOPs of {found['steps']:,} steps", f"{found['flops']:.3g}"),
            ("examples a second that a host can feed", f"{found['feed_per_host']:,.0f}"),
            ("time spent waiting for them", f"{found['input_wait']:.0%}"),
            (
                f"hours, computing at {found['utilisation']:.0%} utilisation",
                f"{found['hours']:,.3g}",
            ),
            ("accelerator hours", f"{found['accelerator_hours']:,.4g}"),
        ],
    )
    print("", *found["notes"], sep="\n")
    if not found["fits"]:
        print("To make it fit, raise config.mesh.fsdp or accumulation, or set config.model.remat.")
