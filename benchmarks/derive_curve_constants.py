"""Derives the loss forecaster's constants from real curves, with each source left out in turn.

    python benchmarks/derive_curve_constants.py

The law's six constants minimise the forecast error, every set of ten runs or more weighing the
same. The rest come from the errors that each source has when the law was fitted without it. The
band's two sizes make it hold 80% of them, and the others maximise their likelihood. Sources are not
labelled in that, so that the distances learn to tell them apart.
It writes the constants from all sources to loss_curves/data/constants.json, and the others beside
itself.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
from real_curves import SOURCES, read_set
from scipy import optimize, special

import foretrain
from fitting.stats.intervals import NORMAL_80
from loss_curves import constants as shipped
from loss_curves import errors as error_model
from loss_curves.constants import Constants
from loss_curves.law import extrapolate
from loss_curves.reading import Losses, read_curves
from loss_curves.schedules.plans import Planner

STORED = Path(__file__).with_name("curve_constants.json")
SEEN = (0.1, 0.2, 0.33, 0.55)
GROSS = 2.5  # Deviations.
MOST_RUNS = 30  # Of a set.
# Three runs, far larger than the rest, on which nothing is chosen, and one that gets no band.
UNUSED = ("olmo2", "hf_finetune")
FEWEST_RUNS = 10  # A smaller set weighs less.
# Round starting values, so that a fold does not start from what all the sources gave.
LAW = {"excess": 0.08, "rate_power": 0.7, "exponent": 0.5, "misfit": 1e-3, "early_misfit": 0.01}
LAW |= {"lag": 0.005}
SIZES = {"gain_error": 0.25, "trend_error": 0.1}
ERRORS = {"least_error": 1e-3, "similar_length": 4.0}
ERRORS |= {"similar_share": 0.7, "twin_share": 0.8, "shape_length": 0.3, "peak_length": 1.0}
ERRORS |= {"steps_length": 1.0, "warmup_length": 1.0, "level_length": 0.1}
ERRORS |= {"slope_length": 0.3}
START = Constants(**LAW, **SIZES, **ERRORS)


def curves_of(name):
    """As a forecast reads them. A run with no logged rates gets the schedule that is assumed."""
    losses, rates, _ = read_set(name)
    log, planner = foretrain.read_log(losses), Planner.of(rates if len(rates) else None)
    found = Losses.of(log, None)
    ends = {run: step[-1] for run, (step, _) in found.series.items() if run not in found.diverged}
    curves = list(read_curves(log, found, ends, planner, None).running.values())
    curves = [curve for curve in curves if curve.log_loss[-1] < curve.log_loss[0]]
    return [curves[k] for k in np.random.default_rng(0).permutation(len(curves))[:MOST_RUNS]]


def stages(seen):
    return seen + (1 - seen) * np.array([0.45, 0.75, 1])


def usable(curves, seen):
    def values(curve):
        is_seen = curve.step <= seen * curve.step[-1]
        return np.sum((curve.step >= curve.schedule.warmup) & is_seen)

    return [curve for curve in curves if values(curve) >= 3]


def moved(constants, start, logs):
    """Shares move in logits, and the rest in logarithms."""
    values = {
        name: special.expit(special.logit(value) + log) if "share" in name else value * np.exp(log)
        for (name, value), log in zip(start.items(), logs, strict=True)
    }
    return dataclasses.replace(constants, **{name: float(v) for name, v in values.items()})


def fit_law(sets):
    cases = [
        (curve.until(seen * curve.step[-1]), stages(seen) * curve.step[-1], curve, len(curves))
        for curves in sets
        for seen in SEEN
        for curve in usable(curves, seen)
    ]
    truth = np.array([np.interp(steps, c.step, c.log_loss) for _, steps, c, _ in cases])
    weights = np.array([[1 / max(count, FEWEST_RUNS) / len(sets)] for *_, count in cases])
    weights /= [[cut.strangeness] for cut, *_ in cases]

    def residuals(logs):
        constants = moved(START, LAW, logs)
        errors = [extrapolate(cut, steps, constants).log_loss for cut, steps, *_ in cases] - truth
        # Their squares add up to a smoothed absolute error, in percent.
        robust = errors * np.sqrt(100 * weights / (np.hypot(errors, 0.003) + 0.003))
        return np.r_[robust.ravel(), 0.3 * logs]

    found = optimize.least_squares(residuals, np.zeros(len(LAW)), ftol=1e-3, diff_step=1e-3)
    return moved(START, LAW, found.x)


def fit_errors(law, sets, laws):
    """`laws` has, for each of `sets`, constants that were fitted without its source."""
    slices, weights = [], []
    for seen in SEEN:
        parts = [
            error_model.backtests(usable(curves, seen), seen, stages(seen), constants)
            for curves, constants in zip(sets, laws, strict=True)
            if usable(curves, seen)
        ]
        inputs = {name: np.hstack([p[0][name] for p in parts]) for name in parts[0][0]}
        slices.append((inputs, np.hstack([p[1] for p in parts])))
        counts = [errors.shape[1] for _, errors in parts]
        # A strange run's band is wider by a factor of its own.
        cuts = [c.until(seen * c.step[-1]) for curves in sets for c in usable(curves, seen)]
        strange = np.array([cut.strangeness for cut in cuts])
        weights.append(np.repeat(1 / np.maximum(counts, FEWEST_RUNS), counts) / strange)

    def deviations(inputs, constants):
        return np.sqrt(error_model.variance_of(inputs, constants))

    def pinball(logs):
        """Of the 80% quantile of the errors' size. Wide bands count no more than narrow ones."""
        total = 0
        for (inputs, errors), weight in zip(slices, weights, strict=True):
            over = np.abs(errors) - NORMAL_80 * deviations(inputs, moved(law, SIZES, logs))
            total += np.sum(weight * over * (0.8 - (over < 0)) / deviations(inputs, START))
        return total

    law = moved(law, SIZES, optimize.minimize(pinball, [0.1, 0.1], method="Powell").x)
    # A few gross misses must not decide how runs share their errors.
    limits = [GROSS * deviations(inputs, law) for inputs, _ in slices]
    slices = [(at, e.clip(-most, most)) for (at, e), most in zip(slices, limits, strict=True)]

    def cost(logs):
        constants = moved(law, ERRORS, logs)
        total = -2 * sum(
            error_model.process_of(*each, constants).log_evidence.sum() for each in slices
        )
        # The slices are of the same runs, so together they count as one.
        return total / (3 * len(SEEN)) + np.sum(logs**2)

    found = optimize.minimize(cost, np.zeros(len(ERRORS)), method="L-BFGS-B", tol=1e-5)
    return moved(law, ERRORS, found.x)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    sets = {name: curves_of(name) for name in SOURCES if name not in UNUSED}
    laws = {
        out: fit_law([curves for name, curves in sets.items() if SOURCES[name] != out])
        for out in ("none", *dict.fromkeys(map(SOURCES.get, sets)))
    }
    folds = {}
    for out, law in laws.items():
        names = [name for name in sets if SOURCES[name] != out]
        constants = fit_errors(law, [sets[n] for n in names], [laws[SOURCES[n]] for n in names])
        folds[out] = {k: float(f"{v:.3g}") for k, v in dataclasses.asdict(constants).items()}
        print(out, folds[out])
    document = {"format_version": shipped.FORMAT_VERSION, "constants": folds.pop("none")}
    shipped.STORED.write_text(json.dumps(document, indent=2) + "\n")
    STORED.write_text(json.dumps(folds, indent=1) + "\n")


if __name__ == "__main__":
    main()
