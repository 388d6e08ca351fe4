"""Joins the other processes of a job that `foretrain launch` started.

Nothing is detected unless a launcher asks for it, through these variables.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from foretrain.io import InputError

COORDINATOR = "FORETRAIN_COORDINATOR"  # HOST:PORT, or "tpu" to ask the TPU runtime.
PROCESSES = "FORETRAIN_PROCESSES"
PROCESS = "FORETRAIN_PROCESS"
DEVICES = "FORETRAIN_DEVICES"  # How many accelerators the whole job was given.
PARENT = "FORETRAIN_PARENT"  # The id of a launcher that this process must not outlive.

# -P keeps a user's own `launch.py` from standing in for ours.
THIS_FORETRAIN = (sys.executable, "-P", "-m", "launch")


def is_distributed() -> bool:
    return COORDINATOR in os.environ


def is_shared(command: Sequence[str]) -> bool:
    """Whether several processes can work on this subcommand together."""
    return command[0] in ("train", "finetune", "study", "demo")


@contextlib.contextmanager
def joined() -> Iterator[bool]:
    """Yields whether this process is the one that speaks for the job."""
    if PARENT in os.environ:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    import jax

    from foretrain.training.hosts.echoes import silence_echoes

    silence_echoes()
    if is_distributed():
        # JAX's CPU collectives greet on standard output, which is for results alone.
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        # The loop agrees on stopping by itself, so JAX must leave SIGTERM alone.
        jax.config.update("jax_enable_preemption_service", False)
        address = os.environ[COORDINATOR]
        if address == "tpu":
            jax.distributed.initialize()
        else:
            jax.distributed.initialize(
                address,
                num_processes=int(os.environ[PROCESSES]),
                process_id=int(os.environ[PROCESS]),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address if address.startswith("127.") else None,
            )
    if expected := int(os.environ.get(DEVICES) or 0):
        found = 0 if jax.default_backend() == "cpu" else jax.device_count()
        if found != expected:
            raise InputError(
                f"The job was given {expected} accelerators, but JAX sees {found}. Check that the "
                "cuda or tpu extra is installed, and that the set-up lines load the drivers."
            )
    yield jax.process_index() == 0


def _exit_with_parent() -> None:
    """An orphan would keep its run's folder locked against the restart."""
    while os.getppid() == int(os.environ[PARENT]):
        time.sleep(0.1)
    os._exit(1)
