"""Evaluates a study's models on their family's further tasks."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
from etils import epath
from ml_collections import ConfigDict

from foretrain.io import paths
from foretrain.training import Downstream, find_family
from foretrain.training.family import Size
from foretrain.training.folder import FORMAT_VERSION
from scaling_study.design.runs import Design
from scaling_study.design.tuning import Rule
from scaling_study.runner import Job
from scaling_study.trainers.base import Run


@dataclasses.dataclass(frozen=True)
class DownstreamJob(Job):
    """It holds the `study`'s config, and not its `Downstream`, so that any worker can take it."""

    task: str
    backbone: Run
    study: ConfigDict

    @property
    def downstream(self) -> Downstream:
        return find_family(self.study).downstream(self.study)

    @property
    def result(self) -> str:
        return self.downstream.result_file

    @property
    def shape(self) -> tuple[Size, int]:
        return self.backbone.shape

    def train(self, workdir: epath.Path) -> None:
        home = paths.writable_folder(workdir / self.folder)
        figures = self.downstream.evaluate(
            self.task, workdir / self.backbone.folder, self.config, home
        )
        if jax.process_index() == 0 and not (home / self.result).exists():
            finite = {name: float(v) for name, v in figures.items() if math.isfinite(v)}
            paths.write_json(home / self.result, {"format_version": FORMAT_VERSION} | finite)


def jobs(design: Design, rule: Rule, backbones: Sequence[Run]) -> list[DownstreamJob]:
    downstream = design.downstream

    def job(task: str, run: Run) -> DownstreamJob:
        config = downstream.config_for(task, run.config, functools.partial(rule, run.cell.size[0]))
        return DownstreamJob(
            f"{downstream.stage}/{task}_{run.name}", config, task, run, design.config
        )

    return [job(task, run) for run in backbones for task in downstream.tasks]


def representatives(runs: Sequence[Run], losses: Mapping[str, float], count: int) -> list[Run]:
    """The best runs of every slice in turn, since the targets too are near their best size."""

    def place(run: Run) -> tuple[int, float]:
        rivals = (other for other in finished if other.cell.budget == run.cell.budget)
        return sum(losses[other.name] < losses[run.name] for other in rivals), -run.cell.budget

    finished = [run for run in runs if math.isfinite(losses[run.name])]
    return sorted(finished, key=place)[:count]
