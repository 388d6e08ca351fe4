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
from foretrain.io.kinds import kind_of

FORMAT_VERSION = 1
KINDS = ("language", "general")
LEARNT = (*KINDS, "plateau")
LAWS = (*LEARNT, "exact")
DERIVED = (*LEARNT, "widening", "metric_widening")

# A mean and a deviation for each coefficient of `model.capped_law`.
LawPrior = Mapping[str, tuple[float, float]]

# Wide enough for any loss that falls with size and data.
VAGUE: LawPrior = {
    "level": (0.0, 1.0),
    "floor": (1.0, 2.0),
    "balance": (0.0, 2.0),
    "exponent": (float(np.log(0.35)), 0.6),
    "tilt": (0.0, 0.6),
    "coupling": (0.0, 0.5),
    "plateau": (50.0, 1e-3),  # None.
    "sharpness": (float(np.log(3)), 0.7),
}
_CHINCHILLA: LawPrior = {**VAGUE, "coupling": (0.0, 1e-3)}
# In ln(loss). A plateau that the runs can show lies about this far above the worst of them.
_HEADROOM, _CHANCE_DEVIATION = 0.1, 0.02

# The language prior says nothing of ladders that break these limits.
_FEWEST_PARAMS = 1e6
_LOSSES = (0.25, 12)  # A cross-entropy of text, by the byte or by the token.
_MOST_FLOPS_FACTOR = 40  # A datum that costs more is many tokens, as a jet or an image is.
_OTHER_DATA = re.compile("jet|example|sample|image", re.IGNORECASE)


class Hyperparameters(NamedTuple):
    """A row for each setting. The law's prior has 8 columns, and the rest have one."""

    law_mean: Floats
    law_deviation: Floats
    probability: Floats
    noise: Floats
    noise_growth: Floats
    misfit: Floats
    transient: Floats
    interaction: Floats  # What the variables' linear effects leave. It is 0 without variables.

    def select(self, kept: Any) -> "Hyperparameters":
        return Hyperparameters(*(values[kept] for values in self))

    @classmethod
    def of(cls, *settings: tuple[Any, ...]) -> "Hyperparameters":
        """Each setting is a `LawPrior`, and then the other fields but the last."""
        laws = np.array([[(VAGUE | law)[name] for name in VAGUE] for law, *_ in settings])
        others = np.array([(*setting[1:], 0) for setting in settings], float).T
        return cls(laws[..., 0], laws[..., 1], *others[..., None])


class Scatter(NamedTuple):
    """How far runs may lie from a law, in ln(loss). The evidence weighs each combination.

    Each noise comes with how fast it grows above the best runs: by 10, it doubles at 10%.
    """

    noises: tuple[tuple[float, float], ...]
    misfits: tuple[float, ...]
    transients: tuple[float, ...]


_NOISES = ((0.001, 10), (0.003, 10), (0.009, 10), (0.003, 0))
_OF_LANGUAGE = Scatter(_NOISES, (0.003, 0.009, 0.027), (0.003, 0.015, 0.075))
_ELSEWHERE = Scatter(
    ((0.003, 10), (0.009, 10), (0.009, 0), (0.027, 0), (0.081, 0)), (0.009, 0.027, 0.081), (0.015,)
)
_NOISE_ALONE = Scatter((*_NOISES, (0.009, 0), (0.027, 10)), (0,), (0,))

# For each kind of table, the probability of each of `LAWS` before its runs are seen.
_SHARES = {"language": (0.9, 0.025, 0.025, 0.05), "general": (0.125, 0.42, 0.42, 0.035)}
# A part of a language ladder predicts far worse than the whole, because of its transient.
_CARRIED = {"language": 1 / 3, "general": 1.0}


def under_a_plateau(law: LawPrior, worst: float) -> LawPrior:
    return {**law, "plateau": (worst + _HEADROOM, _HEADROOM)}


@dataclasses.dataclass(frozen=True)
class Prior:
    """The predictor's constants.

    Attributes:
      language, general, plateau: The laws of language models, of other fields, and of curves that
        are still leaving a plateau.
      widening, metric_widening: Deviations, as shares of the change that is predicted beyond the
        runs, in ln(loss) and in a metric.
      carried: For each kind of table, the share of its own back-test's miss that is expected again.
      untested: Outside language, the miss for each decade that is expected of a table too small to
        back-test, if it spans one decade. A shorter one misses by more.
      misfit_length: In ln N and ln D: a misfit changes over a factor of some hundreds.
      transient_share: The transient has its size where the best loss is this much lower.
    """

    language: LawPrior
    general: LawPrior
    widening: float
    metric_widening: float
    plateau: LawPrior = dataclasses.field(default_factory=dict)
    carried: Mapping[str, float] = dataclasses.field(default_factory=_CARRIED.copy)
    untested: float = 0.03
    misfit_length: float = 6.0
    transient_share: float = 0.25

    def hyperparameters(
        self, kind: str, worst: float, chance: float | None
    ) -> tuple[Hyperparameters, list[str]]:
        """The settings, and which of `LAWS` each has. The arguments are ln(loss) above the best.

        A curve may rest on a plateau below chance, as a byte model does on the byte pairs' loss.
        """
        laws = [self.language, self.general, under_a_plateau(self.plateau, worst)]
        if chance is not None:
            cap = {"plateau": (chance, _CHANCE_DEVIATION)}
            is_at_chance = chance < worst + 2 * _HEADROOM
            laws = [
                {**laws[0], **cap},
                {**laws[1], **cap},
                {**laws[2], **(cap if is_at_chance else {})},
            ]
        scatters = (_OF_LANGUAGE if kind == "language" else _ELSEWHERE, _ELSEWHERE, _ELSEWHERE)
        settings, names = [], []
        for name, law, scatter, share in zip(
            LAWS, (*laws, _CHINCHILLA), (*scatters, _NOISE_ALONE), _SHARES[kind], strict=True
        ):
            grid = list(itertools.product(*scatter))
            settings += [(law, share / len(grid), *noise, *sizes) for noise, *sizes in grid]
            names += [name] * len(grid)
        return Hyperparameters.of(*settings), names


@functools.cache
def shipped_prior() -> Prior:
    stored = json.loads((importlib.resources.files("fitting") / "data" / "prior.json").read_text())
    return Prior(**{name: stored[name] for name in DERIVED})


def choose_kind(runs: Runs, asked: str | None) -> str:
    """A ladder's shape seldom tells a classifier from a language model, but its units can."""
    if asked is not None:
        if asked.lower() not in KINDS:
            raise InputError(f"There is no prior {asked!r}. {suggest(asked, KINDS)}")
        return asked.lower()
    measure = kind_of(runs.columns.get("loss", ""))
    is_language = (
        np.median(runs.params) >= _FEWEST_PARAMS
        and _LOSSES[0] <= runs.loss.min() <= _LOSSES[1]
        and runs.flops_factor <= _MOST_FLOPS_FACTOR
        and not _OTHER_DATA.search(runs.columns.get("tokens", ""))
        and not (measure and measure.is_share)
    )
    return "language" if is_language else "general"
