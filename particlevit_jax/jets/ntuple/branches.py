"""The branches of a ROOT, Parquet, HDF5 or NumPy file, by name, a few entries at a time."""

import collections
import contextlib
import functools
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import awkward
import h5py
import numpy as np

from foretrain.io import InputError
from foretrain.io.errors import listing, suggest
from particlevit_jax.jets import formats

Arrays = dict[str, Any]  # Awkward arrays, by the name that was asked for.
_STEP_BYTES = 2**25
# Links that are stored whole, by the name of their class: ATLAS's, and those of Delphes.
_LINK_FIELDS = {"ElementLink<": ("m_persKey", "m_persIndex"), "TRefArray": ("refs",)}


def fill_missing(array: Any) -> Any:
    """With lists of any length, and nothing missing: a missing list is empty, a number NaN,
    and a boolean false."""
    if "categorical" in str(array.type):
        array = awkward.from_categorical(array)
    array = awkward.from_regular(array, axis=None) if array.ndim > 1 else array
    if "?" not in (kind := str(array.type)) and "option" not in kind:
        return array
    lengths = []
    while array.ndim > 1:
        lengths.append(awkward.to_numpy(awkward.fill_none(awkward.num(array), 0)))
        array = awkward.flatten(array)
    if awkward.any(awkward.is_none(array)):
        blank = {"string": "", "bool": False}.get(re.findall(r"\w+", kind)[-1], np.nan)
        array = awkward.fill_none(array, blank)
    return functools.reduce(awkward.unflatten, reversed(lengths), awkward.drop_none(array))


class Ntuple:
    """An open table, with a row for each entry."""

    path: Path
    tree = ""
    names: Mapping[str, Any]  # Every spelling of a branch, and where that branch is.

    def entries(self, names: Collection[str]) -> int:
        raise NotImplementedError

    def chunks(self, names: Collection[str]) -> Iterator[Arrays]:
        total = self.entries(names)
        for start in range(0, total, formats.SCAN_JETS):
            yield self._read(names, start, min(start + formats.SCAN_JETS, total))

    def empty(self, names: Collection[str]) -> Arrays:
        """No entries, which still show each branch's type."""
        return self._read(names, 0, 0)

    def _read(self, names: Collection[str], start: int, stop: int) -> Arrays:
        raise NotImplementedError

    def _fields(self, records: Any, names: Collection[str]) -> Arrays:
        fields = {n: functools.reduce(operator.getitem, self.names[n], records) for n in names}
        return {name: fill_missing(field) for name, field in fields.items()}


@contextlib.contextmanager
def open_ntuple(path: Path, tree: str = "") -> Iterator[Ntuple]:
    """`tree` is a ROOT file's tree or RNTuple, or an HDF5 file's group."""
    with formats.reading(path), contextlib.ExitStack() as stack:
        suffix = path.suffix.lower()
        if suffix in (".h5", ".hdf5"):
            ntuple: Ntuple = _Hdf5(stack.enter_context(h5py.File(path, locking=False)), tree)
        elif suffix == ".npz":
            ntuple = _Npz(stack.enter_context(np.load(path, allow_pickle=False)))
        elif suffix == ".parquet":
            ntuple = _Parquet(stack.enter_context(path.open("rb")))
        else:
            ntuple = _in_root_file(stack.enter_context(path.open("rb")), tree, path)
        ntuple.path = path
        yield ntuple


def _in_root_file(handle: Any, tree: str, path: Path) -> Ntuple:
    file, trees = formats.root_trees(handle)
    if not trees:
        raise InputError(f"{path} holds no tree. Give a file that does.")
    if not tree and len(trees) > 1:
        raise InputError(f"{path} holds the trees {listing(trees, 20)}. Name one as `tree`.")
    tree = tree.strip("/") or trees[0]
    if tree.partition(";")[0] not in trees:
        raise InputError(f"{path} has no tree {tree}. {suggest(tree, trees)}")
    found = file[tree]
    ntuple = _RNTuple(found) if "RNTuple" in found.classname else _Tree(found)
    ntuple.tree = tree
    return ntuple


