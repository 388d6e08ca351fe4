"""Derives the prior's constants from published tables of runs.

    python benchmarks/derive_prior.py [--json] [--write]

`--write` stores them in fitting/data/prior.json. backtest.py derives them without each source.

1. Each whole table is fitted under a vague prior. A law's prior is the mean and spread of those
   fits over its sources, with the vague prior counted as one more. Outside language, each fit is
   also read at the best runs of its table's cheaper parts, where more of the loss is still to go.
2. A language ladder's bend overstates its floor. So that prior's floor is instead the one with
   the least error in back-tests.
3. Each widening is the least with which intervals cover what they promise. That of the loss is set
   on the 50, 80 and 95% intervals of language models at the furthest reach, where it matters.
   That of a metric, which few tables have, is set on the 80% interval at all reaches.

In steps 2 and 3, each back-test runs under laws that were derived without its own source.
"""

import dataclasses
import functools
from pathlib import Path

import ladders
import numpy as np
from measuring import option_parser, require_data
from scipy.special import log_expit

import fitting
from fitting.predict import priors
from fitting.predict.posterior import PilotFit, Posterior, thinned
from foretrain.io import compilation, paths, terminal

STORED = Path(fitting.__file__).parent / "data" / "prior.json"
VAGUE = priors.Prior(priors.VAGUE, priors.VAGUE, 0, 0)
SHAPE = ("floor", "balance", "exponent", "tilt", "coupling")
# Stated, not derived: loose enough for code and for prose, and tight enough to outweigh a bend.
FLOOR_DEVIATION = 0.2
FLOORS = np.linspace(0, 0.7, 71)
# That of the loss is never zero, because users reach further than any table here.
WIDENINGS = {"widening": np.linspace(0.03, 0.12, 7), "metric_widening": np.linspace(0, 0.64, 9)}


def law_of(source):
    if source in ladders.LEAVE_A_PLATEAU:
        return "plateau"
    return "general" if source in ladders.OTHER_FIELDS else "language"


def shape_at(x, log_params, log_tokens):
    """The `SHAPE` of the same law, about another origin."""
    _, floor, balance, exponent, tilt, coupling, *_ = x.T
    k = np.exp(coupling)
    size = log_expit(balance) - np.exp(exponent + tilt / 2) * log_params / k
    data = log_expit(-balance) - np.exp(exponent - tilt / 2) * log_tokens / k
    return np.array([floor - k * np.logaddexp(size, data), size - data, exponent, tilt, coupling])


def vague_shapes(name, table):
    """(origins, coefficients)."""
    is_language = law_of(ladders.source_of(name)) == "language"
    runs = fitting.read_runs(table)
    fit = Posterior.unchecked(runs, VAGUE, "language" if is_language else "general")
    parts = [] if is_language else ladders.cut({name: table}, (10, 100))
    origins = [PilotFit.of(thinned(case.fit.runs), VAGUE).origin for case in parts]
    shifts = np.array([fit.pilot.origin, *origins]) - fit.pilot.origin
    return np.array([shape_at(fit.model.x, *shift) @ fit.average.weights for shift in shifts])


def with_floor(prior, floor):
    language = {**prior.language, "floor": (round(floor, 2), FLOOR_DEVIATION)}
    return dataclasses.replace(prior, language=language)


def with_widenings(case, **widenings):
    """The same case, with nothing fitted again."""

    def widened(posterior):
        backtest = posterior.backtest
        backtest = backtest and backtest._replace(earlier=widened(backtest.earlier))
        posterior = dataclasses.replace(posterior, prior=changed.fit.constants)
        return posterior.checked_by(backtest) if backtest else posterior

    changed = case.under(dataclasses.replace(case.fit.constants, **widenings))
    vars(changed.fit)["predictor"] = widened(case.fit.predictor)
    return changed


def surplus(name, case):
    """The share of outcomes that the case's intervals hold, less the share that they promise."""
    runs = case.held_out
    if name == "metric_widening":
        observed, _, low, high = ladders.metric_outcomes(case).swapaxes(0, 1)
        return np.mean((low <= observed) & (observed <= high)) - 0.8
    predictor, shares = case.fit.predictor, []
    for level in ladders.LEVELS:
        low, high = predictor.interval(runs.params, runs.tokens, runs.variables, runs.flops, level)
        shares.append(np.mean((low <= runs.loss) & (runs.loss <= high)) - level)
    return np.mean(shares)


