"""The types of array that the statistics pass around."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Array = Any  # From NumPy or JAX. Predictions use NumPy, which has nothing to compile.
Inputs = Mapping[str, Floats]  # By name. The last axis of each counts the points.
