"""Replays a study's choice of runs on published grids, beside a plain IsoFLOP grid.

    python benchmarks/ladder_design.py [--json]

Each run that a design asks for is the table's nearest. The targets are the best runs of a table's
largest compute, and no run within ten times of them may be asked for. The plain grid has five
slices of four sizes. The study gets half of what that grid cost. The score is the 80% interval's
width plus ten times any miss, in percent. In the JSON, `speedup` is the grid's score over ours.
"""

import numpy as np
import pandas as pd
from ladders import loss_tables
from measuring import option_parser

import fitting
from fitting.plan.ladders import expected_half_width, imagined, most_informative
from foretrain.io import terminal

SOURCES = ("porian", "kempner", "jets")
REACHES = (10, 30)  # From the plain grid's largest slice to the targets.
SLICES, PER_SLICE, DECADES, FIRST_SHARE = 5, 4, 1.5, 0.3


def slices(runs, top, ratio):
    """Positions of the runs nearest each slice's budget, and then the guess at the best size."""
    chosen = []
    for budget in top * np.logspace(-DECADES, 0, SLICES):
        off = np.abs(np.log(runs.flops / budget)) + 0.2 * np.abs(
            np.log(runs.tokens / runs.params / ratio)
        )
        off[chosen] = np.inf
        order = np.argsort(off)
        firsts = order[np.sort(np.unique(runs.params[order], return_index=True)[1])]
        chosen += [k for k in firsts[:PER_SLICE] if np.isfinite(off[k])]
    return chosen


def predictor_of(runs):
    return fitting.fit(runs, resamples=0).predictor


def within(runs, budget, ratio):
    tops = np.geomspace(runs.flops.max(), runs.flops.min(), 60)
    grids = [slices(runs, top, ratio) for top in tops]
    return next((grid for grid in grids if runs.flops[grid].sum() <= budget), grids[-1])


def designed(runs, targets, budget, ratio):
    """As `scaling_study` does: a grid for part of the budget, and then two rounds."""
    chosen = within(runs, FIRST_SHARE * budget, ratio)
    for share in (0.2, 1):
        rest = np.setdiff1d(np.arange(len(runs)), chosen)
        rest = rest[np.abs(np.log(runs.tokens / runs.params / ratio))[rest] < 2]
        spare = share * (budget - runs.flops[chosen].sum())
        found = most_informative(
            predictor_of(runs.select(chosen)), runs.select(rest), targets, spare, SLICES
        )
        chosen = [*chosen, *set(rest[found])]
    return chosen


def judged(runs, targets):
    found = fitting.fit(runs, resamples=0).predict(targets.params, targets.tokens, targets.flops)
    low, high, truth = np.log([found.low, found.high, targets.loss])
    misses = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    return 100 * np.mean(high - low + 10 * misses), np.max(high - low) / 2


def main():
    options, cases = option_parser(__doc__).parse_args(), []
    for name, table in loss_tables().items():
        if not name.startswith(SOURCES):
            continue
        whole = fitting.read_runs(
            table.filter(["params", "tokens", "flops", "loss"]), best_per_cell=True
        )
        largest = np.flatnonzero(whole.flops > whole.flops.max() / 1.5)
        targets = whole.select(largest[np.argsort(whole.loss[largest])[:3]])
        runs, ratio = (
            whole.select(whole.flops <= whole.flops.max() / 9.8),
            np.median(targets.tokens / targets.params),
        )
        for reach in REACHES:
            plain = runs.select(slices(runs, whole.flops.max() / reach, ratio))
            ours = runs.select(designed(runs, targets, plain.flops.sum() / 2, ratio))
            if ours.flops.sum() > 0.55 * plain.flops.sum():
                continue  # The table has too few cheap runs.
            (score, width), (its_score, _) = judged(ours, targets), judged(plain, targets)
            half = judged(runs.select(within(runs, plain.flops.sum() / 2, ratio)), targets)[0]
            kind = fitting.fit(ours, resamples=0).prior
            case = {"name": f"{name}, {reach} times", "baseline": "a plain IsoFLOP grid"}
            case |= {
                "compute": ours.flops.sum() / plain.flops.sum(),
                "score": score,
                "its_score": its_score,
            }
            case["its_score_at_half"] = half
            case["expected_over_real_width"] = (
                expected_half_width(imagined(ours, kind), targets) / width
            )
            cases.append(case | {"speedup": its_score / score})
    if options.json:
        terminal.print_json({"cases": cases})
        return
    table = pd.DataFrame(cases).set_index("name").drop(columns=["baseline", "speedup"])
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    rows = [[name, *(f"{x:.2f}" for x in row)] for name, row in table.iterrows()]
    terminal.print_table(["table", *(title.replace("_", " ") for title in table)], rows)


if __name__ == "__main__":
    main()
