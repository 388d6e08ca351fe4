"""A released import path, for the `constants` of `compare`."""

from fitting.compare.gaps import GapPrior

__all__ = ["GapPrior"]
