"""A log as it was read: its series, and what became of everything else."""

import dataclasses

import pandas as pd

from foretrain.io.errors import InputError, counted, listing, suggest
from foretrain.io.kinds import ACCURACY, ERROR, LOSS, Kind
from foretrain.io.numbers import step_text
from foretrain.io.readings import Quantity, Reading
from foretrain.logs import names
from foretrain.logs.histories import SERIES
from foretrain.logs.metric_kinds import KIND_REMEDY, UNKNOWN
from foretrain.logs.settings import Settings


@dataclasses.dataclass(frozen=True)
class Log:
    """Evaluation logs, tidied. Steps are positive, and each comes once in a series."""

    source: str
    # run, task, step, accuracy from 0 to 1, family, chance. An error rate is here as 1 - error.
    scores: pd.DataFrame
    losses: pd.DataFrame  # run, task, step, loss: the validation losses, under their names
    left_out: dict[str, list[str]]  # Names, by reason.
    notes: list[str]  # How the log was read.
    warnings: list[str]  # Faults and doubts.
    planned_end: dict[str, float]  # By run, where the log states it.
    folders: dict[str, str]  # By run: where its loss vectors would be.
    _: dataclasses.KW_ONLY
    # As `losses`: training losses, perplexities and bits per byte.
    other_losses: pd.DataFrame | None = None
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)  # By the name of a series.
    in_percent: frozenset[str] = frozenset()
    diverged: dict[str, float] = dataclasses.field(default_factory=dict)  # The step, by run.
    files: tuple[str, ...] = ()  # Those that were read.
    settings: Settings = dataclasses.field(default_factory=Settings)

    @property
    def all_losses(self) -> pd.DataFrame:
        """The validation losses first."""
        return pd.concat([self.losses, self.other_losses], ignore_index=True)

    @property
    def error_rates(self) -> list[str]:
        return [task for task, kind in self.kinds.items() if kind is ERROR]

    @property
    def reading(self) -> Reading:
        """What was read, and what was left out and why."""
        series, losses = self.scores[SERIES].drop_duplicates(), self.all_losses
        lower = list(losses["task"].unique())
        kinds = {task: self.kinds.get(task, ACCURACY) for task in series["task"].unique()}
        kinds |= {task: self.kinds.get(task, LOSS) for task in lower}
        units = {True: "in percent", False: "from 0 to 1"}
        quantities = [
            Quantity(task, kind.name, units[task in self.in_percent] * kind.is_share, kind.better)
            for task, kind in kinds.items()
        ]
        runs = list(dict.fromkeys([*series["run"], *losses["run"].unique(), *self.diverged]))
        count = len(series) or len(losses[SERIES].drop_duplicates())
        notes = [f"Not forecast, as {names.LOSS}: {listing(lower)}."] * bool(lower and len(series))
        if self.diverged:
            since = (f"{run} at step {step_text(step)}" for run, step in self.diverged.items())
            notes.append(f"Diverged, to NaN or infinity: {listing(since)}.")
        return Reading(
            self.source,
            "log",
            f"Took {count:,} series of {counted(len(runs), 'run')}",
            runs,
            quantities,
            [(n, why) for why, found in self.left_out.items() for n in found if n not in kinds],
            [*notes, *self.notes],
            self.warnings,
        )

    @property
    def loss_reading(self) -> Reading:
        """The same, for one who asks about the loss, to whom the scores do not matter."""
        return dataclasses.replace(self, scores=self.scores.iloc[:0]).reading

    def describe(self) -> list[str]:
        """Sentences that say which series were taken and which were not."""
        return self.reading.lines()

    def require_scores(self) -> None:
        if not self.scores.empty:
            return
        remedy = f"{KIND_REMEDY} " * (UNKNOWN in self.left_out)
        if not self.all_losses.empty:
            remedy += "It has a loss, which `forecast --on loss` and `rank --on loss` take."
        elif not remedy:
            remedy = "Give accuracies from 0 to 1, or percentages, at steps after 0."
        said = [*self.warnings[:3], *self.describe()[1:], remedy.strip()]
        raise InputError(" ".join([f"{self.source} has no usable series.", *said]))

    def validation_loss(self, name: str | None = None) -> pd.DataFrame:
        """The rows of the loss called `name`, or by default of the first validation loss."""
        losses = self.losses if name is None else self.all_losses
        known = list(losses["task"].unique())
        if name is not None and name not in known:
            raise InputError(f"{self.source} has no loss {name!r}. {suggest(name, known)}")
        plain = [one for one in known if one in ("val_loss", "eval_loss", "eval/loss")]
        return losses[losses["task"] == (name or next(iter(plain + known), ""))]
