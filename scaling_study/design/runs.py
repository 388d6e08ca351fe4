"""Turns a study's config into the config of each of its runs."""

import dataclasses
import itertools
import math
import statistics
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import fitting
from foretrain.io import InputError
from scaling_study.design.grid import Grid
from scaling_study.design.tuning import Rule
from scaling_study.settings import layout_settings
from scaling_study.trainers.base import LADDER, TARGET, TUNING, Cell, Run, Trainer
from scaling_study.trainers.command import CommandTrainer, is_command
from scaling_study.trainers.family import FamilyTrainer

RUNS = "runs"


class Design:
    """Bad input is found here, before any training. `stand_in` is as for `FamilyTrainer`."""

    def __init__(self, config: ConfigDict, stand_in: bool = False) -> None:
        self.trainer: Trainer = (
            CommandTrainer(config) if is_command(config) else FamilyTrainer(config, stand_in)
        )
        self.config, self.downstream = self.trainer.config, self.trainer.downstream
        self.settings = ConfigDict(layout_settings(self.trainer.unit) | config.study.to_dict())
        self.grid = Grid(config, self.trainer)
        start = {"rate": config.optimiser.learning_rate, **self.settings.rate}
        self.first_rule = Rule.read(start, self.trainer.unit)
        self.targets(self.first_rule, self.target_cells())

    def tuning(self) -> list[Run]:
        runs = []
        for cell, factor in itertools.product(self.grid.corners, self.settings.tuning):
            rule = dataclasses.replace(self.first_rule, rate=factor * self.first_rule.rate)
            # A cell's trials share their seed, so that only the rate sets them apart.
            name = self.grid.name(cell)
            runs.append(self.run(f"tuning_{name}_x{factor:g}", cell, rule, TUNING, seed_name=name))
        return runs

    def ladder(self, rule: Rule) -> list[Run]:
        """With `branches`, each size's longest run comes before the cooldowns that leave it."""
        repeats = range(self.settings.repeats)
        if not self.settings.branches:
            return [self.repeat(cell, k, rule) for cell in self.grid.cells for k in repeats]
        sizes = [list(cells) for _, cells in itertools.groupby(self.grid.cells, lambda c: c.size)]
        return [run for cells in sizes for k in repeats for run in self._tree(cells, k, rule)]

    def repeat(self, cell: Cell, number: int, rule: Rule, **options: Any) -> Run:
        return self.run(f"{self.grid.name(cell)}_r{number}", cell, rule, LADDER, **options)

    def target_cells(self, fit: fitting.Fit | Callable[..., float] | None = None) -> list[Cell]:
        """A target without a size takes that of the lowest predicted loss, or else the guess."""
        grid, cells = self.grid, []
        for target in self.settings.targets:
            if isinstance(target, Sequence):
                cells.append(Cell(tuple(target[:-1]), float(target[-1])))
                continue
            if not (options := grid.candidates(float(target))):
                raise InputError(
                    f"No size can spend {target:g} FLOPs within min_steps and "
                    f"max_{self.trainer.unit}. Loosen those, or add sizes."
                )
            best = 0
            if isinstance(fit, fitting.Fit):
                runs = grid.as_runs(options, fit.runs)
                best = int(fit.predictor.loss(runs.params, runs.tokens, runs.variables).argmin())
            elif fit:  # The loss, from the parameters and the data.
                best = int(np.argmin([fit(grid.params(c.size), grid.data(c)) for c in options]))
            cells.append(options[best])
        if len(set(map(grid.name, cells))) < len(cells):
            raise InputError("Two of config.study.targets are the same run. Remove one.")
        return cells

    def targets(self, rule: Rule, cells: Sequence[Cell]) -> list[Run]:
        runs = [self.run(f"target_{self.grid.name(cell)}", cell, rule) for cell in cells]
        return [
            dataclasses.replace(run, watched=self.trainer.watches, sealed_loss=self.settings.loss)
            for run in runs
        ]

    def run(
        self,
        name: str,
        cell: Cell,
        rule: Rule,
        role: str = TARGET,
        seed_name: str = "",
        typical: float = 0.0,
    ) -> Run:
        """`typical`, by default the run's own data, sets its batch, its rate and its decay."""
        data = self.grid.data(cell)
        batch = self.grid.batch_size(typical := typical or data)
        settings = {
            "steps": max(1, round(data / batch)),
            "batch_size": batch,
            # A seed shared along a size's cells would move them together, and bend the law.
            "seed": zlib.crc32(f"{self.config.seed} {seed_name or name}".encode()) >> 1,
            "rate": float(f"{rule(cell.size[0], typical):.4g}"),
        }
        config = self.trainer.configure(cell.size, role, settings, typical).lock()
        flops = config.steps * batch * self.grid.flops_per_datum(cell.size)
        return self.trainer.run_type(
            f"{RUNS}/{name}", config, cell, self.grid.params(cell.size), flops
        )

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
