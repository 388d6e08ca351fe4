"""The IsoFLOP grid: which sizes are trained at which budgets."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.training.family import Family, Size
from foretrain.training.resources.costs import flops_per_example
from foretrain.training.task import Task, network

# At width 4, runs scatter by several percent between seeds.
_WIDTHS = sorted([2**k for k in range(3, 12)] + [3 * 2**k for k in range(1, 10)])
_KEPT_FOR_ROUNDS = 0.2  # Of config.study.budget.
_FEWEST_CELLS = 6  # One more than the law has coefficients.
_MOST_RUNS = 10_000


class Cell(NamedTuple):
    size: Size
    budget: float


class Grid:
    """`build` gives a size's task. Its model is measured only if the grid needs to know."""

    def __init__(self, config: ConfigDict, family: Family, build: Callable[[Size], Task]) -> None:
        self._config, self._study, self._family = config, config.study, family
        self.params = functools.cache(lambda size: _count_params(build(size)))
        self.flops_per_datum = functools.cache(lambda size: _count_flops(build(size), config))
        self.most_data = config.study[f"max_{family.unit}"]
        listed = list(map(tuple, self._study.sizes))
        usual = (family.size_of_width(width, self._study.head_length) for width in _WIDTHS)
        self.sizes: list[Size] = sorted(listed or set(usual), key=self.flops_per_datum)
        self.budgets = sorted(map(float, self._study.budgets)) or self._budgets_within_total()
        self.cells = sorted(cell for budget in self.budgets for cell in self._slice(budget))
        self._check()

    def name(self, cell: Cell) -> str:
        sizes = (f"{key[0]}{n}" for key, n in zip(self._family.size_keys, cell.size, strict=True))
        return f"{'-'.join(sizes)}_c{cell.budget:.3g}".replace("+", "")

    def data(self, cell: Cell) -> float:
        return cell.budget / self.flops_per_datum(cell.size)

    def batch_size(self, data: float) -> int:
        """The config's, doubled or halved, so that it still divides among the devices."""
        usual = self._study.rate[self._family.unit]
        doublings = round(self._study.batch_power * math.log2(data / usual))
        return max(1, round(self._config.batch_size * 2.0**doublings))

    def allows(self, cell: Cell) -> bool:
        data = self.data(cell)
        steps = round(data / self.batch_size(data))
        return steps >= self._study.min_steps and data <= self.most_data

    def candidates(self, budget: float) -> list[Cell]:
        """The cells that a budget allows, nearest the guess at the best size first."""

        def distance(cell: Cell) -> float:
            ratio = self.data(cell) / self.params(cell.size)
            return abs(math.log(ratio / self._study[f"{self._family.unit}_per_parameter"]))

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
        top = study.budget * (1 - _KEPT_FOR_ROUNDS * bool(study.rounds)) / cost
        unit = 10.0 ** (math.floor(math.log10(top)) - 1)
        return sorted({float(f"{share * (top // unit) * unit:.3g}") for share in shares})

    def _check(self) -> None:
        if len(self.cells) < _FEWEST_CELLS or len({cell.size for cell in self.cells}) < 2:
            raise InputError(
                f"The ladder has {len(self.cells)} cells, and the law needs {_FEWEST_CELLS}, of "
                "two sizes or more. Raise config.study.budget, add sizes or budgets, or loosen "
                f"min_steps and max_{self._family.unit}."
            )
        if (count := len(self.cells) * self._study.repeats) > _MOST_RUNS:
            raise InputError(f"The study has {count:,} runs. Cut it to at most {_MOST_RUNS:,}.")


def _count_params(task: Task) -> int:
    return network(task.model, task.architecture).size


def _count_flops(task: Task, config: ConfigDict) -> float:
    if not (flops := flops_per_example(task, config.batch_size)):
        raise InputError("The model has no matrix product. State its task's flops_per_example.")
    return flops


def _tuned(budgets: list[float]) -> list[float]:
    """Not the very cheapest, whose runs are too noisy to rank rates by."""
    return [budgets[len(budgets) // 3], budgets[2 * len(budgets) // 3]]
