"""Many jet files as one set, addressed in blocks so that nothing is kept per jet."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foretrain.io import InputError, terminal
from foretrain.io.errors import counted, listing
from particlevit_jax.jets import index
from particlevit_jax.jets.faults import find_faults, mask_bad_jets
from particlevit_jax.jets.feed import prepared
from particlevit_jax.jets.files import Files
from particlevit_jax.jets.table import MAX_PARTICLES, NO_LABEL, Jets, JetViews, ranks

BLOCK_JETS = 128
FILE, START, COUNT = range(3)
Groups = tuple[tuple[int, ...], ...]  # For each class, the files' labels that make it up.


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    entries: tuple[index.Entry, ...]
    blocks: np.ndarray  # int32 (blocks, 3): the file's number, the first row, the number of jets.
    max_particles: int = MAX_PARTICLES
    classes: int | None = None  # Labels must lie below this; None leaves them unchecked.
    skip_bad_jets: bool = False
    labels: Groups = ()

    @classmethod
    def open(cls, files: Files, **options: Any) -> "Corpus":
        """`options` are the fields that have defaults."""
        entries = tuple(map(index.entry_for, files.values()))
        sizes = np.array([entry.jets for entry in entries])
        if not sizes.any():
            if (description := entries[0].description) and description.share:
                raise InputError(
                    f"{description.path}: no jet is left for the split {description.share.split}. "
                    "Give more events, and check `event`, `select` and the classes."
                )
            if description:
                raise InputError(
                    f"{description.path}: no jet of {listing(files)} passes `select` and is in a "
                    "class. Check those, and that they are in the files' own units."
                )
            raise InputError(f"{entries[0].path} holds no jets. Give files that do.")
        per_file = -(-sizes // BLOCK_JETS)
        file = np.repeat(np.arange(len(entries)), per_file)
        start = ranks(per_file) * BLOCK_JETS
        count = np.minimum(sizes[file] - start, BLOCK_JETS)
        blocks = np.stack([file, start, count], axis=1, dtype=np.int32, casting="unsafe")
        return cls(entries, blocks, **options)

    def __len__(self) -> int:
        return int(self.blocks[:, COUNT].sum())

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.entries[0].class_names

    def subset(self, blocks: np.ndarray) -> "Corpus":
        return dataclasses.replace(self, blocks=self.blocks[blocks])

    def load(self) -> Jets:
        """Every jet of every file, in order."""
        parts = []
        for file, entry in enumerate(self.entries):
            parts += [self._screened(jets, file, start) for start, jets in entry.scan()]
        return Jets.join(parts)

    def prepare_required(self) -> None:
        """The files whose format cannot give a block at a time."""
        if slow := [e for e in self.entries if e.must_be_prepared and not e.is_prepared]:
            terminal.say(f"Decoding {counted(len(slow), 'file')} into {index.cache_folder()}.")
            prepared.prepare_all(slow)

    def read(self, pieces: np.ndarray) -> list[Jets]:
        """The jets of each of `pieces`, which are rows like those of `blocks`."""
        rows = pieces.tolist()
        parts: dict[int, Jets] = {}
        in_file_order = sorted(range(len(rows)), key=rows.__getitem__)
        for file, numbers in itertools.groupby(in_file_order, lambda number: rows[number][FILE]):
            with _reader(self.entries[file]) as read:
                for number in numbers:
                    _, start, count = rows[number]
                    parts[number] = self._screened(read(start, start + count), file, start)
        return [parts[number] for number in range(len(rows))]

    def locate(self, pieces: np.ndarray) -> JetViews:
        """The jets that `read` gives, joined. Those of prepared files stay where they are."""
        files, owners = np.unique(pieces[:, FILE], return_inverse=True)
        entries, sizes = [self.entries[file] for file in files], pieces[:, COUNT].astype(np.int64)
        if not (len(pieces) and all(entry.is_prepared for entry in entries)):
            return JetViews.of(Jets.join(self.read(pieces)))
        copies = prepared.Prepared(entries)
        records = copies.records(owners, pieces[:, START].astype(np.int64), sizes)
        labels, bad = self._classes(records["label"]), records["bad"]
        if not self.labels and self.classes is not None:
            bad = bad | (labels < 0) | (labels >= self.classes)
        kept = ~bad & ((labels != NO_LABEL) | (not self.labels))
        counts = records["count"].astype(np.int64) * kept
        has = functools.partial(np.logical_or.reduceat, indices=np.cumsum(sizes) - sizes)
        must_sort = has(counts > self.max_particles) & has(records["unsorted"] & kept)
        if must_sort.any() or (bad.any() and not self.skip_bad_jets):  # `read` names the fault.
            return JetViews.of(Jets.join(self.read(pieces)))
        counts, labels = counts.clip(max=self.max_particles), np.where(kept, labels, NO_LABEL)
        return copies.views(records, counts, labels)

    def _screened(self, jets: Jets, file: int, start: int) -> Jets:
        faults = find_faults(jets, None if self.labels else self.classes, weights=True)
        if faults and not self.skip_bad_jets:
            row, reason = next(iter(faults.items()))
            remedy = "Raise config.model.classes" if "outside" in reason else "Correct the file"
            raise InputError(
                f"{self.entries[file].describe_faults({start + row: reason})[0]}. {remedy}, "
                "or skip and count such jets with --config.data.skip_bad_jets=true."
            )
        if self.labels:
            jets = dataclasses.replace(jets, labels=self._classes(jets.labels))
            others = np.flatnonzero(jets.labels == NO_LABEL)
            faults |= dict.fromkeys(others.tolist(), "another label")
        return mask_bad_jets(jets, faults).hardest(self.max_particles)

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        classes = np.full(len(labels), NO_LABEL) if self.labels else labels
        for number, group in enumerate(self.labels):
            classes[np.isin(labels, group)] = number
        return classes


@contextlib.contextmanager
def _reader(entry: index.Entry) -> Iterator[Callable[[int, int], Jets]]:
    if entry.must_be_prepared:
        prepared.prepare_all([entry])
    if entry.is_prepared:
        yield prepared.Prepared([entry]).read
        return
    entry.check_unchanged()
    with index.opened(entry.source) as file:
        yield file.read
