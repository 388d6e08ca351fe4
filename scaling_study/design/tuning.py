"""The rule that gives each run its learning rate, fitted to trials as `foretrain tune` does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fitting.tables.sweeps import Trials
from fitting.tune.model import TuningModel
from fitting.tune.response_surface import TuningPrior
from foretrain.io import InputError

# A few small runs barely fix the powers, which then carry the rate over decades. So they are
# drawn toward the config's, as if those were known to this deviation.
_POWER_PRIOR = 0.1


@dataclasses.dataclass(frozen=True)
class Rule:
    """`rate` holds at `width` and `data`, and follows these powers of them."""

    rate: float
    width: int
    data: int
    width_power: float
    data_power: float

    @classmethod
    def read(cls, stored: Mapping[str, Any], unit: str) -> "Rule":
        return cls(*(stored[key] for key in _stored_keys(unit)))

    def stored(self, unit: str) -> dict[str, Any]:
        return dict(zip(_stored_keys(unit), dataclasses.astuple(self), strict=True))

    def __call__(self, width: Any, data: Any) -> Any:
        by_width = (width / self.width) ** self.width_power
        return self.rate * by_width * (data / self.data) ** self.data_power


def _stored_keys(unit: str) -> tuple[str, ...]:
    return "rate", "width", unit, "width_power", f"{unit}_power"


def tune(start: Rule, trials: Sequence[Mapping[str, Any]], unit: str) -> dict[str, Any]:
    """The fitted `rule`, with the `trials` and `warnings`.

    A trial has its `cell`, `width`, `rate`, its data under `unit`, and a `loss` unless it diverged.
    """
    table = pd.DataFrame(trials).astype({"loss": float})
    if table.groupby("cell").loss.count().max() < 3:
        raise InputError(
            "Nearly all the tuning runs diverged. Lower the learning rate, in a new --workdir."
        )
    # The width stands for the size. A cell has one batch, whose effect is part of its data's.
    widths, data, rates = table[["width", unit, "rate"]].to_numpy(float).T
    sweep = Trials(widths, data, rates, np.ones(len(table)), table.loss.fillna(np.inf).to_numpy())
    prior = TuningPrior(
        rate_by_size=(start.width_power, _POWER_PRIOR),
        rate_by_data=(start.data_power, _POWER_PRIOR),
        rate_by_batch=(0, 1e-6),
    )
    tuner = TuningModel.of(sweep, prior)
    rule = dataclasses.replace(
        start,
        width_power=round(float(tuner.surface.shape.rate_by_size), 3),
        data_power=round(float(tuner.surface.shape.rate_by_data), 3),
    )
    # Its level is set amid the cells, and never beyond the rates that they tried.
    width, amount = np.exp(tuner.surface.origin[:2])
    factors = rates / start(widths, data)
    tried = start(width, amount) * np.array([factors.min(), factors.max()])
    best = np.clip(tuner.setting(width, amount, batch=1, level=0.8).lr, *tried)
    rule = dataclasses.replace(rule, rate=float(f"{rule.rate * best / rule(width, amount):.3g}"))
    cells = table.groupby(["width", unit]).cell.first()
    warnings = [
        f"The best learning rate of {cells[edge[:2]]} is at the edge of those tried, so the ladder "
        "may be under-tuned. Move the config's learning rate that way, or widen its tuning."
        for edge in sweep.edges
    ]
    return {"rule": rule.stored(unit), "trials": list(trials), "warnings": warnings}
