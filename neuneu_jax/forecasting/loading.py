"""From a checkpoint to the forecaster that knows how to ask its variant."""

from collections.abc import Callable

from foretrain.io import paths
from foretrain.training.family import FamilyLike, find_family
from neuneu_jax.forecasting.forecaster import Forecaster, LCPFNForecaster, RelativeForecaster
from neuneu_jax.forecasting.published import PublishedForecaster
from neuneu_jax.forecasting.with_history import SiblingForecaster
from neuneu_jax.networks.checkpoints import NeuNeuWeights

SHIPPED, SHIPPED_FOR_HISTORY = "neuneu-small", "neuneu-siblings"
_FORECASTERS: dict[str, Callable[..., Forecaster]] = {
    "relative": RelativeForecaster,
    "lcpfn": LCPFNForecaster,
    "siblings": SiblingForecaster,
}


def load(
    checkpoint: paths.PathLike | Forecaster = SHIPPED, family: FamilyLike = NeuNeuWeights
) -> Forecaster:
    """A forecaster from a run's folder, released weights, a hub id, a shipped name or a `.pt`.

    A fork's checkpoint needs its `family`, or a config that names it.
    """
    if isinstance(checkpoint, Forecaster):
        return checkpoint
    family = find_family(family)
    weights = family.read(checkpoint)
    settings = weights.config["model"]
    forecaster = _FORECASTERS.get(settings["variant"], PublishedForecaster)
    return forecaster(str(checkpoint), weights, family.network(settings))
