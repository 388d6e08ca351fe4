"""Parametric scaling laws: their forms, their fit and bootstrap, IsoFLOPs and diagnostics."""

from fitting.laws.forms import Law

__all__ = ["Law"]
