"""The community's jet files, each read as the nine OmniLearned columns."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from foretrain.io import InputError
from particlevit_jax.jets import sample
from particlevit_jax.jets.kinematics import FLAGS, FOUR_VECTOR, TRACK, select_particles, to_jets
from particlevit_jax.jets.table import BAD_LABEL, COLUMNS, ORIGINS, Jets

SUFFIXES = (".h5", ".hdf5", ".npz", ".root", ".parquet")
SCAN_JETS = 4096
MOST_JETS, MOST_SLOTS = 2 * 10**9, 10_000  # In one file.
_JETCLASS = ("QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl")
# Where these two sets start among the 210 labels of the OmniLearned corpus.
_FIRST_JETCLASS_LABEL, _FIRST_JETCLASS2_LABEL = 2, 12
CORPUS_LABELS = "the OmniLearned corpus"
# JetClass-II is known by a column that only it has, or by its files' names.
_JETCLASS2_COLUMN = "aux_genpart_isResX"
JETCLASS2_NAME = re.compile(r"(?:^|/)(Res2P|Res34P|QCD)_(\d{4})\.parquet$")


class JetFile:
    """An open file. A new format is a subclass, and a line in `open_file`."""

    format: str
    jets: int
    labelling: str  # What its labels mean. Files that differ in this cannot be mixed.
    class_names: tuple[str, ...] = ()
    granule: int  # Reading a single jet costs as much as reading this many.
    # What only a description gives.
    features: tuple[str, ...] = ()
    kept: tuple[tuple[str, str], ...] = ()  # Each column's name and dtype.
    weighted = False
    left_out: Mapping[str, int] = {}  # Jets that fail the `cut`, are in `no_class`, or are `empty`.
    caveats: tuple[str, ...] = ()
    shares_events = False  # Whether an entry can have several jets.

    def read(self, start: int, stop: int) -> Jets:
        return Jets.join(list(self.scan())).take(np.arange(start, stop))

    def scan(self) -> Iterator[Jets]:
        """Every jet, in order, a bounded number at a time."""
        for start in range(0, self.jets, SCAN_JETS):
            yield self.read(start, min(start + SCAN_JETS, self.jets))

    def scan_with_origins(self) -> Iterator[Jets]:
        start = 0
        for jets in self.scan():
            entries = start + np.arange(len(jets))
            yield dataclasses.replace(
                jets, kept=dict(zip(ORIGINS, (entries, 0 * entries), strict=True))
            )
            start += len(jets)

    def places(self, rows: Sequence[int]) -> list[str]:
        """Where a user finds these of its jets."""
        return [f"row {row}" for row in rows]


class LayoutError(ValueError):
    """The file opens, but is none of the layouts that we read."""


class UnknownLayoutError(InputError):
    """The message for a `LayoutError`."""


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[JetFile]:
    with reading(path), contextlib.ExitStack() as stack:
        suffix = path.suffix.lower()
        if suffix in (".h5", ".hdf5"):
            # Cluster file systems often lack locks, and a reader needs none.
            file = stack.enter_context(h5py.File(path, locking=False))
            yield _TopReference(file) if "table" in file else _OmniLearned(file)
        elif suffix == ".npz":
            arrays = stack.enter_context(np.load(path, allow_pickle=False))
            kinds = {"angles": _Sample, "four_vectors": _FourVectors}
            yield next((kinds[key] for key in kinds if key in arrays), _EnergyFlow)(arrays)
        elif suffix == ".root":
            yield _Root(stack.enter_context(path.open("rb")), path)
        elif suffix == ".parquet":
            yield _Parquet(stack.enter_context(path.open("rb")), path)
        else:
            raise InputError(f"{path} does not end in {', '.join(SUFFIXES)} or .toml. Rename it.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Any failure inside the block becomes a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except LayoutError as error:
        raise UnknownLayoutError(
            f"{path} has an unknown layout: {error}. `foretrain jets inspect` drafts a "
            "description of it; see docs/ntuples.md."
        ) from error
    except Exception as error:  # Five libraries, each with errors of its own.
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{path} is cut short or damaged ({reason}). Download or write it again."
        ) from error


def root_trees(handle: Any) -> tuple[Any, list[str]]:
    """An open ROOT file, and the names of its trees and RNTuples."""
    import uproot

    file = uproot.open(handle, array_cache=None)
    kinds = ["TTree", "TNtuple*", "*RNTuple"]
    return file, list(dict.fromkeys(file.keys(cycle=False, filter_classname=kinds)))


def as_labels(values: np.ndarray, first: int = 0) -> np.ndarray:
    """Integer labels from `first` up, from a number or a one-hot row for each jet.

    A number that is negative or not whole, or a row without exactly one 1, marks a bad jet.
    """
    numbers = np.asarray(values, np.float64)
    if numbers.ndim == 2 and numbers.shape[1] > 1:
        is_one_hot = ((numbers != 0).sum(axis=1) == 1) & (numbers.sum(axis=1) == 1)
        numbers = np.where(is_one_hot, numbers.argmax(axis=1), -1)
    valid = (numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))
    return np.where(valid, numbers + first, BAD_LABEL).astype(np.int64).ravel()


def _require(present: Any, *keys: str) -> None:
    if missing := [key for key in keys if key not in present]:
        raise LayoutError(f"it has no {', '.join(missing)}")


def _within_limits(shape: tuple[int, ...]) -> None:
    if shape[0] > MOST_JETS or shape[1] > MOST_SLOTS:
        raise LayoutError(
            f"it has {shape[0]:,} jets of {shape[1]:,} slots, and the limits for a file are "
            f"{MOST_JETS:,} and {MOST_SLOTS:,}"
        )


def with_filters(dataset: Any) -> Any:
    """Registers the filters that it needs. The top set uses Blosc, which h5py lacks."""
    if not all(map(h5py.h5z.filter_avail, dataset.filter_ids)):
        import hdf5plugin  # noqa: F401  Importing it registers them.
    return dataset


class _Padded(JetFile):
    """An array (jets, slots, columns), and maybe one of labels."""

    def _set_arrays(self, particles: Any, labels: Any, key: str) -> None:
        """`key` is the labels' name in the file."""
        _within_limits(particles.shape)
        self._particles, self._labels, self.jets = particles, labels, len(particles)
        if labels is not None and (labels.shape[:1] != (self.jets,) or labels.ndim > 2):
            raise LayoutError(
                f"{key} has shape {labels.shape}, not one label for each of {self.jets} jets"
            )

    def read(self, start: int, stop: int) -> Jets:
        labels = None if self._labels is None else as_labels(self._labels[start:stop])
        return self._decode(self._particles[start:stop], labels)

    def _decode(self, padded: np.ndarray, labels: np.ndarray | None) -> Jets:
        return Jets.from_padded(padded, labels)


