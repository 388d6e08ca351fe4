"""A record of when a prediction was made and from what, which shows any later edit."""

import codecs
import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from foretrain import __version__
from foretrain.io import paths
from foretrain.io.errors import InputError

FORMAT_VERSION = 1
CONTENT = "content_sha256"


def head(table_sha256: str) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    versions = {"format_version": FORMAT_VERSION, "foretrain_version": __version__}
    return versions | {"sealed_at": now, "table_sha256": table_sha256}


def digest(path: epath.Path) -> str:
    """Of the text as we wrote it, though it be saved again with a mark or other line endings."""
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").splitlines()
    return hashlib.sha256(b"".join(line + b"\n" for line in lines)).hexdigest()


def checksum(document: Mapping[str, Any]) -> str:
    """Of the values, whatever the layout of the file."""
    values = json.loads(json.dumps({k: v for k, v in document.items() if k != CONTENT}))
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def refuse_resealing(path: paths.PathLike) -> None:
    if paths.as_path(path).exists():
        raise InputError(f"{path} exists, and a seal is never rewritten. Name a new file.")


def write_sealed(path: paths.PathLike, document: Mapping[str, Any], table_sha256: str) -> None:
    refuse_resealing(path)
    sealed = {**document, **head(table_sha256)}
    paths.write_json(path, sealed | {CONTENT: checksum(sealed)})


def require_intact(document: Mapping[str, Any], source: str) -> None:
    if CONTENT in document and document[CONTENT] != checksum(document):
        raise InputError(
            f"{source} was edited after it was sealed, so it is no prediction. Restore it."
        )
