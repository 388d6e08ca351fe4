"""The jets of a user's own file, as a description says to read them."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import awkward
import numpy as np

from particlevit_jax.jets import kinematics
from particlevit_jax.jets.formats import JetFile
from particlevit_jax.jets.kinematics import CARTESIAN, POLAR, TRACK
from particlevit_jax.jets.ntuple.branches import Arrays, Ntuple, open_ntuple
from particlevit_jax.jets.ntuple.description import PER_GEV, PER_MM, Described, Named
from particlevit_jax.jets.ntuple.expressions import Expression
from particlevit_jax.jets.table import NO_LABEL, Jets, ranks


@contextlib.contextmanager
def open_described(source: Described) -> Iterator["DescribedFile"]:
    with open_ntuple(source.path, source.description.tree) as ntuple:
        yield DescribedFile(source, ntuple)


class DescribedFile(JetFile):
    def __init__(self, source: Described, ntuple: Ntuple) -> None:
        self._path, self._ntuple = source.path, ntuple
        self._description = description = source.description

        def bound(table: str, named: Named) -> dict[str, Expression]:
            place = f"{description.path}: {table}"
            return {n: Expression(t, place + n, source.path, ntuple.names) for n, t in named if t}

        own = bound("", (("select", description.select), ("weight", description.weight)))
        self._select, self._weight = own.get("select"), own.get("weight")
        self._particles = bound("particles.", description.particles)
        self._features = bound("features.", description.features)
        self._keep = bound("keep.", description.keep)
        self._classes = bound("classes.", description.classes)
        self._per_jet = [*own.values(), *self._keep.values(), *self._classes.values()]
        self._axes = POLAR if "pt" in self._particles else CARTESIAN
        self._branches = _branches(
            [*self._per_jet, *self._particles.values(), *self._features.values()]
        )
        if not (first := self._particles[self._axes[0]]).branches:
            raise first.error("names no branch. Give the one that holds the particles")

        self.format = "described"
        self.class_names, self.features = tuple(self._classes), tuple(self._features)
        self.labelling = ", ".join(self.class_names)
        self.weighted = self._weight is not None

    @functools.cached_property
    def _no_entries(self) -> "_Entries":
        return self._entries(self._ntuple.empty(self._branches))

    @functools.cached_property
    def kept(self) -> tuple[tuple[str, str], ...]:  # type: ignore[override]
        per_jet = self._no_entries.per_jet
        return tuple((name, per_jet(one).dtype.name) for name, one in self._keep.items())

    @functools.cached_property
    def left_out(self) -> dict[str, int]:  # type: ignore[override]
        return {key: self._tally[key] for key in ("cut", "no_class")}

    @functools.cached_property
    def jets(self) -> int:  # type: ignore[override]
        return self._tally["used"]

    @property
    def granule(self) -> int:  # type: ignore[override]
        return self._tally["all"]

    @functools.cached_property
    def _tally(self) -> collections.Counter[str]:
        self._decode(self._no_entries)  # A branch of the wrong kind shows before any work.
        tally: collections.Counter[str] = collections.Counter()
        for entries in self._index_chunks():
            selected, labels, used = self._selection(entries)
            tally.update(all=len(used), used=int(used.sum()), cut=int((~selected).sum()))
            tally["no_class"] += int((labels[selected] == NO_LABEL).sum()) if self._classes else 0
        return tally

    def scan(self) -> Iterator[Jets]:
        for entries in self._chunks(self._branches):
            if len(jets := self._decode(entries)):
                yield jets

    def places(self, rows: Sequence[int]) -> list[str]:
        found: dict[int, str] = {}
        start = 0
        for entries in self._index_chunks():
            used = np.flatnonzero(self._selection(entries)[2])
            found |= {r: entries.place(used[r - start]) for r in rows if 0 <= r - start < len(used)}
            start += len(used)
            if len(found) == len(set(rows)):
                break
        return [found[row] for row in rows]

    def _index_chunks(self) -> Iterator["_Entries"]:
        """With only the branches that say which jets there are."""
        if self._no_entries.has_several_jets:
            shape = [self._particles.get(key) for key in (self._axes[0], "jet")]
            return self._chunks(_branches([*self._per_jet, *shape]))
        if needed := _branches([self._select, *self._classes.values()]):
            return self._chunks(needed)
        total, step = self._ntuple.entries(self._branches), 2**16
        return (_Entries({}, min(step, total - at), at) for at in range(0, total, step))

    def _chunks(self, branches: set[str]) -> Iterator["_Entries"]:
        start = 0
        for arrays in self._ntuple.chunks(branches):
            yield (entries := self._entries(arrays, start))
            start += entries.size

    def _entries(self, arrays: Arrays, start: int = 0) -> "_Entries":
        entries = _Entries(arrays, len(next(iter(arrays.values()))), start)
        first, index = self._particles[self._axes[0]], self._particles.get("jet")
        if first.branches <= arrays.keys():
            entries.find_jets(first, index, self._per_jet)
        return entries

    def _selection(self, entries: "_Entries") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each jet: whether it is selected, its label, and whether it is used."""
        selected, labels = np.ones(entries.jets, bool), np.full(entries.jets, NO_LABEL)
        if self._select:
            selected = _booleans(entries.per_jet(self._select), self._select)
        for label, expression in enumerate(self._classes.values()):
            members = _booleans(entries.per_jet(expression), expression, selected) & selected
            if (both := np.flatnonzero(members & (labels != NO_LABEL))).size:
                raise expression.error(
                    f"also holds for a jet of the class {self.class_names[labels[both[0]]]}, in "
                    f"{self._path}, {entries.place(both[0])}. A jet may not be in two classes: "
                    "make them exclude each other"
                )
            labels[members] = label
        return selected, labels, labels != NO_LABEL if self._description.only_classed else selected

    def _decode(self, entries: "_Entries") -> Jets:
        _, labels, used = self._selection(entries)
        values = {k: entries.per_particle(e) for k, e in self._particles.items() if k != "jet"}
        real = np.repeat(used, entries.counts) & ~_is_padding(values, self._axes)
        if "select" in values:
            real &= _booleans(values.pop("select"), self._particles["select"], real)
        features = {name: entries.per_particle(one)[real] for name, one in self._features.items()}
        values, counts = kinematics.select_particles(values, entries.counts, real)
        jets = kinematics.to_jets(
            self._in_gev_and_mm(values), counts[used], labels[used], features=features
        )
        weights = entries.per_jet(self._weight)[used].astype(np.float64) if self._weight else None
        kept = {name: self._kept(entries, name, kind, used) for name, kind in self.kept}
        return Jets(jets.particles, jets.counts, jets.labels, weights, kept, jets.features)

    def _in_gev_and_mm(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        per_gev, per_mm = PER_GEV[self._description.unit], PER_MM[self._description.length_unit]
        for key in values.keys() & {"pt", *CARTESIAN, "energy", "mass"}:
            values[key] = np.divide(values[key], per_gev, dtype=np.float64)
        if "d0" in values:  # Stand-ins for "no track" are whole numbers only in the file's unit.
            track = kinematics.track_parameters({k: values[k].astype(np.float64) for k in TRACK})
            values.update(zip(TRACK, track.T / per_mm, strict=True))
        return values

    def _kept(self, entries: "_Entries", name: str, kind: str, used: np.ndarray) -> np.ndarray:
        values = entries.per_jet(self._keep[name])[used]
        if np.dtype(kind).kind != "f" and (missing := np.flatnonzero(values != values)).size:
            raise self._keep[name].error(
                f"has no value in {self._path}, {entries.place(np.flatnonzero(used)[missing[0]])}. "
                "Give it one, as in where(isnan(x), -1, x)"
            )
        return values.astype(kind)


class _Entries:
    """Some of a file's entries, and how their values spread over jets and particles."""

    counts: np.ndarray  # The particles of each jet, padding included.

    def __init__(self, arrays: Arrays, size: int, start: int) -> None:
        self.size = self.jets = size
        self._start = start
        self._value = functools.cache(lambda expression: expression(arrays))
        self._jets_per_entry: np.ndarray | None = None
        self._order: np.ndarray | slice = slice(None)  # From an entry's particles to its jets'.

    @property
    def has_several_jets(self) -> bool:
        return self._jets_per_entry is not None

    def find_jets(
        self, first: Expression, index: Expression | None, per_jet: Sequence[Expression]
    ) -> None:
        particles = self._value(first)
        if _depth(particles) not in ((2,) if index else (2, 3)):
            hint = "Choose one number of each particle, as in p4[0]"
            hint = hint if _depth(particles) > 2 else "Name a branch that is"
            raise first.error(f"is not a list of particles. {hint}")
        self._first, self._lengths = first, _lengths(particles)
        self.counts = self._lengths[-1]
        if particles.ndim == 3:
            self._jets_per_entry, self.jets = self._lengths[0], len(self.counts)
        elif index:
            self._group(index, per_jet)

    def _group(self, index: Expression, per_jet: Sequence[Expression]) -> None:
        """An entry's particles are one list, and `index` gives each its jet in that entry."""
        numbers = self.per_particle(index)
        entry = np.repeat(np.arange(self.size), self.counts)
        (members,) = np.nonzero(numbers >= 0)
        numbers, entry = numbers[members], entry[members]
        lists = [value for value in map(self._value, per_jet) if _depth(value) == 2]
        jets = _lengths(lists[0])[0] if lists else np.zeros(self.size, np.int64)
        limits = jets[entry] if lists else 10_000
        if (wrong := np.flatnonzero((numbers >= limits) | (numbers % 1 != 0))).size:
            raise index.error(
                f"is {numbers[wrong[0]]} in entry {self._start + entry[wrong[0]]}, which has no "
                "such jet. Count an entry's jets from 0, with -1 for none"
            )
        np.maximum.at(jets, entry, numbers.astype(np.int64) + 1)
        owners = (np.cumsum(jets) - jets)[entry] + numbers.astype(np.int64)
        self._jets_per_entry, self.jets = jets, int(jets.sum())
        self._order = members[np.argsort(owners, kind="stable")]
        self.counts = np.bincount(owners, minlength=self.jets)

    def per_jet(self, expression: Expression) -> np.ndarray:
        value, several = self._value(expression), self._jets_per_entry
        flat = _flat(value, expression)
        if _depth(value) == 0:
            return np.repeat(flat, self.jets)
        if value.ndim == 1:
            return flat if several is None else np.repeat(flat, several)
        if value.ndim == 2 and several is not None and np.array_equal(_lengths(value)[0], several):
            return flat
        if value.ndim == 2 and several is None and (_lengths(value)[0] == 1).all():
            return flat  # A column of shape (jets, 1).
        raise expression.error(
            "does not give one value for each jet. Choose one of its list, as in x[0], or use sum, "
            "len, any, all, min or max. For several jets in an entry, see docs/ntuples.md"
        )

    def per_particle(self, expression: Expression) -> np.ndarray:
        value = self._value(expression)
        if _depth(value) <= len(self._lengths):
            return np.repeat(self.per_jet(expression), self.counts)
        lengths = _lengths(value)
        as_deep = len(lengths) == len(self._lengths)
        if not (as_deep and all(map(np.array_equal, lengths, self._lengths))):
            raise expression.error(
                "does not give one value for each particle, as the momenta do. Name a branch of "
                "the same particles"
            )
        return _flat(value, expression)[self._order]

    def place(self, jet: int) -> str:
        if self._jets_per_entry is None:
            return f"entry {self._start + jet}"
        entry = np.repeat(np.arange(self.size), self._jets_per_entry)[jet]
        return f"entry {self._start + entry}, jet {ranks(self._jets_per_entry)[jet]}"


def _branches(expressions: Iterable[Expression | None]) -> set[str]:
    return {name for one in expressions if one for name in one.branches}


def _depth(value: Any) -> int:
    return value.ndim if isinstance(value, awkward.Array) else 0


def _lengths(lists: Any) -> list[np.ndarray]:
    """Of the lists at each depth."""
    counts = (awkward.ravel(awkward.num(lists, axis)) for axis in range(1, lists.ndim))
    return [np.array(awkward.to_numpy(one), np.int64) for one in counts]


def _flat(value: Any, expression: Expression) -> np.ndarray:
    if not (isinstance(value, awkward.Array) and value.fields):
        flat = awkward.to_numpy(awkward.ravel(value)) if _depth(value) else np.array([value])
        if flat.dtype.kind in "biuf":
            return flat
    raise expression.error('is not a number. Text can only be compared, as in sample == "ttbar"')


def _booleans(values: np.ndarray, expression: Expression, where: Any = True) -> np.ndarray:
    if values.dtype != bool and (odd := where & (values != 0) & (values != 1)).any():
        raise expression.error(f"gives {values[odd][0]}, not true or false. Write a comparison")
    return values == 1


def _is_padding(values: dict[str, np.ndarray], axes: Sequence[str]) -> np.ndarray:
    """Slots without momentum or energy, and those filled throughout with NaN or, say, -999."""
    a, b, c = (values[key] for key in axes)
    size = a if axes == POLAR else values.get("energy")
    if size is not None and size.min(initial=1) > 0:
        return np.zeros(len(a), bool)
    filled = (a == b) & (b == c) & ((a == 0) | (a <= -99) if size is None else size < 0)
    return filled | (np.isnan(a) & np.isnan(b) & np.isnan(c)) | (size is not None and size == 0)
