"""The runs that a law is fitted to, and the checks on numbers that callers pass."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitting.stats.arrays import Floats
from fitting.tables.scales import Scale
from foretrain.io import InputError
from foretrain.io.errors import counted
from foretrain.io.numbers import as_number
from foretrain.io.readings import Quantity, Reading
from foretrain.io.tables import Table

MAX_RUNS = 100_000
IN_MEMORY = "The runs"
DEFAULT_FLOPS_FACTOR = 6.0
UNIQUE_TOKENS = "unique_tokens"  # The variable that counts repeated data.
SPARSITY = "total over active params"  # The variable that counts experts.
# Far beyond any real run, and small enough that products of three stay finite.
_SMALLEST, _LARGEST = 1e-30, 1e60

Variables = Mapping[str, Any]  # What sets runs apart besides N and D, by name: numbers or arrays.


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """Finished runs, one array element each. `read_runs` makes them from a table.

    Attributes:
      variables: What else sets them apart, by name.
      labels: Of each variable that is a category, whose values are positions in them.
      mixture: The variables that are the weights of one.
      unique_tokens: The variable of that name: the distinct data among `tokens`, or None.
      left_out: A name and a reason for each row that was not usable.
      notes: How the table was understood, wherever that was not obvious.
      table: The same rows with all their columns.
      columns: The title in the table of each quantity above.
      quantities: What each of those columns was read as.
      warnings: Doubts about how the table was understood.
      failed: The rows that were left out because they have no finite loss, or crashed.
      scale: How `loss` follows from its column. That of an accuracy is the error rate.
    """

    params: Floats
    tokens: Floats
    flops: Floats
    loss: Floats
    names: NDArray[np.object_]
    unique_tokens: Floats | None = None
    source: str = IN_MEMORY
    left_out: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    table: Table | None = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    quantities: tuple[Quantity, ...] = ()
    warnings: tuple[str, ...] = ()
    failed: Table | None = None
    variables: Variables = dataclasses.field(default_factory=dict)
    scale: Scale = dataclasses.field(default_factory=Scale)
    labels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    mixture: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        variables = {**self.variables, **as_variables(self.unique_tokens)}
        vars(self).update(variables=variables, unique_tokens=variables.get(UNIQUE_TOKENS))

    def __len__(self) -> int:
        return len(self.loss)

    def select(self, keep: NDArray[Any]) -> "Runs":
        """The runs of a mask or of positions."""
        arrays: dict[str, Any] = {
            name: value[keep] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        table = None if self.table is None else self.table.select(keep)
        variables = {name: values[keep] for name, values in self.variables.items()}
        return dataclasses.replace(self, table=table, variables=variables, **arrays)

    def scaled(self, scale: Scale) -> "Runs":
        return dataclasses.replace(self, loss=scale.to_loss(self.loss), scale=scale)

    @property
    def design(self) -> Floats:
        """(runs, 2 + variables): all that was chosen of each run."""
        return np.column_stack([self.params, self.tokens, *self.variables.values()])

    @property
    def further_variables(self) -> list[str]:
        """All but the unique tokens."""
        return [name for name in self.variables if name != UNIQUE_TOKENS]

    @functools.cached_property
    def typical_variables(self) -> dict[str, float]:
        """The most common category, the mean mixture, and any other's median. Data is fresh."""

        def typical(name: str, values: Floats) -> Any:
            if name in self.labels:
                return np.bincount(values.astype(int)).argmax()
            return (
                values.mean() if name in self.mixture else np.quantile(values, 0.5, method="lower")
            )

        return {name: float(typical(name, self.variables[name])) for name in self.further_variables}

    @property
    def is_swarm(self) -> bool:
        """Whether the runs differ only in their variables, and so tell of no other size."""
        is_one_cell = count_distinct(self.params) == count_distinct(self.tokens) == 1
        return is_one_cell and bool(self.further_variables)

    @property
    def reading(self) -> Reading:
        """What was read, and what was left out and why."""
        return Reading(
            self.source,
            "runs",
            f"Took {counted(len(self), 'run')}",
            list(self.names),
            self.quantities,
            self.left_out,
            self.notes,
            self.warnings,
        )

    @property
    def flops_factor(self) -> float:
        """FLOPs per parameter per datum. It drifts with size, so the largest models decide."""
        large = self.params >= np.quantile(self.params, 0.75, method="higher")
        factor = np.median((self.flops / self.params / self.tokens)[large])
        return float(f"{factor:.12g}")


