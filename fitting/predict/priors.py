"""What scaling laws usually look like, before a table's own runs are seen.

`benchmarks/derive_prior.py` writes the derived constants, `data/prior.json`, from published tables.
"""

import dataclasses
import functools
import importlib.resources
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fitting.stats.arrays import Floats
from fitting.tables.runs import Runs
from foretrain.io.errors import InputError, suggest

FORMAT_VERSION = 1
KINDS = ("language", "general")
DERIVED = (*KINDS, "widening", "metric_widening")

# A mean and a deviation for each coefficient of `model.coupled_law`.
LawPrior = Mapping[str, tuple[float, float]]

# Wide enough for any loss that falls with size and data.
VAGUE: LawPrior = {
    "level": (0.0, 1.0),
    "floor": (1.0, 2.0),
    "balance": (0.0, 2.0),
    "exponent": (float(np.log(0.35)), 0.6),
    "tilt": (0.0, 0.6),
    "coupling": (0.0, 0.5),
}
_CHINCHILLA: LawPrior = {**VAGUE, "coupling": (0.0, 1e-3)}

# The language prior says nothing of ladders that break these limits.
_FEWEST_PARAMS = 1e6
_LOSSES = (0.25, 12)  # A cross-entropy of text, by the byte or by the token.
_MOST_FLOPS_FACTOR = 40  # A datum that costs more is many tokens, as a jet or an image is.
_OTHER_DATA = re.compile("jet|example|sample|image", re.IGNORECASE)


class Hyperparameters(NamedTuple):
    """A row for each setting. The law's prior has 6 columns, and the rest have one."""

    law_mean: Floats
    law_deviation: Floats
    probability: Floats
    noise: Floats
    noise_growth: Floats
    misfit: Floats
    transient: Floats

    @classmethod
    def of(cls, *settings: tuple[Any, ...]) -> "Hyperparameters":
        """Each setting is a `LawPrior`, and then the other fields."""
        laws = np.array([[law[name] for name in VAGUE] for law, *_ in settings])
        others = np.array([setting[1:] for setting in settings], float).T
        return cls(laws[..., 0], laws[..., 1], *others[..., None])


@dataclasses.dataclass(frozen=True)
class Prior:
    """The predictor's constants. Deviations are in ln(loss)."""

    language: LawPrior
    general: LawPrior
    # Two deviations, as shares of the change that is predicted beyond the runs.
    widening: float
    metric_widening: float
    # The rest are stated. The evidence weighs these, so they only have to span what tables show.
    # Each noise comes with how fast it grows above the best runs: by 10, it doubles at 10%.
    noises: tuple[tuple[float, float], ...] = ((0.001, 10), (0.003, 10), (0.009, 10), (0.003, 0))
    larger_noises: tuple[tuple[float, float], ...] = ((0.009, 0), (0.027, 10))  # Outside language.
    misfits: tuple[float, ...] = (0.003, 0.009, 0.027)
    transients: tuple[float, ...] = (0.003, 0.015, 0.075)
    misfit_length: float = 6.0  # In ln N and ln D: a misfit changes over a factor of some hundreds.
    transient_share: float = 0.25  # The transient has its size where the best loss is this lower.

    def hyperparameters(self, kind: str) -> Hyperparameters:
        """Small language models improve faster than the law that large ones follow, so their prior
        has a transient, and takes the floor from other ladders. The general prior has only the
        table's own bend to find a floor by. Either gives way where the Chinchilla law is exact.
        """
        noises, none = self.noises + self.larger_noises, (0.0,)
        shares = (0.9, 0.05, 0.05) if kind == "language" else (0, 0.5, 0.5)
        grids = (
            (self.language, list(itertools.product(self.noises, self.misfits, self.transients))),
            (self.general, list(itertools.product(noises, self.misfits, none))),
            (_CHINCHILLA, list(itertools.product(noises, none, none))),
        )
        settings = [
            (law, share / len(grid), *noise, misfit, transient)
            for share, (law, grid) in zip(shares, grids, strict=True)
            for noise, misfit, transient in (grid if share else ())
        ]
        return Hyperparameters.of(*settings)


@functools.cache
def shipped_prior() -> Prior:
    stored = json.loads((importlib.resources.files("fitting") / "data" / "prior.json").read_text())
    return Prior(**{name: stored[name] for name in DERIVED})


def choose_kind(runs: Runs, asked: str | None) -> str:
    """The shape of a ladder cannot tell a classifier from a language model, but its units can."""
    if asked is not None:
        if asked.lower() not in KINDS:
            raise InputError(f"There is no prior {asked!r}. {suggest(asked, KINDS)}")
        return asked.lower()
    is_language = (
        np.median(runs.params) >= _FEWEST_PARAMS
        and _LOSSES[0] <= runs.loss.min() <= _LOSSES[1]
        and runs.flops_factor <= _MOST_FLOPS_FACTOR
        and not _OTHER_DATA.search(runs.columns.get("tokens", ""))
    )
    return "language" if is_language else "general"
