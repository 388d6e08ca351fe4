"""Scores `compare` and `tune` on published tables, beside simple baselines. Four CPU minutes.

Each large run is predicted from runs at least ten times cheaper. "Shipped" has the constants that
the commands use. "Held out" chooses them among a grid, for each source by the other sources alone.
The kept-back tables played no part in choosing the methods' form or their constants.
"""

import dataclasses
import functools
import itertools
import json

import numpy as np
import pandas as pd
from measuring import DATA, option_parser, require_data

import fitting
from fitting.compare.gaps import Gap, GapPrior
from fitting.predict.posterior import Posterior
from fitting.predict.priors import choose_kind, shipped_prior
from fitting.stats.outliers import DIVERGED
from fitting.tune.response_surface import TuningPrior
from foretrain.io import terminal

REACH, CLEAR, FEWEST_CELLS = 10, 0.003, 5
CELL = ["params", "tokens"]
GAP_PRIORS = [
    GapPrior(fading=fading, trend=(most / 30, most))
    for fading, most in itertools.product((0, 0.3, 0.6), (0.1, 0.3, 1))
]
DRIFTS = (0, 0.015, 0.03, 0.06)
TUNING_PRIORS = [
    TuningPrior(rate_by_size=(by_size, 0.2), rate_by_data=(by_data, 0.15))
    for by_size, by_data in itertools.product((-0.3, -0.5, -0.7), (0, 0.1, 0.2, 0.3))
]
SIDES = np.array([0, -1, 1])
ALL = "all four"


def read(name):
    table = pd.read_csv(DATA / f"{name}.csv")
    return table.assign(flops=6.0 * table.params * table.tokens)


def joined(prefix, *recipes):
    return pd.concat(read(f"runs/{prefix}_{name}").assign(recipe=name) for name in recipes)


def jet_taggers():
    """Their five sizes agree only to 13%, so each takes the transformer's count."""
    table = joined("other_fields/jets", "transformer", "part", "gn3").reset_index(drop=True)
    sizes = np.unique(table.params[table.recipe == "transformer"])
    rank = table.groupby("recipe").params.rank(method="dense").astype(int) - 1
    return table.assign(params=sizes[rank], flops=6.0 * sizes[rank] * table.tokens)


def cheaper(table, flops, reach=REACH):
    return table[table.flops <= 1.0001 * flops / reach]


# Comparing


def pair_cases(table, column="loss"):
    """A pair's targets are its shared cells within a factor of 3 of its largest."""
    cells = table.pivot_table(column, [*CELL, "flops"], "recipe")
    for first, second in itertools.combinations(cells, 2):
        shared = cells[[first, second]].dropna().reset_index()
        for _, target in shared[shared.flops >= shared.flops.max() / 3].iterrows():
            if len(small := cheaper(shared, target.flops)) >= FEWEST_CELLS:
                top = small[small.flops >= small.flops.max() / 1.02]
                top = top.loc[(top[first] + top[second]).idxmin()]
                yield first, second, target, top[second] - top[first]


