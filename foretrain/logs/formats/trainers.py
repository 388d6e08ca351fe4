"""What trainers leave in a run's folder: Hugging Face's, TensorBoard's, ours, and NeuNeu's data."""

import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from foretrain.io import InputError, paths
from foretrain.logs.records import Basis, Order, Records, as_logged, number_in

TRAINER_STATE, OUR_METRICS, OUR_RECORD = "trainer_state.json", "metrics.jsonl", "run.json"
LIGHTNING_METRICS = "metrics.csv"
MEAN_LOSSES = "avg_losses_by_step.npy"
_SPLITS = ("train", "validation", "val", "eval", "test")


def is_trainer_state(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("log_history"), list)


def read_trainer_states(
    records: Records, states: Mapping[epath.Path, Mapping[str, Any]], run: str
) -> None:
    """Every checkpoint holds the whole log up to itself, so one of a run's states is enough."""
    longest = max(states.values(), key=lambda state: len(state["log_history"]))
    newest = max(states, key=lambda file: (file.stat().mtime, len(states[file]["log_history"])))
    history = states[newest]["log_history"]
    was_rolled_back = repr(history) != repr(longest["log_history"][: len(history)])
    if was_rolled_back:
        records.warnings.append(
            f"The checkpoints of {run} have different histories, as after a rollback. "
            f"Took that of the newest file, {newest}."
        )
    state = states[newest] if was_rolled_back else longest
    _add_entries(records, state["log_history"], run)
    if isinstance(end := state.get("max_steps"), int) and end > 0:
        records.planned_end[run] = end


def read_our_run(records: Records, folder: epath.Path, run: str) -> None:
    # The run may be writing its last line just now.
    lines = (folder / OUR_METRICS).read_bytes().split(b"\n")[:-1]
    entries = []
    for number, line in enumerate(lines, 1):
        try:
            entries.append(json.loads(line))
        except (ValueError, RecursionError):
            raise InputError(
                f"{folder / OUR_METRICS}, line {number} is damaged. Remove that line."
            ) from None
    _add_entries(records, entries, run)
    match paths.read_json(folder / OUR_RECORD):
        case {"config": {"steps": int(end), **config}}:
            records.planned_end[run] = end
            if isinstance(optimiser := config.get("optimiser"), dict):
                records.optimisers[run] = optimiser
    records.folders[run] = str(folder)


def _add_entries(records: Records, entries: Iterable[Any], run: str) -> None:
    rows = [
        (name, step, value, float(moment))
        for moment, entry in enumerate(entries)
        if isinstance(entry, dict) and (step := number_in(entry.get("step"))) is not None
        for name, logged in entry.items()
        if name != "step" and (value := number_in(logged)) is not None
    ]
    add_in_order(records, run, rows)


def add_in_order(
    records: Records, run: str, rows: Sequence[tuple[str, float, float, float]], origin: str = ""
) -> None:
    """Each row is a name, a step, a value and a moment."""
    if rows:
        tags, steps, values, moments = map(list, zip(*rows, strict=True))
        when: Any = {"order": Order.TIME, "moment": np.array(moments, float)}
        records.add(run, tags, steps, as_logged(values), origin=origin or run, **when)


def owner_of_events(file: epath.Path) -> epath.Path:
    """The run's folder. Keras keeps a run's events in two inside it, train and validation."""
    # Ultralytics calls a run's own folder train, and keeps its table there too.
    is_split = file.parent.name in _SPLITS and not paths.matching(file.parent, "*.csv")
    return file.parent.parent if is_split else file.parent


def read_events(records: Records, files: Iterable[epath.Path], run: str) -> None:
    """One run's event files, in order of time."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    splits = {file: file.parent.name * (owner_of_events(file) != file.parent) for file in files}

    def name(file: epath.Path, tag: str) -> str:
        return tag if splits[file] in tag else f"{splits[file]}/{tag}"

    rows = [
        (name(file, value.tag), event.step, float(array.item()), event.wall_time)
        for file in splits
        for event in EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if (array := make_ndarray(value.tensor)).size == 1 and array.dtype.kind in "fiu"
    ]
    if not rows:
        raise InputError(f"The event files of {run} hold no scalars. Check that they are whole.")
    add_in_order(records, run, sorted(rows, key=lambda row: row[-1]))


def read_array(path: epath.Path) -> Any:
    """A `.npy` or `.npz` file. Only what is used of a local array is read."""
    try:
        if paths.is_remote(path):
            array = np.load(path.open("rb"), allow_pickle=False)
        else:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array:
                return dict(array)
        if array.dtype.kind not in "fiu":
            raise ValueError(f"it holds {array.dtype}")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a NumPy array of numbers ({error}). Write it again with numpy.save."
        ) from error
    return array


def read_authors_run(records: Records, files: Iterable[epath.Path], run: str) -> None:
    """The layout of NeuNeu's authors: one `<task>.npy` of steps and accuracies for each task."""
    for file in files:
        array = read_array(file)
        if array.ndim != 2 or len(array) != 2:
            records.left_out[file.name] = "not an array of steps and accuracies"
        elif file.name == MEAN_LOSSES:
            records.add(run, "val_loss", *np.array(array), origin=run)
        else:
            records.add(run, file.stem, *np.array(array), origin=run, basis=Basis.METRIC)
        records.folders[run] = str(file.parent)
