"""Trains a study's jobs, on every core, and reads how each one ended."""

import abc
import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import pandas as pd
from etils import epath
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, paths, terminal
from foretrain.io.tables import write_csv
from foretrain.training import folder as run_folder
from foretrain.training.hosts import stopping, workers

Pool = concurrent.futures.Executor | None
_DIVERGED = "diverged.json"
NEXT_RUNS = "next_runs.csv"
_FAULTS_THAT_END = 3


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """Something to train, in a `folder` of the study's."""

    folder: str
    config: ConfigDict

    @property
    def result(self) -> str:
        """The file that marks it as finished."""
        return run_folder.SUMMARY

    @property
    def shape(self) -> tuple[tuple[int, ...], int]:
        """Its model's size and parameters. Jobs of one shape share their compiled code."""
        return (), 1

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def tokens(self) -> int:
        """The data that it sees: D in the law."""
        return self.config.steps * self.config.batch_size

    @abc.abstractmethod
    def train(self, workdir: epath.Path) -> None:
        """Resumes if it has started, and writes `result` last."""

    def request(self, workdir: epath.Path) -> dict[str, Any] | None:
        """Its row in the table of runs to start, if the user is to start it."""
        return None

    def outcome(self, workdir: epath.Path) -> dict[str, Any] | None:
        """Its result if it finished, the `step` at which it `diverged`, or None."""
        for name in (self.result, _DIVERGED):
            if (path := workdir / self.folder / name).exists():
                return paths.read_versioned(path, run_folder.FORMAT_VERSION)
        return None


def train_jobs(workdir: epath.Path, jobs: Sequence[Job], pool: Pool, label: str) -> None:
    """Trains those of `jobs` that have not ended, in `pool` or else in this process."""
    waiting = [job for job in jobs if job.outcome(workdir) is None]
    if requests := [row for job in waiting if (row := job.request(workdir))]:
        write_csv(workdir / NEXT_RUNS, pd.DataFrame(requests))
        terminal.say(f"Start the runs in {workdir / NEXT_RUNS}, each with its folder `out`.")
    # A size goes to one worker, which compiles it once. The costliest go first, to end together.
    by_size = collections.defaultdict(list)
    for job in waiting:
        by_size[job.shape].append(job)
    groups = sorted(by_size.values(), key=lambda group: -sum(map(_duration, group)))
    with _progress(workdir, waiting, label):
        if pool is None or len(groups) == 1:
            for group in groups:
                _train_each(workdir, group)
        else:
            started = [pool.submit(_train_each, str(workdir), group) for group in groups]
            _await(started)
    if requests and all(job.outcome(workdir) for job in waiting):
        (workdir / NEXT_RUNS).unlink(missing_ok=True)


def _await(started: list[concurrent.futures.Future[None]]) -> None:
    """Once some job has succeeded, one that fails does not hold up the others."""
    faults, succeeded = [], False
    for future in concurrent.futures.as_completed(started):
        try:
            future.result()
            succeeded = True
        except InputError as error:
            faults.append(error)
            if not succeeded and len(faults) >= min(_FAULTS_THAT_END, len(started)):
                break
    for fault in faults[1:]:
        terminal.warn(str(fault))
    if faults:
        raise faults[0]


def _duration(job: Job) -> float:
    """Roughly, on a CPU, where small models waste most of their FLOPs."""
    return job.tokens * job.shape[1] ** 0.7


def _train_each(workdir: paths.PathLike, jobs: Sequence[Job]) -> None:
    home = paths.as_path(workdir)
    for job in jobs:
        if stopping.is_requested():
            raise training.PreemptedError(workers.STOPPED)
        try:
            job.train(home)
        except training.DivergedError as error:
            if jax.process_index() == 0:
                record = {"format_version": run_folder.FORMAT_VERSION, "diverged": True}
                paths.write_json(home / job.folder / _DIVERGED, record | {"step": error.step})


@contextlib.contextmanager
def _progress(workdir: epath.Path, jobs: Sequence[Job], label: str) -> Iterator[None]:
    """A bar over all `jobs`, read off their logs, whichever process writes them."""
    done, stop = [0.0] * len(jobs), threading.Event()

    def look() -> None:
        for index, job in enumerate(jobs):
            log = workdir / job.folder / run_folder.METRICS
            if done[index] < _duration(job):
                share = log.read_bytes().count(b"\n") / job.config.steps if log.exists() else 0
                done[index] = _duration(job) * (1 if job.outcome(workdir) else share)
        bar.update(task, completed=sum(done))

    def follow() -> None:
        while not stop.wait(1 + sum(job.config.steps for job in jobs) / 1e5):
            look()

    with terminal.progress_bar(bool(jobs) and jax.process_index() == 0) as bar:
        task = bar.add_task(label, total=sum(map(_duration, jobs)))
        if not bar.disable:
            threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
        bar.update(task, completed=sum(map(_duration, jobs)))
