"""Makes a host's batches ahead of its steps: in a thread, or in processes on its other cores.

The processes are plain ones. Unlike those of `multiprocessing`, they do not run the user's script
again, and they hand their arrays over in shared memory, uncopied.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import mmap
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from foretrain.io import InputError, terminal
from foretrain.training import identity
from foretrain.training.task import Batch, BatchSource

_HELD = 2  # A span's arrays stay as they are until this many more have been asked for.
_THREAD_AHEAD = 3
_ALIGNMENT = 64
_SERVE = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {0}; {0}.serve()"
Submit = Callable[[int, range], Callable[[], list[Batch]]]


def read_ahead(
    source: BatchSource, spans: Iterable[range], host: int, hosts: int, workers: int = 0
) -> Generator[tuple[range, list[Batch]], None, None]:
    """This host's batches for each span of steps, in order."""
    with contextlib.ExitStack() as stack:
        ahead = 2 * workers
        submit = (
            _in_processes(stack, source, host, hosts, workers, ahead + _HELD) if workers else None
        )
        if submit is None:
            submit, ahead = _in_a_thread(stack, source, host, hosts), _THREAD_AHEAD
        submitted = ((span, submit(number, span)) for number, span in enumerate(spans))
        queue = collections.deque(itertools.islice(submitted, ahead))
        while queue:
            span, result = queue.popleft()
            batches = result()
            queue.extend(itertools.islice(submitted, 1))
            yield span, batches


def _in_a_thread(stack: contextlib.ExitStack, source: BatchSource, host: int, hosts: int) -> Submit:
    thread = concurrent.futures.ThreadPoolExecutor(1)
    stack.callback(thread.shutdown, cancel_futures=True)
    return lambda _, span: thread.submit(lambda: [source(s, host, hosts) for s in span]).result


def _in_processes(
    stack: contextlib.ExitStack, source: BatchSource, host: int, hosts: int, count: int, slots: int
) -> Submit | None:
    """None, after a warning, if the source cannot be sent to another process."""
    try:
        files = [os.memfd_create("batches") for _ in range(slots)]
        for file in files:
            stack.callback(os.close, file)
        sent = (identity.files_run(), pickle.dumps(source), host, hosts)
        children = [_start(stack, files) for _ in range(count)]
        for child in children:
            _send(child.stdin, sent)
        for child in children:
            _receive(child)
    except Exception as error:  # Pickling a user's source can raise anything.
        stack.close()
        terminal.warn(f"Batches are made in one thread, since workers cannot make them: {error!r}.")
        return None
    shared = list(map(_Slot, files))

    def submit(number: int, span: range) -> Callable[[], list[Batch]]:
        child, slot = children[number % count], shared[number % slots]
        with contextlib.suppress(BrokenPipeError):  # `_receive` reports it.
            _send(child.stdin, (span, slot.file))
        return lambda: slot.arrays(_receive(child))

    return submit


def _start(stack: contextlib.ExitStack, files: list[int]) -> subprocess.Popen:
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE.format(__name__)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=files,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        start_new_session=True,  # Ctrl-C is for the parent.
    )
    stack.enter_context(contextlib.suppress(BrokenPipeError))
    stack.enter_context(child)
    stack.callback(child.kill)
    _send(child.stdin, sys.path)
    return child


def _send(pipe: Any, message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _receive(child: subprocess.Popen) -> Any:
    assert child.stdout is not None
    try:
        answer = pickle.load(child.stdout)
    except EOFError:
        raise InputError(
            f"A process that reads batches ended with status {child.wait()}, perhaps for lack of "
            "memory. Lower config.mesh.readers, and run the same command again."
        ) from None
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Slot:
    """Shared memory for one span's batches, which grows to fit them."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._map: Any = b""

    def arrays(self, layout: list[dict[str, Any]]) -> list[Batch]:
        if len(self._map) < os.fstat(self.file).st_size:
            self._map = mmap.mmap(self.file, 0)
        return [
            {
                name: np.ndarray(shape, dtype, self._map, at)
                for name, (shape, dtype, at) in b.items()
            }
            for b in layout
        ]

    def write(self, batches: Iterator[Batch]) -> list[dict[str, Any]]:
        layout, end = [], 0
        for batch in batches:
            places = {}
            for name, array in batch.items():
                places[name] = array.shape, array.dtype.str, end
                end += array.nbytes + -array.nbytes % _ALIGNMENT
            if os.fstat(self.file).st_size <= end:
                os.ftruncate(self.file, 2 * end + 1)  # Pages cost nothing until they are written.
            for name, shared in self.arrays([places])[0].items():
                shared[...] = batch[name]
            layout.append(places)
        return layout


def serve() -> None:
    """A worker's life. It ends when its parent closes the pipe, or dies."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent needs batches until it has saved.
    answers: BinaryIO = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    slots: dict[int, _Slot] = {}
    try:
        files, pickled, host, hosts = pickle.load(sys.stdin.buffer)
        for file in files:
            identity.run_file(file)
        source = pickle.loads(pickled)
        _send(answers, None)
        while True:
            span, file = pickle.load(sys.stdin.buffer)
            batches = (source(step, host, hosts) for step in span)
            _send(answers, slots.setdefault(file, _Slot(file)).write(batches))
    except (EOFError, BrokenPipeError):
        os._exit(0)
    except Exception as error:  # Raised again in the parent, in its turn.
        _send(answers, error)
