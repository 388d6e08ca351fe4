"""Runs a user's command on its own GPUs, so that it cannot outlive the study."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from foretrain.io import InputError
from foretrain.io.errors import PreemptedError
from foretrain.training.hosts import stopping, workers

_PLACEHOLDER = r"(?<!\$)\{([A-Za-z_]\w*)\}"
_GRACE = 20  # Seconds in which a trainer may save.
# The study holds this shell's input open. However it dies, the input ends, and so does the group.
_GUARD = f"""exec 3<&0
{{ trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {_GRACE}; kill -KILL 0; }} >/dev/null 2>&1 &
trap : TERM
bash -o pipefail -c "$1" </dev/null 3<&-"""
_busy: set[str] = set()
_freed = threading.Condition()


def placeholders(command: str) -> set[str]:
    return set(re.findall(_PLACEHOLDER, command))


def filled(command: str, values: Mapping[str, Any]) -> str:
    """Each value stays one piece of text, inside the user's own quotes too."""
    quote = ""

    def fill(found: re.Match[str]) -> str:
        nonlocal quote
        if found[1] is None:
            if found[0] in "'\"" and quote in ("", found[0]):
                quote = "" if quote else found[0]
            return found[0]
        value = values[found[1]]
        return (
            quote
            + shlex.quote(str(value).lower() if isinstance(value, bool) else str(value))
            + quote
        )

    return re.sub(rf"{_PLACEHOLDER}|\\.|['\"]", fill, command)


@functools.cache
def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    return re.findall(r"GPU-\S+", subprocess.run(query, capture_output=True, text=True).stdout)


@contextlib.contextmanager
def gpus_of_its_own(count: int) -> Iterator[dict[str, str]]:
    """Waits for so many, and yields the environment that gives them. A machine may have none."""
    if not (gpus := visible_gpus()):
        yield {}
        return
    if count > len(gpus):
        raise InputError(f"A size needs {count} GPUs, and there are {len(gpus)}. Lower its gpus.")
    with _freed:
        _freed.wait_for(lambda: len(gpus) - len(_busy) >= count)
        own = [gpu for gpu in gpus if gpu not in _busy][:count]
        _busy.update(own)
    try:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(own)}
    finally:
        with _freed:
            _busy.difference_update(own)
            _freed.notify_all()


def stop_if_asked() -> None:
    if stopping.is_requested():
        raise PreemptedError(workers.STOPPED)


def run(
    command: str,
    folder: str,
    added: Mapping[str, str],
    output: BinaryIO,
    meanwhile: Callable[[], None],
) -> int:
    """Its exit status. `meanwhile` is called several times a second."""
    stop_if_asked()
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, **added}
    with subprocess.Popen(
        ["bash", "-c", _GUARD, "foretrain", command],
        cwd=folder,
        env=environment,
        start_new_session=True,
        **streams,
    ) as child:
        try:
            while not stopping.is_requested():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.2)
                    break
                meanwhile()
            else:
                os.killpg(child.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE)
            stop_if_asked()  # A trainer that saves and stops may well exit with 0.
            return child.returncode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