def compare_pairs(source, table, grid=()):
    """A row for each case and method: the `truth`, and the predicted `middle`, `low` and `high`."""

    @functools.cache
    def compared(baseline, params, tokens):
        small = cheaper(table, 6 * params * tokens)
        return fitting.compare(small, "recipe", baseline=baseline, params=params, tokens=tokens)

    @functools.cache
    def alone(recipe, params, tokens):
        runs = fitting.read_runs(cheaper(table[table.recipe == recipe], 6 * params * tokens))
        predictor = Posterior.of(runs, shipped_prior(), choose_kind(runs, None))
        at = np.array([[params], [tokens], [tokens], [6 * params * tokens]])
        return predictor.loss(*at[:2])[0], np.ptp(predictor.interval(*at, 0.8)) / 2

    rows = []
    for first, second, target, kept in pair_cases(table):
        comparison = compared(first, target.params, target.tokens)
        ours = comparison[second]
        losses, widths = np.transpose([alone(r, *target[CELL]) for r in (first, second)])
        methods = {
            "largest small scale": (kept, np.nan, np.nan),
            "two predictions": losses[1] - losses[0] + np.hypot(*widths) * SIDES,
            "shipped": (ours.difference, ours.difference_low, ours.difference_high),
        }
        rival = next(each for each in comparison.field.recipes if each.name == second)
        base, place = comparison[first], np.log([[target.params], [target.tokens]])
        for prior in grid:
            gap = Gap.of(rival.gap.pairs, prior)
            for drift in DRIFTS:
                # As `ComparisonModel.difference`, with the baseline's interval found once.
                mean, deviation = dataclasses.replace(
                    gap, prior=dataclasses.replace(prior, drift=drift)
                ).predict(place)
                half = np.hypot(1.2816 * deviation, mean * np.log(base.high / base.low) / 2)
                methods[grid.index(prior), drift] = base.loss * np.expm1(mean + half * SIDES)
        truth = target[second] - target[first]
        rows += [(source, method, truth, *answer) for method, answer in methods.items()]
    return scored(rows)


def scored(rows):
    rows = pd.DataFrame(rows, columns=["source", "method", "truth", "middle", "low", "high"])
    covered = rows.truth.between(rows.low, rows.high).where(rows.low.notna()).astype(float)
    return rows.assign(error=(rows.middle - rows.truth).abs(), covered=covered)


def hold_out_gaps(rows, source):
    """The prior of lowest errors on the others, and then the drift that covers nearest 80%."""
    others = rows[rows.source != source].groupby(["method", "source"], sort=False)
    errors, coverage = others.error.median(), others.covered.mean()
    score = {method: np.log(own).mean() for method, own in errors.groupby(level=0, sort=False)}
    covers = {method: own.mean() for method, own in coverage.groupby(level=0, sort=False)}
    index = min(range(len(GAP_PRIORS)), key=lambda i: score[i, 0])
    chosen = index, min(DRIFTS, key=lambda drift: abs(covers[index, drift] - 0.8))
    own = rows[(rows.source == source) & rows.method.map(lambda method: method == chosen)]
    return own.assign(method="held out")


def summarise_pairs(rows, least=CLEAR):
    for (source, method), own in rows.groupby(["source", "method"], sort=False):
        clear = own[own.truth.abs() > least]
        yield {
            "name": f"compare {source}",
            "method": method,
            "cases": len(own),
            "right order": f"{(clear.truth * clear.middle > 0).sum()} of {len(clear)}",
            "median error": own.error.median(),
            "80% covers": own.covered.mean(),
            "median width": (own.high - own.low).median(),
        }


def comparing():
    tables = {
        "architectures": read("recipes/complexkda_architectures"),
        "optimisers": read("recipes/fantastic_optimisers"),
        "corpora": read("recipes/kempner_corpora"),
        "jet taggers": jet_taggers(),
    }
    rows = pd.concat(compare_pairs(*named, GAP_PRIORS) for named in tables.items())
    held_out = [hold_out_gaps(rows, source) for source in tables]
    rows = pd.concat([rows[rows.method.map(lambda method: isinstance(method, str))], *held_out])
    rows = rows.sort_values("source", kind="stable")
    gadre = compare_pairs(
        "Gadre's corpora", joined("overtraining", "c4", "redpajama", "refinedweb")
    )
    schedules = pd.read_csv(DATA / "curves/epfl_ladder_slimpajama_schedules.csv")
    schedules = schedules.assign(recipe=schedules["shape"], loss=schedules.final_full_loss)
    schedules["tokens"] = schedules.total_steps * schedules.batch
    schedules["flops"] = 6.0 * schedules.params * schedules.tokens
    kept_back = [
        compare_pairs("kept back: schedules", schedules[[*CELL, "flops", "recipe", "loss"]]),
        compare_pairs("Porian's corpora", joined("porian", "owt2", "refinedweb")),
    ]
    return list(summarise_pairs(pd.concat([rows, rows.assign(source=ALL), gadre, *kept_back])))


