"""A folder of run folders as a table, with a row for each run that has ended."""

import collections
import contextlib
import json
import math
import re
import struct
import tomllib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import yaml
from etils import epath

from fitting.tables.columns import SWEPT, USUAL
from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.numbers import Number, as_number, parse_number, readings, step_text
from foretrain.io.tables import Table, column_key, read_table
from foretrain.io.tables.formats import check_size, flatten
from foretrain.logs import finals
from foretrain.logs.finals import Final

Settings = dict[str, tuple[Any, str]]  # A value and where it came from, by key.

_MOST_RUNS = 10_000
_NAMES = {role: USUAL[role] for role in ("params", "tokens", "flops", *SWEPT)}
_NAMES["tokens"] += ("num_input_tokens_seen", "consumed_tokens")
_NAMES["flops"] += ("total_flos",)
_NAMES["batch"] += ("train_batch_size",)
_ENDS = (
    "max_steps",
    "total_steps",
    "train_steps",
    "num_steps",
    "max_iters",
    "train_iters",
    "steps",
)
_RESULTS = re.compile(
    r"(?i)runtime|second|time|loss|epoch$|best|^log_history|version|_id$|uuid|uri"
)
_LOGS = (".csv", ".tsv", ".jsonl", ".wandb", *finals.TEXTS)
_RECORDS = ("trainer_state.json", "hparams.yaml", "run.json")
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_MLFLOW_FINISHED = ("3", "FINISHED")


def collect(
    folder: paths.PathLike,
    *,
    params_column: str | None = None,
    tokens_column: str | None = None,
    flops_column: str | None = None,
    loss_column: str | None = None,
    name_pattern: str | None = None,
    tokens_per_step: Number | None = None,
) -> Table:
    """The table's `notes` say where each column came from, and `left_out` which runs and why.

    Args:
      params_column, tokens_column, flops_column, loss_column: The key that the runs give it.
      name_pattern: A regular expression whose named groups are columns, for the folders' names.
      tokens_per_step: For runs that do not count their tokens.
    """
    root = paths.as_path(folder)
    if not root.is_dir():
        raise InputError(f"{folder} is no folder. Name the one that holds the runs' folders.")
    chosen = {"params": params_column, "tokens": tokens_column, "flops": flops_column}
    places, listed = list(_runs_under(root, root)), _listed_in_tables(root)
    check_size(str(root), len(places), _MOST_RUNS)
    rows, left_out, sources = [], [], collections.defaultdict[str, dict[str, None]](dict)
    for place in places or [file for file in sorted(root.iterdir()) if file.suffix in _LOGS]:
        name = str(place.relative_to(root))
        try:
            final = finals.final_loss([place], loss_column)
        except finals.SeveralLossesError as error:
            raise InputError(f"{error} Name the one to fit with --loss-column.") from None
        settings = _from_files(place, root) | _from_name(name, name_pattern)
        name = str(settings.pop("run_name", [name])[0]) if (place / "meta.yaml").exists() else name
        if final and final.log and (runs := final.log.all_losses["run"].unique()).size == 1:
            settings = listed.get(runs[0], {}) | settings
        settings = listed.get(name, {}) | settings
        if reason := _why_unfinished(final, settings, place):
            left_out.append((name, reason))
            continue
        assert final is not None
        row = _row(place, final, settings, chosen, as_number(tokens_per_step, "tokens_per_step"))
        rows.append({"run": name} | {column: value for column, (value, _) in row.items()})
        for column, (_, source) in row.items():
            sources[column][source] = None
    if not rows:
        reasons = listing((f"{name} ({why})" for name, why in left_out), 3)
        raise InputError(
            f"{folder} holds no finished run{': ' * bool(reasons)}{reasons}. Check the path."
        )
    frame = pd.DataFrame(rows, index=range(2, len(rows) + 2))
    _require_columns(frame, sources, str(folder))
    main = [column for column in ("run", *_NAMES, "loss") if column in frame]
    others = [c for c in frame if c not in main and frame[c].astype(str).nunique() > 1]
    notes = [f"{column} is {listing(sources[column], 3)}." for column in main[1:]]
    notes += [
        f"Settings that vary: {listing(f'{c} ({listing(sources[c])})' for c in others)}."
    ] * bool(others)
    return Table(str(folder), frame[main + others], left_out=tuple(left_out), notes=tuple(notes))


