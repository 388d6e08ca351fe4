"""`ladder.toml`: a study of any command, read into the config that a study takes."""

import importlib.resources
import math
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError, paths
from foretrain.io.errors import listing, suggest
from foretrain.io.numbers import parse_number
from scaling_study.settings import layout_settings
from scaling_study.trainers.processes import placeholders

# Each key's default, and for a number its range.
_NUMBERS: dict[str, tuple[Any, float, float]] = {
    "tokens_per_step": (None, 1, 1e12),
    "budget": (None, 1, 1e30),  # FLOPs, for the whole ladder.
    "lr": (1e-3, 1e-12, 1e3),  # A guess for the smallest size.
    "warmup": (0.05, 0, 1e9),  # A share of the run, or steps.
    "sequence_length": (1, 1, 1e9),  # {batch} is tokens_per_step over this.
    "batch": (0, 0, 1e12),  # Or give {batch} itself.
    "seed": (0, 0, 2**31),
    "gpus": (1, 0, 1024),  # For each run. A size may have its own.
    "retries": (1, 0, 100),  # Of a run that crashes.
    "slices": (5, 2, 100),  # Of equal compute, in the first ladder.
    "decades": (1.5, 0.1, 10),  # From the cheapest slice to the most expensive.
    "per_slice": (4, 1, 100),  # Sizes.
    "rounds": (2, 0, 10),  # Of further runs, where they narrow the interval most.
    "repeats": (1, 1, 100),  # Seeds for each run of the first ladder.
    "reach": (10.0, 1, 1e6),  # Every run is at least this many times cheaper than the targets.
    "tokens_per_parameter": (20.0, 1e-6, 1e9),  # A guess at the best balance.
    "min_steps": (0, 0, 1e12),  # Of any run.
    "max_tokens": (10**16, 1, 1e18),  # Of any run.
}
_OTHERS: dict[str, Any] = {
    "command": "",  # It runs in the file's folder. Without one, you start the runs.
    "sizes": [],  # Each has params, perhaps flops_per_token, and any keys for the command.
    "targets": [],  # FLOPs, or tables of flops and the keys of a size.
    "loss": "",  # Its name, if the runs log several.
    "pattern": [],  # Regular expressions that find it in plain text.
    "tuning": [0.25, 0.5, 1.0, 2.0, 4.0],  # The factors of lr to try.
    "time": "",  # A run's limit on Slurm. A size may have its own.
    "variants": [],  # Each has a name, and its own command, lr or values for the command.
    "with": [],  # Keys of the sizes that are further variables.
    "prior": "",  # "language" or "general". By default the table's units choose.
    "wait": True,  # For runs that you start yourself. Or stop, to be run again later.
}
_LAYOUT = (
    "budget slices decades per_slice rounds repeats reach tokens_per_parameter min_steps "
    "max_tokens prior"
)
FILLED = (
    "steps",
    "tokens",
    "seed",
    "lr",
    "batch",
    "warmup",
    "out",
    "run",
    "gpus",
    "tokens_per_step",
)
_RESERVED = {"steps", "tokens", "seed", "out", "run", "loss", "flops", "budget", "tokens_per_step"}
_MOST_SIZES = 1000


def is_ladder_file(name: paths.PathLike) -> bool:
    return str(name).lower().endswith(".toml")


def write_example(path: paths.PathLike) -> None:
    if paths.as_path(path).exists() or not is_ladder_file(path):
        raise InputError(
            f"--init writes a new .toml file, which {path} is not. Give another --config."
        )
    example = importlib.resources.files("scaling_study") / "templates" / "ladder.toml"
    paths.write_text(path, example.read_text())


def read_ladder_file(path: paths.PathLike, overrides: Mapping[str, Any]) -> ConfigDict:
    """`overrides` are of its top-level keys. Commands run in the file's folder."""
    try:
        with paths.reading(path):
            given = tomllib.loads(paths.as_path(path).read_bytes().decode("utf-8-sig"))
        given |= {key.removeprefix("study."): _typed(value) for key, value in overrides.items()}
        return _as_config(given, str(paths.as_path(path).resolve().parent))
    except (ValueError, RecursionError) as error:
        ending = "" if isinstance(error, InputError) else ". Write it as TOML."
        raise InputError(f"{path}: {error}{ending}") from None


def _typed(value: Any) -> Any:
    try:
        return tomllib.loads(f"x = {value}")["x"] if isinstance(value, str) else value
    except ValueError:
        return value


def _number(key: str, value: Any, low: float = 1, high: float = 1e30) -> float:
    number = math.nan if value is None else parse_number(str(value), key)
    if not low <= number <= high:
        stated = "missing" if value is None else repr(value)
        raise InputError(f"{key} is {stated}. Give a number from {low:g} to {high:g}.")
    return number


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, (default, *limits) in _NUMBERS.items():
        number = _number(key, given.get(key, default), *limits)
        found[key] = (
            round(number) if isinstance(default, int) or key == "tokens_per_step" else number
        )
    for key, default in _OTHERS.items():
        value = given.get(key, default)
        found[key] = [value] if isinstance(default, list) and not isinstance(value, list) else value
        if type(found[key]) is not type(default):
            raise InputError(f"{key} is {value!r}. Give a value like {default!r}.")
    for key in ("sizes", "variants"):
        if not all(isinstance(each, dict) for each in found[key]):
            raise InputError(f"Write each of the {key} as a table of its own, under [[{key}]].")
    if not (2 <= len(found["sizes"]) <= _MOST_SIZES and found["targets"]):
        raise InputError(
            f"Give targets = [FLOPs], and 2 to {_MOST_SIZES} [[sizes]] with their params."
        )
    if 0 < len(found["tuning"]) < 3 or found["prior"] not in ("", "language", "general", "none"):
        raise InputError(
            "tuning takes three factors or more, or none, and prior language or general."
        )
    return found


