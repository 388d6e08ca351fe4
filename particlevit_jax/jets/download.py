"""Fetches the public jet sets. Nothing else in the package touches the network for jets."""

import contextlib
import dataclasses
import hashlib
import http.client
import json
import re
import tarfile
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

import foretrain
from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import counted, suggest
from particlevit_jax.jets.files import SPLITS

_ZENODO = "https://zenodo.org"
_OMNILEARNED = "https://portal.nersc.gov/cfs/dasrepo/omnilearned"
# The record, and which of its files make up the benchmark.
_RECORDS = {
    "top": (2603256, r"(train|val|test)\.h5"),
    "qg": (3164691, r"QG_jets(_\d+)?\.npz"),
    "jetclass": (6619768, r"JetClass_Pythia_\w+\.tar"),
}
PRETRAINING_SETS = ("atlas", "aspen", "jetclass", "jetclass2", "h1", "cms_qcd", "cms_bsm")
NAMES = (*_RECORDS, *(f"omnilearned/{name}" for name in (*PRETRAINING_SETS, "top", "qg")))
_TIMEOUT_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class _Remote:
    url: str
    name: str  # Its path under the output folder.
    size: int
    md5: str | None = None


def download(
    name: str,
    out: paths.PathLike,
    *,
    mirror: str | None = None,
    confirm: Callable[[], bool] = lambda: True,
) -> Path:
    """Fetches what `out` still lacks of the set `name`, after stating its size and asking
    `confirm`. `mirror` stands in for the address of Zenodo or of the OmniLearned portal."""
    name = name.lower()
    if name not in NAMES:
        raise InputError(f"There is no jet set called {name}. {suggest(name, NAMES)}")
    if mirror and urllib.parse.urlsplit(mirror).scheme not in ("http", "https"):
        raise InputError(f"--mirror is {mirror}. Give an address that starts with https://.")
    folder = Path(paths.writable_folder(out))
    with _fetching(name):
        if name in _RECORDS:
            remotes = _zenodo_files((mirror or _ZENODO).rstrip("/"), *_RECORDS[name])
        else:
            remotes = _portal_files((mirror or _OMNILEARNED).rstrip("/"), name.partition("/")[2])
    if not remotes:
        raise InputError(f"The server lists no files for {name}. Try a --mirror.")
    missing = [remote for remote in remotes if not (folder / remote.name).exists()]
    terminal.say(
        f"{name} is {_size(remotes)} in {counted(len(remotes), 'file')}, of which {folder} lacks "
        f"{_size(missing)}." + ("" if remotes[0].md5 else " No checksums are published for it.")
    )
    if missing and not confirm():
        raise InputError("Nothing was fetched. Add --yes to go ahead without being asked.")
    with terminal.progress_bar() as bar:
        task = bar.add_task(name, total=sum(remote.size for remote in remotes))
        for remote in remotes:
            _fetch(remote, folder / remote.name, lambda count: bar.advance(task, count))
            if remote.name.endswith(".tar"):
                _extract(folder / remote.name)
    return folder


def _open(address: str, method: str = "GET", **headers: str) -> Any:
    # Zenodo refuses the names that libraries send by default.
    headers["User-Agent"] = f"foretrain/{foretrain.__version__}"
    request = urllib.request.Request(address, headers=headers, method=method)
    return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)


def _zenodo_files(server: str, record: int, pattern: str) -> list[_Remote]:
    address = f"{server}/api/records/{record}"
    with _open(address) as response:
        files = json.load(response)["files"]
    return [
        _Remote(f"{address}/files/{f['key']}/content", f["key"], f["size"], f["checksum"][-32:])
        for f in files
        if re.fullmatch(pattern, f["key"])
    ]


def _portal_files(server: str, dataset: str) -> list[_Remote]:
    remotes = []
    for split in SPLITS:
        address = f"{server}/{dataset}/{split}/"
        with _open(address) as response:
            listing = response.read().decode()
        # Bare file names only, so that a listing cannot point outside the folder.
        for file in sorted(set(re.findall(r'href="(?:[^"]*/)?(\w[\w.+-]*\.h(?:df)?5)"', listing))):
            with _open(address + file, "HEAD") as response:
                size = int(response.headers["Content-Length"])
            remotes.append(_Remote(address + file, f"{dataset}/{split}/{file}", size))
    return remotes


def _fetch(remote: _Remote, target: Path, advance: Callable[[int], None]) -> None:
    if target.exists():
        if not _is_intact(target, remote):
            raise InputError(
                f"{target} is not the published file. Move it away, and run this again."
            )
        advance(remote.size)
        return
    partial = target.with_name(f".{target.name}.partial")
    with paths.writing(partial):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    held = partial.stat().st_size
    if held < remote.size:
        with (
            _fetching(remote.url),
            _open(remote.url, Range=f"bytes={held}-") as response,
        ):
            resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
            advance(held if resumed else 0)
            with partial.open("ab" if resumed else "wb") as file:
                while chunk := response.read(2**20):
                    advance(file.write(chunk))
            if partial.stat().st_size < remote.size:
                raise ConnectionError("the transfer stopped early")
    if not _is_intact(partial, remote):
        partial.unlink()
        raise InputError(f"{remote.url} failed its checksum and was discarded. Run this again.")
    partial.replace(target)


def _is_intact(path: Path, remote: _Remote) -> bool:
    if path.stat().st_size != remote.size or remote.md5 is None:
        return path.stat().st_size == remote.size
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest() == remote.md5


def _extract(archive: Path) -> None:
    """Into a folder of the archive's name, which says the split and appears only when whole."""
    target = archive.with_suffix("")
    if not target.exists():
        partial = target.with_name(f".{target.name}.partial")
        with paths.writing(target), tarfile.open(archive) as tar:
            tar.extractall(partial, filter="data")
            partial.replace(target)


@contextlib.contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot fetch {what}: {error}. What has arrived is kept; run this again to resume."
        ) from error


def _size(remotes: list[_Remote]) -> str:
    return decimal(sum(remote.size for remote in remotes))
