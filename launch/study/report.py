"""`report.html`: a study on one page. Its figures are also saved one by one."""

import io
import math
from collections.abc import Sequence

import pandas as pd
from etils import epath
from ml_collections import ConfigDict
from rich.filesize import decimal

from foretrain.io import InputError, paths
from foretrain.io.pages import svg, write_page
from launch.study import figures, physics, seal, watching
from launch.study.settings import TAGGING_TASKS
from launch.study.stages import FIGURES, REPORT
from particlevit_jax import published


def write_report(workdir: epath.Path, config: ConfigDict, class_names: Sequence[str]) -> None:
    prediction = seal.read_prediction(workdir)
    if (
        not (workdir / seal.TABLE).exists()
        or seal.digest(workdir / seal.TABLE) != prediction["table_sha256"]
    ):
        raise InputError(f"{workdir / seal.TABLE} is not the table that was fitted. Restore it.")
    table = pd.read_csv(io.BytesIO((workdir / seal.TABLE).read_bytes()))
    runs = table.dropna(subset="loss")
    result = paths.read_json(workdir / seal.RESULT) if (workdir / seal.RESULT).exists() else {}
    targets = (result or prediction)["targets"]
    farthest = max(targets, key=lambda target: target["flops_ratio"])

    drawn = {
        "outcome": figures.outcome_figure(targets, runs.loss.min(), prediction["level"]),
        "compute": figures.compute_figure(runs, prediction, targets, config.study.max_jets),
        "isoflops": figures.isoflop_figure(runs, prediction["fit"]["law"]),
    }
    if prediction["tuning"]:
        drawn["tuning"] = figures.tuning_figure(prediction["tuning"])
    if prediction["links"]:
        drawn["physics"] = figures.physics_figure(runs, prediction["links"], targets)
    if any(target.get("forecasts") for target in targets):
        drawn["forecasts"] = figures.forecast_figure(targets)
    for name, figure in drawn.items():
        with paths.replacing(workdir / FIGURES / f"{name}.svg") as scratch:
            scratch.write_bytes(svg(figure))

    write_page(
        workdir / REPORT,
        "launch.study",
        "study.html",
        prediction=prediction,
        result=result,
        targets=targets,
        farthest=farthest,
        finished=bool(result),
        runs=runs,
        table=table.to_dict("records"),
        class_names=class_names,
        guessing=math.log(len(class_names)),
        config=config,
        figures=drawn,
        tasks=TAGGING_TASKS,
        metrics=physics.FIGURES,
        methods={"last": "Last value", **watching.METHODS},
        published={task: published.RESULTS[b] for task, b in result.get("benchmarks", {}).items()},
        storage=lambda size: decimal(round(size)),
    )
