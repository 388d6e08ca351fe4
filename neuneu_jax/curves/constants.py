"""The numbers of the loss forecaster. `benchmarks/derive_curve_constants.py` gives them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Constants:
    # The law. Losses are in logarithms, so 0.01 is one percent.
    excess: float = 0.0809  # That a steady rate of 1e-3 adds to the loss, and a cool-down removes.
    rate_power: float = 0.598  # How the excess follows the rate within a run.
    lag: float = 0.00223  # With which it does, as a share of the progress so far.
    exponent: float = 0.43  # The usual one, of the loss's fall with progress.
    misfit: float = 0.000666  # Of the law at the latest step,
    early_misfit: float = 0.0163  # and how that grows toward earlier ones.
    # The law's errors, as shares of the changes that it forecasts.
    gain_error: float = 0.188
    trend_error: float = 0.149
    least_error: float = 0.001
    # How runs share those errors: with all that are broadly alike, and with near twins.
    kin_share: float = 0.907
    twin_share: float = 0.903  # Of the rest.
    kin_reach: float = 3.47  # In units of the distances below.
    # The differences at which two runs stop being twins. All but the first are in logarithms.
    shape_distance: float = 0.933
    rate_distance: float = 1.23
    length_distance: float = 1.86
    warmup_distance: float = 0.256
    level_distance: float = 0.0952
    slope_distance: float = 0.634


SHIPPED = Constants()
