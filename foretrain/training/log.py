"""`metrics.jsonl` and TensorBoard events, holding each step once however often a run restarts."""

import contextlib
import io
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from foretrain.io import InputError, paths
from foretrain.training.folder import METRICS

Row = dict[str, Any]
_EVENTS = "tensorboard/events.out.tfevents.0.foretrain"
_AXES = ("step", "time")
_UPLOAD_SECONDS = 60


class MetricsLog(contextlib.AbstractContextManager):
    """Opening it forgets the steps after `resumed_from`, which are about to be taken again."""

    def __init__(self, workdir: epath.Path, resumed_from: int, tensorboard_every: int) -> None:
        self._workdir, self._tensorboard_every = workdir, tensorboard_every
        self._remote = paths.is_remote(workdir)
        # An object in a bucket cannot grow, so there the files grow here and are copied over.
        self._local = Path(tempfile.mkdtemp() if self._remote else workdir)
        self._uploaded = time.monotonic()
        with paths.writing(workdir):
            if self._remote and (workdir / METRICS).exists():
                (workdir / METRICS).copy(self._local / METRICS)
            self._cut_after(resumed_from)
            if tensorboard_every:
                (self._local / _EVENTS).parent.mkdir(exist_ok=True)
                (self._local / _EVENTS).write_bytes(self._events(self.rows(), header=True))

    def rows(self) -> Iterator[Row]:
        with (self._local / METRICS).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line)
                except ValueError:
                    raise InputError(
                        f"{self._workdir / METRICS}, line {number} is damaged. "
                        "Restore the file, or delete it to go on without the earlier steps."
                    ) from None

    def write(self, rows: list[Row]) -> None:
        self._append(METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())
        if self._tensorboard_every:
            self._append(_EVENTS, self._events(rows))
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Makes the log durable. Call it before a checkpoint, so that no restart finds a gap."""
        self._uploaded = time.monotonic()
        with paths.writing(self._workdir / METRICS):
            if not self._remote:
                with (self._local / METRICS).open("ab") as file:
                    os.fsync(file.fileno())
                return
            for name in (METRICS, _EVENTS) if self._tensorboard_every else (METRICS,):
                with paths.replacing(self._workdir / name) as scratch:
                    scratch.write_bytes((self._local / name).read_bytes())

    def __exit__(self, *_: object) -> None:
        if self._remote:
            self.sync()
            shutil.rmtree(self._local)

    def _append(self, name: str, data: bytes) -> None:
        with paths.writing(self._workdir / name), (self._local / name).open("ab") as file:
            file.write(data)

    def _cut_after(self, step: int) -> None:
        with (self._local / METRICS).open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                # Every line starts with its step. A kill can leave half of one at the end.
                logged = line.partition(b",")[0].removeprefix(b'{"step": ')
                if not line.endswith(b"\n") or (logged.isdigit() and int(logged) > step):
                    break
                kept += len(line)
            file.truncate(kept)

    def _events(self, rows: Iterable[Row], header: bool = False) -> bytes:
        # Imported here, so that a run that writes no events does not wait for TensorBoard.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(written := io.BytesIO())
        if header:
            records.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rows:
            if row["step"] % self._tensorboard_every == 0 or "val_loss" in row:
                scalars = [{"tag": k, "simple_value": row[k]} for k in row if k not in _AXES]
                event = Event(wall_time=row["time"], step=row["step"], summary={"value": scalars})
                records.write(event.SerializeToString())
        return written.getvalue()


def smoothed_final_loss(losses: np.ndarray, width: float = 0.01) -> float:
    """The final training loss, under a Gaussian whose deviation is `width` of the run."""
    steps_back = np.arange(len(losses))[::-1]
    kernel = np.exp(-0.5 * (steps_back / max(width * len(losses), 1)) ** 2)
    return float(np.average(losses, weights=kernel))
