"""The page of fan charts."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from foretrain.io import outputs, pages, paths
from foretrain.io.numbers import step_text
from foretrain.logs.histories import SERIES, Histories
from loss_curves.fans import draw_fan
from neuneu_jax.forecasting.checks import answer_of
from neuneu_jax.forecasting.forecaster import Questions

if TYPE_CHECKING:
    from neuneu_jax.forecasting.forecasts import Forecast

MOST_CHARTS, MOST_ROWS = 120, 2000
_POINTS, _ACROSS, _PER_FIGURE = 16, 3, 12


def write_forecast_page(path: paths.PathLike, forecast: "Forecast") -> None:
    table, log, history = forecast.table, forecast.log, forecast.history
    outputs.check_output(path, outputs.PAGES, log.files)
    histories, names = Histories.from_table(log.scores)
    is_error = names.get_level_values("task").isin(log.error_rates)
    value = np.where(is_error[histories.series], 1 - histories.value, histories.value)
    logged = dataclasses.replace(histories, value=value)
    ends = table.loc[table.groupby(SERIES, sort=False)["step"].idxmax()]
    series = names.get_indexer(pd.MultiIndex.from_frame(ends[SERIES]))
    ends = ends.assign(series=series, latest=logged.value[histories.last][series])
    drawn = ends.head(MOST_CHARTS)

    start = histories.step[histories.last][drawn["series"]]
    steps = np.linspace(start, drawn["step"].to_numpy(float), _POINTS + 1, axis=1)[:, 1:]
    asked = np.repeat(drawn["series"].to_numpy(), _POINTS)
    questions = Questions(histories, names, asked, steps.ravel(), log, forecast.losses)
    fans = answer_of(questions, forecast.forecaster, history)[0].reshape(len(drawn), _POINTS, -1)
    fans = np.where(is_error[drawn["series"], None, None], 1 - fans[..., ::-1], fans)

    sections = []
    for run, members in drawn.groupby("run", sort=False).indices.items():
        figures = []
        for first in range(0, len(members), _PER_FIGURE):
            some = members[first : first + _PER_FIGURE]
            figures.append(_figure(logged, drawn.iloc[some], steps[some], fans[some]))
        sections.append((run, figures))
    pages.write_page(
        path,
        "neuneu_jax",
        "forecast.html",
        **vars(forecast),
        sections=sections,
        count=len(ends),
        drawn=len(drawn),
        rows=ends.head(MOST_ROWS).to_dict("records"),
        step_text=step_text,
    )


def _figure(
    histories: Histories, ends: pd.DataFrame, steps: np.ndarray, fans: np.ndarray
) -> Figure:
    across = min(len(ends), _ACROSS)
    down = math.ceil(len(ends) / across)
    with pages.new_figure(8.6, down * (3.6 if across == 1 else 2.2)) as figure:
        for index, row in enumerate(ends.itertuples()):
            axes = figure.add_subplot(down, across, index + 1)
            observed = histories.rows(row.series)
            draw_fan(
                axes, histories.step[observed], histories.value[observed], steps[index], fans[index]
            )
            room = 100 // across
            title = row.task if len(row.task) <= room else f"…{row.task[1 - room :]}"
            axes.set_title(pages.literal(title), fontsize=9, loc="left")
        figure.supxlabel("Step", fontsize=9)
        figure.supylabel("Score", fontsize=9)
    return figure
