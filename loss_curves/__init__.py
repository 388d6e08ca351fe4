"""A running model's loss: where it will end, given its schedule and the runs that came before."""

from loss_curves.forecasts import LossForecast, forecast_loss
from loss_curves.watching import Watch, watch

__all__ = ["LossForecast", "Watch", "forecast_loss", "watch"]
