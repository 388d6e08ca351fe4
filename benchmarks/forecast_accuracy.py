"""How well does the shipped recipe forecast runs that it never saw? Beside every baseline.

    python benchmarks/forecast_accuracy.py [--json] [--workdir DIR] [--splits lineage,run,task]

Each series is shown up to a fifth of its last step, and every later checkpoint is predicted. Errors
are averaged by series, then by family, then over families. The shipped weights are never scored:
`neuneu_small` is trained anew for each fold, twelve times in all, which takes a quarter of an hour.
The folds are kept in --workdir, so a second run is quick. In the JSON, `speedup` is the baseline's
error over ours.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import option_parser, require_data
from sklearn.ensemble import HistGradientBoostingRegressor

import neuneu_jax
from foretrain.io import terminal
from foretrain.logs.histories import SERIES
from launch import experiments
from launch.config_files import load_config
from neuneu_jax.evaluation import protocol, scoring
from neuneu_jax.evaluation.baselines import FOLDS, run_folds

SPLITS = {"lineage": "unseen lineage", "run": "unseen run", "task": "unseen tasks"}
# The 13 that the paper holds out.
UNSEEN_TASKS = re.compile(
    r"csqa|commonsense_?qa|openbook_?qa|piqa|winogrande|college_(biology|chemistry)|management"
    r"|high_school_(mathematics|microeconomics|psychology)|international_law"
    r"|professional_psychology|world_religions"
)
FALL, JUMP = -0.02, 0.15  # From the last observed score to the mean of the final three.


def trajectories():
    return str(require_data("trajectories") / "*.parquet")


def folds(scores, split):
    """Each fold's name, and the column and the names that it holds out."""
    if split == "lineage":
        families = scores["family"].drop_duplicates()
        lineages = families.str.replace(r"^(pythia|olmo).*", r"\1", regex=True)
        return {name: ("family", list(group)) for name, group in families.groupby(lineages)}
    if split == "run":
        fold = run_folds(scores)
        return {f"runs-{k}": ("run", list(fold.index[fold == k])) for k in range(FOLDS)}
    return {"tasks": ("task", list(filter(UNSEEN_TASKS.search, scores["task"].unique())))}


def train_without(column, names, workdir):
    key = {"family": "families", "run": "runs", "task": "tasks"}[column]
    settings = {"data.path": trajectories(), f"data.exclude_{key}": tuple(names)}
    if not (workdir / "summary.json").exists():
        experiments.train(load_config("neuneu_small", settings), workdir)
    return neuneu_jax.load(workdir)


def boosting_inputs(holdout):
    """The recent level, and what boosting is told: chance, slopes, roughness and the horizon."""
    histories, questions, rows = holdout.questions.histories, holdout.questions, []
    for series in range(len(histories)):
        x, y = (
            np.log(histories.step[histories.rows(series)]),
            histories.value[histories.rows(series)],
        )
        recent = max(len(y) // 4, 1)
        slopes = [
            np.polyfit(x[-n:], y[-n:], 1)[0] if n > 1 else np.nan for n in (len(y), -(-len(y) // 2))
        ]
        roughness = np.abs(np.diff(y, 2)).mean() if len(y) > 2 else np.nan
        rows.append((y[-recent:].mean(), *slopes, roughness))
    inputs = np.array(rows)[questions.series]
    return inputs[:, 0], np.column_stack(
        [inputs, holdout.future["chance"], np.log(questions.ratio)]
    )


def boosting(holdout, level, inputs, held_out):
    """Untuned quantile boosting of the change from the recent level, families weighing the same."""
    future = holdout.future
    weights = 1 / future.groupby(SERIES)["step"].transform("size")
    weights = (weights / weights.groupby(future["family"]).transform("sum"))[~held_out]
    change = future["accuracy"] - level
    answers = np.empty((held_out.sum(), 5))
    for column, quantile in ((0, 0.1), (2, 0.5), (4, 0.9)):
        trees = HistGradientBoostingRegressor(loss="quantile", quantile=quantile, random_state=0)
        trees.fit(inputs[~held_out], change[~held_out], weights / weights.mean())
        answers[:, column] = level[held_out] + trees.predict(inputs[held_out])
    return answers


def learnt_answers(holdout, scores, split, workdir):
    """Our quantiles and boosting's, each from the fold that held the question out."""
    ours, theirs = np.full((2, len(holdout.future), 5), np.nan)
    level, inputs = boosting_inputs(holdout)
    for name, (column, names) in folds(scores, split).items():
        held_out = holdout.future[column].isin(names).to_numpy()
        asked = holdout.questions
        asked = dataclasses.replace(asked, series=asked.series[held_out], step=asked.step[held_out])
        ours[held_out] = np.clip(train_without(column, names, workdir / name).answer(asked), 0, 1)
        theirs[held_out] = boosting(holdout, level, inputs, held_out)
    return {"ours": ours, "boosting": theirs}


def report(name, predictions):
    result = scoring.Evaluation(predictions, [])
    summary = result.summary()
    return {
        "name": name,
        "baseline": "boosting",
        "speedup": summary["mae"]["boosting"] / summary["mae"]["ours"],
        **summary.loc["ours"].dropna().to_dict(),
        "methods": {method: row.dropna().to_dict() for method, row in summary.iterrows()},
        "families": {f: row.dropna().to_dict() for f, row in result.mae_by("family").iterrows()},
    }


def print_case(case):
    print(f"\n{case['name']}")
    formats = {"mae": ".4f", "coverage": ".1%", "ranking": ".1%", "series": ",.0f"}
    terminal.print_table(
        ["method", *formats],
        [
            [method, *(format(row[k], f) if k in row else "" for k, f in formats.items())]
            for method, row in case["methods"].items()
        ],
    )
    if case["name"] in SPLITS.values():
        shown = ("ours", "boosting", "last")
        terminal.print_table(
            ["family", *shown],
            [[f, *(f"{row[m]:.4f}" for m in shown)] for f, row in case["families"].items()],
        )


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--workdir", type=Path, default="runs/forecast-folds")
    parser.add_argument("--splits", default=",".join(SPLITS))
    options = parser.parse_args()

    log = neuneu_jax.read_log(trajectories())
    holdout = protocol.split_series(log, 0.2, "step")
    untrained = {name: method(holdout, None) for name, method in scoring.BASELINES.items()}
    rise = (holdout.future["accuracy"] - holdout.last_value).groupby(holdout.questions.series)
    rise = rise.transform(lambda changes: changes.tail(3).mean())
    cases = []
    for split in options.splits.split(","):
        answers = learnt_answers(holdout, log.scores, split, options.workdir) | untrained
        predictions = pd.concat(
            [scoring.prediction_rows(holdout, *answer) for answer in answers.items()]
        )
        subsets = {SPLITS[split]: np.isfinite(answers["ours"][:, 2])}
        if split == "lineage":
            subsets |= {"series that fall": rise < FALL, "series that jump": rise > JUMP}
        for name, chosen in subsets.items():
            rows = predictions[np.asarray(chosen)[predictions.index]].dropna(subset="q50")
            cases.append(report(name, rows.reset_index(drop=True)))
    if options.json:
        terminal.print_json({"cases": cases})
    else:
        for case in cases:
            print_case(case)


if __name__ == "__main__":
    main()
