"""The constants of the loss forecast. Losses are in logarithms, so 0.01 is one percent.

`benchmarks/derive_curve_constants.py` writes the derived ones, `data/constants.json`.
"""

import dataclasses
import importlib.resources
import json

FORMAT_VERSION = 1
STORED = importlib.resources.files("loss_curves") / "data" / "constants.json"


@dataclasses.dataclass(frozen=True)
class Constants:
    # The law.
    excess: float  # That a steady learning rate of 1e-3 adds to the loss, and a cool-down removes.
    rate_power: float  # How the excess follows the learning rate within a run.
    lag: float  # With which it does, as a share of the progress so far.
    exponent: float  # The usual one, of the loss's fall with progress.
    misfit: float  # Of the law at the latest step,
    early_misfit: float  # and how that grows toward earlier ones.
    # The law's errors, as shares of the changes that it forecasts.
    gain_error: float
    trend_error: float
    least_error: float
    # The shares of those errors that runs have in common: if they are similar, or nearly the same.
    similar_share: float
    twin_share: float  # Of the rest.
    similar_length: float  # In units of the length scales below.
    # The length scales of twins. All but the first are in logarithms.
    shape_length: float
    peak_length: float
    steps_length: float
    warmup_length: float
    level_length: float
    slope_length: float


SHIPPED = Constants(**json.loads(STORED.read_text())["constants"])