class _Tree(Ntuple):
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        leaves = {path: branch for path, branch in tree.iteritems() if not branch.branches}
        names = {branch.name: branch for branch in leaves.values()}
        self._links = {
            f"{name}.{field}": field
            for name, branch in names.items()
            if branch.classname == "TBranchElement"
            for kind, fields in _LINK_FIELDS.items()
            if kind in _type_name(branch)
            for field in fields
            if f"{name}.{field}" not in names
        }
        self.names = names | leaves | {n: names[n.rpartition(".")[0]] for n in self._links}

    def _values(self, name: str, array: Any) -> Any:
        return fill_missing(array[self._links[name]] if name in self._links else array)

    def entries(self, names: Collection[str]) -> int:
        return self._tree.num_entries

    def chunks(self, names: Collection[str]) -> Iterator[Arrays]:
        # Chosen by identity: uproot would evaluate a name as an expression, or match it as a glob.
        chosen = {id(self.names[name]) for name in names}
        order = [id(branch) for branch in self._tree.itervalues() if id(branch) in chosen]
        size = sum(self.names[name].uncompressed_bytes for name in names)
        step = np.clip(_STEP_BYTES * self.entries(names) // (size + 1), 1, 4 * formats.SCAN_JETS)
        for arrays in self._tree.iterate(
            filter_branch=lambda branch: id(branch) in chosen, step_size=int(step), how=tuple
        ):
            yield {n: self._values(n, arrays[order.index(id(self.names[n]))]) for n in names}

    def _read(self, names: Collection[str], start: int, stop: int) -> Arrays:
        span = {"entry_start": start, "entry_stop": stop}
        return {name: self._values(name, self.names[name].array(**span)) for name in names}


def _type_name(branch: Any) -> str:
    """As the file states it. uproot's own `typename` fails for classes that it cannot read."""
    return f"{getattr(branch.streamer, 'typename', '')} {branch.member('fClassName')}"


class _RNTuple(Ntuple):
    def __init__(self, ntuple: Any) -> None:
        # uproot looks for each field's children among all the fields, which takes seconds.
        children = collections.defaultdict(list)
        for number, record in enumerate(ntuple.field_records):
            if record.parent_field_id != number:
                children[record.parent_field_id].append(ntuple.all_fields[number])
        for number, field in reversed(list(enumerate(ntuple.all_fields))):
            own = children[number]
            field._fields = [f for one in own for f in (one.fields if one.is_anonymous else [one])]
        self._ntuple, keys = ntuple, ntuple.keys()
        parents = {key.rpartition(".")[0] for key in keys}
        self.names = {key: key.split(".") for key in keys if key not in parents}

    def entries(self, names: Collection[str]) -> int:
        return self._ntuple.num_entries

    def chunks(self, names: Collection[str]) -> Iterator[Arrays]:
        """A cluster is decoded whole, whatever part of it is asked for."""
        for cluster in self._ntuple.cluster_summaries:
            start = cluster.num_first_entry
            arrays = self._read(names, start, start + cluster.num_entries)
            for first in range(0, cluster.num_entries, step := 4 * formats.SCAN_JETS):
                yield {name: array[first : first + step] for name, array in arrays.items()}

    def _read(self, names: Collection[str], start: int, stop: int) -> Arrays:
        records = self._ntuple.arrays(filter_name=list(names), entry_start=start, entry_stop=stop)
        return self._fields(records, names)


class _Parquet(Ntuple):
    def __init__(self, handle: Any) -> None:
        import pyarrow.parquet

        # Unbuffered, it would hold a whole row group, which may be the whole file.
        self._file = pyarrow.parquet.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
        self.names = {".".join(path): path for path in _leaves(self._file.schema_arrow)}

    def entries(self, names: Collection[str]) -> int:
        return self._file.metadata.num_rows

    def chunks(self, names: Collection[str]) -> Iterator[Arrays]:
        for batch in self._file.iter_batches(formats.SCAN_JETS, columns=self._columns(names)):
            yield self._fields(awkward.from_arrow(batch), names)

    def empty(self, names: Collection[str]) -> Arrays:
        none = self._file.schema_arrow.empty_table().select(self._columns(names))
        return self._fields(awkward.from_arrow(none), names)

    def _columns(self, names: Collection[str]) -> list[str]:
        return sorted({self.names[name][0] for name in names})


def _leaves(fields: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Through an Arrow schema's lists and structs."""
    for field in fields:
        kind = field.type
        while hasattr(kind, "storage_type") or hasattr(kind, "value_type"):
            kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
        own = (*path, field.name)
        yield from _leaves(kind.fields, own) if hasattr(kind, "fields") else [own]


class _Rectangular(Ntuple):
    """Arrays whose first axis counts entries. A name leads to one, and maybe to a field of it."""

    def entries(self, names: Collection[str]) -> int:
        sizes = {len(self.names[name][0]): name for name in names}
        if len(sizes) > 1:
            lengths = (f"{name} has {size:,}" for size, name in sizes.items())
            raise InputError(
                f"The arrays of {self.path} differ in length: {listing(lengths)}. Name only those "
                "with a row for each entry."
            )
        return next(iter(sizes), 0)

    def _read(self, names: Collection[str], start: int, stop: int) -> Arrays:
        blocks: dict[int, np.ndarray] = {}  # A table's fields are stored, and so read, together.
        arrays = {}
        for name in names:
            source, field = self.names[name]
            if id(source) not in blocks:
                blocks[id(source)] = self._rows(source, start, stop)
            arrays[name] = _as_lists(blocks[id(source)][field] if field else blocks[id(source)])
        return arrays

    def _rows(self, source: Any, start: int, stop: int) -> np.ndarray:
        return source[start:stop]


def _as_lists(block: np.ndarray) -> Any:
    if block.dtype.kind in "SUT" or h5py.check_string_dtype(block.dtype):
        return awkward.Array(
            np.strings.decode(block.astype("S")) if block.dtype.kind in "SO" else block
        )
    if (inner := h5py.check_vlen_dtype(block.dtype)) is not None:
        values = _as_lists(np.concatenate([np.zeros(0, inner), *block.ravel()]))
        lists = awkward.unflatten(values, np.array([len(one) for one in block.ravel()], np.int64))
    else:
        kind = np.dtype(np.float32) if block.dtype == np.float16 else block.dtype.newbyteorder("=")
        lists = awkward.from_numpy(np.ascontiguousarray(block, kind).ravel())
    for axis in range(block.ndim - 1, 0, -1):
        lists = awkward.unflatten(lists, np.full(np.prod(block.shape[:axis]), block.shape[axis]))
    return lists


class _Hdf5(_Rectangular):
    def __init__(self, file: h5py.File, group: str) -> None:
        top = file[group] if group and group in file else file  # `tree` may be for ROOT files.
        found = [("", top)]
        if isinstance(top, h5py.Group):
            top.visititems(lambda name, item: found.append((name, item)))
        names = {
            "/".join(filter(None, (name, field))): (item, field)
            for name, item in found
            if isinstance(item, h5py.Dataset) and item.ndim
            for field in item.dtype.names or [""]
        }
        self.names = {name.replace("/", "."): place for name, place in names.items()} | names

    def _rows(self, source: Any, start: int, stop: int) -> np.ndarray:
        rows = formats.with_filters(source)[start:stop]
        return rows.view(source.dtype) if rows.dtype == object else rows  # Says what it holds.


class _Npz(_Rectangular):
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        loaded = {name: array for name, array in arrays.items() if array.ndim}
        self.names = {name: (array, "") for name, array in loaded.items()}
