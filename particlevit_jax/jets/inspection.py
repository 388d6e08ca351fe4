"""What a set of jet files holds, and what is wrong with it."""

import collections
import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import listing
from particlevit_jax.jets.faults import find_faults, mask_bad_jets, plausibility_warnings
from particlevit_jax.jets.files import Source, list_files, split_of
from particlevit_jax.jets.formats import UnknownLayoutError
from particlevit_jax.jets.index import entry_for
from particlevit_jax.jets.ntuple.description import Described
from particlevit_jax.jets.table import COLUMNS, NO_LABEL, TYPE, TYPES, Jets

_BINS = 32
_RANGES = {
    "particles": (0, 160),
    "delta_eta": (-1, 1),
    "delta_phi": (-1, 1),
    "log_pt": (-4, 8),
    "log_energy": (-4, 8),
    "tanh_d0": (-1, 1),
    "d0_error": (0, 0.4),
    "tanh_dz": (-1, 1),
    "dz_error": (0, 0.4),
}
_NAMED_ROWS_PER_FILE = 10


@dataclasses.dataclass
class _Histogram:
    """The end bins also take what lies beyond them."""

    low: float
    high: float
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(_BINS, np.int64))
    least: float = np.inf
    most: float = -np.inf
    total: float = 0.0

    def add(self, values: np.ndarray) -> None:
        bins = np.clip((values - self.low) / (self.high - self.low) * _BINS, 0, _BINS - 1)
        self.counts += np.bincount(bins.astype(int), minlength=_BINS)
        self.least, self.most = min(self.least, values.min()), max(self.most, values.max())
        self.total += values.sum(dtype=np.float64)

    def to_dict(self) -> dict[str, Any]:
        return {
            "min": float(self.least),
            "mean": float(self.total / self.counts.sum()),
            "max": float(self.most),
            "range": [self.low, self.high],
            "counts": self.counts.tolist(),
        }


class _Tally:
    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.histograms = {name: _Histogram(*ends) for name, ends in _RANGES.items()}
        self.features: dict[str, _Histogram] = {}
        self.types = np.zeros(len(TYPES), np.int64)
        self.labels: collections.Counter[tuple[int, str]] = collections.Counter()
        self.problems: list[str] = []
        self.bad_jets = self.empty_jets = 0
        self.left_out = collections.Counter({"cut": 0, "no_class": 0})
        self.weights: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        self.implausible: dict[str, str] = {}  # By their first words, so that each is said once.

    def add_file(self, source: Source) -> dict[str, Any]:
        entry, bad = entry_for(source), 0
        named: dict[int, str] = {}
        for label, name in enumerate(entry.class_names if entry.description else ()):
            self.labels[label, name] += 0
        for start, jets in entry.scan():
            labelled = not entry.description and (jets.labels != NO_LABEL).any()
            faults = find_faults(jets, self.classes if labelled else None, weights=True)
            good = mask_bad_jets(jets, faults)
            if entry.description and entry.description.is_linked:
                faults = {row: why for row, why in faults.items() if jets.counts[row]}
                self.empty_jets += int((jets.counts == 0).sum())
            for row, reason in list(faults.items())[: _NAMED_ROWS_PER_FILE - len(named)]:
                named[start + row] = reason
            for warning in () if start else plausibility_warnings(jets):
                self.implausible.setdefault(warning[:20], f"{entry.path}: {warning}")
            self._add_jets(good, entry.class_names)
            bad += len(faults)
        self.problems += [f"{problem}." for problem in entry.describe_faults(named)]
        self.bad_jets += bad
        self.left_out.update(entry.left_out)
        self.implausible |= {caveat: caveat for caveat in entry.caveats}
        return {"format": entry.format, "jets": entry.jets, "bad_jets": bad}

    def _add_jets(self, jets: Jets, names: tuple[str, ...]) -> None:
        good = jets.counts > 0
        if not good.any():
            return
        for label, count in zip(*np.unique(jets.labels[good], return_counts=True), strict=True):
            self.labels[int(label), names[label] if 0 <= label < len(names) else ""] += int(count)
            if jets.weights is not None:
                own = jets.weights[good & (jets.labels == label)]
                self.weights[int(label)] += own.sum(), np.square(own).sum(), (own < 0).sum()
        for name, values in zip(jets.features, jets.particles.T[len(COLUMNS) :], strict=True):
            low, high = (float(f"{end:.2g}") for end in np.quantile(values, [0.001, 0.999]))
            new = _Histogram(low, high if high > low else low + max(abs(low), 1))
            self.features.setdefault(name, new).add(values)
        self.types += np.bincount(jets.particles[:, TYPE].astype(int), minlength=len(TYPES))
        for name, histogram in self.histograms.items():
            per_jet = name == "particles"
            histogram.add(jets.counts[good] if per_jet else jets.particles[:, COLUMNS.index(name)])

    def weights_of(self, label: int) -> dict[str, float]:
        """`effective_jets` is the number of unweighted jets that would have the same errors."""
        if label not in self.weights:
            return {}
        total, squares, negative = self.weights[label].tolist()
        effective = total**2 / (squares or 1)
        return {"weight": total, "effective_jets": effective, "negative_weights": int(negative)}

    def warnings(self) -> list[str]:
        cut, no_class = self.left_out["cut"], self.left_out["no_class"]
        found = list(self.implausible.values())
        if cut and not (self.bad_jets or self.labels.total()):
            found.append("No jet passes `select`. Check it: it is in the files' own units.")
        elif empty := [name for (_, name), count in self.labels.items() if not count]:
            found.append(f"No jet is in the class {listing(empty)}.")
        if self.empty_jets:
            found.append(
                f"{self.empty_jets:,} jets have no particles in the files. They get rows of NaN, "
                "and are not trained on."
            )
        if no_class:
            found.append(f"{no_class:,} jets are in no class. They are scored, but not trained on.")
        return found


