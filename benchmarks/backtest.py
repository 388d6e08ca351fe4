"""Do the predictions hold? Back-tests on real tables of runs, a whole source held out at a time.

    python benchmarks/backtest.py [--json] [--draws 400]

A case fits one table's runs up to 1/reach of its largest compute, and predicts those above a third
of it. The prior is derived anew without the case's source. Errors are in ln(loss), and are averaged
within a source first. The interval score is the 80% interval's width plus ten times any miss.

The baselines are the Chinchilla law alone (`--law chinchilla`), and with a plain bootstrap. A
simulated jet law, which needs no data, then tests the intervals of the exponents.
In the JSON, `speedup` is the time of the first baseline over the method's.
"""

import dataclasses
import functools

import derive_prior
import ladders
import numpy as np
import pandas as pd
from ladders import LEVELS
from measuring import DATA, cpu_seconds, option_parser, wall_seconds

import fitting
from fitting.predict.calibration import Calibration
from fitting.tables.runs import count_distinct
from foretrain.io import compilation, terminal

PLAN_REACH = 30
FIELDS = {
    "language": lambda source: source not in ladders.OTHER_FIELDS,
    "other fields": lambda source: source in ladders.OTHER_FIELDS,
    "those without images": lambda source: source in {*ladders.OTHER_FIELDS} - {*ladders.IMAGES},
}


def predictions(predictor, runs):
    sizes = (runs.params, runs.tokens, runs.variables)
    return predictor.loss(*sizes), [predictor.interval(*sizes, runs.flops, p) for p in LEVELS]


def by_prior(fit, runs):
    return predictions(fit.predictor, runs)


def without_backtest(fit, runs):
    return predictions(dataclasses.replace(fit.predictor, backtest_widening=0), runs)


def by_law(fit, runs):
    # The table has no variable that the law takes, so the posterior is the same.
    return predictions(Calibration.of(fit.problem, fit.x, lambda _: fit.predictor), runs)


def by_bootstrap(fit, runs):
    refits = fit.problem.resample(fit.x, 200, "bootstrap", seed=0).x
    curves = fit.problem.loss(refits.T[..., None], runs.params, runs.tokens)
    ends = [np.quantile(curves, [(1 - level) / 2, (1 + level) / 2], axis=0) for level in LEVELS]
    return fit.loss(runs.params, runs.tokens), ends


METHODS = {
    "prior": by_prior,
    "no back-test": without_backtest,
    "law": by_law,
    "bootstrap": by_bootstrap,
}


def judge(case, method="prior"):
    loss, ends = METHODS[method](case.fit, case.held_out)
    errors, ends = np.log(loss / case.held_out.loss), np.log(np.array(ends) / case.held_out.loss)
    low, high = ends[LEVELS.index(0.8)]
    return {
        "table": case.table,
        "source": case.source,
        "reach": case.reach,
        "error": np.abs(errors).mean(),
        "signed_error": errors.mean(),
        "too_high": np.mean(errors > 0),
        "half_width": np.mean(high - low) / 2,
        "score": np.mean(high - low + 10 * (low.clip(min=0) - high.clip(max=0))),
    } | {
        f"coverage_{100 * level:.0f}": np.mean((below <= 0) & (above >= 0))
        for level, (below, above) in zip(LEVELS, ends, strict=True)
    }


def summarise(rows):
    """Over sources: the median error and half-width, and the mean of the rest."""
    sources = pd.DataFrame(rows).drop(columns=["table", "reach"]).groupby("source").mean()
    medians = sources[["error", "half_width"]].median().to_dict()
    return sources.mean().to_dict() | medians | {"cases": len(rows), "sources": len(sources)}


def seconds_to_answer(case, method):
    return cpu_seconds(lambda: METHODS[method](dataclasses.replace(case.fit), case.held_out))[0]


