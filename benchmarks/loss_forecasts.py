"""The final loss of real runs from their first fifth, beside the baselines.

    python benchmarks/loss_forecasts.py [--json] [--seen 0.2] [--ours]

Each set is forecast with constants that were derived without its source. The largest size gets the
smaller ones as history. In the sweep, each run gets the sweep's shorter runs. No run's history has
its re-runs or branches. The unlike history is another source. The Multi-Power Law is fitted as its
authors do, to three whole runs of the target's own size, so it is no forecast. LC-PFN and the
released forecaster take scores, so they get 1 - loss / first loss. In the JSON, `speedup` is the
last value's error over ours. A run that is too early to tell has no band, and no error.
"""

import json

import numpy as np
import pandas as pd
from curve_baselines import multi_power_law, through_scores
from derive_curve_constants import STORED
from measuring import option_parser
from real_curves import NOT_CAUSAL, SOURCES, read_set

import neuneu_jax
from foretrain.io import terminal
from loss_curves import constants, smoothing

FROM_ALL = constants.SHIPPED
SWEEP = "epfl_124m"
PARTIAL = ("history", "batches and history", "unlike history", "Multi-Power Law")  # Of some runs.
UNLIKE = {"multipower": "epfl_ladder_slimpajama", "olmo": "epfl_ladder_slimpajama"}


def hold_out(name):
    """From now on, forecasts use the constants that were derived without this set's source."""
    fold = json.loads(STORED.read_text()).get(SOURCES[name])
    constants.SHIPPED = constants.Constants(**fold) if fold else FROM_ALL


def final_level(rows):
    step = rows["step"].to_numpy(float)
    return np.exp(smoothing.level_at(step, np.log(rows["loss"].to_numpy()), step[-1:])[0])


def healthy(name):
    losses, rates, runs = read_set(name)
    runs["last_step"] = losses.groupby("run")["step"].max()
    # In a log of single batches, the level is what is forecast.
    runs["final"] = losses.groupby("run").apply(final_level)
    runs = runs[runs["final"] < 5]  # One run diverges.
    return losses[losses["run"].isin(runs.index)], rates, runs


def histories(name, runs):
    """Pairs of target runs and the runs of their history."""
    if name == SWEEP:
        for (length, group), own in runs.groupby(["total_steps", "group"]):
            earlier = runs.index[(runs["total_steps"] < length) & (runs["group"] != group)]
            if len(earlier):
                yield own.index, earlier
    elif name != "olmo2" and runs["params"].notna().all():
        is_largest = runs["params"] > 0.8 * runs["params"].max()
        yield runs.index[is_largest], runs.index[~is_largest]


def forecasts(name, seen, ours_only):
    """By method: q10, q50 and q90 of each run that it forecasts."""
    hold_out(name)
    losses, rates, runs = healthy(name)
    early = losses[losses["step"] <= seen * losses["run"].map(runs["total_steps"])]

    def ours(targets, schedule=rates, history=None, log=losses):
        found = neuneu_jax.forecast_loss(
            log.loc[early.index[early["run"].isin(targets)]],
            at=runs.loc[targets, "last_step"].rename("step").reset_index(),
            schedule=schedule if schedule is not None and len(schedule) else None,
            history=history,
        )
        table = found.table.set_index("run")
        return table.assign(has_band=~table.index.isin(found.too_early))

    found = {"no history": ours(runs.index), "no schedule": ours(runs.index, None)}
    if pairs := list(histories(name, runs)):
        with_batch = losses.assign(batch=losses["run"].map(runs["batch"]))
        for method, rows in (("history", losses), ("batches and history", with_batch)):
            found[method] = pd.concat(
                ours(own, history=rows[rows["run"].isin(rest)], log=rows) for own, rest in pairs
            )
    others, their_rates, _ = (
        table.assign(run="other " + table["run"]) if "run" in table else table
        for table in healthy(UNLIKE.get(SOURCES[name], "multipower"))
    )
    targets = found.get("history", runs).index
    found["unlike history"] = ours(targets, pd.concat([rates, their_rates]), others)
    found["last value"] = early.groupby("run")["loss"].last().to_frame("q50")
    if not ours_only:
        if runs["params"].notna().all():
            found["Multi-Power Law"] = multi_power_law(losses, rates, runs)
        for method, model in (("LC-PFN", "lcpfn"), ("released", "neuneu-small")):
            found[method] = through_scores(early, runs["last_step"], model)
    return found, runs


def scores(found, runs, is_sweep):
    row = {"runs": len(found)}
    if "has_band" in found:
        row["with_a_band"] = found["has_band"].mean()
        found = found[found["has_band"].astype(bool)]
    runs = runs.loc[found.index]
    row["error"] = (found["q50"] / runs["final"] - 1).abs().median()
    if "q10" in found:
        row["coverage"] = runs["final"].between(found["q10"], found["q90"]).mean()
    truth, said, length, size = (
        np.sign(np.subtract.outer(values, values))
        for values in map(np.asarray, (runs["final"], found["q50"], runs.total_steps, runs.params))
    )
    groups = np.asarray(runs["group"], str)
    pairs = (length == 0) & (size == 0) & (groups[:, None] != groups) & (truth != 0)
    return row | ({"order": np.mean((1 + truth * said)[pairs]) / 2} if is_sweep else {})


def case_of(title, parts):
    """`parts` has, by set, its forecasts by method, its runs, and those to score."""
    methods = {}
    runs = pd.concat({name: runs for name, (_, runs, _) in parts.items()})
    for method in dict.fromkeys(method for found, *_ in parts.values() for method in found):
        tables = {
            name: found[method].loc[chosen.intersection(found[method].index)]
            for name, (found, _, chosen) in parts.items()
            if method in found
        }
        if len(table := pd.concat(tables)) and not (title.endswith("all") and method in PARTIAL):
            methods[method] = scores(table, runs, title.startswith(SWEEP))
    speedup = (
        methods["last value"]["error"] / methods.get("history", methods["no history"])["error"]
    )
    return {"name": title, "baseline": "last value", "speedup": speedup, **methods}


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--seen", type=float, default=0.2, help="the share of each run")
    parser.add_argument("--ours", action="store_true", help="leave out the slow baselines")
    options, groups = parser.parse_args(), {}
    for name in SOURCES:
        found, runs = forecasts(name, options.seen, options.ours)
        subsets = {"all": runs.index}
        if "history" in found:
            subsets["longer" if name == SWEEP else "largest"] = found["history"].index
        for subset, chosen in subsets.items():
            pools = ["every set", *["causal language models"] * (name not in NOT_CAUSAL)]
            for title in [name, *pools * (subset != "longer")]:
                groups.setdefault(f"{title}, {subset}", {})[name] = found, runs, chosen
    cases = [case_of(title, parts) for title, parts in sorted(groups.items())]
    if options.json:
        terminal.print_json({"cases": json.loads(pd.Series(cases).to_json(orient="values"))})
        return
    formats = {"runs": "d", "with_a_band": ".0%", "error": ".2%", "coverage": ".0%", "order": ".0%"}
    terminal.print_table(
        ["runs of", "method", "runs", "with a band", "median error", "in it", "pairs in order"],
        [
            [
                case["name"],
                method,
                *(format(row[k], f) if pd.notna(row.get(k)) else "" for k, f in formats.items()),
            ]
            for case in cases
            for method, row in case.items()
            if isinstance(row, dict)
        ],
    )


if __name__ == "__main__":
    main()
