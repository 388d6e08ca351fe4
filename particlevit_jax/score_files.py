"""Files with a row for each jet, in the format that their suffix names, written as rows come."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foretrain.io import InputError, paths

FORMAT_VERSION = 1
SUFFIXES = (".npz", ".parquet", ".root", "")  # A name without one gets NumPy's format.
TREE = "scores"
_ABOUT = "foretrain"  # The key of the JSON text in Parquet's metadata, and in a ROOT file.

Columns = Mapping[str, np.ndarray]


def write_rows(
    out: paths.PathLike,
    empty: Columns,
    parts: Iterable[Columns],
    rows: int,
    about: Mapping[str, Any],
) -> None:
    """`empty` has no rows, and gives each column its type. `about` is stored beside them."""
    about = {"format_version": FORMAT_VERSION, **about}
    typed = ({n: part[n].astype(one.dtype) for n, one in empty.items()} for part in parts)
    with paths.replacing(out) as scratch:
        match Path(out).suffix.lower():
            case ".parquet":
                _write_parquet(Path(scratch), empty, typed, about)
            case ".root":
                _write_root(Path(scratch), empty, typed, about)
            case _:
                _write_npz(Path(scratch), empty, typed, rows, about)


def refuse_to_overwrite(out: Path, column: str) -> None:
    """Jets come in these formats too, and a slip of the hand must not replace them."""
    if not out.is_dir() and not (out.exists() and out.stat().st_size):
        return
    with contextlib.suppress(Exception), out.open("rb") as file:  # Whatever else it may be.
        if column in _own_columns(file, out.suffix.lower()):
            return
    kind = "scores" if column == "probabilities" else column
    raise InputError(f"{out} exists, and is not a file of {kind}. Choose a new --out.")


def _own_columns(file: Any, suffix: str) -> list[str]:
    if suffix == ".parquet":
        import pyarrow.parquet

        schema = pyarrow.parquet.read_schema(file)
        return schema.names if _ABOUT.encode() in schema.metadata else []
    if suffix == ".root" and not zipfile.is_zipfile(file):  # As the release wrote under any name.
        import uproot

        found = uproot.open(file)
        return found[TREE].keys() if set(found.keys(cycle=False)) == {TREE, _ABOUT} else []
    return [name.removesuffix(".npy") for name in zipfile.ZipFile(file).namelist()]


def _write_npz(
    path: Path, empty: Columns, parts: Iterable[Columns], rows: int, about: Mapping[str, Any]
) -> None:
    """A zip file takes one member at a time, so all but the first wait in files of their own."""
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        first, *others = empty
        waiting = {n: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for n in others}
        with archive.open(f"{first}.npy", "w", force_zip64=True) as member:
            files = {first: member, **waiting}
            for name, file in files.items():
                header = np.lib.format.header_data_from_array_1_0(empty[name])
                header["shape"] = (rows, *empty[name].shape[1:])
                np.lib.format.write_array_header_1_0(file, header)
            for part in parts:
                for name, file in files.items():
                    file.write(part[name].tobytes())
        for name, file in waiting.items():
            file.seek(0)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member)
        for name, values in about.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.array(values), allow_pickle=False)


def _write_parquet(
    path: Path, empty: Columns, parts: Iterable[Columns], about: Mapping[str, Any]
) -> None:
    import pyarrow
    import pyarrow.parquet

    def table(columns: Columns) -> Any:
        lists = pyarrow.FixedSizeListArray.from_arrays
        arrays = {n: lists(v.ravel(), v.shape[1]) if v.ndim > 1 else v for n, v in columns.items()}
        return pyarrow.table(arrays, metadata={_ABOUT: json.dumps(about)})

    with pyarrow.parquet.ParquetWriter(os.fspath(path), table(empty).schema) as writer:
        for part in parts:
            writer.write_table(table(part))


def _write_root(
    path: Path, empty: Columns, parts: Iterable[Columns], about: Mapping[str, Any]
) -> None:
    """As a TTree, which every version of ROOT reads."""
    import uproot

    # In a branch's name, ROOT reads brackets as a shape, and a slash or a colon as a type.
    names = {
        name: re.sub(r"[][/:]+", "_", name).rstrip("_") if re.search(r"[][/:]", name) else name
        for name in empty
    }
    if len(set(names.values())) < len(names):
        raise InputError(
            "Two kept columns would have one name in ROOT. Name them in a [keep] table."
        )
    with path.open("w+b") as handle, uproot.recreate(handle) as file:
        types = {names[n]: np.dtype((one.dtype, one.shape[1:])) for n, one in empty.items()}
        tree = file.mktree(TREE, types)
        for part in parts:
            tree.extend({names[name]: values for name, values in part.items()})
        file[_ABOUT] = json.dumps(about)