def compare_scores(source, column, small, large):
    """Pairs of recipes that have both the largest of the `small` runs and the `large` one."""
    top = small[small.flops >= small.flops.max() / 1.02].groupby("recipe")[column].mean()
    truths, rows = large.groupby("recipe")[column].mean(), []
    names = [name for name in truths.index if name in top.index]
    recipes = fitting.read_recipes(small[small.recipe.isin(names)], "recipe", metric=column)
    for index, first in enumerate(names[:-1]):
        comparison = fitting.compare(recipes, baseline=first, **large[CELL].iloc[0])
        for second in names[index + 1 :]:
            ours, truth = comparison[second], truths[second] - truths[first]
            interval = ours.difference_low, ours.difference_high
            rows.append(("largest small scale", truth, top[second] - top[first], np.nan, np.nan))
            rows.append(("shipped", truth, ours.difference, *interval))
    return summarise_pairs(scored([(source, *row) for row in rows]), least=0)


def scores():
    """DCLM's runs with like settings: one rate and weight decay for each size."""
    table = read("recipes/dclm_corpora")
    is_large = table.params > 5e9
    table = table[
        np.isclose(table.lr, np.where(is_large, 0.0003, 0.003))
        & np.isclose(table.weight_decay, np.where(is_large, 0.33, 0.033))
    ][[*CELL, "flops", "recipe", "core"]]
    large = table[(table.params > 5e9) & (table.tokens < 2e11)]
    return [
        row
        for name, reach in (("from 412M", 100), ("from 1.4B", REACH))
        for row in compare_scores(
            f"DCLM's score, {name}", "core", cheaper(table, large.flops.max(), reach), large
        )
    ]


# Tuning


def price_on_a_grid(cell, lr, batch):
    """The share of the loss that the nearest run gives up."""
    nearest = np.hypot(np.log(cell.lr / lr), np.log(cell.batch / batch)).idxmin()
    return cell.loss[nearest] / cell.loss.min() - 1


def price_on_a_cross(cell, lr, batch):
    """The costs along the two arms add up."""
    centre = cell[cell.changed == "none"].loss.iloc[0]
    loss = centre
    for column, changed, value in (
        ("lr", "learning_rate", lr),
        ("batch", "train_batch_size", batch),
    ):
        arm = cell[cell.changed.isin(["none", changed])]
        loss += arm.loss[np.log(arm[column] / value).abs().idxmin()] - centre
    return loss / cell.loss.min() - 1


def keep(small, params, tokens):
    swept = small.groupby(CELL).filter(lambda cell: len(cell) > 1)
    top = swept[swept.flops == swept.flops.max()]
    return top.loc[top.loss.idxmin(), ["lr", "batch"]]


def middles(small, params, tokens):
    """Power laws through the middle of each cell's runs within 0.25%, with a ridge."""
    swept = small.groupby(CELL).filter(lambda cell: len(cell) > 1)
    near = swept[swept.loss <= 1.0025 * swept.groupby(CELL).loss.transform("min")]
    logs = np.log(near[[*CELL, "lr", "batch"]]).groupby(CELL).mean().reset_index()
    target, answer = pd.Series(np.log([params, tokens]), CELL), []
    for column, powers in (("lr", {"params": -0.5, "tokens": 0}), ("batch", {"tokens": 0.5})):
        x, y = logs[list(powers)] - logs[list(powers)].mean(), logs[column] - logs[column].mean()
        pull = x.T @ y + 0.25 * pd.Series(powers)
        slopes = np.linalg.solve(x.T @ x + 0.25 * np.eye(len(powers)), pull)
        answer.append(np.exp(logs[column].mean() + (target - logs.mean())[list(powers)] @ slopes))
    return answer