def _runs_under(folder: epath.Path, root: epath.Path) -> Iterator[epath.Path]:
    """A run's folder holds a log itself, or a trainer's checkpoints. Others only group runs."""
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
    names = {entry.name for entry in entries}
    is_sure = names.intersection(_RECORDS) or {"meta.yaml", "metrics"} <= names
    is_sure = is_sure or any(
        _CHECKPOINT.fullmatch(n) or "tfevents" in n or n.endswith(".wandb") for n in names
    )
    if is_sure and folder != root:
        yield folder
        return
    inner = [
        run
        for e in entries
        if e.is_dir() and e.name != "latest-run"
        for run in _runs_under(e, root)
    ]
    has_own = any(entry.suffix in (*_LOGS, ".json") for entry in entries)
    # One run may keep its log a level below its config.
    yield from [folder] if folder != root and has_own and len(inner) < 2 else inner


def _why_unfinished(final: Final | None, settings: Settings, place: epath.Path) -> str:
    if final is None:
        return "no loss was found"
    if np.isnan(final.loss):
        return "diverged"
    if (place / "meta.yaml").exists() and settings.get("status", "3")[0] not in _MLFLOW_FINISHED:
        return "not marked as finished"
    if (state := str(_find(settings, ["state"])[0]).lower()) in (
        "running",
        "crashed",
        "failed",
        "killed",
    ):
        return f"marked {state}"
    planned = max(final.log.planned_end.values(), default=0) if final.log else 0
    end = planned or _number(*_find(settings, _ENDS)) or 0
    if final.falls_short_of(end):
        return f"its loss stops at step {step_text(final.step)} of {step_text(end)}"
    return ""


def _number(value: Any, place: str) -> float | None:
    """None unless it is a positive number. One such as 1,300, with two readings, is refused."""
    found = {number for number in readings(str(value)).values() if 0 < number < math.inf}
    return parse_number(str(value), place) if len(found) > 1 else next(iter(found), None)


def _find(settings: Settings, names: Any, numeric: bool = False) -> tuple[Any, str]:
    """The value and the source of the first of `names` that a key is, or ends in."""
    for name in names:
        for key, (value, source) in settings.items():
            keys = column_key(key), column_key(re.split(r"[/.]", key)[-1])
            # A lone n or d is a count of something else, or a width.
            is_it = key == name if len(name) == 1 else column_key(name) in keys
            place = f"{key!r} in {source}"
            if is_it and (not numeric or _number(value, place)):
                return _number(value, place) if numeric else value, place
    return None, ""


def _row(
    place: epath.Path, final: Final, settings: Settings, chosen: dict[str, Any], per_step: Any
) -> Settings:
    row = {"loss": (final.loss, f"the last {final.name!r}")}
    for role, names in _NAMES.items():
        found = _find(settings, [chosen[role]] if chosen.get(role) else names, numeric=True)
        if found[0] is not None:
            row[role] = found
        elif chosen.get(role):
            raise InputError(
                f"{place} has no number {chosen[role]!r}. It has {listing(settings, 8)}."
            )
    stated = final.log.settings if final.log else None
    logged = {"params": stated.params, "rate": stated.tokens_per_step} if stated else {}
    for value in logged.get("params", {}).values():
        row.setdefault("params", (value, "logged"))
    given = _find(settings, ["tokens_per_step", "tokens_per_iter"], numeric=True)
    rate = per_step or next(iter(logged.get("rate", {}).values()), None) or given[0]
    if rate and final.step > 0 and (per_step or "tokens" not in row):
        row["tokens"] = (rate * final.step, "the last step times the tokens of a step")
    for _, rates in stated.rates.values() if stated else ():
        row.setdefault("lr", (rates.max(), "the highest that was logged"))
    if (
        "params" not in row
        and {"tokens", "flops"} <= row.keys()
        and "total_flos" in row["flops"][1]
    ):
        size = round(row["flops"][0] / 6 / row["tokens"][0])
        row["params"] = (size, "'total_flos' / (6 x tokens), which leaves out the embeddings")
    if "params" not in row and (size := _stored_weights(place)):
        row["params"] = (size, "the count of the numbers in its .safetensors files")
    known = {column_key(name) for names in _NAMES.values() for name in names}
    known -= {"totalparams", "n", "d"}
    return row | {
        key: setting
        for key, setting in settings.items()
        if column_key(re.split(r"[/.]", key)[-1]) not in {*known, "run"}
        and not _RESULTS.search(key)
    }


