"""A jet file's prepared copy in the cache: decoded, without padding, and mapped into memory.

It holds every particle as float32 columns, then a record for each jet. It is named for its source's
path, size, date, description and a sample of its content, so a changed source is prepared anew. It
is written whole or not at all, and a file at a time, so that preparing a corpus resumes.
"""

import concurrent.futures
import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from foretrain.io import InputError, locks, paths, terminal
from foretrain.training.hosts.workers import worker_pool
from particlevit_jax.jets.faults import find_faults
from particlevit_jax.jets.feed.mapping import map_together
from particlevit_jax.jets.files import training_files
from particlevit_jax.jets.index import Entry, cache_folder, entries_for
from particlevit_jax.jets.table import COLUMNS, Jets, JetViews, rises_in_pt

# `bad` is any fault but the label's. `unsorted` is particles that do not fall in pT.
_RECORD = [("start", "<i8"), ("count", "<i4"), ("label", "<i8"), ("bad", "?"), ("unsorted", "?")]
_ROOM_TO_SPARE = 2  # Times what the copies need, so that checkpoints still fit.
_SAMPLED_JETS = 256
# Linux caches a file in pieces as large as its writes, and maps a whole piece for one jet.
_WRITE = 2**16


def _layout(entry: Entry) -> tuple[int, np.dtype]:
    """The bytes of a particle, and a jet's record. Training needs kept columns only as floats."""
    described = [("weight", "<f8"), ("kept", "<f8", (len(entry.kept),))] * bool(entry.description)
    return 4 * (len(COLUMNS) + len(entry.features)), np.dtype([*_RECORD, *described], align=True)


class Prepared:
    """Open copies. Their pages count as memory only until `particles` is dropped."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            entry.check_unchanged()
        self._first = entries[0]  # The others have its columns.
        self._row, self._record = _layout(self._first)
        self._map, starts, ends = map_together([entry.copy for entry in entries], self._row)
        self.particles = np.frombuffer(self._map, np.float32).reshape(-1, self._row // 4)
        self._first_rows = starts // self._row
        self._tables = ends - self._record.itemsize * np.array([entry.jets for entry in entries])
        for entry, start, table, end in zip(entries, starts, self._tables, ends, strict=True):
            if table < start or self._particle_bytes(end) != table - start:
                raise InputError(
                    f"The prepared copy {entry.copy} is damaged. Delete it, and resume."
                )

    def _particle_bytes(self, end: int) -> int:
        """Of the copy that stops at `end`, by its last record."""
        (last,) = np.frombuffer(self._map[end - self._record.itemsize : end], self._record)
        return (int(last["start"]) + int(last["count"])) * self._row

    def records(self, files: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Of `counts` jets from each of `starts` in each of `files`, as rows of `particles`.

        The disk is asked for those particles now, and not a page at a time as they are gathered.
        """
        begins = self._tables[files] + starts * self._record.itemsize
        spans = map(slice, begins.tolist(), (begins + counts * self._record.itemsize).tolist())
        records = np.frombuffer(bytearray().join(map(self._map.__getitem__, spans)), self._record)
        records["start"] += np.repeat(self._first_rows[files], counts)
        lasts = np.cumsum(counts) - 1
        low = records["start"][lasts + 1 - counts] * self._row // mmap.PAGESIZE * mmap.PAGESIZE
        high = (records["start"][lasts] + records["count"][lasts]) * self._row
        for start, length in zip(low.tolist(), (high - low).tolist(), strict=True):
            self._map.madvise(mmap.MADV_WILLNEED, start, length)
        return records

    def views(self, records: np.ndarray, counts: np.ndarray, labels: np.ndarray) -> JetViews:
        first, starts = self._first, records["start"].copy()
        weights = records["weight"].copy() if first.weighted else None
        kept = {name: records["kept"][:, k].copy() for k, (name, _) in enumerate(first.kept)}
        return JetViews(self.particles, starts, counts, labels, weights, kept, first.features)

    def read(self, start: int, stop: int) -> Jets:
        """From the first file."""
        records = self.records(*np.array([[0], [start], [stop - start]]))
        counts = records["count"].astype(np.int64)
        return self.views(records, counts, records["label"].copy()).gathered()


