"""Benchmark scores from a fifth of a run, with its family's finished runs as history.

    python benchmarks/score_history.py [--json] [--workdir DIR]

The protocol is that of forecast_accuracy.py, on the eight families that have several runs. Both
networks are trained anew without each lineage, in --workdir. A run's history never has its re-runs
or its twins of another batch, precision or rate. Smaller runs have under 0.8 of its parameters.
The unlike history has the family's runs under the wrong tasks' names. The analogue with regression
is the network's first input, taken alone. In the JSON, `speedup` is the last value's error over
ours.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
from forecast_accuracy import folds, train_without, trajectories
from measuring import option_parser

import neuneu_jax
from foretrain.io import terminal
from launch import experiments
from launch.config_files import load_config
from neuneu_jax.evaluation import protocol, scoring
from neuneu_jax.forecasting.with_history import History, SiblingForecaster
from neuneu_jax.networks.comparisons import Finished
from neuneu_jax.networks.features import UNIT

ALONE = ("olmo1", "norolmo")


class Regression(SiblingForecaster):
    def __init__(self):
        pass

    def correct(self, alone, found):
        median = found.level + UNIT * found.estimates[:, 0]
        return np.where(np.arange(5) == 2, median[:, None], np.nan), 0.0 * found.sibling


def twins_of(run):
    """What a run shares with those that are held out with it."""
    run = run.rpartition("/")[2]
    if "_tokenizer" in run:  # In open-sci-ref, its size and corpus.
        return run.partition("_tokenizer")[0]
    return re.sub(r"-(rerun|medlr|bf16|[\d.]+MtokBS)$", "", run)


def networks_without(lineage, families, workdir):
    base = train_without("family", families, workdir / lineage)
    folder = workdir / f"{lineage}-siblings"
    if not (folder / "summary.json").exists():
        settings = {"path": trajectories(), "exclude_families": tuple(families), "base": base.name}
        config = load_config("neuneu_siblings", {f"data.{k}": v for k, v in settings.items()})
        experiments.train(config, folder)
    return base, neuneu_jax.load(folder)


def families_with_networks(log, workdir):
    for lineage, (_, families) in folds(log.scores, "lineage").items():
        if wanted := [family for family in families if family not in ALONE]:
            networks = networks_without(lineage, families, workdir)
            for family in wanted:
                scores = log.scores[log.scores["family"] == family]
                yield dataclasses.replace(log, scores=scores), *networks


def only_runs(finished, allowed):
    return dataclasses.replace(finished, series=np.where(allowed[:, None], finished.series, -1))


def predictions(log, base, network):
    """By kind of history, the rows of every method."""
    holdout, finished = (
        protocol.split_series(log, 0.2, "step"),
        Finished.of(log.scores, log.settings),
    )
    questions, groups = holdout.questions, finished.runs.map(twins_of)
    shared = {"no history": base.answer(questions), "last value": holdout.last_value}
    shared["LC-PFN"] = neuneu_jax.load("lcpfn").answer(questions)
    shared["released, which saw these"] = neuneu_jax.load().answer(questions)
    muddled = np.random.default_rng(0).permutation(len(finished.tasks))
    for kind in ("all other runs", "smaller runs", "unlike runs"):
        found = {name: np.full((len(holdout.future), 5), np.nan) for name in ("ours", "regression")}
        for run, rows in holdout.future.groupby("run").indices.items():
            number = finished.runs.get_loc(run)
            allowed = np.asarray(groups != groups[number])
            if kind == "smaller runs":
                allowed &= finished.sizes[:, 0] < finished.sizes[number, 0] + np.log(0.8)
            history = only_runs(finished, allowed)
            if kind == "unlike runs":
                history = dataclasses.replace(history, tasks=history.tasks[muddled])
            tasks = history.tasks.get_indexer(holdout.future["task"].iloc[rows])
            rows = rows[(history.series[:, tasks] >= 0).any(axis=0)]
            asked = dataclasses.replace(
                questions, series=questions.series[rows], step=questions.step[rows]
            )
            for name, method in (("ours", network), ("regression", Regression())):
                alone = shared["no history"][rows]
                found[name][rows] = History(history, method, []).correct(asked, alone)[0]
        scored = np.isfinite(found["ours"][:, 2])
        for name, answers in (found | shared).items():
            yield kind, scoring.prediction_rows(holdout, name, np.clip(answers, 0, 1))[scored]


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--workdir", type=Path, default="runs/forecast-folds")
    options, parts = parser.parse_args(), {}
    for family in families_with_networks(neuneu_jax.read_log(trajectories()), options.workdir):
        for kind, rows in predictions(*family):
            parts.setdefault(kind, []).append(rows)
    cases = []
    for kind, rows in parts.items():
        result = scoring.Evaluation(pd.concat(rows, ignore_index=True), [])
        summary, by_family = result.summary().drop(columns="series"), result.mae_by("family")
        speedup = summary["mae"]["last value"] / summary["mae"]["ours"]
        methods = {method: row.dropna().to_dict() for method, row in summary.iterrows()}
        cases.append(
            {"name": kind, "baseline": "last value", "speedup": speedup, "methods": methods}
        )
        cases[-1]["families"] = by_family.to_dict("index")
        if not options.json:
            print(f"\nWith {kind} as history\n{summary.round(4)}\n{by_family.round(4).to_string()}")
    if options.json:
        terminal.print_json({"cases": cases})


if __name__ == "__main__":
    main()