def _require_columns(frame: pd.DataFrame, sources: dict[str, Any], folder: str) -> None:
    if len(sources["loss"]) > 1:
        raise InputError(
            f"The runs of {folder} end with {listing(sources['loss'])}. Give --loss-column."
        )
    if "flops" in frame and frame["flops"].isna().any():
        del frame["flops"]
    remedies = {"params": "", "tokens": "--tokens-per-step N, "}
    for role, more in remedies.items():
        lacking = frame["run"][frame[role].isna()] if role in frame else frame["run"]
        if len(lacking) and not (role == "tokens" and role not in frame and "flops" in frame):
            raise InputError(
                f"{folder}: found no {role} for {listing(lacking, 3)}. Give {more}--{role}-column "
                f"KEY for a key of their configs, or --name-pattern '(?P<{role}>[0-9.]+[MB])'."
            )


def _from_name(name: str, pattern: str | None) -> Settings:
    try:
        found = re.search(pattern or "", name)
    except re.error as error:
        raise InputError(f"--name-pattern is no regular expression: {error}.") from None
    groups = found.groupdict() if found else {}
    return {key: (value, "the folder's name") for key, value in groups.items() if value}


def _from_files(place: epath.Path, root: epath.Path) -> Settings:
    """A nearer file overrides a deeper one, and a later checkpoint an earlier. None runs code."""

    def order(file: epath.Path) -> tuple[Any, ...]:
        return -len(file.parts), len(str(file.parent)), str(file)

    settings: Settings = {}
    above = [
        f for up in place.parents if root in up.parents for f in up.iterdir() if not f.is_dir()
    ]
    for file in [*above, *sorted(finals.files_in(place), key=order)]:
        is_parameter = file.parent.name == "params" and (file.parent.parent / "meta.yaml").exists()
        if file.stat().length > finals.LARGEST_RECORD or (
            re.search("token|vocab", file.stem) and not is_parameter
        ):
            continue
        with contextlib.suppress(ValueError, RecursionError, AttributeError, yaml.YAMLError):
            if is_parameter:
                settings[file.name] = (file.read_text().strip(), "MLflow's parameters")
            elif reader := _READERS.get(file.suffix):
                for key, value in flatten(reader(file.read_bytes())):
                    if isinstance(value, str | int | float):  # W&B wraps each in {value: …}.
                        settings[re.sub(r"[./]value$", "", str(key))] = (value, file.name)
    return settings


def _yaml(content: bytes) -> Any:
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.BaseLoader)):
        # Aliases can multiply without end.
        content = re.sub(rb"(?<=[\s\[,])\*[\w-]+", b"", content)
    return yaml.load(content, yaml.BaseLoader)


_READERS: dict[str, Any] = {".json": json.loads, ".yaml": _yaml, ".yml": _yaml}
_READERS[".toml"] = lambda content: tomllib.loads(content.decode())


def _listed_in_tables(root: epath.Path) -> dict[str, Settings]:
    """By run, from a table beside the folders, such as W&B's export of its runs."""
    found = {}
    for file in paths.matching(root, "*.csv"):
        with contextlib.suppress(InputError):
            table = read_table(file, max_rows=_MOST_RUNS)
            if column := table.find("name", "run", "run_name"):
                cells = {title: table.text(title) for title in table.columns if title != column}
                for row, name in enumerate(table.text(column)):
                    found[name] = {k: (own[row], file.name) for k, own in cells.items() if own[row]}
    return found


def _stored_weights(place: epath.Path) -> int:
    """From the headers of one checkpoint's files."""
    files = [file for file in finals.files_in(place) if file.suffix == ".safetensors"]
    count = 0
    for file in (f for f in files if f.parent == files[0].parent and "optim" not in f.name):
        with (
            contextlib.suppress(ValueError, KeyError, TypeError, struct.error),
            file.open("rb") as stream,
        ):
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(min(length, finals.LARGEST_RECORD)))
            count += sum(math.prod(v["shape"]) for k, v in header.items() if k != "__metadata__")
    return count
