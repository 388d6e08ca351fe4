"""`foretrain jets prepare`: what training would do on first use, now and on every core."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

from foretrain.io import paths, terminal
from foretrain.training.hosts.workers import worker_pool
from particlevit_jax.jets.feed import prepared
from particlevit_jax.jets.files import training_files
from particlevit_jax.jets.index import cache_folder, entries_for


def prepare(
    jets: paths.PathLike, *, datasets: Sequence[str] = (), workers: int | None = None
) -> dict[str, Any]:
    """Writes the copies that training reads fastest, in the cache, and leaves the files alone.

    It resumes, and several hosts may run it together. Returns the `files`, `jets`, `bytes` and
    `folder`.
    """
    entries = entries_for(list(training_files(jets, datasets).values()))
    if missing := [entry for entry in entries if not entry.is_prepared]:
        prepared.require_room(missing)
        with terminal.progress_bar() as bar, worker_pool(workers, len(missing)) as pool:
            started = [pool.submit(prepared.prepare_unless_busy, entry) for entry in missing]
            ended = concurrent.futures.as_completed(started)
            for future in bar.track(ended, len(started), description="Preparing"):
                future.result()
        prepared.prepare_all(missing)  # Waits for those that other hosts took.
    return {
        "files": len(entries),
        "jets": sum(entry.jets for entry in entries),
        "bytes": sum(entry.copy.stat().st_size for entry in entries if entry.jets),
        "folder": str(cache_folder()),
    }
