"""Judges an existing tagger on any labelled jets, such as a systematic variation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import listing
from foretrain.training import folder
from foretrain.training.family import FamilyLike
from particlevit_jax import scoring
from particlevit_jax.checkpoints import ParticleViTWeights
from particlevit_jax.evaluation import judging, results
from particlevit_jax.inference import load_folds
from particlevit_jax.jets.files import list_files, split_of
from particlevit_jax.jets.index import Entry, entry_for
from particlevit_jax.jets.kinematics import pt_and_mass
from particlevit_jax.jets.table import Jets


def evaluate(
    checkpoint: paths.PathLike,
    jets: paths.PathLike,
    workdir: paths.PathLike,
    family: FamilyLike = ParticleViTWeights,
    *,
    background: int | str | None = None,
    working_points: Sequence[float] = (),
    against: Sequence[str] = (),
    mass: str = "mass",
    compare: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes `metrics.json` and `report.html` as `finetune` does, and with its options.

    Classes are matched with the tagger's by name. Of files with splits, the test files are used.
    """
    home, files = paths.writable_folder(workdir), list_files(jets)
    earlier = paths.read_json(home / results.RESULTS) if (home / results.RESULTS).exists() else {}
    if not (isinstance(earlier, dict) and "tagger" in earlier):
        folder.refuse_foreign_files(home, results.RESULTS, results.REPORT, folder.RECORD)
    tests = {name: file for name, file in files.items() if split_of(name) == "test"}
    entries = [entry_for(file) for file in (tests or files).values()]
    taggers = load_folds(checkpoint, family)
    scoring.check_inputs(taggers, entries[0])
    names, notes = taggers[0].class_names, _seen_in_training(checkpoint, entries)

    parts, logits, others = [], [], 0
    survey: Jets | None = None
    for file, part in scoring.screened_jets(entries, taggers[0], checkpoint, notes):
        labels = _tagger_labels(entries[file], part.labels, names)
        usable = (part.counts > 0) & (part.weights is None or np.isfinite(part.weights))
        others += int((usable & (labels < 0)).sum())
        part = dataclasses.replace(part, labels=labels).take(np.flatnonzero(usable & (labels >= 0)))
        if len(part):
            survey = survey or part
            logits.append(scoring.by_fold(taggers, part))
            parts.append(_without_particles(part))
    present = {k: names[k] for k in sorted({k for part in parts for k in part.labels.tolist()})}
    if survey is None or len(present) < 2:
        raise InputError(
            f"{jets} needs jets of two of the tagger's classes, {listing(names, 12)}, and has "
            f"{len(present)}. Give its classes those names."
        )
    if others:
        terminal.warn(note := f"{others:,} jets are in none of its classes, and are left out.")
        notes.append(note)
    options = judging.Options.resolve(
        survey, present, background, working_points, against, mass, compare
    )
    rows = [judging.rows_of(*pair, options) for pair in zip(parts, logits, strict=True)]
    test = judging.ScoredJets.of(rows, names, options)
    about: dict[str, Any] = {
        "tagger": str(checkpoint),
        "data": str(jets),
        "jets": {"test": len(test.labels)},
    }
    about |= {"folds": len(taggers) * (len(taggers) > 1), "features": list(survey.features)}
    about |= {"weighted": survey.weights is not None, "notes": notes, "benchmark": None}
    return results.write_results(home, [({}, test)], options, survey.kept, about)


def _without_particles(jets: Jets) -> Jets:
    """So that memory grows with the jets alone."""
    kept = pt_and_mass(jets) | dict(jets.kept)
    return Jets(jets.particles[:0].copy(), 0 * jets.counts, jets.labels, jets.weights, kept)


def _tagger_labels(entry: Entry, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """-1 for a class that it lacks. One that it joined from several is called `a+b`."""
    known = {part: k for k, name in enumerate(names) for part in name.lower().split("+")}
    known |= {name.lower(): k for k, name in enumerate(names)}
    own = dict(enumerate(entry.class_names))
    distinct, inverse = np.unique(labels, return_inverse=True)
    # A tagger or a file without names has only its numbers.
    by_number = not own or all(map(str.isdecimal, names))
    found = [
        known.get(
            own.get(k, "").lower(),
            known.get(str(k), k if 0 <= k < len(names) else -1) if by_number else -1,
        )
        for k in distinct.tolist()
    ]
    return np.array(found, int)[inverse]


def _seen_in_training(checkpoint: paths.PathLike, entries: Sequence[Entry]) -> list[str]:
    """Only a run's folder knows its files."""
    if (
        str(checkpoint).startswith("hf://")
        or not (paths.as_path(checkpoint) / folder.RECORD).exists()
    ):
        return []
    files = folder.read_record(paths.as_path(checkpoint))["data_files"]
    used = " ".join(signature for name, signature in files.items() if split_of(name) != "test")
    if not any(entry.signature.split(" ")[0].rpartition(":")[2] in used for entry in entries):
        return []
    terminal.warn(note := f"{checkpoint} trained on some of these jets, which flatters it.")
    return [note]
