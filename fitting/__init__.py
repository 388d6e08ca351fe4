"""Scaling laws that say how far to trust them: fit, predict, plan, compare and tune from runs."""

from fitting.compare.comparison import Comparison, compare
from fitting.fits import Fit, fit
from fitting.laws.forms import Law
from fitting.plan.planning import Plan
from fitting.predict.prediction import Prediction
from fitting.stats.gauss_newton import Status
from fitting.stats.solver import Solution, solve
from fitting.tables.reading import read_runs
from fitting.tables.recipes import read_recipes
from fitting.tables.runs import Runs
from fitting.tables.sweeps import read_sweep
from fitting.tune.tuning import Tuning, tune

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
