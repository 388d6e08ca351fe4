"""The IsoFLOP grid: which sizes are trained at which budgets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import fitting
from fitting.tables.variables import coded
from foretrain.io import InputError
from scaling_study.trainers.base import Cell, Trainer

_KEPT_FOR_ROUNDS = {False: 0.2, True: 0.7}  # Of config.study.budget, by config.study.narrow.
_FEWEST_CELLS = 6  # One more than the law has coefficients.
_MOST_RUNS = 10_000
_FEWEST_STEPS = (256, 64, 16, 1)  # If the config gives none, the most that leaves a ladder.


class Grid:
    def __init__(self, config: ConfigDict, trainer: Trainer) -> None:
        self._config, self._study, self.trainer = config, config.study, trainer
        self.params, self.flops_per_datum = trainer.params, trainer.flops_per_datum
        self.sizes, self.most_data = trainer.sizes, config.study[f"max_{trainer.unit}"]
        self.budgets = sorted(map(float, self._study.budgets)) or self._budgets_within_total()
        for fewest in [self._study.min_steps] if self._study.min_steps else _FEWEST_STEPS:
            self._min_steps = fewest
            self.cells = sorted(cell for budget in self.budgets for cell in self._slice(budget))
            if len(self.cells) >= 2 * _FEWEST_CELLS:
                break
        self._check()

    def name(self, cell: Cell) -> str:
        return f"{self.trainer.label(cell.size)}_c{cell.budget:.3g}".replace("+", "")

    def steps(self, cell: Cell) -> int:
        return round((data := self.data(cell)) / self.batch_size(data))

    def variables(self, cells: Sequence[Cell]) -> dict[str, list[Any]]:
        """By column, as a prediction takes them."""
        own = [self.trainer.columns(cell.size) for cell in cells]
        return {name: [each[name] for each in own] for name in self.trainer.variables}

    def as_runs(self, cells: Sequence[Cell], fitted: fitting.Runs | None = None) -> fitting.Runs:
        """With no losses. Their variables are coded as those of `fitted`, or left out."""
        rows = [(self.params(cell.size), self.data(cell), cell.budget, math.nan) for cell in cells]
        params, tokens, flops, loss = np.reshape(rows, (-1, 4)).T
        given = {} if fitted is None else coded(fitted, self.variables(cells))
        names = np.array(list(map(self.name, cells)), object)
        return fitting.Runs(params, tokens, flops, loss, names, variables=given)

    def data(self, cell: Cell) -> float:
        return cell.budget / self.flops_per_datum(cell.size)

    def batch_size(self, data: float) -> int:
        """The config's, doubled or halved, so that it still divides among the devices."""
        usual = self._study.rate[self.trainer.unit]
        doublings = round(self._study.batch_power * math.log2(data / usual))
        return max(1, round(self._config.batch_size * 2.0**doublings))

    def allows(self, cell: Cell) -> bool:
        return self.steps(cell) >= self._min_steps and self.data(cell) <= self.most_data

    def candidates(self, budget: float) -> list[Cell]:
        """The cells that a budget allows, nearest the guess at the best size first."""

        def distance(cell: Cell) -> float:
            ratio = self.data(cell) / self.params(cell.size)
            return abs(math.log(ratio / self._study[f"{self.trainer.unit}_per_parameter"]))

        return sorted(
            filter(self.allows, (Cell(size, budget) for size in self.sizes)), key=distance
        )

    @property
    def corners(self) -> list[Cell]:
        """Where the rate is tuned: the smallest and the largest model of two cheap slices."""
        budgets = _tuned(sorted({cell.budget for cell in self.cells}))
        slices = ([cell for cell in self.cells if cell.budget == budget] for budget in budgets)
        ends = (
            end(c, key=lambda cell: self.params(cell.size)) for c in slices for end in (min, max)
        )
        return sorted(set(ends))

    def _slice(self, budget: float) -> list[Cell]:
        return self.candidates(budget)[: self._study.per_slice]

    def _budgets_within_total(self) -> list[float]:
        study = self._study
        shares = np.logspace(-study.decades, 0, study.slices).tolist()
        cost = sum(shares) * min(study.per_slice, len(self.sizes)) * study.repeats
        cost += 2 * len(study.tuning) * sum(_tuned(shares))
        top = (
            study.budget
            * (1 - _KEPT_FOR_ROUNDS[study.get("narrow", False)] * bool(study.rounds))
            / cost
        )
        unit = 10.0 ** (math.floor(math.log10(top)) - 1)
        return sorted({float(f"{share * (top // unit) * unit:.3g}") for share in shares})

    def _check(self) -> None:
        if len(self.cells) < _FEWEST_CELLS or len({cell.size for cell in self.cells}) < 2:
            raise InputError(
                f"The ladder has {len(self.cells)} cells, and the law needs {_FEWEST_CELLS}, of "
                "two sizes or more. Raise config.study.budget, add sizes or budgets, or loosen "
                f"min_steps and max_{self.trainer.unit}."
            )
        if (count := len(self.cells) * self._study.repeats) > _MOST_RUNS:
            raise InputError(f"The study has {count:,} runs. Cut it to at most {_MOST_RUNS:,}.")


def _tuned(budgets: list[float]) -> list[float]:
    """Not the very cheapest, whose runs are too noisy to rank rates by."""
    return [budgets[len(budgets) // 3], budgets[2 * len(budgets) // 3]]
