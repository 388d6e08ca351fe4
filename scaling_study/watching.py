"""As a target trains, its forecast loss is set against the seal, with the ladder as history."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from foretrain.io import InputError, paths, terminal
from foretrain.logs import LogLike, read_log
from foretrain.training import folder
from loss_curves import watch
from loss_curves.predictions import SEAL
from scaling_study.runner import Job

FORMAT_VERSION = 1
RECORD, PAGE = "watch.json", "watch.html"
_FIRST_LOOK = 0.2  # Of the run.
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_POLLS = 120, 3
_MOST_DELAY = 0.005  # The share of its time that the run may stand still for looks.
_MOST_EARLIER = 16  # Finished runs, the largest first.
_KEPT = ("step", "forecast", "low", "high", "verdict")


class Watcher:
    """For the training loop's `on_step`. It reports, and never stops a run."""

    def __init__(self, workdir: epath.Path, run: Job, loss_name: str) -> None:
        self._workdir, self._run, self._next_look = workdir, run, -math.inf
        self._loss_name = "loss" if loss_name == "train_loss" else loss_name  # As it is logged.
        self._history: Any = None
        self._pattern = run.config.logging.get("pattern", ())

    def __call__(self, row: Mapping[str, Any]) -> None:
        steps = self._run.config.steps
        is_due = self._loss_name in row and _FIRST_LOOK * steps <= row["step"] < steps
        if is_due and time.monotonic() >= self._next_look and jax.process_index() == 0:
            self._timed_look(self._workdir / self._run.folder)

    def poll(self) -> None:
        """For a trainer in another process, whose log tells how far it is."""
        if time.monotonic() < self._next_look:
            return
        self._next_look, steps = time.monotonic() + _SECONDS_BETWEEN_POLLS, self._run.config.steps
        with contextlib.suppress(InputError):  # It may have no log yet.
            log = read_log(self._workdir / self._run.folder, pattern=self._pattern)
            if _FIRST_LOOK * steps <= log.all_losses["step"].max() < steps:
                self._timed_look(log)

    def _timed_look(self, log: LogLike) -> None:
        began = time.monotonic()
        try:
            self._look(log)
        except InputError as error:
            terminal.warn(f"{self._run.name} cannot be watched: {error}")
        rest = max((time.monotonic() - began) / _MOST_DELAY, _SECONDS_BETWEEN_LOOKS)
        self._next_look = time.monotonic() + rest

    def _look(self, log: LogLike) -> None:
        own = self._workdir / self._run.folder
        if self._history is None:
            summaries = paths.matching(own.parent, f"*/{folder.SUMMARY}")
            summaries.sort(key=lambda summary: -paths.read_json(summary)["params"])
            self._history = read_log(
                [s.parent for s in summaries[:_MOST_EARLIER]], pattern=self._pattern
            )
        sealed = paths.read_json(self._workdir / SEAL)
        (target,) = (each for each in sealed["targets"] if each["run"] == self._run.name)
        prediction = {key: target[key] for key in ("predicted", "low", "high")}
        options: dict[str, Any] = {"history": self._history, "loss_name": self._loss_name or None}
        found = watch(log, prediction, self._run.config.steps, **options)
        found.report(own / PAGE, _SECONDS_BETWEEN_LOOKS)
        look = json.loads(found.table[list(_KEPT)].to_json(orient="records"))[0]
        before = [one for one in looks(self._workdir, self._run) if one["step"] < look["step"]]
        paths.write_json(own / RECORD, {"format_version": FORMAT_VERSION, "looks": [*before, look]})
        if look["verdict"] in ("off track", "far below", "diverged"):
            terminal.warn(f"{found.lines()[0]} See {own / PAGE}.")


def looks(workdir: epath.Path, run: Job) -> list[dict[str, Any]]:
    path = workdir / run.folder / RECORD
    return paths.read_versioned(path, FORMAT_VERSION)["looks"] if path.exists() else []