def tune_cells(source, cases, price, grid=()):
    """`cases` are a sweep of small runs and a large cell."""
    rows = []
    for small, cell in cases:
        sweep, target = fitting.read_sweep(small), cell[CELL].iloc[0]
        ours = fitting.tune(sweep, **target)
        methods = {"keep": keep(small, *target), "middles": middles(small, *target)}
        methods["shipped"] = ours.lr, ours.batch
        for index, prior in enumerate(grid):
            other = fitting.tune(sweep, **target, constants=prior)
            methods[index] = other.lr, other.batch
        for method, setting in methods.items():
            claimed = ours.probability_within if method == "shipped" else np.nan
            rows.append((source, method, price(cell, *setting), claimed))
    return pd.DataFrame(rows, columns=["source", "method", "given_up", "claimed"])


def cells_of(table):
    return [cell for _, cell in table.groupby([*table.columns.intersection(["recipe"]), *CELL])]


def tuning():
    steplaw, optimisers = read("sweeps/steplaw"), read("sweeps/fantastic_optimisers")
    optimisers = optimisers[optimisers.changed.isin(["none", "learning_rate", "train_batch_size"])]
    schedules = read("sweeps/epfl_lr_by_schedule")
    largest = cells_of(steplaw[steplaw.flops > 1e20])

    def own(table, cell, reach=REACH):
        return cheaper(table[table.recipe == cell.recipe.iloc[0]], cell.flops.iloc[0], reach), cell

    each = [(cheaper(steplaw, cell.flops.iloc[0]), cell) for cell in largest]
    seven = [(cheaper(steplaw, steplaw.flops.max()), cell) for cell in largest]
    crosses = cells_of(optimisers[optimisers.flops > 1e20])
    crosses = [own(optimisers, cell) for cell in crosses if cell.changed.nunique() == 3]
    longest = cells_of(schedules[schedules.tokens == schedules.tokens.max()])
    longest = [own(schedules, cell, 1.9) for cell in longest if cell.lr.nunique() > 2]
    longest = [(small, cell) for small, cell in longest if small.lr.nunique() > 2]

    tests = [
        tune_cells("Step Law, each from a tenth", each, price_on_a_grid, TUNING_PRIORS),
        tune_cells("Step Law, from its seven smallest", seven, price_on_a_grid, TUNING_PRIORS),
        tune_cells("optimisers", crosses, price_on_a_cross, TUNING_PRIORS),
    ]
    rows = []
    for test, other in zip(tests, (tests[2], tests[2], tests[0]), strict=True):
        costs = other.given_up.clip(upper=0.02).groupby(other.method, sort=False).mean()
        chosen = min(range(len(TUNING_PRIORS)), key=costs.to_dict().get)
        rows += [test[test.method.map(lambda method: isinstance(method, str))]]
        rows += [test[test.method == chosen].assign(method="held out")]
    rows.append(tune_cells("kept back: schedules, at twice the data", longest, price_on_a_grid))
    return [
        {
            "name": f"tune {source}",
            "method": method,
            "cases": len(own),
            "mean %": 100 * own.given_up.mean(),
            "median %": 100 * own.given_up.median(),
            "diverged": int((own.given_up > DIVERGED).sum()),
            "within 0.25%": (own.given_up <= 0.0025).mean(),
            "as claimed": own.claimed.mean(),
        }
        for (source, method), own in pd.concat(rows).groupby(["source", "method"], sort=False)
    ]


def main():
    parser = option_parser(__doc__)
    parts = {"compare": comparing, "scores": scores, "tune": tuning}
    parser.add_argument("--only", choices=parts, help="run one part")
    options = parser.parse_args()
    require_data("recipes")
    tables = [
        [{key: None if value != value else value for key, value in row.items()} for row in part()]
        for name, part in parts.items()
        if options.only in (None, name)
    ]
    if options.json:
        print(json.dumps({"cases": [row for table in tables for row in table]}, indent=2))
    for table in () if options.json else tables:
        shown = [
            ["" if v is None else f"{v:.3g}" if isinstance(v, float) else v for v in row.values()]
            for row in table
        ]
        terminal.print_table(list(table[0]), shown)


if __name__ == "__main__":
    main()
