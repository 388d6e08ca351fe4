"""`report.html`: a study on one page. Its figures are also saved one by one."""

from collections.abc import Mapping

import pandas as pd
from etils import epath
from matplotlib.figure import Figure
from rich.filesize import decimal

from foretrain.io import paths
from foretrain.io.pages import svg, write_page
from scaling_study import figures, forecasts, seal
from scaling_study.design.runs import Design
from scaling_study.design.tuning import Rule
from scaling_study.seal import FIGURES, REPORT


def save_figures(workdir: epath.Path, drawn: Mapping[str, Figure]) -> None:
    for name, figure in drawn.items():
        with paths.replacing(workdir / FIGURES / f"{name}.svg") as scratch:
            scratch.write_bytes(svg(figure))


def write_report(workdir: epath.Path, design: Design) -> None:
    config, unit, downstream = design.config, design.trainer.unit, design.downstream
    prediction = seal.read_intact(workdir)
    table = seal.read_ladder(workdir)
    runs = table.dropna(subset="loss")
    result = paths.read_json(workdir / seal.RESULT) if (workdir / seal.RESULT).exists() else {}
    targets = (result or prediction)["targets"]
    farthest = max(targets, key=lambda target: target["flops_ratio"])

    drawn = {
        "outcome": figures.outcome_figure(targets, runs.loss.min(), prediction["level"]),
        "compute": figures.compute_figure(runs, prediction, targets, design.grid.most_data, unit),
        "isoflops": figures.isoflop_figure(runs, prediction["fit"]["law"]),
    }
    if tuned := prediction["tuning"]:
        drawn["tuning"] = figures.tuning_figure(tuned, unit, design.trainer.first_key)
    if prediction["links"]:
        drawn[downstream.figure_name] = figures.downstream_figure(
            runs, prediction["links"], targets, downstream
        )
    if any(target.get("forecasts") for target in targets):
        drawn["forecasts"] = figures.forecast_figure(targets)
    save_figures(workdir, drawn)

    write_page(
        workdir / REPORT,
        "scaling_study",
        "study.html",
        prediction=prediction,
        result=result,
        targets=targets,
        farthest=farthest,
        finished=bool(result),
        runs=runs,
        slices_title=_slices_title(runs),
        table=table.to_dict("records"),
        about=design.trainer.about,
        takes_rate=design.trainer.takes_rate,
        first_key=design.trainer.first_key,
        unit=unit,
        rule=Rule.read(tuned["rule"], unit) if tuned else design.first_rule,
        config=config,
        figures=drawn,
        downstream=downstream,
        methods={"last": "Last value", **forecasts.METHODS},
        comparisons=downstream.comparisons(result) if result else ({}, ""),
        storage=lambda size: decimal(round(size)),
    )


def _slices_title(runs: pd.DataFrame) -> str:
    """A slice shows its best size if a smaller and a larger one did worse."""
    slices = [own.groupby("params").loss.mean() for _, own in runs.groupby("budget")]
    slices = [losses for losses in slices if len(losses) > 1]
    shown = sum(0 < losses.argmin() < len(losses) - 1 for losses in slices)
    if shown == len(slices):
        return "Each budget has a best size"
    return f"A best size shows in {shown or 'none'} of the {len(slices)} slices"
