"""What scaling laws usually look like, before a table's own runs are seen.

`benchmarks/derive_prior.py` writes the constants, `data/prior.json`, from published tables.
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

from fitting.stats.arrays import Array, Floats
from fitting.tables.runs import Runs
from foretrain.io.errors import InputError, suggest

FORMAT_VERSION = 1
KINDS = ("language", "general")

# A mean and a deviation for each coefficient of `inference.coupled_law`.
Belief = Mapping[str, tuple[float, float]]

# Wide enough for any loss that falls with size and data.
VAGUE: Belief = {
    "level": (0.0, 1.0),
    "floor": (1.0, 2.0),
    "balance": (0.0, 2.0),
    "exponent": (float(np.log(0.35)), 0.6),
    "tilt": (0.0, 0.6),
    "coupling": (0.0, 0.5),
}
_ADDITIVE: Belief = {**VAGUE, "coupling": (0.0, 1e-3)}

# Deviations in ln(loss). The evidence weighs them, so they only have to span what tables show.
# Each noise comes with how fast it grows above the best runs: by 10, it doubles at 10%.
_NOISES = ((0.001, 10), (0.003, 10), (0.009, 10), (0.003, 0), (0.009, 0), (0.027, 10))
_MISFITS = (0.003, 0.009, 0.027)
_TRANSIENTS = (0.003, 0.015, 0.075)

# The language prior says nothing of ladders that break these limits.
_FEWEST_PARAMS = 1e6
_LOSSES = (0.25, 12)  # A cross-entropy of text, by the byte or by the token.
_MOST_FLOPS_FACTOR = 40  # A datum that costs more is many tokens, as a jet or an image is.
_OTHER_DATA = re.compile("jet|example|sample|image", re.IGNORECASE)


class Hypothesis(NamedTuple):
    """One account of a table: a normal prior on the law, and how far the runs stray from it."""

    mean: Floats
    deviation: Floats
    noise: float
    growth: float
    misfit: float = 0.0
    transient: float = 0.0

    @classmethod
    def of(cls, belief: Belief, *strays: float) -> "Hypothesis":
        mean, deviation = np.array([belief[name] for name in VAGUE]).T
        return cls(mean, deviation, *map(float, strays))

    def noise_at(self, heights: Array) -> Array:
        """Runs far above the best are short, over-trained or badly tuned, and count for less."""
        return self.noise * (1 + self.growth * heights.clip(0))


@dataclasses.dataclass(frozen=True)
class Prior:
    """The two widenings are deviations, as shares of the change predicted beyond the runs."""

    language: Belief
    general: Belief
    widening: float
    metric_widening: float

    def hypotheses(self, kind: str) -> list[tuple[float, Hypothesis]]:
        """Each with its probability.

        Small language models improve faster than the law that large ones follow, so their prior
        has a transient, and takes the floor from other ladders. The general prior has only the
        table's own bend to find a floor by. Either gives way where the paper's law holds exactly.
        """
        shares = (0.9, 0.05, 0.05) if kind == "language" else (0, 0.5, 0.5)
        accounts: tuple[tuple[Belief, list[Any]], ...] = (
            (self.language, list(itertools.product(_NOISES[:4], _MISFITS, _TRANSIENTS))),
            (self.general, list(itertools.product(_NOISES, _MISFITS))),
            (_ADDITIVE, list(itertools.product(_NOISES))),
        )
        return [
            (share / len(grid), Hypothesis.of(belief, *noise, *strays))
            for share, (belief, grid) in zip(shares, accounts, strict=True)
            for noise, *strays in (grid if share else ())
        ]


@functools.cache
def shipped_prior() -> Prior:
    path = importlib.resources.files("fitting") / "data" / "prior.json"
    stored: dict[str, Any] = json.loads(path.read_text())
    return Prior(**{field.name: stored[field.name] for field in dataclasses.fields(Prior)})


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
