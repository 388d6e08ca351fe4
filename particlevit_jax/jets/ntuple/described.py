"""The jets of a user's own file, as a description says to read them."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from particlevit_jax.jets import kinematics
from particlevit_jax.jets.formats import JetFile
from particlevit_jax.jets.kinematics import CARTESIAN, POLAR, TRACK
from particlevit_jax.jets.ntuple.branches import Arrays, Ntuple, open_ntuple
from particlevit_jax.jets.ntuple.description import EVENT, PER_GEV, PER_MM, Described, Named
from particlevit_jax.jets.ntuple.entries import Entries, Layout
from particlevit_jax.jets.ntuple.expressions import Expression
from particlevit_jax.jets.table import NO_LABEL, ORIGINS, Jets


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
            return {
                name: Expression(
                    text,
                    place + name,
                    source.path,
                    ntuple.names,
                    name == "select" or table == "classes.",
                )
                for name, text in named
                if text
            }

        own = bound("", (("select", description.select), ("weight", description.weight)))
        self._select, self._weight = own.get("select"), own.get("weight")
        self._particles = bound("particles.", description.particles)
        self._features = bound("features.", description.features)
        self._keep = bound("keep.", description.keep)
        self._classes = bound("classes.", description.classes)
        self._per_jet = [*own.values(), *self._keep.values(), *self._classes.values()]
        self._axes = POLAR if "pt" in self._particles else CARTESIAN
        if not (first := self._particles[self._axes[0]]).branches:
            raise first.error("names no branch. Give the one that holds the particles")
        index, members = (self._particles.pop(key, None) for key in ("jet", "members"))
        # Training has no use for jets that only their own collection knows: they are empty.
        implied = "" if description.only_classed else _implied_jets(index, ntuple)
        jets = bound("", (("jets", description.jets or implied),)).get("jets")
        self._layout = Layout(first, index, members, jets)
        self._branches = _branches(
            [*self._per_jet, *self._layout, *self._particles.values(), *self._features.values()]
        )

        self.format = "described"
        self.class_names, self.features = tuple(self._classes), tuple(self._features)
        self.labelling = ", ".join(self.class_names)
        self.weighted = self._weight is not None

    @functools.cached_property
    def _no_entries(self) -> Entries:
        return self._entries(self._ntuple.empty(self._branches))

    @functools.cached_property
    def kept(self) -> tuple[tuple[str, str], ...]:  # type: ignore[override]
        per_jet = self._no_entries.per_jet
        return tuple((name, per_jet(one).dtype.name) for name, one in self._keep.items())

    @functools.cached_property
    def left_out(self) -> dict[str, int]:  # type: ignore[override]
        return {key: self._tally[key] for key in ("cut", "no_class", "empty")}

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        if self._layout.jet and not self._no_entries.knows_its_jets:
            return (
                f"{self._description.path} does not list the jets, so an event's last jets are "
                'missed if they have no particles. Add a line like jets = "Jet_pt".',
            )
        return ()

    @property
    def shares_events(self) -> bool:  # type: ignore[override]
        return self._no_entries.has_several_jets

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
            ours = self._in_share(entries)
            tally.update(all=len(used), used=int(used.sum()), cut=int((ours & ~selected).sum()))
            if self._classes:
                tally["no_class"] += int((labels[ours & selected] == NO_LABEL).sum())
            if self._description.is_linked:
                tally["empty"] += int((entries.counts[ours & selected] == 0).sum())
        return tally

    def scan(self, origins: bool = False) -> Iterator[Jets]:
        for entries in self._chunks(self._branches):
            if len(jets := self._decode(entries, origins)):
                yield jets

    def scan_with_origins(self) -> Iterator[Jets]:
        return self.scan(origins=True)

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

    def _index_chunks(self) -> Iterator[Entries]:
        """With only the branches that say which jets there are."""
        if self._no_entries.has_several_jets or self._description.is_linked:
            return self._chunks(_branches([*self._per_jet, *self._layout]))
        event = self._keep[EVENT] if self._description.share else None
        if needed := _branches([self._select, event, *self._classes.values()]):
            return self._chunks(needed)
        total, step = self._ntuple.entries(self._branches), 2**16
        return (Entries({}, min(step, total - at), at) for at in range(0, total, step))

    def _chunks(self, branches: set[str]) -> Iterator[Entries]:
        start = 0
        for arrays in self._ntuple.chunks(branches):
            yield (entries := self._entries(arrays, start))
            start += entries.size

    def _entries(self, arrays: Arrays, start: int = 0) -> Entries:
        entries = Entries(arrays, len(next(iter(arrays.values()))), start)
        if _branches(self._layout) <= arrays.keys():
            entries.find_jets(self._layout, self._per_jet)
        return entries

    def _in_share(self, entries: Entries) -> np.ndarray:
        if not (share := self._description.share):
            return np.ones(entries.jets, bool)
        if (events := entries.per_jet(self._keep[EVENT])).dtype.kind == "f" and (events % 1).any():
            raise self._keep[EVENT].error("is not a whole number. Name the event's number")
        return share.holds(events)

    def _selection(self, entries: Entries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
        if not self._description.only_classed:
            return selected, labels, selected
        used = (labels != NO_LABEL) & self._in_share(entries)
        return (
            selected,
            labels,
            used & (entries.counts > 0) if self._description.is_linked else used,
        )

    def _decode(self, entries: Entries, origins: bool = False) -> Jets:
        _, labels, used = self._selection(entries)
        values = {k: entries.per_particle(e) for k, e in self._particles.items()}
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
        if origins:
            kept |= {n: v[used] for n, v in zip(ORIGINS, entries.origins(), strict=True)}
        return Jets(jets.particles, jets.counts, jets.labels, weights, kept, jets.features)

    def _in_gev_and_mm(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        per_gev, per_mm = PER_GEV[self._description.unit], PER_MM[self._description.length_unit]
        for key in values.keys() & {"pt", *CARTESIAN, "energy", "mass"}:
            values[key] = np.divide(values[key], per_gev, dtype=np.float64)
        if "d0" in values:  # Stand-ins for "no track" are whole numbers only in the file's unit.
            track = kinematics.track_parameters({k: values[k].astype(np.float64) for k in TRACK})
            values.update(zip(TRACK, track.T / per_mm, strict=True))
        return values

    def _kept(self, entries: Entries, name: str, kind: str, used: np.ndarray) -> np.ndarray:
        values = entries.per_jet(self._keep[name])[used]
        if np.dtype(kind).kind != "f" and (missing := np.flatnonzero(values != values)).size:
            raise self._keep[name].error(
                f"has no value in {self._path}, {entries.place(np.flatnonzero(used)[missing[0]])}. "
                "Give it one, as in where(isnan(x), -1, x)"
            )
        return values.astype(kind)


def _implied_jets(index: Expression | None, ntuple: Ntuple) -> str:
    """NanoAOD names a table of links after its jets, as in FatJetPFCand_jetIdx."""
    for name in index.branches if index else ():
        if (link := re.fullmatch(r"(\w*Jet)\w+_jetIdx", name)) and f"{link[1]}_pt" in ntuple.names:
            return f"{link[1]}_pt"
    return ""


def _branches(expressions: Iterable[Expression | None]) -> set[str]:
    return {name for one in expressions if one for name in one.branches}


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
