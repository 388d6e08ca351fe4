"""The seam between a study and whatever trains its runs."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from foretrain.training import Downstream
from foretrain.training.family import Size
from scaling_study.runner import Job, Pool

TUNING, LADDER, TARGET = "tuning", "ladder", "target"


class Cell(NamedTuple):
    size: Size
    budget: float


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


class Trainer(abc.ABC):
    """A size is a tuple of whole numbers, whose first is what the learning rate follows.

    Attributes:
      config: The study's, with all its keys.
      run_type: Whose `train` trains one run.
      first_key: What a size's first number is.
      variables: Those of `columns` that the law takes besides size and data.
      watches: Whether the runs log an accuracy along the way, which NeuNeu can forecast.
      takes_rate: Whether the study sets each run's learning rate.
      about: A few sentences for the report.
    """

    config: ConfigDict
    run_type: type[Run]
    sizes: list[Size]
    about: str
    unit = "tokens"
    first_key = "params"
    variables: Sequence[str] = ()
    downstream = Downstream()
    chance_loss: float | None = None
    watches, takes_rate = False, True

    @abc.abstractmethod
    def params(self, size: Size) -> int: ...

    @abc.abstractmethod
    def flops_per_datum(self, size: Size) -> float: ...

    @abc.abstractmethod
    def label(self, size: Size) -> str:
        """For the names of runs."""

    @abc.abstractmethod
    def columns(self, size: Size) -> dict[str, Any]:
        """For the table of runs."""

    @abc.abstractmethod
    def configure(
        self, size: Size, role: str, settings: Mapping[str, Any], typical: float
    ) -> ConfigDict:
        """One run's config, with its `steps`, `batch_size`, `seed` and `rate` in `settings`."""

    @abc.abstractmethod
    def pool(self, workers: int | None, most: int) -> AbstractContextManager[Pool]:
        """Where runs train side by side. No more than `most` sizes ever do."""

    def record(self) -> dict[str, Any]:
        """What `study.json` keeps besides the config."""
        return {}

    def may_change(self, record: Mapping[str, Any], workdir: epath.Path) -> bool:
        """Whether another config may replace that of `record`. Raises if the folder is foreign."""
        return False
