"""Options and output that several subcommands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from foretrain.io import InputError, terminal

# Lets `--config.a.b=value` through to the command, which refuses any other leftover.
WITH_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}

Config = Annotated[
    str,
    typer.Option(help="A shipped config's name or a Python file. --config.a.b=VALUE sets a key."),
]
FamilyConfig = Annotated[
    str | None, typer.Option("--config", help="For a fork: a config that names its family.")
]
Workdir = Annotated[str, typer.Option(help="The folder to work in. What it holds is resumed.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Checkpoint = Annotated[
    str,
    typer.Argument(
        help="A run's folder, released weights, hf://owner/name, a shipped name or a PyTorch file."
    ),
]


def option(text: str, metavar: str | None, *names: str, panel: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


Encoding = Annotated[
    str, option("Of a text file, such as Excel's cp1252 or utf-16.", "NAME", panel="Reading text")
]


def _verbosity(
    verbose: Annotated[
        bool,
        option("Show all that was read, and every table and warning.", None, "--verbose", "-v"),
    ] = False,
) -> None: ...


def with_options(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Any]:
    """Gives a command the options of each of `groups`, after its own.

    The command's argument of a group's name receives what that function returns for them. Its
    answer is printed before its messages, which `--verbose` gives in full.
    """

    def extend(command: Callable[..., None]) -> Any:
        shared = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = {k: p for k, p in inspect.signature(command).parameters.items() if k not in groups}

        def run(verbose: bool = False, **given: Any) -> None:
            made = {n: groups[n](**{key: given[key] for key in keys}) for n, keys in shared.items()}
            with terminal.answer_first(verbose):
                command(**{key: given[key] for key in own}, **made)

        every = own | {key: p for parameters in shared.values() for key, p in parameters.items()}
        every |= inspect.signature(_verbosity).parameters
        by_keyword = [p.replace(kind=p.KEYWORD_ONLY) for p in every.values()]
        vars(run)["__signature__"] = inspect.Signature(by_keyword)
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return extend


def configured(name: str, leftovers: list[str], is_study: bool = False, **settings: Any) -> Any:
    """The config called `name`, with the options that were given and then the overrides."""
    from launch.config_files import load_config, parse_overrides

    if name.lower().endswith(".toml") and not is_study:
        raise InputError(f"{name} describes a study. Give it to `foretrain study`.")
    given = {key: value for key, value in settings.items() if value is not None}
    return load_config(name, given | parse_overrides(leftovers))


def print_summary(summary: dict[str, Any]) -> None:
    titles = {"val_loss": "a validation loss", "val_accuracy": "an accuracy"}
    titles["train_loss"] = "a training loss"
    figures = [
        f"{title} of {summary[key] or 0:.4f}" for key, title in titles.items() if key in summary
    ]
    terminal.print_text(
        f"After {summary['steps']:,} steps, the model of {summary['params']:,} parameters has "
        f"{', '.join(figures)}."
    )
