"""`config.study.variants`: the recipes that a study compares, each as a study's config."""

import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.io.errors import suggest
from foretrain.training.config import flatten
from foretrain.training.family import completed, find_family
from scaling_study.settings import check_settings
from scaling_study.trainers import ladder_file
from scaling_study.trainers.command import is_command

_MOST_VARIANTS = 16
_NAME = re.compile(r"[a-z\d][\w-]{0,39}", re.IGNORECASE | re.ASCII)  # It names a folder.
# The rest of config.study lays out the runs, which must pair up.
_OWN_STUDY_KEYS = ("study.rate.", "study.total_decay", "study.batch_power")
_EXAMPLE = '({"name": "adamw"}, {"name": "muon", "optimiser.name": "muon"})'


def variant_configs(config: ConfigDict) -> dict[str, ConfigDict]:
    """By name, the baseline first. They keep the config's seed, and so each run's seed and data."""
    if not is_command(config):
        check_settings(config)
    variants = config.study.variants
    is_list = isinstance(variants, tuple | list) and 2 <= len(variants) <= _MOST_VARIANTS
    if not (is_list and all(isinstance(each, Mapping) for each in variants)):
        raise InputError(
            f"config.study.variants must list 2 to {_MOST_VARIANTS} recipes, each with a name and "
            f"the keys that it changes. Write it like {_EXAMPLE}."
        )
    names = [each.get("name") for each in variants]
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(
                f"One of config.study.variants has the name {name!r}. Give each a name of up to 40 "
                "letters, digits, _ and -."
            )
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Two of config.study.variants have the same name. Rename one.")
    vary = ladder_file.varied if is_command(config) else _varied
    return {each["name"]: vary(config, flatten(each)) for each in variants}


def share_validation(configs: Mapping[str, ConfigDict]) -> bool:
    first, *others = (
        config.get("command") or str(config.get("data")) for config in configs.values()
    )
    return all(other == first for other in others)


def _varied(config: ConfigDict, changes: dict[str, Any]) -> ConfigDict:
    name, settings = changes.pop("name"), completed(config).to_dict()
    settings["study"]["variants"] = ()
    family = find_family(changes.pop("family", settings["family"]))
    varied = completed(ConfigDict(settings | {"family": type(family)})).lock()
    known = flatten(varied.to_dict())
    shared = {"seed", "steps", "network", *(f"model.{key}" for key in family.size_keys)}
    for key, value in changes.items():
        if key not in known:
            raise InputError(
                f"The variant {name} sets {key}, which is no key. {suggest(key, known)}"
            )
        if key in shared or (key.startswith("study.") and not key.startswith(_OWN_STUDY_KEYS)):
            raise InputError(
                f"The variant {name} sets {key}, but variants share their seeds and their runs' "
                "sizes and budgets. Set it for the whole study."
            )
        try:
            varied.update_from_flattened_dict({key: value})
        except TypeError:
            raise InputError(
                f"The variant {name} sets {key} to {value!r}. Give a value like {known[key]!r}."
            ) from None
    check_settings(varied)
    return varied