def prepare(
    jets: paths.PathLike, *, datasets: Sequence[str] = (), workers: int | None = None
) -> dict[str, Any]:
    """Writes the copies that training reads fastest, in the cache, and leaves the files alone.

    Training does the same on first use, but this takes every core. It resumes, and several hosts
    may run it together. Returns the `files`, `jets`, `bytes` and `folder`.
    """
    entries = entries_for(list(training_files(jets, datasets).values()))
    if missing := [entry for entry in entries if not entry.is_prepared]:
        require_room(missing)
        with terminal.progress_bar() as bar, worker_pool(workers, len(missing)) as pool:
            started = [pool.submit(_prepare_file, entry, wait=False) for entry in missing]
            ended = concurrent.futures.as_completed(started)
            for future in bar.track(ended, len(started), description="Preparing"):
                future.result()
        prepare_all(missing)  # Waits for those that other hosts took.
    return {
        "files": len(entries),
        "jets": sum(entry.jets for entry in entries),
        "bytes": sum(entry.copy.stat().st_size for entry in entries if entry.jets),
        "folder": str(cache_folder()),
    }


def prepare_all(entries: Sequence[Entry]) -> None:
    """Any number of processes can call this together, and share out the files."""
    for wait in (False, True):  # First the files that no other process has taken.
        for entry in entries:
            _prepare_file(entry, wait)


def prepare_if_there_is_room(entries: Sequence[Entry]) -> None:
    if not (missing := [entry for entry in entries if not entry.is_prepared]):
        return
    try:
        require_room(missing)
        prepare_all(missing)
    except InputError as error:
        terminal.warn(f"The jets are read from their own files, which is slower. {error}")


def require_room(entries: Sequence[Entry]) -> None:
    """For their copies, whose size is estimated from the first jets of a few files."""
    sampled = [entry for entry in entries if entry.jets][:: 1 + len(entries) // 8]
    counts = [entry.first_jets(_SAMPLED_JETS).counts.mean() for entry in sampled]
    row, record = _layout(entries[0])
    each = np.mean(counts or [0]) * row + record.itemsize
    needed = round(each * sum(entry.jets for entry in entries))
    free = shutil.disk_usage(paths.writable_folder(cache_folder())).free
    if free < _ROOM_TO_SPARE * needed:
        raise InputError(
            f"Prepared, they take {needed / 1e9:.3g} GB, and {cache_folder()} has {free / 1e9:.3g} "
            "GB free. Set XDG_CACHE_HOME to a disk with twice the room that they take."
        )


def _prepare_file(entry: Entry, wait: bool) -> None:
    """Without `wait`, it leaves a file that another process is preparing."""
    if entry.is_prepared:
        return
    with contextlib.suppress(locks.BusyError), contextlib.ExitStack() as stack:
        with paths.writing(entry.copy):
            entry.copy.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locks.locked(entry.copy.with_suffix(".lock"), wait))
        if not entry.is_prepared:
            for abandoned in entry.copy.parent.glob(f".{entry.copy.name}.*.partial"):
                abandoned.unlink()
            _write(entry)


def _write(entry: Entry) -> None:
    record, particles = _layout(entry)[1], 0
    with (
        paths.replacing(entry.copy) as scratch,
        scratch.open("wb") as file,
        tempfile.TemporaryFile(dir=entry.copy.parent) as records,
    ):
        for _, jets in entry.scan():
            own = np.zeros(len(jets), record)
            own["start"] = particles + jets.starts
            own["count"], own["label"] = jets.counts, jets.labels
            own["bad"][list(find_faults(jets, weights=True))] = True
            if jets.weights is not None:
                own["weight"] = jets.weights
            for column, values in enumerate(jets.kept.values()):
                own["kept"][:, column] = values
            own["unsorted"][jets.owners[1:][rises_in_pt(jets)]] = True
            data = jets.particles.astype("<f4").reshape(-1).view(np.uint8).data
            file.writelines(data[at : at + _WRITE] for at in range(0, len(data), _WRITE))
            records.write(own.tobytes())
            particles += len(jets.particles)
        records.seek(0)
        shutil.copyfileobj(records, file, _WRITE)
        file.flush()
        os.fsync(file.fileno())
