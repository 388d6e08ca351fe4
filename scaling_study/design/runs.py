"""Turns a study's config into the config of each of its runs."""

import dataclasses
import itertools
import math
import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError
from foretrain.training.config import check_config
from foretrain.training.family import Size, completed, find_family
from foretrain.training.resources import memory
from scaling_study import forecasts, watching
from scaling_study.design.grid import Cell, Grid
from scaling_study.design.tuning import Rule
from scaling_study.runner import Job
from scaling_study.settings import check_settings

RUNS = "runs"


@dataclasses.dataclass(frozen=True)
class Run(Job):
    """One run of the ladder, the tuning or the targets."""

    cell: Cell
    params: int
    flops: float  # The cell's budget, rounded to whole steps.
    branch: tuple[str, int] | None = None  # The folder of the run that it leaves, and the step.
    watched: bool = False  # Whether NeuNeu forecasts it at a fifth.
    sealed_loss: str = ""  # Of a target: the metric that is set against the seal as it trains.

    @property
    def shape(self) -> tuple[Size, int]:
        return self.cell.size, self.params

    def train(self, workdir: epath.Path) -> None:
        config, build = self.config, find_family(self.config).build_task
        if limit := memory.device_memory(config):
            config = memory.fitted(config, limit, lambda c: memory.compiled(build(c), c), self.name)
        watchers = [forecasts.forecast_at_a_fifth(workdir, self)] if self.watched else []
        watchers += [watching.Watcher(workdir, self, self.sealed_loss)] if self.sealed_loss else []

        def on_step(row: Mapping[str, Any]) -> None:
            for watcher in watchers:
                watcher(row)

        training.train(
            build(config),
            config,
            workdir / self.folder,
            on_step=on_step,
            branch=(workdir / self.branch[0], self.branch[1]) if self.branch else None,
        )


