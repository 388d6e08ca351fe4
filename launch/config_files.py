"""Loads a config by name or path, and applies `--config.a.b=value` overrides."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError, paths
from foretrain.io.errors import suggest
from foretrain.training.config import flatten
from foretrain.training.config_files import read_config
from foretrain.training.family import completed, find_family
from launch.experiments import BUILT_IN

__all__ = ["load_config", "parse_overrides"]

_OVERRIDE = "--config."
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def load_config(name: paths.PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A shipped config, or that of a Python file's `get_config()`, locked against unknown keys.

    `overrides` maps dotted keys to values. Text is read as the type that the key has. A `.toml`
    file describes a study of any command.
    """
    if str(name).lower().endswith(".toml"):
        from scaling_study.trainers.ladder_file import read_ladder_file

        return read_ladder_file(name, overrides or {})
    config = read_config(name)
    if not config.get("family") and config.network in BUILT_IN:
        config.unlock().family = BUILT_IN[config.network]
    _refuse_unknown_keys(config, name)
    return overridden(completed(config), overrides or {})


def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    known = flatten(config.lock().to_dict())
    for key, value in overrides.items():
        if key not in known:
            near = [other for other in known if other.endswith(f".{key}")]
            remedy = f"Did you mean {near[0]}?" if near else suggest(key, known)
            raise InputError(f"The config has no key {key}. {remedy}")
        config.update_from_flattened_dict({key: _as_type_of(known[key], value, key)})
    return config


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """The `--config.key=value` and `--config.key value` among a command's leftover arguments."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            raise InputError(
                f"{argument} is not an option of this command. See --help; a config key is set "
                "with --config.KEY=VALUE."
            )
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = value
    return overrides


def _refuse_unknown_keys(config: ConfigDict, name: object) -> None:
    """A misspelt key in a file would otherwise be added, and silently ignored."""
    family = find_family(config)
    defaults = family.default_config().to_dict()
    if "study" in config:
        from scaling_study import default_settings

        defaults["study"] = default_settings(family).to_dict()
    if "finetune" in config:
        defaults["finetune"] = family.finetune_settings()
    known = flatten(defaults)
    for key in sorted(flatten(config.to_dict()).keys() - known.keys()):
        raise InputError(
            f"{name} sets {key}, which its family's default_config() lacks. {suggest(key, known)}"
        )


def _as_type_of(default: Any, value: Any, key: str) -> Any:
    try:
        return _convert(default, value)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, MemoryError):
        kinds = {bool: "true or false", int: "a whole number", float: "a number"}
        wanted = kinds.get(type(default), f"a value like {default!r}")
        raise InputError(f"config.{key} cannot be {value!r}. Give {wanted}.") from None


def _convert(default: Any, value: Any) -> Any:
    if isinstance(default, bool):
        return _TRUTH[str(value).lower()]
    if isinstance(default, int):
        if not float(value).is_integer():
            raise ValueError(value)
        return int(float(value))
    if isinstance(default, float):
        return float(value)
    if isinstance(default, str):
        return str(value)
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError):  # Bare words, as in a,b.
            words = value[1:-1] if value[:1] + value[-1:] in ("()", "[]") else value
            value = [word.strip() for word in words.split(",") if word.strip()]
    if isinstance(default, tuple | list):
        return type(default)(value if isinstance(value, tuple | list) else [value])
    return value