def _from_slots(padded: np.ndarray, real: Any, keys: Sequence[str], labels: Any) -> Jets:
    """`keys` name the last axis of `padded`."""
    return to_jets(dict(zip(keys, padded[real].T, strict=True)), real.sum(axis=1), labels)


class _OmniLearned(_Padded):
    format = "OmniLearned HDF5"

    def __init__(self, file: h5py.File) -> None:
        if not isinstance(file.get("data"), h5py.Dataset):
            raise LayoutError("it has no data")
        data = with_filters(file["data"])
        shape = data.shape
        if len(shape) != 3 or shape[2] not in (4, 5, len(COLUMNS)):
            raise LayoutError(
                f"data has shape {shape}, not (jets, slots, 4, 5 or 9); "
                "7 or 13 columns are OmniLearn's older layout, whose columns mean other things"
            )
        self._set_arrays(data, with_filters(file["pid"]) if "pid" in file else None, "pid")
        self.granule = (data.chunks or (1,))[0]
        self.class_names = tuple(map(str, file.attrs.get("classes", ())))
        own = CORPUS_LABELS if shape[2] == len(COLUMNS) else f"a {shape[2]}-column set"
        self.labelling = ", ".join(self.class_names) or own


class _TopReference(JetFile):
    """A pandas store, read without pandas, which would unpickle its attributes."""

    format = "top reference store"
    class_names = ("QCD", "top")
    labelling = "QCD, top"
    _SLOTS = 200

    def __init__(self, file: h5py.File) -> None:
        if not isinstance(file["table"], h5py.Group) or "table" not in file["table"]:
            raise LayoutError("it has no table/table")
        self._rows = with_filters(file["table/table"])
        self._blocks = [name for name in self._rows.dtype.names if name.startswith("values_block")]
        self._blocks.sort(key=lambda name: -self._rows.dtype[name].shape[0])
        widths = [self._rows.dtype[name].shape[0] for name in self._blocks]
        if widths not in ([804, 2], [804], [800]):
            raise LayoutError(f"its blocks have {widths} columns, not 804 floats and 2 integers")
        # Decoding 200 four-vectors a jet is too slow to repeat on every pass.
        _within_limits((len(self._rows), self._SLOTS))
        self.jets = self.granule = len(self._rows)

    def read(self, start: int, stop: int) -> Jets:
        rows = self._rows[start:stop]
        # The truth columns that follow the particles would give the label away.
        vectors = rows[self._blocks[0]][:, : 4 * self._SLOTS].reshape(-1, self._SLOTS, 4)
        labels = as_labels(rows[self._blocks[1]][:, 1]) if len(self._blocks) > 1 else None
        return _from_slots(vectors, vectors[..., 0] != 0, ("energy", "px", "py", "pz"), labels)


