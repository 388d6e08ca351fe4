"""A history of finished runs must not hold the runs that it is to forecast."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foretrain.io.errors import listing

LEFT_OUT = "Left out of the history, as they are in the log itself: {}."
Series = Mapping[Any, tuple[np.ndarray, np.ndarray]]  # Steps and values.


def is_same(one: tuple[np.ndarray, np.ndarray], other: tuple[np.ndarray, np.ndarray]) -> bool:
    _, mine, theirs = np.intersect1d(one[0], other[0], return_indices=True)
    return len(mine) > 0 and np.allclose(one[1][mine], other[1][theirs], rtol=0, atol=1e-9)


def without_the_running(history: Series, running: Series) -> tuple[list[Any], list[str]]:
    """The names of the history's other series, and a warning. A name alone proves nothing."""
    same = [name for name in history if name in running and is_same(history[name], running[name])]
    warnings = [LEFT_OUT.format(listing(same))]
    return [name for name in history if name not in set(same)], warnings * bool(same)