def compare(rows, seconds):
    reaches = {"all reaches": ladders.REACHES, "10x and 100x": (10, 100)}
    reaches |= {f"{r}x": (r,) for r in ladders.REACHES}
    return [
        {"name": f"{field}, {method}, {name}", "baseline": "law"}
        | {"speedup": seconds["law"] / seconds[method]}
        | summarise(chosen)
        for field, belongs in FIELDS.items()
        for method, own in rows.items()
        for name, kept in reaches.items()
        if (chosen := [row for row in own if row["reach"] in kept and belongs(row["source"])])
    ]


def named_cases(tables):
    """Each of the far targets of two ladders, whose authors fixed the split beforehand."""
    delphi, study = tables["delphi"], tables["simulated_reference"]
    splits = {"delphi": delphi.split == "isoflop", "simulated_reference": study.budget.notna()}
    for name, is_ladder in splits.items():
        runs, ladder = fitting.read_runs(tables[name]), is_ladder.to_numpy()
        fit = fitting.fit(runs.select(ladder), resamples=0)
        for flops in np.unique(runs.flops[~ladder]):
            reach = round(flops / fit.runs.flops.max())
            yield ladders.Case(name, reach, fit, runs.select(runs.flops == flops))


def plan_cases(tables):
    """For tables of IsoFLOP sweeps: the cheap runs, and the parabola through the largest sweep.

    The image tables have grids, whose equal costs are accidents.
    """
    for name, table in tables.items():
        whole = fitting.fit(table, resamples=0)
        if whole.isoflops is not None and ladders.source_of(name) not in ladders.IMAGES:
            sweep, runs = whole.isoflops.parabolas[-1], whole.runs
            part = runs.flops <= 1.02 * sweep.flops / PLAN_REACH
            if part.sum() >= 10 and count_distinct(runs.params[part]) >= 3:
                yield ladders.Case(name, PLAN_REACH, whole.part(part), runs), sweep


def price(case, sweep):
    row = {"table": case.table, "source": case.source}
    for method, prior in (("law", None), ("prior", case.fit.prior)):
        fit = dataclasses.replace(case.fit, prior=prior)
        plan = fit.plan(sweep.flops, flops_factor=case.held_out.flops_factor)
        row[method] = np.expm1(sweep.curvature * np.log(plan.params / sweep.params) ** 2)
    low, high = plan.params_as_good
    return row | {"best_in_range": float(low <= sweep.params <= high)}


def judge_metrics(case):
    observed, value, low, high = ladders.metric_outcomes(case).swapaxes(0, 1)
    return {
        "source": case.source,
        "coverage": np.mean((low <= observed) & (observed <= high)),
        "error": np.mean(np.abs(value / observed - 1)),
        "half_width": np.mean((high - low) / observed) / 2,
    }


def further_tables():
    """Three sources that played no part in choosing the predictor's form, nor in its constants."""
    sweep = pd.read_csv(DATA / "sweeps" / "steplaw.csv")
    spreadsheet = fitting.read_runs(
        DATA / "runs" / "as-found" / "misfitting_spreadsheet_dense.csv",
        params_column="N",
        tokens_column="D",
        flops_column="C",
        loss_column="C4 Eval Loss",
        best_per_cell=True,
    )
    columns = {name: getattr(spreadsheet, name) for name in ("params", "tokens", "loss")}
    best = sweep.groupby(["params", "tokens"], as_index=False).loss.min()
    quartet = pd.read_csv(DATA / "runs" / f"{ladders.KEPT_BACK}.csv")
    return {"steplaw": best, "misfitting": pd.DataFrame(columns), "quartet": quartet}


def real_tables(derivation):
    def held_out(case):
        return case.under(derivation.prior(case.source))

    cases, tables = list(map(derivation.held_out, derivation.cases)), derivation.tables
    rows = {method: [judge(case, method) for case in cases] for method in METHODS}
    further = ladders.cut(further_tables(), (3, *ladders.REACHES))
    return {
        "cases": compare(rows, {method: seconds_to_answer(cases[0], method) for method in METHODS}),
        "tables": rows["prior"],
        "targets": [judge(held_out(case)) for case in named_cases(tables)],
        "further": [
            judge(case) | {"by_law": judge(case, "law")["signed_error"]} for case in further
        ],
        "plans": [price(held_out(case), sweep) for case, sweep in plan_cases(tables)],
        "metrics": [judge_metrics(derivation.held_out(case)) for case in derivation.metric_cases],
    }


