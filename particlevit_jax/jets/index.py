"""What each jet file holds, worked out once and kept in the user's cache, never beside the data."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from foretrain.io import InputError, locks, paths, terminal
from particlevit_jax.jets.files import Files, Source
from particlevit_jax.jets.formats import JetFile, open_file, reading
from particlevit_jax.jets.ntuple.description import Described, Description, MissingBranchError
from particlevit_jax.jets.table import Jets

FORMAT_VERSION = 4  # Of the cache, which is made anew.
_LARGEST_GRANULE = 256
_SAMPLES, _SAMPLE_BYTES = 16, 2**16
_LARGEST_UNDATED_FILE = 64 * 2**20
_FACTS: tuple[str, ...] = ("format", "jets", "labelling", "class_names", "granule")
_FACTS += ("features", "kept", "weighted", "left_out", "caveats", "shares_events")


@dataclasses.dataclass(frozen=True)
class Entry:
    path: Path
    stamp: str  # Size and time of change.
    sample: str  # A hash of some of its content. A cached entry is good for this and the stamp.
    signature: str  # Of its content.
    format: str
    jets: int
    labelling: str
    class_names: tuple[str, ...]
    granule: int
    features: tuple[str, ...]
    kept: tuple[tuple[str, str], ...]
    weighted: bool
    left_out: Mapping[str, int] = dataclasses.field(compare=False)
    caveats: tuple[str, ...]
    shares_events: bool
    description: Description | None

    @property
    def source(self) -> Source:
        return Described(self.path, self.description) if self.description else self.path

    @property
    def must_be_prepared(self) -> bool:
        """Whether its format cannot give the few jets at a time that streaming reads."""
        return self.granule > _LARGEST_GRANULE

    @functools.cached_property
    def copy(self) -> Path:
        return _cached(self.source, self.stamp + self.sample, ".jets")

    @property
    def is_prepared(self) -> bool:
        return not self.jets or os.path.exists(self.copy)  # noqa: PTH110  It must not raise.

    def scan(self, origins: bool = False) -> Iterator[tuple[int, Jets]]:
        """Every jet, a bounded number at a time, each part with the row that it starts at."""
        self.check_unchanged()
        start = 0
        with opened(self.source) as file:
            for jets in file.scan_with_origins() if origins else file.scan():
                yield start, jets
                start += len(jets)
        if start != self.jets:
            raise InputError(
                f"{self.path} had {self.jets:,} jets, and now has {start:,}, though its size and "
                "date are the same. Give it a new date, as `touch` does, and run this again."
            )

    def describe_faults(self, faults: Mapping[int, str]) -> list[str]:
        """A sentence for each bad row, with the place where a user finds it."""
        if not faults:
            return []
        with opened(self.source) as file:
            places = file.places(list(faults))
        return [
            f"{self.path}, {place}: the jet has {why}"
            for place, why in zip(places, faults.values(), strict=True)
        ]

    def first_jets(self, count: int) -> Jets:
        with opened(self.source) as file:
            if self.must_be_prepared:
                return next(file.scan())
            return file.read(0, min(count, self.jets))

    def check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} changed while it was in use. Restore it, and resume.")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("foretrain") / f"jets-{FORMAT_VERSION}"


def opened(source: Source) -> contextlib.AbstractContextManager[JetFile]:
    if isinstance(source, Path):
        return open_file(source)
    from particlevit_jax.jets.ntuple.described import open_described  # Awkward is slow to import.

    return open_described(source)


def entries_to_score(files: Files) -> dict[str, Entry]:
    """Files that lack the branches of a description's classes or weight are read without those."""
    try:
        return {name: entry_for(source) for name, source in files.items()}
    except MissingBranchError as error:
        entries = {
            name: entry_for(Described(source.path, source.description.without_truth()))
            for name, source in files.items()
            if isinstance(source, Described)
        }
        terminal.warn(f"{error} The jets are read without classes and weights.")
        return entries


def entries_for(files: Sequence[Source]) -> list[Entry]:
    """The first of a job's hosts indexes a corpus, and the others wait and find it done."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A read-only home costs time, and nothing else.
            cache_folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(locks.locked(cache_folder() / "index.lock", wait=True))
        # Hashing the files is most of the work, and other threads can run meanwhile.
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return list(threads.map(entry_for, files))


def entry_for(source: Source) -> Entry:
    path, description = Path(source), getattr(source, "description", None)
    stamp, sample = _stamp(path), _sample(path)
    record = _cached(source, stamp + sample, ".json")
    try:
        facts = paths.read_json(record)
    except InputError:  # Not cached yet.
        with opened(source) as file:
            facts = {name: getattr(file, name) for name in _FACTS}
        # A run resumes only on the same jets, so a changed description is changed data.
        own = f"{description.digest}:" if description else ""
        facts |= {"jets": int(file.jets), "granule": int(file.granule)}
        facts["signature"] = own + _signature(path)
        with contextlib.suppress(InputError):  # A read-only home costs time, and nothing else.
            paths.write_json(record, facts)
    facts = facts | {key: tuple(facts[key]) for key in ("class_names", "features", "caveats")}
    facts["kept"] = tuple(map(tuple, facts["kept"]))
    return Entry(path, stamp, sample, description=description, **facts)


def _cached(source: Source, stamp: str, suffix: str) -> Path:
    if isinstance(source, Described):  # `file(...)` sees the path before its links are followed.
        stamp += f"{source.description.digest}{source.path.as_uri()}"
    key = hashlib.sha256(os.fsencode(Path(source).resolve()) + stamp.encode()).hexdigest()[:32]
    return cache_folder() / f"{key}{suffix}"


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore the file.") from error
    return f"{status.st_size}:{status.st_mtime_ns}"


def _sample(path: Path) -> str:
    """Of a megabyte spread over the file, since a copy or an edit can keep its size and date."""
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        last = max(path.stat().st_size - _SAMPLE_BYTES, 0)
        for start in sorted({last * k // (_SAMPLES - 1) for k in range(_SAMPLES)}):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _signature(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    if (status := path.stat()).st_size <= _LARGEST_UNDATED_FILE:
        return digest
    # Format 1 runs know a large file by this, and still resume on it.
    return f"{digest} | {status.st_size} bytes, dated {int(status.st_mtime)}"
