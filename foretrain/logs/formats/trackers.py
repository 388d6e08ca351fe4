"""The files of experiment trackers: MLflow's folders, and W&B's offline runs."""

import importlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import yaml
from etils import epath

from foretrain.io import InputError
from foretrain.io.tables import Table
from foretrain.io.tables.formats import check_size, flatten
from foretrain.io.text_files import open_text
from foretrain.logs.formats.tabular import read_tabular
from foretrain.logs.formats.trainers import add_in_order
from foretrain.logs.records import MAX_ROWS, Records, number_in

MLFLOW_RECORD, MLFLOW_METRICS = "meta.yaml", "metrics"
WANDB = ".wandb"
# W&B frames its records as LevelDB does its log: a checksum, a length and a kind, within blocks.
_WANDB_MARK, _BLOCK, _FRAME = b":W&B", 32768, struct.Struct("<IHB")
_ENDS_A_RECORD = (1, 4)


def read_mlflow_run(records: Records, folder: epath.Path, metrics: Sequence[epath.Path]) -> None:
    """Each metric is a file with lines of a time, a value and a step."""
    try:
        about = dict(yaml.load((folder / MLFLOW_RECORD).read_bytes(), yaml.BaseLoader))
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        raise InputError(f"{folder / MLFLOW_RECORD} is damaged. Restore it from a copy.") from None
    run, rows = str(about.get("run_name") or folder.name), []
    if about.get("lifecycle_stage") == "deleted":
        records.left_out[run] = "deleted in MLflow"
        return
    for file in metrics:
        name = str(file.relative_to(folder / MLFLOW_METRICS))
        with open_text(file, None) as text:
            for number, line in enumerate(text, 1):
                if not (line.endswith("\n") and line.strip()):  # It may be being written.
                    continue
                try:
                    time, value, step = map(float, line.split()[:3])
                except ValueError:
                    raise InputError(f"{file}, line {number} is damaged. Remove it.") from None
                rows.append((name, step, value, time))
        check_size(str(folder), len(rows), MAX_ROWS)
    add_in_order(records, run, sorted(rows, key=lambda row: row[-1]), origin=folder.name)
    if (stated := folder / "params" / "max_steps").exists():
        _plan_end(records, run, stated.read_text())


def read_wandb_run(records: Records, file: epath.Path) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Importing it must call nobody.
    try:
        from google.protobuf.message import DecodeError

        record_type = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    except ImportError:
        raise InputError(
            f"{file} is a W&B run. Install the wandb package to read it, or `wandb sync` it and "
            "export its chart as CSV."
        ) from None
    run, rows, config = file.stem.removeprefix("run-"), [], dict[str, Any]()
    try:
        for record in map(record_type.FromString, _wandb_records(file)):
            run = record.run.display_name or run
            config |= _wandb_items([*record.run.config.update, *record.config.update])
            if record.history.item:
                logged = flatten(_wandb_items(record.history.item))
                rows.append({"_step": record.history.step.num} | dict(logged))
                check_size(str(file), len(rows), MAX_ROWS)
    except (DecodeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None
    if not rows:
        raise InputError(f"{file} holds no logged value yet. Look again later.")
    frame = pd.DataFrame(rows, index=range(1, len(rows) + 1), dtype=object)
    read_tabular(records, Table(str(file), frame), run, origin=file.parent.name)
    _plan_end(records, run, config.get("max_steps"))


def _plan_end(records: Records, run: str, stated: object) -> None:
    if (end := number_in(stated) or 0) > 0:
        records.planned_end[run] = end


def _wandb_items(items: Sequence[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _wandb_records(file: epath.Path) -> Iterator[bytes]:
    """Those that are whole: the run may be writing its last."""
    content, at, parts = file.read_bytes(), _FRAME.size, b""
    if content and not content.startswith(_WANDB_MARK):
        raise ValueError("it does not begin as W&B's files do")
    while at + _FRAME.size <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _FRAME.size:
            at += left
            continue
        _, length, kind = _FRAME.unpack_from(content, at)
        at += _FRAME.size + length
        if at > len(content):
            return
        parts += content[at - length : at]
        if kind in _ENDS_A_RECORD:
            yield parts
            parts = b""
