"""The answer of `tune`, as data."""

import dataclasses
from typing import Any

from fitting.tables.sweeps import Edge, Sweep
from fitting.tune.model import Setting, Tuner

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice(Setting):
    """The `Setting` for a run of `params` on `tokens`.

    Attributes:
      reach: How many times beyond the sweep that run lies, in compute, size or data.
      powers: Those of N and D that the best rate and the best batch follow.
      edges: The cells whose best run is at an edge of their grid.
    """

    params: float
    tokens: float
    flops: float
    reach: float
    level: float
    powers: dict[str, float]
    edges: tuple[Edge, ...]
    warnings: list[str]
    sweep: Sweep = dataclasses.field(repr=False)
    tuner: Tuner = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `foretrain tune --json` prints."""
        own = {name: value for name, value in vars(self).items() if name not in ("sweep", "tuner")}
        return {
            "format_version": FORMAT_VERSION,
            **own,
            "edges": [edge._asdict() for edge in self.edges],
            "runs": len(self.sweep.runs),
            "cells": len(self.sweep.trials.best),
            "diverged": int(self.sweep.trials.diverged.sum()),
            "read": self.sweep.runs.reading.to_dict(),
        }
