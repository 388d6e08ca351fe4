"""`config.study`: its keys, and what they may hold."""

import math
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.training.config import check_config, require_choice, require_range
from foretrain.training.family import Family, FamilyLike, find_family


def layout_settings(unit: str) -> dict[str, Any]:
    """The keys of `config.study` that any trainer has."""
    return {
        "targets": (),  # FLOPs, for which the fit chooses a size, or (*size, FLOPs).
        # The ladder is a grid of IsoFLOP slices. Give its total cost, or each slice's budget.
        "budget": 0.0,  # FLOPs, for everything that is trained before the law is fitted.
        "slices": 7,
        "decades": 2.0,  # From the cheapest slice to the most expensive.
        "budgets": (),  # The FLOPs of each slice, in place of the three keys above.
        "per_slice": 5,  # The sizes in a slice.
        f"{unit}_per_parameter": 30.0,  # A guess, around which those sizes lie.
        "min_steps": 256,  # Of any run.
        f"max_{unit}": 10**12,  # Of any run.
        "repeats": 1,  # Runs per cell, each with its own seed.
        "rounds": 2,  # Of further runs, which extend slices and repeat noisy cells.
        "noise": 0.004,  # A cell is repeated if its loss is less certain than this fraction.
        "narrow": False,  # Or rounds spend most of the budget where it narrows the interval.
        "reach": 10.0,  # Such runs are at least this many times cheaper than the targets.
        "branches": False,  # Train each size once, and branch into cooldowns for its cells.
        # config.optimiser.learning_rate holds at this width and amount of data, and changes
        # by these powers of them. Tuning starts from this rule.
        "rate": {"width": 16, unit: 65_536, "width_power": -0.6, f"{unit}_power": -0.3},
        "tuning": (0.25, 0.5, 1.0, 2.0, 4.0),  # The factors of that rate to try; () is none.
        "batch_power": 0.0,  # config.batch_size holds at that amount, and follows this power.
        "loss": "val_loss",  # Or "train_loss": the paper's smoothed training loss.
        "law": "chinchilla",  # Or "tied", which then also predicts.
        "prior": "",  # "language" or "general", or by the table. "none" predicts by the law.
        "resamples": 1000,
        # Recipes to compare, the baseline first: ({"name": "a", "model.init": ...}, ...).
        "variants": (),
    }


def default_settings(family: FamilyLike) -> ConfigDict:
    """`config.study`. Each run takes the rest of the config, with its own size, length and seed.

    Keys that count data are spelt with the family's unit, as in `max_tokens` or `max_bytes`.
    """
    family = find_family(family)
    return ConfigDict(
        {
            **layout_settings(family.unit),
            # A size is the family's `size_keys`, such as (width, depth, heads).
            "sizes": (),  # To choose from. By default, the family's for widths 6 to 2048.
            "head_length": 8,  # Of those default sizes, roughly.
            "total_decay": 1.0,  # Rate times weight decay, summed over a run.
            "evaluations": 20,  # In each run, for NeuNeu to watch; 0 evaluates only at the end.
            "forecaster_steps": 3000,  # Of a NeuNeu that learns from the ladder; 0 trains none.
            "save_ladder": True,  # Whether ladder runs end with a checkpoint, as targets do.
            **family.study_settings(),
        }
    )


def has_variants(config: ConfigDict) -> bool:
    return "study" in config and bool(config.study.get("variants"))


def check_settings(config: ConfigDict) -> None:
    if "study" not in config:
        raise InputError(
            "This config describes no study. Copy the demo's config, or add "
            "config.study = scaling_study.default_settings(config)."
        )
    check_config(config)
    family, study = find_family(config), config.study
    if config.init_from:
        raise InputError("A study trains its sizes from scratch. Leave config.init_from empty.")
    if missing := [key for key in family.size_keys if key not in config.model]:
        raise InputError(f"config.model has no {missing[0]} to vary. Set the family's size_keys.")
    require_choice(config, "study.loss", ("val_loss", "train_loss"))
    require_choice(config, "study.law", ("chinchilla", "tied"))
    require_choice(config, "study.prior", ("", "language", "general", "none"))
    require_range(config, 1e-12, 1e30, "optimiser.learning_rate")
    unit = family.unit
    for low, high, keys in (
        (1, 1000, "repeats slices per_slice head_length"),
        (1, 1e18, f"rate.width rate.{unit} min_steps max_{unit}"),
        (0, 10, "rounds decades noise batch_power"),
        (-10, 10, f"rate.width_power rate.{unit}_power"),
        (0, 100_000, "total_decay resamples evaluations forecaster_steps"),
        (1e-6, 1e9, f"{unit}_per_parameter"),
        (0, 1e30, "budget"),
    ):
        require_range(config, low, high, *(f"study.{key}" for key in keys.split()))
    _check_lists(study, family)
    if 0 < study.evaluations < 10:
        raise InputError("config.study.evaluations is too few to forecast from. Give 0, or 10 up.")
    if study.branches and not 0 < config.optimiser.cooldown <= 0.5:
        raise InputError(
            "Branches share the steps before their cooldown. Set config.optimiser.cooldown to a "
            "fraction of at most 0.5, such as 0.3."
        )
    if family.downstream(config).tasks and not study.save_ladder:
        raise InputError("The ladder's models are evaluated later. Set config.study.save_ladder.")


def _check_lists(study: ConfigDict, family: Family) -> None:
    number, size, keys = int | float, (int,) * len(family.size_keys), ", ".join(family.size_keys)
    for key, shapes, wanted in (
        ("sizes", [size], f"(({keys}), ...)"),
        ("targets", [number, (*size, number)], f"(FLOPs, ...) or (({keys}, FLOPs), ...)"),
        ("budgets", [number], "(FLOPs, ...)"),
        ("tuning", [number], "(factor, ...)"),
    ):
        if not all(any(_has_shape(item, shape) for shape in shapes) for item in study[key]):
            raise InputError(f"config.study.{key} is {study[key]}. Give {wanted}, all positive.")
        if len(set(map(str, study[key]))) < len(study[key]):
            raise InputError(f"config.study.{key} lists a value twice. Remove one.")
    if not study.targets:
        raise InputError("The study has nothing to predict. Give FLOPs in config.study.targets.")
    if bool(study.budget) == bool(study.budgets):
        raise InputError(
            "Give the ladder's total cost in config.study.budget, or each slice's in "
            "config.study.budgets. Set the other to 0 or ()."
        )
    if 0 < len(study.tuning) < 3:
        raise InputError("config.study.tuning needs three factors or more. Add some, or give ().")


def _has_shape(item: Any, shape: Any) -> bool:
    if not isinstance(shape, tuple):
        return isinstance(item, shape) and 0 < item < math.inf
    is_row = isinstance(item, tuple | list) and len(item) == len(shape)
    return is_row and all(map(_has_shape, item, shape))