class Design:
    """Checks the config and opens the data, so that bad input is found before any training.

    With `stand_in`, made-up data takes its place, and the runs' lengths are approximate.

    Attributes:
      task: The smallest size's.
      watches: Whether the runs log an accuracy along the way, which NeuNeu can forecast.
    """

    def __init__(self, config: ConfigDict, stand_in: bool = False) -> None:
        check_settings(config)
        self.config, self.settings = completed(config), config.study
        self.family = find_family(config)
        self.downstream = self.family.downstream(self.config)
        self.build = self.family.stand_in_task if stand_in else self.family.build_task
        self.grid = Grid(config, self.family, lambda size: self.build(self.sized(size)))
        self.task = self.build(self.sized(self.grid.sizes[0]))
        validated = self.settings.loss == "val_loss" or self.settings.evaluations
        if validated and not stand_in and self.task.validation is None:
            remedy = "Set config.data.hold_out" if "hold_out" in config.data else "Give it some"
            raise InputError(
                f"The task on {config.data.path} has no validation {self.family.unit}. {remedy}, "
                "or set config.study.loss to train_loss and config.study.evaluations to 0."
            )
        self.watches = bool(self.settings.evaluations) and forecasts.logs_accuracy(self.task)
        start = {"rate": config.optimiser.learning_rate, **self.settings.rate}
        self.first_rule = Rule.read(start, self.family.unit)
        self.targets(self.first_rule, self.target_cells())

    def tuning(self) -> list[Run]:
        runs = []
        for cell, factor in itertools.product(self.grid.corners, self.settings.tuning):
            rule = dataclasses.replace(self.first_rule, rate=factor * self.first_rule.rate)
            # A cell's trials share their seed, so that only the rate sets them apart.
            run = self.run(
                f"tuning_{self.grid.name(cell)}_x{factor:g}",
                cell,
                rule,
                seed_name=self.grid.name(cell),
            )
            run.config.checkpoint.at_end, run.config.evaluation.every = False, 0
            runs.append(run)
        return runs

    def ladder(self, rule: Rule) -> list[Run]:
        """With `branches`, each size's longest run comes before the cooldowns that leave it."""
        repeats = range(self.settings.repeats)
        if not self.settings.branches:
            return [self.repeat(cell, k, rule) for cell in self.grid.cells for k in repeats]
        sizes = [list(cells) for _, cells in itertools.groupby(self.grid.cells, lambda c: c.size)]
        return [run for cells in sizes for k in repeats for run in self._tree(cells, k, rule)]

    def repeat(self, cell: Cell, number: int, rule: Rule, **options: Any) -> Run:
        run = self.run(f"{self.grid.name(cell)}_r{number}", cell, rule, **options)
        run.config.checkpoint.at_end = self.settings.save_ladder
        return run

    def target_cells(self, loss: Callable[..., Any] | None = None) -> list[Cell]:
        """A target without a size takes that of lowest `loss(N, D)`, or else the guess."""
        grid, cells = self.grid, []
        for target in self.settings.targets:
            if isinstance(target, Sequence):
                cells.append(Cell(tuple(target[:-1]), float(target[-1])))
                continue
            if not (options := grid.candidates(float(target))):
                raise InputError(
                    f"No size can spend {target:g} FLOPs within config.study.min_steps and "
                    f"max_{self.family.unit}. Loosen those, or add config.study.sizes."
                )
            if loss:
                options.sort(key=lambda cell: loss(grid.params(cell.size), grid.data(cell)))
            cells.append(options[0])
        if len(set(map(grid.name, cells))) < len(cells):
            raise InputError("Two of config.study.targets are the same run. Remove one.")
        return cells

    def targets(self, rule: Rule, cells: Sequence[Cell]) -> list[Run]:
        runs = [self.run(f"target_{self.grid.name(cell)}", cell, rule) for cell in cells]
        return [
            dataclasses.replace(run, watched=self.watches, sealed_loss=self.settings.loss)
            for run in runs
        ]

    def run(
        self, name: str, cell: Cell, rule: Rule, seed_name: str = "", typical: float = 0.0
    ) -> Run:
        """`typical`, by default the run's own, sets its batch, its rate and its decay."""
        config, data = self.sized(cell.size), self.grid.data(cell)
        optimiser, typical = config.optimiser, typical or data
        config.batch_size = self.grid.batch_size(typical)
        config.steps = max(1, round(data / config.batch_size))
        # A seed shared along a size's cells would move them together, and bend the law.
        config.seed = zlib.crc32(f"{config.seed} {seed_name or name}".encode()) >> 1
        optimiser.learning_rate = float(f"{rule(cell.size[0], typical):.4g}")
        ramps = optimiser.warmup + optimiser.cooldown * (1 - optimiser.warmup)
        summed_rate = optimiser.learning_rate * (1 - ramps / 2) * typical / config.batch_size
        optimiser.weight_decay = float(f"{self.settings.total_decay / summed_rate:.4g}")
        if self.settings.evaluations:
            config.evaluation.every = math.ceil(config.steps / self.settings.evaluations)
        config.checkpoint.at_end, config.logging.progress = True, False
        check_config(config)
        flops = config.steps * config.batch_size * self.grid.flops_per_datum(cell.size)
        return Run(f"{RUNS}/{name}", config.lock(), cell, self.grid.params(cell.size), flops)

    def sized(self, size: Sequence[int]) -> ConfigDict:
        sized = ConfigDict({k: v for k, v in self.config.to_dict().items() if k != "study"})
        sized.model.update(dict(zip(self.family.size_keys, size, strict=True)))
        return sized

    def _tree(self, cells: Sequence[Cell], number: int, rule: Rule) -> list[Run]:
        typical = statistics.geometric_mean(map(self.grid.data, cells))
        shared = {"seed_name": f"{cells[0].size} {number}", "typical": typical}
        *shorter, trunk = runs = [self.repeat(cell, number, rule, **shared) for cell in cells]
        trunk.config.optimiser.warmup *= runs[0].config.steps / trunk.config.steps
        tree = [trunk]
        for run in shorter:
            start = max(1, math.floor(run.config.steps * (1 - run.config.optimiser.cooldown)))
            run.config.optimiser.warmup, run.config.evaluation.every = 0.0, 0
            trunk.config.checkpoint.keep_steps += (start,)
            tree.append(dataclasses.replace(run, branch=(trunk.folder, start)))
        return tree
