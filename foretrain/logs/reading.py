"""Finds the logs in files and folders, and hands each to its reader."""

import collections
import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd
from etils import epath

from foretrain.io import InputError, paths
from foretrain.io.numbers import Number, as_number
from foretrain.io.readings import refuse_reading_again
from foretrain.io.tables import DATAFRAME
from foretrain.io.tables.formats import is_json_lines
from foretrain.io.text_files import UTF8, open_text
from foretrain.logs import identity, sample
from foretrain.logs.formats import console, harness, text, trackers, trainers
from foretrain.logs.formats.tabular import PATTERN_REMEDY, ForecastTableError, read_tabular
from foretrain.logs.log import Log
from foretrain.logs.metric_kinds import KindsLike
from foretrain.logs.records import Options, Records
from foretrain.logs.tidy import tidy

LogLike: TypeAlias = Log | pd.DataFrame | paths.PathLike | Sequence[paths.PathLike]

_TABLES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".jsonl", ".ndjson", ".json")
_TEXTS = (".log", ".txt", ".out", ".err", "")
_TEXT = "text, which --pattern reads"
# What evaluation tools write for each example.
_SAMPLES = re.compile(r"(?i)(samples|details|predictions|generations)([\W_].*)?")
# Beside a trainer's own log, a table of such a name is a copy of it.
_COPIES = re.compile(r"(?i)(\w*[_-])?(metrics|log|history|progress|results|scalars|hparams)")
_WANDB_FOLDER = re.compile(r"(offline-)?run-")
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-(\d+)")


def read_log(
    source: LogLike,
    *,
    tasks: Sequence[str] = (),
    metric: str | None = None,
    scale: str | None = None,
    step_column: str | None = None,
    until: Number | None = None,
    kind: KindsLike = (),
    pattern: str | Sequence[str] = (),
    encoding: str = UTF8,
) -> Log:
    """Reads evaluation logs. The result's `reading` says what was taken, and what was not.

    Args:
      source: A DataFrame, or one or more files, folders and globs. "sample" is an invented sweep.
      tasks: Take only the series with these names, which may have `*`.
      metric: Which metric of a harness or a long table to take. By default `acc_norm`, then `acc`.
      scale: "fraction", "percent", or "mixed" if a series is in percent only where it exceeds 1.
        By default it is worked out once for each metric.
      step_column: A table's column of steps, if it has an unusual name.
      until: Ignore what was logged after this step.
      kind: What series are, by name: {"kl": "loss"}, or "kl=loss". A kind alone stands for every
        name that says none. The kinds are accuracy, error, loss, perplexity and bpb.
      pattern: For text in no known trainer's form, regular expressions whose named groups stand
        for a table's columns.
      encoding: Of text files, such as Excel's "cp1252".
    """
    if isinstance(source, Log):
        return source
    patterns = (pattern,) if isinstance(pattern, str) else tuple(pattern)
    text.compile_patterns(patterns)
    options = Options(metric, step_column, patterns, encoding)
    if isinstance(source, pd.DataFrame):
        records = Records(DATAFRAME, options)
        read_tabular(records, source, "run")
    else:
        given = [
            os.fspath(s) for s in ([source] if isinstance(source, str | os.PathLike) else source)
        ]
        records = Records(", ".join(given), options)
        if given == [sample.NAME] and not paths.as_path(sample.NAME).exists():
            read_tabular(records, sample.table(), "")
        else:
            _Reader(records, [path for name in given for path in _expand(name)]).read()
    tasks = [tasks] if isinstance(tasks, str) else tasks
    return tidy(records, tasks, scale, as_number(until, "until"), kind)


def read_with_history(
    log: LogLike, history: LogLike | None, options: Mapping[str, Any]
) -> tuple[Log, Log | None]:
    """`options` are those of `read_log`, for the log and for the finished runs beside it."""
    if isinstance(log, Log):
        refuse_reading_again(options)
    return read_log(log, **options), None if history is None else read_history(history, options)


def read_history(history: LogLike, options: Mapping[str, Any]) -> Log:
    """As the log is read, but whole, and with all its tasks."""
    return read_log(history, **{k: v for k, v in options.items() if k not in ("until", "tasks")})