def _size(number: int, size: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in size.items():
        if key in _RESERVED or not re.fullmatch(r"\w+", key) or isinstance(value, dict | list):
            raise InputError(
                f"Size {number} cannot set {key}. Rename it, and give a number or a word."
            )
    params = round(_number(f"params of size {number}", size.get("params")))
    cost = _number(f"flops_per_token of size {number}", size.get("flops_per_token", 6 * params))
    own = {key: value for key, value in size.items() if key not in ("gpus", "time")}
    return own | {"params": params, "flops_per_token": cost}


def _target(target: Any, sizes: list[dict[str, Any]]) -> Any:
    """FLOPs, or a table of `flops` and the keys that single out a size."""
    if not isinstance(target, dict):
        return _number("A target", target)
    keys = {key: value for key, value in target.items() if key != "flops"}
    own = [(size["params"], k) for k, size in enumerate(sizes) if keys.items() <= size.items()]
    if len(own) != 1:
        raise InputError(f"The target {target} matches {len(own)} sizes. Give the keys of one.")
    return *own[0], _number("A target's flops", target.get("flops"))


def _as_config(given: dict[str, Any], folder: str) -> ConfigDict:
    found = _checked(given)
    sizes = [_size(*each) for each in enumerate(found["sizes"], 1)]
    if len({str(sorted(size.items())) for size in sizes}) < len(sizes):
        raise InputError("Two sizes are the same. Remove one.")
    values = {key: value for key, value in given.items() if key not in found}
    recipes = [given | each for each in found["variants"] or [{}]]
    everywhere = set.intersection(*map(set, sizes))
    used = {name for recipe in recipes for name in placeholders(str(recipe.get("command", "")))}
    for recipe in recipes:
        known = {*FILLED, *everywhere, *recipe.keys() - _OTHERS.keys()}
        for name in placeholders(str(recipe.get("command", ""))) - known:
            raise InputError(
                f"The command has {{{name}}}, which not every size sets. {suggest(name, known)}"
            )
        if recipe.get("command") and not placeholders(recipe["command"]) & {"steps", "tokens"}:
            raise InputError(
                "The command needs {steps} or {tokens}, or every run would be as long."
            )
    for key in (
        {key for recipe in recipes for key in recipe} - {*found, *used, "name"} if used else ()
    ):
        raise InputError(f"{key} is no key, and no command has {{{key}}}. {suggest(key, found)}")
    if missing := set(found["with"]) - everywhere:
        raise InputError(f"with names {listing(missing)}, which not every size sets.")

    # A key in which sizes of equal parameters differ, such as experts, is a variable.
    twins = [(a, b) for a in sizes for b in sizes if a["params"] == b["params"]]
    differing = {key for a, b in twins for key in everywhere if a[key] != b[key]}
    variables = found["with"] or sorted(differing - {"flops_per_token", "total_params", "lr"})
    smallest = min(size["params"] for size in sizes)
    study = layout_settings("tokens") | {key: found[key] for key in _LAYOUT.split()}
    study["per_slice"] *= min(len({tuple(size[key] for key in variables) for size in sizes}), 4)
    study["rate"] = {"width": smallest, "tokens": round(smallest * found["tokens_per_parameter"])}
    study["rate"] |= {"width_power": -0.25, "tokens_power": -0.05}
    study["targets"] = tuple(_target(each, sizes) for each in found["targets"])
    study["tuning"] = tuple(_number("A factor of tuning", x, 1e-6, 1e6) for x in found["tuning"])
    study |= {"narrow": True, "variants": tuple(found["variants"])}
    batch = found["batch"] or max(found["tokens_per_step"] // found["sequence_length"], 1)
    gpus = [round(_number("gpus", s.get("gpus", found["gpus"]), 0, 1024)) for s in found["sizes"]]
    return ConfigDict(
        {
            "command": found["command"],
            "network": "your trainer",
            "sizes": tuple(sizes),
            "variables": tuple(variables),
            "fields": values | {"batch": batch, "sequence_length": found["sequence_length"]},
            "batch_size": found["tokens_per_step"],
            "seed": found["seed"],
            "optimiser": {"learning_rate": found["lr"], "warmup": found["warmup"]},
            "study": study,
            # These two may change when a study is resumed.
            "logging": {"loss": found["loss"], "pattern": tuple(found["pattern"])},
            "mesh": {
                "gpus": tuple(gpus),
                "time": tuple(str(size.get("time", found["time"])) for size in found["sizes"]),
                "needs_gpus": any("gpus" in each for each in (given, *found["sizes"])),
                "folder": folder,
                "retries": found["retries"],
                "wait": found["wait"],
            },
        }
    )


def varied(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A variant has its own `command`, `lr`, `warmup`, `loss`, or values for the command."""
    own = ConfigDict(config.to_dict())
    own.study.variants = ()
    for key, value in changes.items():
        if key in ("lr", "warmup"):
            own.optimiser[{"lr": "learning_rate"}.get(key, key)] = _number(
                key, value, *_NUMBERS[key][1:]
            )
        elif key in ("command", "loss"):
            (own if key == "command" else own.logging)[key] = str(value)
        elif key in _NUMBERS or key in _OTHERS:
            raise InputError(f"Variants share their {key}. Set it for the whole study.")
        elif key != "name":
            own.fields = ConfigDict(own.fields.to_dict() | {key: value})
    return own
