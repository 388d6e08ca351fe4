"""Which of an entry's values belong to which jet, and to which of its particles."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import awkward
import numpy as np

from particlevit_jax.jets.ntuple import lists
from particlevit_jax.jets.ntuple.branches import Arrays
from particlevit_jax.jets.ntuple.expressions import Expression
from particlevit_jax.jets.table import ranks

_MOST_JETS = 10_000  # In an entry.


class Layout(NamedTuple):
    """The expressions that say which jets there are."""

    momentum: Expression
    jet: Expression | None  # Each particle's jet.
    members: Expression | None  # Each jet's particles.
    jets: Expression | None  # A list with an item for each jet, or their number.


class Entries:
    """Some of a file's entries, and how their values spread over jets and particles."""

    counts: np.ndarray  # The particles of each jet, padding included.
    knows_its_jets = True  # Or only those up to the last that has a particle.

    def __init__(self, arrays: Arrays, size: int, start: int) -> None:
        self.size = self.jets = size
        self._start = start
        self._value = functools.cache(lambda expression: expression(arrays))
        self._jets_per_entry: np.ndarray | None = None
        self._order: np.ndarray | slice = slice(None)  # From an entry's particles to its jets'.

    @property
    def has_several_jets(self) -> bool:
        return self._jets_per_entry is not None

    def find_jets(self, layout: Layout, per_jet: Sequence[Expression]) -> None:
        particles = self._value(layout.momentum)
        if lists.depth(particles) not in ((2,) if layout.jet or layout.members else (2, 3)):
            hint = "Choose one number of each particle, as in p4[0]"
            hint = hint if lists.depth(particles) > 2 else "Name a branch that is"
            raise layout.momentum.error(f"is not a list of particles. {hint}")
        self._shape = lists.lengths(particles)
        self.counts = self._shape[-1]
        listed = self._listed_jets(layout.jets) if layout.jets else None
        if particles.ndim == 3:
            self._jets_per_entry = self._shape[0]
        elif layout.members:
            self._gather(layout.members)
        elif layout.jet:
            others = (lists.lengths(v)[0] for v in map(self._value, per_jet) if lists.depth(v) == 2)
            self._group(layout.jet, next(others, None) if listed is None else listed)
        self.jets = len(self.counts)
        found = 1 if self._jets_per_entry is None else self._jets_per_entry
        if layout.jets and (wrong := np.flatnonzero(listed != found)).size:
            raise layout.jets.error(
                f"has other jets than [particles] has, in entry {self._start + wrong[0]}. Say "
                "which particles are each jet's, with `members` or `jet`"
            )

    def _listed_jets(self, jets: Expression) -> np.ndarray:
        if lists.depth(value := self._value(jets)) > 1:
            return lists.lengths(value)[0]
        counts = np.broadcast_to(_flat(value, jets), self.size)
        if not ((counts >= 0) & (counts <= _MOST_JETS) & (counts % 1 == 0)).all():
            raise jets.error("is no number of jets. Name a branch of the jets, such as their pT")
        return counts.astype(np.int64)

    def _gather(self, members: Expression) -> None:
        """An entry's particles are one list, and `members` has each jet's positions in it."""
        if lists.depth(value := self._value(members)) not in (2, 3):
            raise members.error("is not a list of positions for each jet. See docs/ntuples.md")
        *outer, sizes = lists.lengths(value)
        positions, owners = _flat(value, members), np.repeat(np.arange(len(sizes)), sizes)
        entry = np.repeat(np.arange(self.size), outer[0])[owners] if outer else owners
        if (lost := np.flatnonzero(~(positions < self.counts[entry]) | (positions % 1 != 0))).size:
            raise members.error(
                f"names a particle that entry {self._start + entry[lost[0]]} lacks. Add the "
                "collection that has it, or give -1 for those to leave out"
            )
        real = positions >= 0
        starts = np.cumsum(self.counts) - self.counts
        self._order = starts[entry[real]] + positions[real].astype(np.int64)
        self._jets_per_entry = outer[0] if outer else None
        self.counts = np.bincount(owners[real], minlength=len(sizes))

    def _group(self, index: Expression, listed: np.ndarray | None) -> None:
        """An entry's particles are one list, and `index` gives each its jet in that entry."""
        numbers = self.per_particle(index)
        entry = np.repeat(np.arange(self.size), self.counts)
        (members,) = np.nonzero(numbers >= 0)
        numbers, entry = numbers[members], entry[members]
        limits = _MOST_JETS if listed is None else listed[entry]
        if (wrong := np.flatnonzero((numbers >= limits) | (numbers % 1 != 0))).size:
            raise index.error(
                f"is {numbers[wrong[0]]} in entry {self._start + entry[wrong[0]]}, which has no "
                "such jet. Count an entry's jets from 0, with -1 for none"
            )
        jets = np.zeros(self.size, np.int64) if listed is None else listed.copy()
        np.maximum.at(jets, entry, numbers.astype(np.int64) + 1)
        owners = (np.cumsum(jets) - jets)[entry] + numbers.astype(np.int64)
        self._jets_per_entry, self.knows_its_jets = jets, listed is not None
        self._order = members[np.argsort(owners, kind="stable")]
        self.counts = np.bincount(owners, minlength=jets.sum())

    def per_jet(self, expression: Expression) -> np.ndarray:
        value, several = self._value(expression), self._jets_per_entry
        flat = _flat(value, expression)
        if lists.depth(value) == 0:
            return np.repeat(flat, self.jets)
        if value.ndim == 1:
            return flat if several is None else np.repeat(flat, several)
        if (
            value.ndim == 2
            and several is not None
            and np.array_equal(lists.lengths(value)[0], several)
        ):
            return flat
        if value.ndim == 2 and several is None and (lists.lengths(value)[0] == 1).all():
            return flat  # A column of shape (jets, 1).
        raise expression.error(
            "does not give one value for each jet. Choose one of its list, as in x[0], or use sum, "
            "len, any, all, min or max. For several jets in an entry, see docs/ntuples.md"
        )

    def per_particle(self, expression: Expression) -> np.ndarray:
        value = self._value(expression)
        if lists.depth(value) <= len(self._shape):
            return np.repeat(self.per_jet(expression), self.counts)
        lengths = lists.lengths(value)
        as_deep = len(lengths) == len(self._shape)
        if not (as_deep and all(map(np.array_equal, lengths, self._shape))):
            raise expression.error(
                "does not give one value for each particle, as the momenta do. Name a branch of "
                "the same particles"
            )
        return _flat(value, expression)[self._order]

    def origins(self) -> tuple[np.ndarray, np.ndarray]:
        """Each jet's entry in the file, and its index in that entry."""
        each = np.ones(self.size, int) if self._jets_per_entry is None else self._jets_per_entry
        return self._start + np.repeat(np.arange(self.size), each), ranks(each)

    def place(self, jet: int) -> str:
        entry, index = (each[jet] for each in self.origins())
        return f"entry {entry}" + f", jet {index}" * self.has_several_jets


def _flat(value: Any, expression: Expression) -> np.ndarray:
    if not (isinstance(value, awkward.Array) and value.fields):
        flat = lists.flat(value) if lists.depth(value) else np.array([value])
        if flat.dtype.kind in "biuf":
            return flat
    raise expression.error('is not a number. Text can only be compared, as in sample == "ttbar"')