def inspect(source: paths.PathLike, *, classes: int = 210) -> dict[str, Any]:
    """Reads every jet. `problems` names each bad file, and the first bad rows of each file.

    `warnings` has what is only doubtful, such as momenta in MeV. For files of an unknown layout,
    `draft` is the text of a description to start from.
    """
    tally, files, unknown = _Tally(classes), [], []
    with terminal.progress_bar() as bar:
        for name, path in bar.track(list_files(source).items(), description="Reading"):
            try:
                files.append({"name": name, "split": split_of(name), **tally.add_file(path)})
            except InputError as error:
                described_by = str(path.description.path) if isinstance(path, Described) else None
                if described_by and str(error).startswith(described_by):
                    raise  # The description's own fault, which each of its files would repeat.
                tally.problems.append(str(error))
                if isinstance(error, UnknownLayoutError) and isinstance(path, Path):
                    unknown.append(path)
    return {
        "jets": sum(file["jets"] for file in files),
        "bad_jets": tally.bad_jets,
        "empty_jets": tally.empty_jets,
        "cut_jets": tally.left_out["cut"],
        "jets_in_no_class": tally.left_out["no_class"],
        "files": files,
        "labels": [
            {"label": None if label == NO_LABEL else label, "name": name, "jets": count}
            | tally.weights_of(label)
            for (label, name), count in sorted(tally.labels.items())
        ],
        "types": dict(zip(TYPES, tally.types.tolist(), strict=True)),
        "histograms": {n: h.to_dict() for n, h in tally.histograms.items() if h.counts.any()},
        "features": {name: histogram.to_dict() for name, histogram in tally.features.items()},
        "problems": tally.problems,
        "warnings": tally.warnings(),
        "draft": _draft(source, unknown[0]) if unknown and not files else None,
    }


def _draft(source: paths.PathLike, first: Path) -> str | None:
    from particlevit_jax.jets.ntuple.drafts import draft

    try:
        return draft(first, os.fspath(Path(source).expanduser().absolute()))
    except InputError:  # Its unknown layout has been reported.
        return None