def _expand(name: str) -> list[epath.Path]:
    paths.forget_listings(name)
    if name and paths.as_path(name).exists():
        return [paths.as_path(name)]
    if matches := sorted(glob.glob(name)):  # noqa: PTH207 (the pattern may be absolute)
        return list(map(paths.as_path, matches))
    raise InputError(f"There is no file or folder {name!r}. Check the path.")


class _Reader:
    """Each file is read, skipped with a warning, or listed as left out."""

    def __init__(self, records: Records, given: list[epath.Path]) -> None:
        if not given:
            raise InputError("No log was given. Name a file or a folder.")
        self.records, self.given = records, given
        folders = [path if path.is_dir() else path.parent for path in given]
        self.root = os.path.commonpath(folders)
        found = (paths.files_under(path) if path.is_dir() else [path] for path in given)
        self.files = list(dict.fromkeys(file for files in found for file in files))
        self.owned: set[epath.Path] = set()  # The folders of runs that a trainer has logged.

    def read(self) -> None:
        self._read_our_runs()
        self._read_trackers()
        self._read_json()
        self._read_by_folder()
        since = len(self.records.frames)
        for file in self.files:
            if reason := self._why_unread(file):
                self.records.left_out[self._name(file)] = reason
                continue
            with self._tolerating(file):
                self._read_alone(file)
        if sum(file.name == trainers.LIGHTNING_METRICS for file in self.files) > 1:
            identity.join_parts(self.records, since, are_folders=True)
        if not self.records.frames:
            self._read_other_text()

    def _read_other_text(self) -> None:
        """Beside another log, a trainer's output would be a second copy of its run."""
        for file in [f for f in self.files if self._why_unread(f) == _TEXT]:
            run = self._name(file.with_suffix(""))
            with contextlib.suppress(InputError):
                with open_text(file, self.records.options.encoding) as content:
                    is_table = is_json_lines(content)
                if is_table:
                    read_tabular(self.records, file, run)
                elif not console.read_console(self.records, file, run):
                    continue
                self.records.files.append(str(file))
                del self.records.left_out[self._name(file)]

    def _why_unread(self, file: epath.Path) -> str | None:
        suffix = file.suffix.lower()
        if file in self.given:
            return None
        if suffix in _TEXTS:
            return None if self.records.options.patterns else _TEXT
        if suffix not in _TABLES:
            return "not a log"
        if _SAMPLES.fullmatch(file.stem):
            return "an evaluation's examples"
        if file.parent in self.owned and _COPIES.fullmatch(file.stem):
            return "beside the run's own log (name it to read it)"
        return None

    def _read_alone(self, file: epath.Path) -> None:
        run, suffix = self._name(file.with_suffix("")), file.suffix.lower()
        if self.records.options.patterns and (suffix not in _TABLES or file in self.given):
            return text.read_text(self.records, file, run)
        with contextlib.suppress(InputError):  # The table's reader says what is wrong.
            if suffix not in _TABLES and console.read_console(self.records, file, run):
                return None
        try:
            read_tabular(self.records, file, run)
        except InputError as error:
            if suffix in _TABLES or "--pattern" in str(error) or "--encoding" in str(error):
                raise
            raise InputError(f"{error} {PATTERN_REMEDY}") from error

    def _name(self, path: epath.Path) -> str:
        """A run's name: its path from the folder that all the logs are in."""
        relative = os.path.relpath(path, self.root)
        return path.name if relative.startswith(".") else relative

    @contextlib.contextmanager
    def _tolerating(self, file: epath.Path) -> Iterator[None]:
        """A bad file found in a folder does not stop the others. One that was named does."""
        self.records.files.append(str(file))
        try:
            yield
        except ForecastTableError:
            if file in self.given:
                raise
            self.records.left_out[self._name(epath.Path(self.records.files.pop()))] = "forecasts"
        except (InputError, OSError) as error:
            message = str(error) if isinstance(error, InputError) else f"{error}. Check the file."
            if file in self.given:
                raise InputError(message) from error
            self.records.warnings.append(f"Skipped a file: {message}")

    def _set_aside(self, files: Sequence[epath.Path], reason: str) -> None:
        self.records.left_out |= {self._name(file): reason for file in files}
        self.files = [file for file in self.files if file not in set(files)]

    def _read_our_runs(self) -> None:
        for file in [f for f in self.files if f.name == trainers.OUR_METRICS]:
            if (file.parent / trainers.OUR_RECORD).exists():
                with self._tolerating(file):
                    trainers.read_our_run(self.records, file.parent, self._name(file.parent))
                self._claim(file.parent)

    def _read_trackers(self) -> None:
        for file in list(self.files):
            metrics = file.parent / trackers.MLFLOW_METRICS
            if file.name == trackers.MLFLOW_RECORD and metrics.is_dir():
                with self._tolerating(file):
                    trackers.read_mlflow_run(
                        self.records, file.parent, [*paths.files_under(metrics)]
                    )
                self._claim(file.parent)
            elif file.suffix == trackers.WANDB:
                with self._tolerating(file):
                    trackers.read_wandb_run(self.records, file)
                self._claim(file.parent if _WANDB_FOLDER.match(file.parent.name) else file)

    def _claim(self, folder: epath.Path) -> None:
        """Its run has been read, so nothing else in it is a log."""
        own = {f for f in self.files if folder in (f, *f.parents)}
        self.records.files += [str(f) for f in own if f.suffix != ".csv"]
        self.files = [f for f in self.files if f not in own]
        if len(own) > 1:
            self.records.left_out[f"{self._name(folder)}/*"] = "the rest of a run's folder"

    def _parse(self, file: epath.Path) -> Any:
        """The document, or None for JSON Lines, which the table reader takes."""
        with open_text(file, self.records.options.encoding) as stream:
            content = stream.read()
        try:
            document = json.loads(content)
            # Half of a character, which JSON can spell, is not a name that pandas can hold.
            json.dumps(document, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            if content.partition("\n")[0].rstrip().endswith("}") and "\n" in content:
                return None
            raise InputError(f"{file} is not valid JSON ({error}). Save it again.") from None
        return document

    def _read_json(self) -> None:
        evaluations, tables = [], set()
        states = collections.defaultdict[epath.Path, dict[epath.Path, Any]](dict)
        for file in [f for f in self.files if f.suffix.lower() == ".json"]:
            with self._tolerating(file):
                document = self._parse(file)
                if trainers.is_trainer_state(document):
                    in_checkpoint = _CHECKPOINT_FOLDER.fullmatch(file.parent.name)
                    owner = file.parent.parent if in_checkpoint else file.parent
                    named = file.name == trainers.TRAINER_STATE
                    states[owner if named else file.with_suffix("")][file] = document
                elif harness.is_harness_result(document):
                    places = str(file), self._name(file), self._name(epath.Path(self.root))
                    evaluations.append(harness.parse_evaluation(document, *places))
                elif file in self.given or document is None or isinstance(document, list):
                    tables.add(file)
                    self.records.files.pop()
                else:
                    self.records.left_out[self._name(file)] = "not a log"
        self.files = [f for f in self.files if f.suffix.lower() != ".json" or f in tables]
        for owner, documents in states.items():
            trainers.read_trainer_states(self.records, documents, self._name(owner))
            self.owned.add(owner)
            events = [f for f in self.files if "tfevents" in f.name and owner in f.parents]
            self._set_aside(events, "the same numbers as the run's trainer_state.json")
        if evaluations:
            harness.add_evaluations(self.records, evaluations)

    def _read_by_folder(self) -> None:
        events, arrays = collections.defaultdict(list), collections.defaultdict(list)
        for file in self.files:
            if "tfevents" in file.name:
                events[trainers.owner_of_events(file)].append(file)
            elif file.suffix == ".npy" and not re.match(r"step\d", file.parent.name):
                arrays[file.parent].append(file)
        self.files = [f for f in self.files if "tfevents" not in f.name and f.suffix != ".npy"]
        since = len(self.records.frames)
        for groups, reader in ((events, trainers.read_events), (arrays, trainers.read_authors_run)):
            for folder, files in groups.items():
                self.owned.add(folder)
                self.records.files += map(str, files[1:])
                with self._tolerating(files[0]):
                    reader(self.records, files, self._name(folder))
            if groups is events:
                identity.join_parts(self.records, since, are_folders=True)
