"""Finds the jet files that a user means, and the split that each belongs to."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from foretrain.io import InputError, paths
from particlevit_jax.jets import sample
from particlevit_jax.jets.formats import JETCLASS2_NAME, SUFFIXES
from particlevit_jax.jets.ntuple import description
from particlevit_jax.jets.ntuple.description import Described

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# JetClass-II splits by file number: the first validation file and the first test file.
_JETCLASS2_SPLITS = {"Res2P": (200, 250), "Res34P": (860, 1075), "QCD": (280, 350)}

Source = Path | Described
Files = dict[str, Source]  # By a name that stays the same when the folder moves.


def list_files(source: paths.PathLike, datasets: Sequence[str] = ()) -> Files:
    """The jet files of a file, a folder, a glob, a description or "sample", in natural order.

    `datasets` are the subfolders to use, where not all are wanted.
    """
    text = os.fspath(source)
    root = Path(text).expanduser()
    if text == sample.NAME and not root.exists():
        root = sample.folder()
    if root.suffix.lower() == description.SUFFIX and not root.is_dir():
        return _described_files(description.read_description(root))
    if root.is_file():
        return {root.name: root}
    if text and root.is_dir():
        for dataset in datasets:
            if not _jet_files(root / dataset):
                raise InputError(
                    f"{root} has no jets in {dataset}/. Fetch them with `foretrain jets download`, "
                    "or take that name out of config.data.datasets."
                )
        found = [path for name in datasets or ("",) for path in _jet_files(root / name)]
    else:
        matches = map(Path, glob.glob(str(root), recursive=True))  # noqa: PTH207  May be absolute.
        found = [path for path in matches if path.suffix.lower() in SUFFIXES]
        root = Path(os.path.commonpath([path.parent for path in found] or [root]))
    if not found:
        raise InputError(
            f"There are no jet files ({', '.join(SUFFIXES)}) at {text!r}. Check the path, or get "
            "some with `foretrain jets simulate` or `foretrain jets download`."
        )
    names = {path.relative_to(root).as_posix(): path for path in found}
    return {name: names[name] for name in sorted(names, key=_natural_order)}


def _described_files(described: description.Description) -> Files:
    """In the order of its patterns, and then of their names."""
    home, found = described.path.parent.resolve(), []
    for pattern in described.files:
        whole = home / Path(pattern).expanduser()
        if whole.exists():  # Perhaps with brackets in its name.
            matches = _jet_files(whole) if whole.is_dir() else [whole]
        else:
            wanted = Path(glob.escape(str(home))) / Path(pattern).expanduser()
            matches = list(map(Path, glob.glob(str(wanted), recursive=True)))  # noqa: PTH207
        if not (matches := [path for path in matches if path.suffix.lower() in SUFFIXES]):
            raise InputError(
                f"{described.path}: files = {pattern!r} matches no {', '.join(SUFFIXES)} file. "
                f"A relative path starts from {home}. Correct it."
            )
        found += sorted(map(os.path.normpath, matches), key=_natural_order)
    root = os.path.commonpath([Path(path).parent for path in found])
    return {Path(p).relative_to(root).as_posix(): Described(Path(p), described) for p in found}


def training_files(source: paths.PathLike, datasets: Sequence[str] = ()) -> Files:
    """As `list_files`, but a description's files give only their jets that are in a class."""
    return {
        name: Described(one.path, one.description.for_training())
        if isinstance(one, Described)
        else one
        for name, one in list_files(source, datasets).items()
    }


def find_files(source: paths.PathLike, datasets: Sequence[str] = ()) -> dict[str, Files]:
    """The files of each split. Files that name no split, or all the same one, are "train"."""
    files = training_files(source, datasets)
    splits = {name: split_of(name) for name in files}
    if len(set(splits.values())) == 1:
        return {"train": files}
    for name, split in splits.items():
        if split is None:
            raise InputError(
                f"{files[name]} does not say whether it is for training, validation or test, "
                "as other files there do. Move it into a train, val or test folder, or away."
            )
    if "train" not in splits.values():
        raise InputError(
            f"{source} has validation and test files, but none for training. Add them."
        )
    return {
        split: {name: path for name, path in files.items() if splits[name] == split}
        for split in SPLITS
        if split in splits.values()
    }


def _jet_files(folder: Path) -> list[Path]:
    found = []
    # A corpus is often put together from links. Hidden files are partial downloads and the like.
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return [path for path in found if path.suffix.lower() in SUFFIXES]


def split_of(name: str) -> str | None:
    for word in re.findall("[a-z]+", name.lower()):
        if word in _SPLIT_WORDS:
            return _SPLIT_WORDS[word]
    if match := JETCLASS2_NAME.search(name):
        return SPLITS[sum(int(match[2]) >= first for first in _JETCLASS2_SPLITS[match[1]])]
    return None


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [
        (int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)
    ]
