"""Writes the reference pages from the source: python docs/generate.py"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
from pathlib import Path

import typer

from launch import cli

FOLDER = Path(__file__).resolve().parent / "reference"
NOTE = "<!-- Written by docs/generate.py. Edit the source, and run that. -->"
PACKAGES = ("foretrain", "fitting", "loss_curves", "scaling_study", "particlevit_jax", "neuneu_jax")
# Under each title: a prefix for the keys, and the function, class or table that defines them.
CONFIGS = {
    "Every run": [("", "foretrain.training.config:default_config")],
    "ParticleViT": [
        ("model.", "particlevit_jax.model:Architecture"),
        ("data.", "particlevit_jax.task:default_config"),
        ("finetune.", "particlevit_jax.finetuning:default_config"),
    ],
    "NeuNeu": [("data.", "neuneu_jax.training.task:default_config")],
    "A study": [
        ("study.", "scaling_study.settings:layout_settings"),
        ("study.", "scaling_study.settings:default_settings"),
        ("study.tagging.", "particlevit_jax.tagging:default_settings"),
    ],
    "A ladder file": [
        ("", "scaling_study.trainers.ladder_file:_OTHERS"),
        ("", "scaling_study.trainers.ladder_file:_NUMBERS"),
    ],
}


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def prose(text):
    return " ".join((text or "").split()).replace("<", "&lt;")


def commands(command, name):
    for word, each in getattr(command, "commands", {}).items():
        if hasattr(each, "commands"):
            yield from commands(each, f"{name} {word}")
            continue
        rows = []
        for option in each.params:
            is_argument = option.param_type_name == "argument"
            names = (option.metavar or option.name.upper()) if is_argument else option.opts[0]
            usage = f"{names} {'' if is_argument else option.metavar or ''}".strip()
            has_default = isinstance(option.default, str | int | float) and option.default
            rows.append((f"`{usage}`", prose(option.help), option.default if has_default else ""))
        options = table(("Option", "Meaning", "Default"), rows)
        yield f"## {name} {word}\n\n{prose(each.help)}\n\n{options}"


def keys(prefix, place):
    """Each with its default, and the comments beside and above it."""
    module, name = importlib.import_module(place.partition(":")[0]), place.partition(":")[2]
    lines = (source := inspect.getsource(module)).splitlines()
    (node,) = (
        node
        for node in ast.parse(source).body
        if re.match(rf"(def |class )?{name}\b", lines[node.lineno - 1])
    )

    def entries(prefix, node):
        if isinstance(node, ast.ClassDef):
            fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
            yield from ((prefix + each.target.id, each.value) for each in fields)
            return
        found = next(each for each in ast.walk(node) if isinstance(each, ast.Dict))
        for key, value in zip(found.keys, found.values, strict=True):
            if isinstance(value, ast.Dict) and value.lineno != value.end_lineno:
                yield from entries(f"{prefix}{key.value}.", value)
            elif key is not None:
                yield prefix + evaluated(key), value

    def evaluated(node):
        return eval(ast.unparse(node), {**vars(module), "unit": "tokens"})

    for key, value in entries(prefix, node):
        above = reversed(lines[: value.lineno - 1])
        comments = [*itertools.takewhile(lambda line: line.strip().startswith("#"), above)][::-1]
        comments = [line.partition("# ")[2] for line in (*comments, lines[value.lineno - 1])]
        default = evaluated(value.elts[0] if name == "_NUMBERS" else value)
        default = default.get() if hasattr(default, "get_type") else default
        yield (
            f"`{key}`",
            "required" if default is None else f"`{default!r}`",
            prose(" ".join(comments)),
        )


def described(name, value, level):
    text = re.sub(r"\n*Args:\n", "\n\n", inspect.getdoc(value) or "")
    text = (
        ""
        if text.startswith(f"{value.__name__}(")
        else re.sub(r"(?m)^  (\*?\w[\w, ]*):", r"- `\1`:", text)
    )
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        listed = ", ".join(f"`{field.name}`" for field in fields if field.name[0] != "_")
        own = (c for c in value.__mro__[::-1] if c.__module__.partition(".")[0] in PACKAGES)
        methods = {
            n: m
            for c in own
            for n, m in vars(c).items()
            if n[0] != "_" and inspect.isfunction(m) and m.__doc__
        }
        parts = [described(f"{value.__name__}.{n}", m, level + 1) for n, m in methods.items()]
        return "\n\n".join(
            filter(None, [f"{'#' * level} {name}", text, listed and f"Fields: {listed}.", *parts])
        )
    arguments = ast.parse(inspect.cleandoc("\n" + inspect.getsource(value))).body[0].args
    for argument in ast.walk(arguments):
        argument.annotation = None
    call = f"{name.rpartition('.')[2]}({ast.unparse(arguments).removeprefix('self').lstrip(', ')})"
    return f"{'#' * level} {name}\n\n```text\n{call}\n```\n\n{text}".strip()


def python_calls():
    seen = []
    for package in map(importlib.import_module, PACKAGES):
        yield f"## {package.__name__}\n\n{package.__doc__.strip()}"
        for name in package.__all__:
            values = {name: getattr(package, name)}
            if inspect.ismodule(module := values[name]):
                values = {f"{name}.{each}": getattr(module, each) for each in module.__all__}
            for title, value in values.items():
                if callable(value) and value not in seen:
                    seen.append(value)
                    yield described(f"{package.__name__}.{title}", value, 3)


def pages():
    config = (
        f"## {title}\n\n"
        + table(("Key", "Default", "Meaning"), (row for p in places for row in keys(*p)))
        for title, places in CONFIGS.items()
    )
    about_keys = "Set one with `--config.KEY=VALUE`. For jets, `tokens` in a key is `jets`."
    parts = {
        "commands.md": ["# Commands", *commands(typer.main.get_command(cli.app), "foretrain")],
        "config.md": ["# Config keys", about_keys, *config],
        "python.md": ["# Python calls", *python_calls()],
    }
    return {name: "\n\n".join([own[0], NOTE, *own[1:]]) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
