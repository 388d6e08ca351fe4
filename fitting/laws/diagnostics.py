"""Reasons to distrust a fit, in plain words."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fitting.laws.law_fit import LawFit
from fitting.stats.arrays import Floats
from fitting.stats.gauss_newton import Status
from fitting.stats.outliers import noise_limit
from fitting.tables.runs import count_distinct
from foretrain.io.errors import listing

_MISFIT = 0.03
_MIN_DISTINCT = 4


def outliers(residuals: Floats) -> NDArray[np.intp]:
    """Runs that miss by over 3% and by over 6 robust deviations, the worst first."""
    miss = np.abs(residuals)
    order = np.argsort(-miss)
    return order[miss[order] > max(0.03, noise_limit(miss))]


def _misfit(fit: LawFit) -> Iterator[str]:
    runs, residuals = fit.runs, fit.residuals
    missed = np.quantile(np.abs(residuals), 0.8, method="lower")
    if missed > _MISFIT:
        repeats = runs.unique_tokens is not None and np.any(runs.unique_tokens < runs.tokens)
        remedy = (
            "These runs repeat their data. Predictions allow for it, or try --law data-constrained."
            if repeats and not fit.problem.law.uses_unique_tokens
            else "Look at the residuals, and leave out runs of another recipe with --where."
        )
        yield f"The law misfits: it misses a fifth of the runs by over {missed:.1%}. {remedy}"
    worst = outliers(residuals)
    if len(worst):
        named = [f"{runs.names[i]} ({np.expm1(-residuals[i]):+.1%})" for i in worst]
        yield (
            f"Outlying runs, with their loss against the law's: {listing(named, 8)}. Check "
            "whether they diverged, were too short or were badly tuned."
        )


def _sweep(fit: LawFit) -> Iterator[str]:
    runs = fit.runs
    cell = np.unique(runs.design, axis=0, return_inverse=True)[1].ravel()
    best, worst = np.full(cell.max() + 1, np.inf), np.zeros(cell.max() + 1)
    np.minimum.at(best, cell, runs.loss)
    np.maximum.at(worst, cell, runs.loss)
    gaps = (worst / best - 1)[np.bincount(cell) > 1]
    if len(gaps) >= 3 and np.median(gaps) > 0.05:
        yield (
            f"Runs of the same size and data typically differ by {np.median(gaps):.0%} in loss. "
            "If they are a learning-rate sweep, the poor ones bias the law: use --best-per-cell."
        )


def _design(fit: LawFit) -> Iterator[str]:
    runs = fit.runs
    if len(runs) < 2 * fit.problem.free:
        yield (
            f"There are only {len(runs)} runs for {fit.problem.free} free coefficients, so the "
            "coefficients and their intervals mean little. Add runs, or hold some with --pin."
        )
    for values, noun in ((runs.params, "model sizes"), (runs.tokens, "amounts of data")):
        if (count := count_distinct(values)) < _MIN_DISTINCT:
            yield (
                f"Too few {noun}: with {count}, the law's dependence on them cannot be checked. "
                f"Use at least {_MIN_DISTINCT}, spread over a factor of ten or more."
            )
    size, data = np.log(runs.params), np.log(runs.tokens)
    if min(np.ptp(size), np.ptp(data)) > 0.03 and abs(np.corrcoef(size, data)[0, 1]) > 0.97:
        yield (
            "Params and tokens move together in these runs, so their effects cannot be told apart "
            "and the best size is unknown. Train some sizes on much more or much less data."
        )
    if runs.params.max() < 100 and not runs.warnings:
        yield (
            f"The largest model has {runs.params.max():g} parameters. If the column is in "
            "millions, title it like 'params (M)', or compute will be miscounted."
        )


def _bounds(fit: LawFit) -> Iterator[str]:
    problem = fit.problem
    if not fit.floor_resolved:
        limit = "A fit with resamples gives an upper limit."
        if fit.floor_limit is not None:
            limit = f"It is at most {fit.floor_limit:.3g} ({(1 + fit.level) / 2:.0%} upper limit)."
        yield (
            f"The floor E is not resolved: the runs also fit with E on its bound of zero. {limit} "
            "Add larger runs, or hold it with --pin."
        )
    lower, upper = problem.law.bounds(problem.pins)
    for name, value, *ends in zip(problem.law.ranges, fit.x, lower, upper, strict=True):
        already_said = name == "E" and not fit.floor_resolved
        if value in ends and name not in problem.pins and not already_said:
            yield (
                f"{name} is on its bound, at {fit.law[name]:.3g}: these runs do not determine it. "
                "Widen the range of runs, or hold it with --pin."
            )


def _solver(fit: LawFit) -> Iterator[str]:
    if fit.status != Status.CONVERGED:
        yield (
            f"The fit did not converge ({fit.status.name.lower().replace('_', ' ')}), so a better "
            "one may exist. Hold a coefficient that the runs do not determine with --pin."
        )
    failed, count = np.sum(fit.refits.status != Status.CONVERGED), len(fit.refits.status)
    if failed > 0.02 * count:
        yield (
            f"{failed:,} of {count:,} refits did not converge, so the coefficients' intervals may "
            "be too narrow. Hold a coefficient with --pin."
        )
    if count and fit.resampling == "subsample":
        yield (
            "Intervals from 80% subsamples, as in the ParticleViT paper, are about half as wide as "
            "they should be. Use them only to compare with it."
        )
    if 0 < count < 50:
        yield f"{count} resamples are too few for steady intervals. Use several hundred."


def _isoflops(fit: LawFit) -> Iterator[str]:
    if fit.isoflops is not None and "params_exponent" in fit.derived:
        law, parabolas = fit.derived["params_exponent"], fit.isoflops.params_exponent
        if abs(law - parabolas) > 0.15:
            yield (
                f"The best size grows as compute^{law:.2f} by the law, but as "
                f"compute^{parabolas:.2f} by IsoFLOP parabolas. Treat a planned size with caution."
            )


def diagnose(fit: LawFit, unused: Sequence[str]) -> list[str]:
    """`unused` are warnings of columns that matter, which would also explain a misfit."""
    checks = (*(() if unused else (_misfit, _sweep)), _design, _bounds, _solver, _isoflops)
    return [*fit.runs.warnings, *unused, *(message for check in checks for message in check(fit))]
