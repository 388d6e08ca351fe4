"""Scaling laws that say how far to trust them: fit, predict, plan, compare and tune from runs."""

from fitting.comparisons import Comparison, compare
from fitting.fits import Fit, fit
from fitting.laws import Law
from fitting.planning import Plan
from fitting.predictions import Prediction
from fitting.reading import read_runs
from fitting.recipes import read_recipes
from fitting.runs import Runs
from fitting.solver import Solution, Status, solve
from fitting.sweeps import read_sweep
from fitting.tunings import Tuning, tune

__all__ = [
    "Comparison",
    "Fit",
    "Law",
    "Plan",
    "Prediction",
    "Runs",
    "Solution",
    "Status",
    "Tuning",
    "compare",
    "fit",
    "read_recipes",
    "read_runs",
    "read_sweep",
    "solve",
    "tune",
]
