"""From a checkpoint to the forecaster that knows how to ask its variant."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from foretrain.io import paths
from foretrain.io.weights import locate, read_weights
from neuneu_jax.forecasting import forecaster
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.with_history import SiblingForecaster

if TYPE_CHECKING:
    from foretrain.training.family import FamilyLike

SHIPPED, SHIPPED_FOR_HISTORY = "neuneu-small", "neuneu-siblings"
_FORECASTERS: dict[str, Callable[..., Forecaster]] = {
    "relative": forecaster.RelativeForecaster,
    "lcpfn": forecaster.LCPFNForecaster,
    "siblings": SiblingForecaster,
}


def load(
    checkpoint: paths.PathLike | Forecaster = SHIPPED, family: "FamilyLike | None" = None
) -> Forecaster:
    """A forecaster from a run's folder, released weights, a hub id, a shipped name or a `.pt`.

    A fork's checkpoint needs its `family`, or a config that names it.
    """
    if isinstance(checkpoint, Forecaster):
        return checkpoint
    if checkpoint == SHIPPED and family is None and not paths.as_path(SHIPPED).exists():
        weights = read_weights(locate(SHIPPED, "neuneu_jax"))
        return forecaster.ShippedForecaster(SHIPPED, weights, None)

    from foretrain.training.family import find_family
    from neuneu_jax.forecasting.published import PublishedForecaster
    from neuneu_jax.networks.checkpoints import NeuNeuWeights

    family = find_family(NeuNeuWeights if family is None else family)
    weights = family.read(checkpoint)
    settings = weights.config["model"]
    kind = _FORECASTERS.get(settings["variant"], PublishedForecaster)
    return kind(str(checkpoint), weights, family.network(settings))
