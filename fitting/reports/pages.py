"""What the pages of fits, comparisons and tunings share."""

import pathlib
from typing import Any

from fitting.reports.wording import compute, count
from fitting.tables.runs import IN_MEMORY, Runs
from foretrain.io import outputs
from foretrain.io.pages import write_page
from foretrain.io.paths import PathLike
from foretrain.io.tables import DATAFRAME


def write_about(path: PathLike, template: str, runs: Runs, **context: Any) -> None:
    outputs.check_output(path, outputs.PAGES, [runs.source])
    in_memory = runs.source in (IN_MEMORY, DATAFRAME)
    write_page(
        path,
        "fitting",
        template,
        name="your runs" if in_memory else pathlib.PurePath(runs.source).name,
        reading=runs.reading.lines(20),
        count=count,
        compute=compute,
        **context,
    )
