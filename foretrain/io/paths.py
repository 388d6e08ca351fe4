"""Paths, local or in a bucket, and writes that never leave half a file."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from foretrain.io.errors import InputError, MissingKeyError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """An absolute path: Orbax takes no other, and worker processes may start elsewhere."""
    return epath.Path(path) if is_remote(path) else epath.Path(path).expanduser().resolve()


def matching(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """As `folder.glob`, which would take brackets in the folder's own name for a pattern."""
    return sorted(epath.Path(glob.escape(os.fspath(folder))).glob(pattern))


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    """In order, and without hidden ones."""
    for parent, folders, files in folder.walk():
        if is_remote(folder):  # The walk drops the address's scheme.
            parent = epath.Path(f"{os.fspath(folder).partition('://')[0]}://{parent}")
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (parent / name for name in sorted(files) if name and not name.startswith("."))


def forget_listings(path: PathLike) -> None:
    """A bucket's client never lets a listing expire, so a growing file would keep its size."""
    if is_remote(path):
        with writing(path):
            epath.backend.fsspec_backend.fs(path).invalidate_cache()


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turns a failure to read `path` into a message with the remedy."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {os.fspath(path)}: {error.strerror or error}. Check the path."
        ) from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns a failure to write `path` into a message with the remedy."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. "
            "Choose a place that you can write to and that has free space."
        ) from error
    except ImportError as error:
        if not is_remote(path):
            raise
        raise InputError(
            f"Cannot reach {os.fspath(path)}: {error}. Install the tpu extra."
        ) from None


def writable_folder(path: PathLike) -> epath.Path:
    """Creates the folder and proves that it takes files, before any work depends on that."""
    with writing(path):
        folder = as_path(path)
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"\n")
        probe.unlink()
    return folder


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[epath.Path]:
    """Yields a scratch path that becomes `path` only once the block has succeeded."""
    with writing(path):
        target = as_path(path)
        if is_remote(path):  # An object appears whole or not at all, and has no cheap rename.
            with tempfile.TemporaryDirectory() as folder:
                yield (scratch := epath.Path(folder, target.name))
                with scratch.open("rb") as source, target.open("wb") as upload:
                    shutil.copyfileobj(source, upload)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: PathLike, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


class _Stored(dict[str, Any]):
    """An object of a stored file. Asking it for a key that it lacks is bad input, not a bug."""

    source = "A stored file"

    def __missing__(self, key: str) -> Any:
        raise MissingKeyError(f"{self.source} lacks the key {key!r}. Restore it from a copy.")


def read_json(path: PathLike) -> Any:
    def stored(pairs: list[tuple[str, Any]]) -> _Stored:
        found = _Stored(pairs)
        found.source = os.fspath(path)
        return found

    with reading(path):
        try:
            return json.loads(as_path(path).read_bytes(), object_pairs_hook=stored)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{os.fspath(path)} is not valid JSON ({error}). Restore it from a copy."
            ) from error


def read_versioned(path: PathLike, version: int) -> dict[str, Any]:
    """A JSON document of ours, whose `format_version` is at most `version`."""
    document = read_json(path)
    found = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(found, int):
        raise InputError(
            f"{os.fspath(path)} has no format_version, so foretrain did not write it. "
            "Check the path."
        )
    if found > version:
        raise InputError(
            f"{os.fspath(path)} has format version {found}, and this foretrain reads up to "
            f"{version}. Upgrade foretrain."
        )
    return document