class _Npz(_Padded):
    """Of four columns."""

    _KEYS: tuple[str, str]  # Of the particles, and of the labels.

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        name, labels_name = self._KEYS
        _require(arrays, name)
        particles = arrays[name]
        if particles.ndim != 3 or particles.shape[2] != 4:
            raise LayoutError(f"{name} has shape {particles.shape}, not (jets, slots, 4)")
        self._set_arrays(particles, arrays.get(labels_name), labels_name)
        self.granule = self.jets


class _EnergyFlow(_Npz):
    format = "EnergyFlow npz"
    class_names = ("gluon", "quark")
    labelling = "gluon, quark"
    _KEYS = ("X", "y")

    def _decode(self, padded: np.ndarray, labels: np.ndarray | None) -> Jets:
        real = padded[..., 0] != 0
        pt, rapidity, phi, ids = padded[real].astype(np.float64).T
        # Massless, as this set's other users take it.
        directions = [np.cos(phi), np.sin(phi), np.sinh(rapidity), np.cosh(rapidity)]
        columns = {key: pt * part for key, part in zip(FOUR_VECTOR, directions, strict=True)}
        return to_jets(columns | {"pdg_id": ids}, real.sum(axis=1), labels)


class _FourVectors(_Npz):
    format = "four-vectors npz"
    labelling = "a set of four-vectors"
    _KEYS = ("four_vectors", "labels")

    def _decode(self, padded: np.ndarray, labels: np.ndarray | None) -> Jets:
        return _from_slots(padded, padded.any(axis=-1), FOUR_VECTOR, labels)


class _Sample(JetFile):
    format = "compact sample"

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        if arrays["format_version"] > sample.FORMAT_VERSION:
            raise LayoutError("a later release of foretrain wrote it")
        self._arrays = arrays
        self.jets = self.granule = len(arrays["labels"])
        self.class_names = tuple(arrays["classes"].tolist())
        self.labelling = ", ".join(self.class_names)

    def scan(self) -> Iterator[Jets]:
        yield sample.decode(self._arrays)


