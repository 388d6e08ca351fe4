"""The numbers of the loss forecaster. `benchmarks/derive_curve_constants.py` gives them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Constants:
    # The law. Losses are in logarithms, so 0.01 is one percent.
    excess: float = 0.0809  # That a steady rate of 1e-3 adds to the loss, and a cool-down removes.
    rate_power: float = 0.596  # How the excess follows the rate within a run.
    lag: float = 0.00222  # With which it does, as a share of the progress so far.
    exponent: float = 0.429  # The usual one, of the loss's fall with progress.
    misfit: float = 0.000679  # Of the law at the latest step,
    early_misfit: float = 0.0162  # and how that grows toward earlier ones.
    # The law's errors, as shares of the changes that it forecasts.
    gain_error: float = 0.188
    trend_error: float = 0.145
    least_error: float = 0.000903
    # How runs share those errors: with all that are broadly alike, and with near twins.
    kin_share: float = 0.903
    twin_share: float = 0.902  # Of the rest.
    kin_reach: float = 3.41  # In units of the distances below.
    # The differences at which two runs stop being twins. All but the first are in logarithms.
    shape_distance: float = 0.878
    rate_distance: float = 1.24
    length_distance: float = 1.83
    warmup_distance: float = 0.264
    level_distance: float = 0.0963
    slope_distance: float = 0.615


SHIPPED = Constants()