def as_variables(given: Any) -> dict[str, Any]:
    """From a mapping, or from what the released calls take in its place: the unique tokens."""
    named = given if isinstance(given, Mapping) else {UNIQUE_TOKENS: given}
    return {name: values for name, values in named.items() if values is not None}


def decades_beyond(runs: Runs, params: Floats, tokens: Floats, flops: Floats) -> Floats:
    """Powers of ten from the runs to a target, along whichever quantity is furthest outside."""
    ratio = np.maximum(flops / runs.flops.max(), 1)
    for target, seen in ((params, runs.params), (tokens, runs.tokens)):
        ratio = np.maximum(ratio, np.maximum(target / seen.max(), seen.min() / target))
    return np.log10(ratio)


def levels(values: Floats) -> NDArray[np.intp]:
    """Each value's rank. Those within 3% share one: they are one size, measured twice."""
    ordered, firsts, position = np.sort(values), [], 0
    while position < len(ordered):
        firsts.append(ordered[position])
        position = int(np.searchsorted(ordered, ordered[position] * 1.03, side="right"))
    return np.searchsorted(firsts, values, side="right") - 1


def count_distinct(values: Floats) -> int:
    return len(np.unique(levels(values)))


def in_range(values: Floats) -> NDArray[np.bool_]:
    return (values >= _SMALLEST) & (values <= _LARGEST)


def _as_array(name: str, values: ArrayLike) -> Floats:
    values = as_number(values, name)
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers ({error}).") from error


def check_variables(given: Variables) -> dict[str, Floats]:
    """Each as an array of finite numbers. The unique tokens are a count."""
    arrays = {name: _as_array(name, values) for name, values in as_variables(given).items()}
    for name, values in arrays.items():
        if name == UNIQUE_TOKENS:
            positive(name, values)
        elif not np.isfinite(values).all():
            raise InputError(f"{name} is not finite throughout. Give a number for each run.")
    return arrays


def positive(name: str, values: ArrayLike) -> Floats:
    """`values` as an array, if each is a positive number. Text such as "7B" is read."""
    array = _as_array(name, values)
    wrong = np.flatnonzero(~in_range(array))
    if len(wrong):
        place = f"{name}[{wrong[0]}]" if array.ndim else name
        raise InputError(
            f"{place} is {array.flat[wrong[0]]:g}. Give a positive number, "
            f"from {_SMALLEST:g} to {_LARGEST:g}."
        )
    return array


def check_level(given: float | str) -> float:
    if not 0 < (level := as_number(given, "level")) < 1:
        raise InputError(f"The level is {level:g}. Give a share between 0 and 1, such as 0.8.")
    return level


def runs_from_arrays(
    params: ArrayLike,
    tokens: ArrayLike,
    loss: ArrayLike,
    flops: ArrayLike | None,
    variables: Variables,
    names: Sequence[str] | None,
) -> Runs:
    """As in a table, a run whose loss is NaN or infinite is left out and listed."""
    given = {"params": params, "tokens": tokens, "flops": flops}
    arrays = {name: positive(name, value) for name, value in given.items() if value is not None}
    variables = check_variables(variables)
    try:
        losses = np.array(loss, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"loss must be numbers ({error}).") from error
    finished = np.isfinite(losses)
    positive("loss", np.where(finished, losses, 1))
    if losses.size > MAX_RUNS:
        raise InputError(f"There are more than {MAX_RUNS:,} runs, which is the limit. Pass fewer.")
    labels = [f"run {i}" for i in range(losses.size)] if names is None else list(map(str, names))
    shapes = {name: array.shape for name, array in (arrays | variables).items()}
    shapes |= {"loss": losses.shape} | ({} if names is None else {"names": (len(labels),)})
    if losses.ndim != 1 or len(set(shapes.values())) > 1:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise InputError(f"The shapes are {listed}. Give one value of each for every run.")
    return Runs(
        params=arrays["params"],
        tokens=arrays["tokens"],
        flops=arrays.get("flops", DEFAULT_FLOPS_FACTOR * arrays["params"] * arrays["tokens"]),
        loss=losses,
        names=np.array(labels, dtype=object),
        variables=variables,
        left_out=tuple((labels[i], "no finite loss") for i in np.flatnonzero(~finished)),
    ).select(finished)
