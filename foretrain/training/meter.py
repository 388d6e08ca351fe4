"""Turns the results of steps into logged rows and a progress bar."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from foretrain.io import terminal
from foretrain.io.errors import DivergedError
from foretrain.training.log import MetricsLog, Row
from foretrain.training.step import STEP_METRICS
from foretrain.training.task import Task

_MOST_WAITING = 0.05
_START_UP_SPANS, _SECONDS_TO_JUDGE = 5, 10


class Meter:
    """Fetches a span's metrics only after the next is dispatched, so the devices never idle."""

    def __init__(
        self,
        task: Task,
        config: ConfigDict,
        log: MetricsLog | None,
        peak_flops: float,
        on_step: Callable[[Row], None],
    ) -> None:
        self._task, self._total, self._log = task, config.steps, log
        self._peak_flops, self._on_step = peak_flops, on_step
        self._pending: list[tuple[range, np.ndarray, Any]] = []
        self._finished: list[Row] = []
        self._clock, self._waited = time.perf_counter(), 0.0
        self._seconds_per_step: list[float] = []
        self._steady = np.zeros(2)  # The seconds since start-up, and those spent waiting.
        self._warned = log is None

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def dispatched(self, steps: range, rates: np.ndarray, metrics: Any) -> None:
        self.write(self.collect())
        self._pending.append((steps, rates, metrics))
        if not isinstance(metrics, jax.Array):  # Those steps are over, so they are timed now.
            self._finished = self.collect()

    def collect(self) -> list[Row]:
        """Waits for the steps in flight, and returns their rows."""
        if not self._pending:
            rows, self._finished = self._finished, []
            return rows
        steps, rates, metrics = self._pending.pop()
        values = np.asarray(metrics)[: len(steps)].tolist()
        rows = [
            {"step": step + 1, **dict(zip(STEP_METRICS, row, strict=True)), "learning_rate": rate}
            for step, row, rate in zip(steps, values, rates.tolist(), strict=False)
        ]
        speed = self._speed(steps, sum(row["examples"] for row in rows))
        return [row | speed for row in rows]

    def write(self, rows: list[Row]) -> None:
        """Logs `rows`, up to the first that is not finite."""
        finite = [all(map(math.isfinite, row.values())) for row in rows]
        good = rows if all(finite) else rows[: finite.index(False)]
        if good:
            if self._log:
                self._log.write(good)
            self._on_step(good[-1])
        if len(good) < len(rows):
            raise DivergedError(rows[len(good)]["step"])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps evaluation and saving out of the speed of the steps."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _watch_waiting(self, seconds: float, waited: float) -> None:
        if len(self._seconds_per_step) > _START_UP_SPANS:
            self._steady += seconds, waited
        share = self._steady[1] / max(self._steady[0], 1e-9)
        if self._steady[0] > _SECONDS_TO_JUDGE and share > _MOST_WAITING and not self._warned:
            self._warned = True
            terminal.warn(
                f"The devices wait for data {share:.0%} of the time. Give the job more cores and "
                "raise config.mesh.readers, or put the data and the cache on a faster disk."
            )

    def _speed(self, steps: range, examples: float) -> Row:
        now = time.perf_counter()
        seconds, waited = now - self._clock, self._waited
        self._clock, self._waited = now, 0.0
        # The median is not thrown by the spans that had to compile.
        self._seconds_per_step = [*self._seconds_per_step[-30:], seconds / len(steps)]
        self._watch_waiting(seconds, waited)
        flops = self._task.flops_per_example * examples
        return {
            "seconds": round(seconds / len(steps), 6),
            "examples_per_second": round(examples / seconds, 1),
            **({"utilisation": round(flops / seconds / self._peak_flops, 4)} if flops else {}),
            "input_wait": round(min(waited / seconds, 1), 4),
            "seconds_left": round(
                np.median(self._seconds_per_step) * (self._total - steps.stop), 1
            ),
            "time": round(time.time(), 3),
        }
