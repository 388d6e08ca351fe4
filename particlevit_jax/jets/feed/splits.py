"""The training, validation and test jets of a source, in memory if they are few."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foretrain.io import InputError, paths
from particlevit_jax.jets.feed.corpus import Corpus, Groups
from particlevit_jax.jets.feed.stream import WINDOW_JETS
from particlevit_jax.jets.files import SPLITS, Files, find_files
from particlevit_jax.jets.index import Entry, entries_for
from particlevit_jax.jets.ntuple.description import Described, Share
from particlevit_jax.jets.table import Jets

_SURVEYED_BLOCKS = 256
_Indexed = tuple[tuple[tuple[str, str], Entry], ...]  # Each file's split and name, and its entry.


@dataclasses.dataclass(frozen=True, eq=False)
class Splits:
    sets: dict[str, Jets | Corpus]  # "train", and "val" and "test" where there are any.
    files: dict[str, Entry]  # By name.
    survey: Jets  # The training jets or, of a large corpus, blocks spread evenly through it.
    labels: Groups = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        names = next((entry.class_names for entry in self.files.values() if entry.class_names), ())
        known = dict(enumerate(names))
        merged = ("+".join(known.get(k, str(k)) for k in group) for group in self.labels)
        return tuple(merged) or names

    @property
    def labels_present(self) -> list[int]:
        return np.unique(self.survey.labels[self.survey.counts > 0]).tolist()

    def name_of(self, label: int) -> str:
        return self.class_names[label] if label < len(self.class_names) else str(label)


def open_splits(
    source: paths.PathLike,
    *,
    datasets: Sequence[str] = (),
    labels: Groups = (),
    hold_out: float = 0.0,
    window: int = WINDOW_JETS,
    folds: int = 0,
    fold: int = 0,
    **options: Any,
) -> Splits:
    """Where the files have no validation or test split, `hold_out` of the jets become it.

    That choice does not depend on any run's seed, so all runs are judged on the same jets. A
    description with an `event` is split by events, and with `folds` its test jets are one `fold`.
    `options` are the other fields of `Corpus`.
    """
    found = find_files(source, datasets)
    found = _by_event(found, hold_out, folds, fold)
    keys = [(split, name) for split in found for name in found[split]]
    entries = entries_for([found[split][name] for split, name in keys])
    return _open(tuple(zip(keys, entries, strict=True)), labels, hold_out, window, **options)


def _by_event(found: dict[str, Files], fraction: float, folds: int, fold: int) -> dict[str, Files]:
    """The training files again for each split that is missing, each time with other events."""
    first = next(iter(found["train"].values()))
    if not (isinstance(first, Described) and first.description.event):
        if folds:
            raise InputError(
                'Folds go by event number. Give a description with a line like event = "event".'
            )
        return found
    if folds and (len(found) > 1 or not fraction):
        raise InputError("Folds need files of one split, and a config.data.hold_out above 0.")
    missing = tuple(split for split in SPLITS if split not in found) * bool(fraction)

    def files(split: str) -> Files:
        share = Share(split, ("val",) if folds else missing, fraction, folds, fold)
        own = dataclasses.replace(first.description, share=share)
        return {f"{n} ({split})": Described(Path(f), own) for n, f in found["train"].items()}

    return found | {split: files(split) for split in ("train", *missing) if missing}


@functools.lru_cache(maxsize=2)  # A study's runs follow each other on the same jets.
def _open(files: _Indexed, labels: Groups, hold_out: float, window: int, **options: Any) -> Splits:
    entries = {name: entry for (_, name), entry in files}
    first = files[0][1]
    if first.description and not first.description.classes:
        raise InputError(
            f"{first.description.path} has no classes, which training needs. Add [classes], with "
            'lines like top = "truth == 6".'
        )
    for entry in entries.values():
        if entry.labelling != first.labelling:
            raise InputError(
                f"{first.path} has the labels of {first.labelling}, but {entry.path} has those of "
                f"{entry.labelling}. Give one kind, or choose with config.data.datasets."
            )
    # Streaming holds two windows, so a set of that size may as well stay in memory.
    small = sum(entry.jets for entry in entries.values()) <= 2 * window
    sets: dict[str, Jets | Corpus] = {}
    for split in SPLITS:
        if names := {name: entry.source for (own, name), entry in files if own == split}:
            corpus = Corpus.open(names, labels=labels, **options)
            if small:
                jets = corpus.load()
                sets[split] = jets.take(np.flatnonzero(jets.counts)) if labels else jets
            else:
                corpus.prepare_required()
                sets[split] = corpus
    if labels and not len(sets["train"]):
        raise InputError(
            f"No jet of {first.path} has the labels {labels}. Correct config.data.labels."
        )
    if hold_out:
        sets |= _hold_out(sets["train"], [s for s in SPLITS if s not in sets], hold_out, first)

    train = sets["train"]
    if isinstance(train, Corpus):
        spread = train.blocks[:: max(1, len(train.blocks) // _SURVEYED_BLOCKS)]
        train = Jets.join(train.read(spread))
    if not train.counts.any():
        raise InputError(
            f"Every training jet of {first.path} is bad. `foretrain jets inspect` says why."
        )
    return Splits(sets, entries, train, labels)


def _hold_out(
    jets: Jets | Corpus, missing: Sequence[str], fraction: float, first: Entry
) -> dict[str, Jets | Corpus]:
    units = len(jets) if isinstance(jets, Jets) else len(jets.blocks)
    select = jets.take if isinstance(jets, Jets) else jets.subset
    each = round(units * fraction)
    if missing and not 0 < each * len(missing) < units:
        raise InputError(f"{first.path} has too few jets ({len(jets)}) to split. Give more.")
    order = np.random.default_rng(0).permutation(units)
    parts = np.split(order, each * np.arange(1, len(missing) + 1))
    return {
        split: select(np.sort(part)) for split, part in zip([*missing, "train"], parts, strict=True)
    }