def timings():
    """Seconds to fit and predict with its back-test, once compiled."""
    random, seconds = np.random.default_rng(0), {}
    for count in (250, 2000, 20_000):
        params, tokens = 10 ** random.uniform((7, 9), (9.5, 11), (count, 2)).T
        loss = (1.7 + 400 / params**0.34 + 1500 / tokens**0.33) * random.lognormal(0, 0.005, count)
        for _ in range(2):
            work = functools.partial(fitting.fit, params, tokens, loss, resamples=0)
            seconds[count], _ = wall_seconds(lambda work=work: work().predict(7e10, 1.4e12))
    return seconds


def jet_law(draws):
    """ParticleViT's law with 0.2% noise, at ten budgets of 14 sizes. Counts intervals that hold."""
    product = 6.6e6 * 6e7 * np.logspace(-1.5, 1.5, 10)[:, None]
    params = 6.6e6 * (product / (6.6e6 * 6e7)) ** 0.21 * np.geomspace(1 / 12, 12, 14)
    params, tokens = params.ravel(), (product / params).ravel()
    exact = 0.057 * (params / 6.6e6) ** -0.23 + 0.93 * (tokens / 6e7) ** -0.06
    random, held = np.random.default_rng(0), {}
    for seed in range(draws):
        loss = exact * random.lognormal(0, 0.002, len(exact))
        for resampling in ("bootstrap", "subsample"):
            fit = fitting.fit(params, tokens, loss, resamples=200, resampling=resampling, seed=seed)
            for name, truth in (("alpha", 0.23), ("beta", 0.06)):
                low, high = fit.intervals[name]
                held.setdefault(f"{name}, {resampling}", []).append(low <= truth <= high)
    return {name: np.mean(outcomes) for name, outcomes in held.items()}


def show(title, rows, labels, shares):
    print(f"\n{title}")
    cells = [(*(r[k] for k in labels), *(f"{r[k]:.1%}" for k in shares)) for r in rows]
    terminal.print_table((*labels, *shares), cells)


def show_real(result):
    each = ("signed_error", "half_width", "coverage_80")
    show("Each case", result["tables"], ("table", "reach"), each)
    shares = ("error", "half_width", *(f"coverage_{100 * level:.0f}" for level in LEVELS))
    sources = pd.DataFrame(result["tables"]).groupby("source").mean(numeric_only=True)
    show("Each source", sources.reset_index().to_dict("records"), ("source",), (*each, "score"))
    show("Over sources", result["cases"], ("name", "cases"), (*shares, "too_high", "score"))
    show("Far targets", result["targets"], ("table", "reach"), each)
    show("Further sources", result["further"], ("table", "reach"), (*each, "by_law"))
    for title, name in (
        (f"Loss given up by a plan at {PLAN_REACH}x", "plans"),
        ("Metrics", "metrics"),
    ):
        sources = pd.DataFrame(result[name]).groupby("source").mean(numeric_only=True)
        sources.loc["mean"] = sources.mean()
        show(title, sources.reset_index().to_dict("records"), ("source",), list(sources))


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--draws", type=int, default=400)
    options = parser.parse_args()
    compilation.enable_compilation_cache()

    result = {"cases": []}
    if (DATA / "runs").is_dir():
        result = real_tables(derive_prior.Derivation())
    else:
        terminal.say("Skipping the real tables: set FORETRAIN_REFERENCE_DATA.")
    result |= {"seconds": timings(), "jet_law": jet_law(options.draws)}
    if options.json:
        terminal.print_json(result)
        return
    if result["cases"]:
        show_real(result)
    print("\nTo predict:", ", ".join(f"{n:,} runs {s:.2f} s" for n, s in result["seconds"].items()))
    held = [{"interval": name, "held": share} for name, share in result["jet_law"].items()]
    show(f"80% intervals of a jet law, {options.draws} draws", held, ("interval",), ("held",))


if __name__ == "__main__":
    main()
