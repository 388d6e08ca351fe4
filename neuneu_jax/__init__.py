"""NeuNeu: where a running model's loss and benchmark scores will end, and which run will win."""

from neuneu_jax.curves.forecasts import LossForecast, forecast_loss
from neuneu_jax.curves.watching import Watch, watch
from neuneu_jax.evaluation.scoring import Evaluation, evaluate
from neuneu_jax.family import NeuNeuFamily
from neuneu_jax.forecasting.forecaster import Forecaster
from neuneu_jax.forecasting.forecasts import Forecast, forecast
from neuneu_jax.forecasting.loading import load
from neuneu_jax.forecasting.ranking import Ranking, rank
from neuneu_jax.logs import Log, read_log
from neuneu_jax.logs.language_model import compute_losses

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
