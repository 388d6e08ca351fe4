"""Repeated data counts for less than fresh data (Muennighoff et al. 2023)."""

from typing import Any

import numpy as np

from fitting.stats.arrays import Floats
from fitting.tables.runs import UNIQUE_TOKENS, Runs, as_variables

# The paper's R*: all further passes together are worth this many of the first.
WORTH_OF_REPEATS = 15.4
PUBLISHED = {"R_D": WORTH_OF_REPEATS, "R_N": 5.3}  # The second is the same for excess parameters.
MOST_USEFUL_EPOCHS = 32  # Beyond it, some runs overfit badly.
_SAME = 0.03


def epochs_of(runs: Runs, tokens: Floats, variables: Any) -> Floats:
    """Unless `variables` say, a new run keeps the runs' unique tokens or their epochs, if fixed."""
    unique, seen = as_variables(variables).get(UNIQUE_TOKENS), runs.unique_tokens
    if unique is None and seen is not None:
        if np.ptp(np.log(runs.tokens / seen)) < _SAME:
            unique = tokens * np.median(seen / runs.tokens)
        elif np.ptp(np.log(seen)) < _SAME:
            unique = seen.max()
    return np.maximum(np.divide(tokens, tokens if unique is None else unique), 1)


def fresh_share(epochs: Floats) -> Floats:
    """What the data is worth, as a share of as much fresh data."""
    return (1 - WORTH_OF_REPEATS * np.expm1((1 - epochs) / WORTH_OF_REPEATS)) / epochs


def most_epochs(runs: Runs) -> float:
    return float(epochs_of(runs, runs.tokens, runs.variables).max())
