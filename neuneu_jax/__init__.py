"""NeuNeu: where a running model's loss and benchmark scores will end, and which run will win."""

from typing import TYPE_CHECKING

from foretrain.lazy import exports
from foretrain.logs import Log, read_log
from loss_curves import LossForecast, Watch, forecast_loss, watch
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.forecasts import Forecast, forecast
from neuneu_jax.forecasting.loading import load
from neuneu_jax.forecasting.ranking import Ranking, rank
from neuneu_jax.token_losses.language_model import compute_losses

if TYPE_CHECKING:
    from neuneu_jax.evaluation.scoring import Evaluation, evaluate
    from neuneu_jax.family import NeuNeuFamily

# These import JAX, which forecasts of losses and the shipped forecaster do without.
__getattr__, __dir__ = exports(
    __name__,
    {
        "Evaluation": "neuneu_jax.evaluation.scoring",
        "evaluate": "neuneu_jax.evaluation.scoring",
        "NeuNeuFamily": "neuneu_jax.family",
    },
)

__all__ = [
    "Evaluation",
    "Forecast",
    "Forecaster",
    "Log",
    "LossForecast",
    "NeuNeuFamily",
    "Ranking",
    "Watch",
    "compute_losses",
    "evaluate",
    "forecast",
    "forecast_loss",
    "load",
    "rank",
    "read_log",
    "watch",
]
