"""Turns a planned size and amount of data into a config for `dry-run` and `train`."""

import bisect
import functools
import math
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from fitting import Plan
from foretrain.io import InputError, paths
from foretrain.training import identity
from foretrain.training.config import flatten
from foretrain.training.family import Family, FamilyLike, Size, completed, find_family
from scaling_study import seal
from scaling_study.design.runs import Design
from scaling_study.design.tuning import Rule
from scaling_study.settings import default_settings, has_variants
from scaling_study.trainers import processes
from scaling_study.trainers.base import Cell

_WIDEST = 16_384
_FILE = '''"""A model of {params:,} parameters on {data:,} {unit}, from `foretrain plan`.

The plan was for {plan.params:,.0f} parameters on {plan.tokens:,.0f} {unit}.
It expects a loss of {plan.low:.4g} to {plan.high:.4g}.
"""

from ml_collections import ConfigDict

from foretrain.training import find_family

SETTINGS = {{
{settings}}}


def get_config() -> ConfigDict:
    config = find_family({family!r}).default_config()
    config.update_from_flattened_dict(SETTINGS)
    return config
'''


def write_planned_config(
    plan: Plan, base: ConfigDict | paths.PathLike, out: paths.PathLike, family: FamilyLike = ""
) -> None:
    """Writes the config of the model nearest `plan`, within its data and its compute.

    `base` is a study's config, or its folder and its `family`, whose rule then sets the learning
    rate. Or it is the config of a run, whose own rate stays.
    """
    target = paths.as_path(out)
    if plan.params is None or plan.tokens is None:
        raise InputError(f"The goal is out of reach, so there is no config to write to {out}.")
    if target.suffix != ".py" or target.exists():
        raise InputError(f"--write-config {out}: give a new file's name that ends in .py.")
    family = find_family(base if isinstance(base, ConfigDict) else family)
    config, rule = (
        (base, None) if isinstance(base, ConfigDict) else _stored(paths.as_path(base), family)
    )
    if has_variants(config):
        raise InputError("This config has several study.variants. Give the config of one recipe.")
    config = completed(config)
    size, params = _nearest_size(family, config, plan.params)
    data = plan.tokens * min(1, plan.params / params)
    if "study" in config:
        design = Design(config, not family.has_data(config))
        cell = Cell(size, data * design.grid.flops_per_datum(size))
        config = design.run("planned", cell, rule or design.first_rule).config
        config.logging.progress = True
    else:
        config.model.update(dict(zip(family.size_keys, size, strict=True)))
        config.steps = max(1, round(data / config.batch_size))
    defaults = flatten(family.default_config().to_dict())
    changed = {k: v for k, v in flatten(config.to_dict()).items() if v != defaults.get(k, v)}
    text = _FILE.format(
        params=params,
        data=config.steps * config.batch_size,
        unit=family.unit,
        family=config.family,
        plan=plan,
        settings="".join(f"    {key!r}: {value!r},\n" for key, value in changed.items()),
    )
    paths.write_text(target, text)


def planned_command(plan: Plan, workdir: epath.Path) -> str | None:
    """For a study of a command: the one that trains the listed size nearest the plan."""
    record = paths.read_versioned(workdir / seal.RECORD, seal.FORMAT_VERSION)
    seal.refuse_variants(record, workdir)
    if "command" not in record["config"] or plan.params is None or plan.flops is None:
        return None
    design, tuned = Design(ConfigDict(record["config"])), seal.read_prediction(workdir)["tuning"]
    trainer, wanted = design.trainer, {"params": plan.params} | plan.variables

    def distance(size: Size) -> tuple[int, float]:
        differing = sum(
            trainer.columns(size)[name] != wanted.get(name) for name in trainer.variables
        )
        return differing, abs(math.log(size[0] / wanted["params"]))

    rule = Rule.read(tuned["rule"], trainer.unit) if tuned else design.first_rule
    run = design.run("planned", Cell(min(trainer.sizes, key=distance), plan.flops), rule)
    values = {"run": "planned", "out": "planned", **run.config.fields}
    return processes.filled(run.config.command, values) or str(values)


def _nearest_size(family: Family, config: ConfigDict, wanted: float) -> tuple[Size, int]:
    model = config.model.to_dict()
    own = model[family.size_keys[0]] // model["heads"] if "heads" in model else 8
    head_length = config.study.head_length if "study" in config else own
    widths = (*range(4, 4 * head_length, 2), *range(4 * head_length, _WIDEST + 1, head_length))

    @functools.cache
    def count(width: int) -> int:
        size = zip(family.size_keys, family.size_of_width(width, head_length), strict=True)
        return family.network(model | dict(size)).size

    end = 1  # From below, because a deep model takes long to count.
    while end < len(widths) and count(widths[end]) < wanted:
        end *= 2
    above = bisect.bisect(widths[:end], wanted, lo=end // 2 * (end < len(widths)), key=count)
    width = min(
        widths[max(above - 1, 0) : above + 1], key=lambda w: abs(math.log(count(w) / wanted))
    )
    return family.size_of_width(width, head_length), count(width)


def _stored(workdir: epath.Path, family: Family) -> tuple[ConfigDict, Rule | None]:
    """A sealed study's config, and its tuned rule if it has one."""
    record = paths.read_versioned(workdir / seal.RECORD, seal.FORMAT_VERSION)
    seal.refuse_variants(record, workdir)
    identity.require_same(record, family.model_for(record["config"]["model"]), workdir)
    config = family.default_config()
    config.study = default_settings(family)
    stored = {
        key: _with_tuples(v) for key, v in flatten(record["config"]).items() if key != "family"
    }
    config.update_from_flattened_dict(stored)
    tuned = seal.read_prediction(workdir)["tuning"]
    return config, Rule.read(tuned["rule"], family.unit) if tuned else None


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
