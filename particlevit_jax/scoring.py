"""Runs a tagger over whole files, a bounded number of jets at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from foretrain.io import InputError, outputs, paths, terminal
from foretrain.training.family import FamilyLike
from particlevit_jax import score_files
from particlevit_jax.checkpoints import ParticleViTWeights
from particlevit_jax.inference import Tagger, load, load_folds, softmax
from particlevit_jax.jets import scales
from particlevit_jax.jets.faults import find_faults, mask_bad_jets, plausibility_warnings
from particlevit_jax.jets.files import list_files
from particlevit_jax.jets.index import Entry, entries_to_score
from particlevit_jax.jets.ntuple.description import EVENT
from particlevit_jax.jets.table import ORIGINS, Jets, common_type

_NAMED_FAULTS = 5
_ORIGIN_COLUMNS = ("file_index", "entry", "jet_index")


def score(
    checkpoint: paths.PathLike,
    jets: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike = ParticleViTWeights,
) -> int:
    """Writes `probabilities` (jets, classes), each jet's place in the files, and a description's
    kept columns to `out`, which is .npz, .parquet or .root, in input order. Returns the number of
    jets. Memory does not grow with that number. A bad jet keeps its row, as NaN.

    Where the tagger has folds, each jet is scored by the one that did not train on its event.
    """
    return _write(checkpoint, jets, out, family, headless=False)


def embed(
    checkpoint: paths.PathLike,
    jets: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike = ParticleViTWeights,
) -> int:
    """As `score`, but writes `embeddings` (jets, width), which `Tagger.embed` gives in memory."""
    return _write(checkpoint, jets, out, family, headless=True)


def _write(
    checkpoint: paths.PathLike,
    source: paths.PathLike,
    out: paths.PathLike,
    family: FamilyLike,
    headless: bool,
) -> int:
    column = "embeddings" if headless else "probabilities"
    score_files.refuse_to_overwrite(Path(out).expanduser(), column)
    files = list_files(source)
    outputs.check_output(out, score_files.SUFFIXES, [checkpoint, *files.values()])
    taggers = [load(checkpoint, family)] if headless else load_folds(checkpoint, family)
    tagger, named = taggers[0], entries_to_score(files)
    entries = list(named.values())
    check_inputs(taggers, entries[0])
    empty = {column: tagger._outputs(Jets.join([]), headless)} | {
        name: np.zeros(0, common_type([dict(entry.kept)[name] for entry in entries]))
        for name, _ in entries[0].kept
    }
    origins = [f"source_{name}" if name in empty else name for name in _ORIGIN_COLUMNS]
    empty |= dict.fromkeys(origins, np.zeros(0, np.int64))
    sizes = [entry.jets for entry in entries]
    about = {"class_names": tagger.class_names, "files": list(named), "jets_per_file": sizes}

    def parts() -> Iterator[score_files.Columns]:
        for file, jets in screened_jets(entries, tagger, checkpoint, []):
            found = by_fold(taggers, jets, headless)
            places = (np.full(len(jets), file), *(jets.kept[name] for name in ORIGINS))
            row = {column: found if headless else softmax(found), **jets.kept}
            yield row | dict(zip(origins, places, strict=True))

    score_files.write_rows(out, empty, parts(), sum(sizes), about)
    if len(list_files(source)) > len(files):
        terminal.warn(
            f"{out} now lies among the files of {source}. Move it, or it is read as jets."
        )
    if cut := sum(entry.left_out.get("cut", 0) for entry in entries):
        terminal.say(f"{cut:,} jets fail `select`, and have no row.")
    if no_class := sum(entry.left_out.get("no_class", 0) for entry in entries):
        terminal.say(f"{no_class:,} jets are in no class. They have their rows.")
    return sum(sizes)


def check_inputs(taggers: Sequence[Tagger], entry: Entry) -> None:
    taggers[0].require_features(entry.features)
    if len(taggers) > 1 and not (entry.description and entry.description.event):
        raise InputError(
            "This tagger has folds, which go by event number. Give a description with its `event`."
        )


def by_fold(taggers: Sequence[Tagger], jets: Jets, headless: bool = False) -> np.ndarray:
    if len(taggers) == 1:
        return taggers[0]._outputs(jets, headless)
    logits = np.full((len(jets), len(taggers[0].class_names)), np.nan, np.float32)
    for fold, tagger in enumerate(taggers):
        (rows,) = np.nonzero(jets.kept[EVENT] % len(taggers) == fold)
        logits[rows] = tagger._outputs(jets.take(rows), headless)
    return logits


def screened_jets(
    entries: Sequence[Entry], tagger: Tagger, name: object, notes: list[str]
) -> Iterator[tuple[int, Jets]]:
    """Every jet in order with its file's number, the bad ones emptied.

    It warns of those and of doubtful inputs, and adds each warning to `notes`.
    """

    def warn(message: str) -> None:
        notes.append(message)
        terminal.warn(message)

    for caveat in entries[0].caveats:
        warn(caveat)
    named: list[str] = []
    bad, has_warned = 0, False
    with terminal.progress_bar() as bar:
        task = bar.add_task("Scoring", total=sum(entry.jets for entry in entries))
        for file, entry in enumerate(entries):
            first_faults: dict[int, str] = {}
            for start, part in entry.scan(origins=True):
                faults = find_faults(part := part.with_features(tagger.features))
                if not (start or has_warned):
                    doubts = plausibility_warnings(part)
                    for doubt in doubts + scales.differences(tagger.inputs, part, name):
                        has_warned = True
                        warn(f"{entry.path}: {doubt}")
                room = _NAMED_FAULTS - len(named) - len(first_faults)
                first_faults |= {start + row: faults[row] for row in list(faults)[:room]}
                bad += len(faults)
                yield file, mask_bad_jets(part, faults)
                bar.advance(task, len(part))
            named += entry.describe_faults(first_faults)
    if bad:
        warn(f"{bad:,} of the jets are bad, and get NaN, such as {'; '.join(named)}.")
