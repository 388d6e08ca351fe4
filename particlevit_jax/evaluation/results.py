"""What `finetune` and `evaluate` both write: a tagger's figures, and their report."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from etils import epath

from foretrain.io import paths
from particlevit_jax.evaluation import judging

FORMAT_VERSION = 1
RESULTS, REPORT = "metrics.json", "report.html"
FIGURES = ("loss", "accuracy", "auc", "r50", "r30")


def write_results(
    workdir: epath.Path,
    scored: list[tuple[Mapping[str, Any], judging.ScoredJets]],
    options: judging.Options,
    kept: Collection[str],
    about: Mapping[str, Any],
) -> dict[str, Any]:
    """`scored` has what is known of each seed's tagger, and the same jets as it scores them."""
    from particlevit_jax.evaluation.report import write_report

    judged = [judging.figures(test, options) for _, test in scored]
    seeds = [{**own, **figures} for (own, _), (figures, _) in zip(scored, judged, strict=True)]
    values = {key: [seed[key] for seed in seeds] for key in FIGURES if key in seeds[0]}
    test = scored[0][1]
    stored, stored_curves = judging.stored_figures(test, options)
    results = {
        "format_version": FORMAT_VERSION,
        **{key: float(np.mean(each)) for key, each in values.items()},
        "spread": {key: float(np.std(each, ddof=1)) for key, each in values.items() if each[1:]},
        **about,
        "class_names": test.names,
        "background": test.names[options.background],
        "seeds": seeds,
        "stored_scores": stored,
        **judging.dependence(test, options, kept),
    }
    write_report(workdir, results, [curves for _, curves in judged], stored_curves)
    paths.write_json(workdir / RESULTS, results)
    return results