def mean_without(source, values):
    """`values` has an array for each case. Cases are averaged within their source first."""
    kept = {case: own for case, own in values.items() if case.source != source}
    return ladders.by_source(kept, list(kept.values())).mean(axis=0)


class Derivation:
    """Does the fits once, so that `prior` can leave any source out at little cost."""

    def __init__(self):
        self.tables = ladders.loss_tables()
        self.shapes = {name: vague_shapes(name, table) for name, table in self.tables.items()}
        cases = ladders.cut(self.tables)
        self.floor_errors = {case: self._floor_errors(case) for case in cases if case.is_language}
        self.cases, corpora = (
            [case.under(self.laws(case.source)) for case in each]
            for each in (cases, ladders.cut(ladders.corpus_tables()))
        )
        self.metric_cases = list(filter(ladders.has_metrics, [*self.cases, *corpora]))
        furthest = [c for c in self.cases if c.is_language and c.reach == max(ladders.REACHES)]
        self.surpluses = {
            name: {c: [surplus(name, with_widenings(c, **{name: w})) for w in grid] for c in own}
            for (name, grid), own in zip(
                WIDENINGS.items(), (furthest, self.metric_cases), strict=True
            )
        }

    def prior(self, without=None):
        widenings = {}
        for name, grid in WIDENINGS.items():
            held = mean_without(without, self.surpluses[name])
            widenings[name] = round(float(np.interp(0, held + 1e-9 * grid, grid)), 3)
        return dataclasses.replace(self.laws(without), **widenings)

    def held_out(self, case):
        """One of `cases` or `metric_cases`, under the prior that never saw its source."""
        prior = self.prior(case.source)
        return with_widenings(case, **{name: getattr(prior, name) for name in WIDENINGS})

    def laws(self, without):
        floor = FLOORS[mean_without(without, self.floor_errors).argmin()]
        return with_floor(self._pooled(without), float(floor))

    def _pooled(self, without):
        return dataclasses.replace(VAGUE, **{law: self._law(law, without) for law in priors.LEARNT})

    def _law(self, law, without):
        sources = {}
        for name, shapes in self.shapes.items():
            source = ladders.source_of(name)
            if law_of(source) == law and source not in (without, ladders.SIMULATED):
                sources.setdefault(source, []).extend(shapes)
        mean, deviation = np.transpose([priors.VAGUE[key] for key in SHAPE])
        centre = np.mean([mean, *(np.mean(own, axis=0) for own in sources.values())], axis=0)
        squares = (np.mean((own - centre) ** 2, axis=0) for own in sources.values())
        spread = np.sqrt(np.mean([deviation**2, *squares], axis=0))
        return dict(zip(SHAPE, np.transpose([centre, spread]).round(2).tolist(), strict=True))

    def _floor_errors(self, case):
        """Errors are nearly linear in the floor, so two fits are enough."""
        runs, pooled = case.held_out, self._pooled(case.source)
        fit = functools.partial(Posterior.unchecked, case.fit.runs, kind="language")
        ends = [fit(with_floor(pooled, floor)) for floor in FLOORS[[0, -1]]]
        errors = [np.log(end.loss(runs.params, runs.tokens) / runs.loss) for end in ends]
        return np.abs(np.linspace(*errors, len(FLOORS))).mean(axis=1)

    def document(self):
        prior = self.prior()
        document = {"format_version": priors.FORMAT_VERSION, "tables": " ".join(self.tables)}
        return document | {name: getattr(prior, name) for name in priors.DERIVED}


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    require_data("runs")
    compilation.enable_compilation_cache()
    document = Derivation().document()
    if options.write:
        paths.write_json(STORED, document)
    if options.json:
        terminal.print_json({"cases": [], **document})
        return
    rows = [
        (key, *("{:.2f} ± {:.2f}".format(*document[law][key]) for law in priors.LEARNT))
        for key in SHAPE
    ]
    terminal.print_table(("", *priors.LEARNT), rows)
    print("\n" + ", ".join(f"{name} {document[name]}" for name in WIDENINGS))


if __name__ == "__main__":
    main()
