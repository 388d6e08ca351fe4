"""A released import path, for the `constants` of `tune`."""

from fitting.tune.response_surface import TuningPrior

__all__ = ["TuningPrior"]
