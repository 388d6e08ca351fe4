"""Worker processes that share out this machine's cores."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from foretrain.io.errors import PreemptedError
from foretrain.training.hosts import stopping
from foretrain.training.hosts.echoes import silence_echoes

STOPPED = "Stopped, and saved the runs that were under way. Run the same command again to resume."


def available_cores() -> list[int]:
    """The cores that this process may use, which under a scheduler are not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@contextlib.contextmanager
def worker_pool(
    workers: int | None, jobs: int, saving: bool = False
) -> Iterator[concurrent.futures.Executor]:
    """Up to `workers` processes (by default, one per core), none of which outlives the block.

    With `saving`, SIGTERM or Ctrl-C has the workers' runs save, and then raises `PreemptedError`.
    """
    cores = available_cores()
    count = max(1, min(workers or len(cores), jobs))
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    shares = context.SimpleQueue()
    for worker in range(count):
        shares.put(cores[worker % len(cores) :: count])
    others = set(multiprocessing.active_children())
    flag = stopping.new_flag() if saving else None
    with (
        stopping.requests(flag) if saving else contextlib.nullcontext(),
        concurrent.futures.ProcessPoolExecutor(count, context, _settle, (shares, flag)) as pool,
    ):
        try:
            yield pool
        except BaseException as error:
            if isinstance(error, Exception) and flag is not None and flag.value:
                pool.shutdown(cancel_futures=True)
                raise PreemptedError(STOPPED) from None
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
    if flag is not None and flag.value:
        raise PreemptedError(STOPPED)


def _settle(shares: Any, flag: Any) -> None:
    if flag is not None:
        stopping.share(flag)
    silence_echoes()
    cores = shares.get()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # XLA sizes its thread pool by this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for everyone.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would keep its run's folder locked against the restart."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
