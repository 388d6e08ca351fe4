"""Derives the prior's constants from published tables of runs.

    python benchmarks/derive_prior.py [--json] [--write]

`--write` stores them in fitting/data/prior.json. backtest.py repeats this without each source.

1. Each whole table is fitted under a vague prior. The language prior, and the general one, are the
   mean and spread of those fits over their sources, with the vague prior counted as one more.
2. A language ladder's bend overstates its floor. So that prior's floor is instead the one with
   the least error in back-tests.
3. The two widenings are the least with which intervals cover what they promise: the 50, 80 and
   95% intervals of the loss on average, at the furthest reach, where the widening matters; and
   the 80% interval of a metric, which few tables have, at all reaches.
"""

import dataclasses
from pathlib import Path

import ladders
import numpy as np
from measuring import option_parser, require_data

import fitting
from fitting.predict import priors
from fitting.predict.posterior import Posterior
from foretrain.io import compilation, paths, terminal

STORED = Path(fitting.__file__).parent / "data" / "prior.json"
# Stated, not derived: loose enough for code and for prose, and tight enough to outweigh a bend.
FLOOR_DEVIATION = 0.2
FLOORS = (0.0, 0.7)


def vague_fits(tables):
    """For each table, the kind of prior that it takes and its coefficients."""
    vague, fits = priors.Prior(priors.VAGUE, priors.VAGUE, 0, 0), {}
    for name, table in tables.items():
        runs = fitting.read_runs(table)
        kind = priors.choose_kind(runs, None)
        fits[name] = kind, Posterior.of(runs, vague, kind).coefficients
    return fits


def pooled(fits, kind):
    sources = {}
    for name, (own_kind, coefficients) in fits.items():
        if own_kind == kind:
            sources.setdefault(ladders.source_of(name), []).append(coefficients)
    belief = dict(priors.VAGUE)
    for key, (mean, deviation) in list(belief.items())[1:]:  # The level is only a unit.
        values = np.array([np.mean([fit[key] for fit in own]) for own in sources.values()])
        centre = (mean + values.sum()) / (1 + len(values))
        variance = (deviation**2 + np.sum((values - centre) ** 2)) / (1 + len(values))
        belief[key] = (round(centre, 2), round(variance**0.5, 2))
    return belief


def with_floor(prior, floor):
    language = {**prior.language, "floor": (floor, FLOOR_DEVIATION)}
    return dataclasses.replace(prior, language=language)


def best_floor(prior, cases):
    """Errors are nearly linear in the floor, so two fits of each case are enough."""
    cases = [case for case in cases if case.fit.prior == "language"]
    floors, misses = np.linspace(*FLOORS, 71), []
    for case in cases:
        runs, fits = case.held_out, [case.under(with_floor(prior, end)).fit for end in FLOORS]
        ends = [np.log(fit.predictor.loss(runs.params, runs.tokens) / runs.loss) for fit in fits]
        misses.append(np.abs(np.linspace(*ends, len(floors))).mean(axis=1))
    return round(floors[ladders.by_source(cases, misses).mean(axis=0).argmin()], 2)


def least_that_covers(cases, excess, most):
    """By bisection. `excess(case, widening)` is the share of outcomes held, less that promised."""
    low, high = 0.0, most
    for _ in range(7):
        middle = (low + high) / 2
        enough = ladders.by_source(cases, [excess(case, middle) for case in cases]).mean() >= 0
        low, high = (low, middle) if enough else (middle, high)
    return round(high, 3)


def loss_excess(case, widening):
    runs, predictor = case.held_out, dataclasses.replace(case.fit.predictor, widening=widening)
    excess = []
    for level in ladders.LEVELS:
        low, high = predictor.interval(runs.params, runs.tokens, None, runs.flops, level)
        excess.append(np.mean((low <= runs.loss) & (runs.loss <= high)) - level)
    return np.mean(excess)


def metric_excess(case, widening):
    widened = case.under(dataclasses.replace(case.fit.constants, metric_widening=widening))
    vars(widened.fit)["predictor"] = case.fit.predictor  # It does not depend on this constant.
    observed, _, low, high = ladders.metric_outcomes(widened).swapaxes(0, 1)
    return np.mean((low <= observed) & (observed <= high)) - 0.8


def derive(fits, cases, metric_cases, without=None):
    fits = {name: fit for name, fit in fits.items() if ladders.source_of(name) != without}
    cases, metric_cases = (
        [c for c in each if c.source != without] for each in (cases, metric_cases)
    )
    prior = priors.Prior(pooled(fits, "language"), pooled(fits, "general"), 0, 0)
    prior = with_floor(prior, best_floor(prior, cases))
    furthest = [case.under(prior) for case in cases if case.reach == max(ladders.REACHES)]
    widening = least_that_covers(furthest, loss_excess, 0.128)
    prior = dataclasses.replace(prior, widening=widening)
    widening = least_that_covers([c.under(prior) for c in metric_cases], metric_excess, 0.64)
    return dataclasses.replace(prior, metric_widening=widening)


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    require_data("runs")
    compilation.enable_compilation_cache()
    tables = ladders.loss_tables()
    prior = derive(vague_fits(tables), ladders.cut(tables), ladders.cut(ladders.metric_tables()))
    document = {"format_version": priors.FORMAT_VERSION, "tables": " ".join(tables)}
    document |= {name: getattr(prior, name) for name in priors.DERIVED}
    if options.write:
        paths.write_json(STORED, document)
    if options.json:
        terminal.print_json({"cases": [], **document})
        return
    rows = [
        (key, *("{:.2f} ± {:.2f}".format(*document[kind][key]) for kind in priors.KINDS))
        for key in priors.VAGUE
    ]
    terminal.print_table(("", *priors.KINDS), rows)
    print(
        f"\nWidening: {prior.widening} of the fall in loss, {prior.metric_widening} for a metric."
    )


if __name__ == "__main__":
    main()
