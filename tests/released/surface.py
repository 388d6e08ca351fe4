"""The names, flags and config keys of the release that is on the path, one line each."""

import importlib
import inspect

import typer

from foretrain.training.config import flatten
from launch import cli
from launch.config_files import load_config


def arguments(function):
    try:
        return [p.name for p in inspect.signature(function).parameters.values() if p.name != "self"]
    except (TypeError, ValueError):
        return []


def names_of(module):
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
        value = getattr(module, name)
        yield name, arguments(value)
        for member, held in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and not hasattr(int, member):
                yield f"{name}.{member}", arguments(held)


def flags(command, words=""):
    yield words.strip(), sorted(o for p in command.params for o in p.opts + p.secondary_opts)
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{words} {name}")


def surface(modules, configs):
    """One line each: a kind, a name, and its arguments, flags or keys."""
    for module in map(importlib.import_module, modules):
        for name, taken in names_of(module):
            yield " ".join(["python", f"{module.__name__}:{name}", *taken])
    for words, own in flags(typer.main.get_command(cli.app)):
        yield " ".join(["command", words.replace(" ", ":") or ":", *own])
    for name in configs:
        yield " ".join(["config", name, *flatten(load_config(name).to_dict())])
