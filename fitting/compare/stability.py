"""Recipes whose largest runs failed. A gap from their smaller runs says nothing of the target."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from fitting.compare.model import ComparisonModel
from fitting.reports.wording import count

_SAME = 1.03
_TOO_MANY = 2  # One failure among a size's runs is an accident.


@dataclasses.dataclass(frozen=True)
class Instability:
    """So many `runs` of a recipe diverged, crashed or ended far worse, from `params` up.

    It has no sound run as large, and another recipe has.
    """

    recipe: str
    runs: int
    params: float

    @property
    def risk(self) -> float:
        """That the target fails too, by Laplace's rule of succession."""
        return (self.runs + 1) / (self.runs + 2)

    def __str__(self) -> str:
        runs = "largest run" if self.runs == 1 else f"{self.runs:,} largest runs"
        return (
            f"The {runs} of {self.recipe}, from {count(self.params)} parameters, diverged or ended "
            "far worse than its smaller runs suggest. Make it stable at that size before you "
            "choose it."
        )


def find_instabilities(model: ComparisonModel) -> Iterator[Instability]:
    odd = {name for recipe in model.recipes if recipe.gap for name in recipe.gap.pairs.odd}
    odd |= set(model.first.baseline.diverged.names)
    sound, failed = {}, {}
    for recipe in model.recipes:
        runs = recipe.ladder.runs
        sizes, is_odd = np.array([runs.params, runs.tokens]), np.isin(runs.names, list(odd))
        sound[recipe.name] = sizes[:, ~is_odd]
        failed[recipe.name] = np.hstack([sizes[:, is_odd], recipe.ladder.failed])
    everyone = np.hstack(list(sound.values()))
    for name, (params, tokens) in failed.items():
        own = sound[name]
        # Where no recipe has a result, the runs were more likely planned than lost.
        is_tried = params * tokens <= _SAME * everyone.prod(axis=0).max(initial=0)
        is_larger = is_tried & (params > _SAME * own[0].max(initial=0))
        is_dearer = is_tried & (params * tokens > _SAME * own.prod(axis=0).max(initial=0))
        if is_larger.any() or is_dearer.sum() >= _TOO_MANY:
            lost = is_larger | is_dearer
            yield Instability(name, int(lost.sum()), float(params[lost].min()))
