"""The `foretrain` command."""

import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import foretrain
from foretrain.io.errors import DivergedError, InputError, PreemptedError, printable
from launch import distributed
from launch.commands import (
    clusters,
    collecting,
    decisions,
    fitting,
    forecasting,
    inspecting,
    jets,
    study,
    training,
    watching,
)

_GROUPS = {
    "Predict from finished runs": "predict plan compare tune fit backtest collect inspect",
    "Run a sealed scaling study": "demo study",
    "Follow runs in progress": "watch forecast rank evaluate losses",
    "Tag jets": "jets finetune score embed",
    "Train a model": "train dry-run launch export",
}


class _Commands(TyperGroup):
    """Listed by what the user is doing."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        titles = {name: title for title, names in _GROUPS.items() for name in names.split()}
        self.commands = {name: self.commands[name] for name in titles} | dict(self.commands)
        for name, title in titles.items():
            vars(self.commands[name])["rich_help_panel"] = title
        _hide_types_of_flags(self)


def _hide_types_of_flags(command: Any) -> None:
    """Typer would show each as taking a <bool>."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for each in getattr(command, "commands", {}).values():
        _hide_types_of_flags(each)


app = typer.Typer(
    cls=_Commands,
    help="Predict the outcome of a training run before paying for it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (
    study,
    fitting,
    collecting,
    decisions,
    forecasting,
    watching,
    inspecting,
    training,
    jets,
    clusters,
):
    app.add_typer(group.app)

# These solve small problems, often beside a job that needs the machine's cores and its GPUs.
_STATISTICS = "collect fit predict plan backtest compare tune forecast rank watch inspect"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"foretrain {foretrain.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand in _STATISTICS.split():
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main() -> None:
    try:
        app(prog_name="foretrain")
    except PreemptedError as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except (InputError, DivergedError) as error:
        message = printable(" ".join(str(error).splitlines()))
        print(f"Error: {message}", file=sys.stderr, flush=True)
        status = 2 if isinstance(error, InputError) else 1
        # JAX's own exit would wait for peers that may be waiting for this process.
        (os._exit if distributed.is_distributed() else sys.exit)(status)
