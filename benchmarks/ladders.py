"""The real tables of runs that the prior is derived from and judged on, and their back-tests."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import DATA

import fitting
from fitting.tables.runs import count_distinct

REACHES = (10, 30, 100)
LEVELS = (0.5, 0.8, 0.95)
STUDY = Path(__file__).parents[1] / "docs" / "study"
METRICS = ("downstream_error", "hellaswag_bpb", "hellaswag", "arc_easy", "hellaswag_loss")
METRICS += ("accuracy", "top_auc", "top_r50", "qg_auc", "qg_r50")

KEPT_BACK = "quartet_bf16"
SIMULATED = "simulated"  # Our own jets. They are judged, and no law is learnt from them.
IMAGES = ("laion", "vvs", "regnet")
LEAVE_A_PLATEAU = ("laion", "vvs", "tiny")
OTHER_FIELDS = (*IMAGES, "tiny", "jets", "speech", "teacher", SIMULATED)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A fit of a table's runs up to 1 / `reach` of its largest compute, and its largest runs."""

    table: str
    reach: int
    fit: fitting.Fit
    held_out: fitting.Runs

    @property
    def source(self):
        return source_of(self.table)

    @property
    def is_language(self):
        return self.source not in OTHER_FIELDS

    def under(self, prior):
        return dataclasses.replace(self, fit=dataclasses.replace(self.fit, constants=prior))


def source_of(table):
    return table.split("_")[0]


def reference_study():
    """Its ladder, and then its targets."""
    targets = [
        {key: target[key] for key in ("run", "params", "tokens", "flops", "accuracy")}
        | {column: judged["observed"] for column, judged in target["tagging"].items()}
        | {"loss": target["observed"]}
        for target in json.loads((STUDY / "result.json").read_text())["targets"]
    ]
    return pd.concat([pd.read_csv(STUDY / "runs.csv"), pd.DataFrame(targets)], ignore_index=True)


def loss_tables():
    """By name, which starts with the source."""
    paths = sorted([*DATA.glob("runs/*.csv"), *DATA.glob("runs/other_fields/*.csv")])
    passed_over = (KEPT_BACK, "datablations_repeated")
    tables = {path.stem: pd.read_csv(path) for path in paths if path.stem not in passed_over}
    if (pilot := DATA.parent / "reference" / "small-study.csv").exists():
        tables[f"{SIMULATED}_pilot"] = pd.read_csv(pilot)
    return tables | {f"{SIMULATED}_reference": reference_study()}


def corpus_tables():
    """Further tables with metrics, which share their losses' source."""
    path = DATA / "recipes" / "kempner_corpora.csv"
    corpora = pd.read_csv(path).groupby("recipe") if path.exists() else ()
    return {f"kempner_{corpus}": table for corpus, table in corpora}


def has_metrics(case):
    return any(name in case.held_out.table.columns for name in METRICS)


def cut(tables, reaches=REACHES):
    cases = []
    for name, table in tables.items():
        runs = fitting.read_runs(table)
        held_out = runs.select(runs.flops >= 0.98 * runs.flops.max() / 3)
        for reach in reaches:
            part = runs.select(runs.flops <= 1.02 * runs.flops.max() / reach)
            if len(part) >= 10 and count_distinct(part.params) >= 3:
                cases.append(Case(name, reach, fitting.fit(part, resamples=0), held_out))
    return cases


def by_source(cases, values):
    """The mean of `values` (cases, …) within each source."""
    sources, values = np.array([case.source for case in cases]), np.array(values, float)
    return np.array([values[sources == source].mean(axis=0) for source in np.unique(sources)])


def metric_outcomes(case, level=0.8):
    """(observed, predicted, low, high) for each of the table's metrics, each (4, runs)."""
    runs, predictor = case.held_out, case.fit.predictor
    sizes = (runs.params, runs.tokens, runs.variables)
    loss = (predictor.loss(*sizes), *predictor.interval(*sizes, runs.flops, level))
    outcomes = []
    for column in (name for name in METRICS if name in runs.table.columns):
        if np.isfinite(case.fit.runs.table.numbers(column)).sum() >= 4:
            metric = case.fit.link(column).carry(*loss, level)
            outcomes.append([runs.table.numbers(column), metric.value, metric.low, metric.high])
    return np.array(outcomes)
