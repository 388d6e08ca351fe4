"""A run's folder: who may write to it, and its record of what the run is."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

import foretrain
from foretrain.io import InputError, locks, paths
from foretrain.io.errors import listing
from foretrain.training import identity
from foretrain.training.config import recorded, refuse_changes
from foretrain.training.task import Task

FORMAT_VERSION = 1
RECORD, SUMMARY, METRICS = "run.json", "summary.json", "metrics.jsonl"
CHECKPOINTS, BEST = "checkpoints", "best.safetensors"
_LOCK = ".lock"
_OR = " | "  # After this, a signature may give the form that an earlier release stored.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@contextlib.contextmanager
def sole_writer(workdir: epath.Path) -> Iterator[None]:
    """Refuses a second writer. A killed writer's claim lapses by itself."""
    with contextlib.ExitStack() as stack:
        try:
            with paths.writing(workdir):
                stack.enter_context(locks.locked(workdir / _LOCK, outlast=True))
        except locks.BusyError:
            lapse = f" A killed one's claim lapses after {locks.LEASE_SECONDS} s."
            raise InputError(
                f"Another foretrain is writing to {workdir}. Stop it, or choose a new --workdir."
                + lapse * paths.is_remote(workdir)
            ) from None
        yield


def read_record(workdir: epath.Path) -> dict[str, Any]:
    return paths.read_versioned(workdir / RECORD, FORMAT_VERSION)


def refuse_foreign_files(workdir: epath.Path, *names: str) -> None:
    """For a folder without our record: what is there under our names belongs to someone else."""
    for name in names:
        if (workdir / name).exists():
            raise InputError(
                f"{workdir} already holds {name} from other work. Choose a new --workdir."
            )


def check_same_run(workdir: epath.Path, task: Task, config: ConfigDict) -> None:
    if not (workdir / RECORD).exists():
        refuse_foreign_files(workdir, METRICS, SUMMARY, CHECKPOINTS, BEST, "tensorboard")
        return
    record = read_record(workdir)
    identity.require_same(record["description"], task.model, workdir)
    refuse_changes(record["config"], config, workdir)
    refuse_changed_data(record["data_files"], task.data_files, workdir)


def refuse_changed_data(old: Mapping[str, str], new: Mapping[str, str], workdir: object) -> None:
    faults = [
        f"{name} "
        + ("was added" if name not in old else "has changed" if name in new else "is gone")
        for name in sorted(old.keys() | new.keys())
        if name not in old or old[name].split(_OR)[0] not in new.get(name, "").split(_OR)
    ]
    if faults:
        raise InputError(
            f"{workdir} was started on other data: {listing(faults, 5, '; ')}. "
            "Restore the files to resume, or choose a new --workdir."
        )


def record_start(
    workdir: epath.Path,
    task: Task,
    config: ConfigDict,
    mesh: Mesh,
    resumed_from: int,
    attention: Mapping[str, Any] | None = None,
) -> None:
    """`attention` is how its kernel was chosen, if it was."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions |= {"python": platform.python_version(), "foretrain": foretrain.__version__}
    device = mesh.devices.flat[0]
    record = {
        "format_version": FORMAT_VERSION,
        "resumed_from": resumed_from,
        "processes": jax.process_count(),
        "devices": {"platform": device.platform, "kind": device.device_kind, "count": mesh.size},
        "mesh": dict(mesh.shape),
        "versions": versions,
        "config": recorded(config),
        "description": task.description | {identity.KEY: identity.name_of(task.model)},
        "data_files": dict(task.data_files),
    }
    paths.write_json(workdir / RECORD, record | ({"attention": attention} if attention else {}))