class _Columnar(JetFile):
    """The `part_*` columns that JetClass, JetClass-II and ParT's conversions share."""

    # In the order of `FOUR_VECTOR`, `FLAGS` and `TRACK`.
    _MOMENTA = ("part_px", "part_py", "part_pz", "part_energy")
    _FLAGS = ("part_isElectron", "part_isMuon", "part_isPhoton")
    _IMPACT = ("part_d0val", "part_d0err", "part_dzval", "part_dzerr")
    _AXIS = ("jet_eta", "jet_phi")
    _ONE_HOT = tuple(f"label_{name}" for name in _JETCLASS)
    _container: str

    def _choose_columns(self, present: list[str], path: Path) -> None:
        _require(present, *self._MOMENTA)
        self._sources = dict(zip(FOUR_VECTOR, self._MOMENTA, strict=True))
        # Half a group would silently lose the other half.
        if set(self._FLAGS).intersection(present):
            _require(present, "part_charge", *self._FLAGS)
            self._sources.update(zip(FLAGS, self._FLAGS, strict=True))
        elif "part_pid" in present:
            self._sources["pdg_id"] = "part_pid"
        if "part_charge" in present:
            self._sources["charge"] = "part_charge"
        if set(self._IMPACT).intersection(present):
            _require(present, *self._IMPACT)
            self._sources.update(zip(TRACK, self._IMPACT, strict=True))
        # The stored part_deta has its sign flipped for half the jets, so it is not used.
        self._axis = self._AXIS if set(self._AXIS) <= set(present) else ()
        self._choose_labels(present, path)
        self._columns = [*self._sources.values(), *self._axis, *self._labels]

    def _choose_labels(self, present: list[str], path: Path) -> None:
        """Only JetClass and JetClass-II themselves take their places among the corpus's labels."""
        self._labels, self._first_label, self.labelling = [], 0, CORPUS_LABELS
        has_its_name = JETCLASS2_NAME.search(path.name) and set(self._IMPACT) <= set(present)
        one_hot = [name for name in present if name.startswith("label_")]
        if "label" in present:
            self._labels, self.format = ["label"], f"ParT {self._container}"
            self.labelling = "ParT's q/g set" if "part_pid" in present else "ParT's top set"
        elif "jet_label" in present and (_JETCLASS2_COLUMN in present or has_its_name):
            self._labels, self._first_label = ["jet_label"], _FIRST_JETCLASS2_LABEL
            self.format = f"JetClass-II {self._container}"
        elif "jet_label" in present:
            self._labels, self.labelling = ["jet_label"], "its own jet_label"
        elif set(self._ONE_HOT) <= set(present):
            self._labels, self._first_label = list(self._ONE_HOT), _FIRST_JETCLASS_LABEL
            self.format = f"JetClass {self._container}"
            self.class_names = (*map(str, range(_FIRST_JETCLASS_LABEL)), *_JETCLASS)
        elif len(one_hot) > 1:
            self._labels = one_hot
            self.class_names = tuple(name.removeprefix("label_") for name in one_hot)
            self.labelling = ", ".join(self.class_names)

    def _decode(self, table: Any) -> Jets:
        import awkward

        if table["part_px"].ndim != 2:
            raise LayoutError("part_px is not one list of particles for each entry")
        counts = awkward.to_numpy(awkward.fill_none(awkward.num(table["part_px"]), 0))

        def flat(name: str) -> np.ndarray:
            filled = awkward.fill_none(table[name], np.nan, axis=-1)
            return awkward.to_numpy(awkward.flatten(filled, axis=None))

        columns = {key: flat(name) for key, name in self._sources.items()}
        columns, counts = select_particles(columns, counts, columns["energy"] != 0)  # No padding.
        labels = None
        if self._labels and len(counts):
            stored = np.stack([flat(name) for name in self._labels], axis=1)
            labels = as_labels(stored.reshape(len(counts), -1), self._first_label)
        return to_jets(columns, counts, labels, axis=[flat(name) for name in self._axis])


class _Root(_Columnar):
    format, _container = "part_* columns in ROOT", "ROOT"

    def __init__(self, handle: Any, path: Path) -> None:
        file, trees = root_trees(handle)
        _require(trees, "tree")
        self._tree = file["tree"]
        self._choose_columns(self._tree.keys(), path)
        self.jets = self.granule = self._tree.num_entries

    def scan(self) -> Iterator[Jets]:
        for table in self._tree.iterate(filter_name=self._columns, step_size=4 * SCAN_JETS):
            yield self._decode(table)


class _Parquet(_Columnar):
    format, _container = "part_* columns in Parquet", "Parquet"

    def __init__(self, handle: Any, path: Path) -> None:
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(handle)
        self._choose_columns(self._file.schema_arrow.names, path)
        self.jets = self.granule = self._file.metadata.num_rows

    def scan(self) -> Iterator[Jets]:
        import awkward

        for batch in self._file.iter_batches(SCAN_JETS, columns=self._columns):
            yield self._decode(awkward.from_arrow(batch))
