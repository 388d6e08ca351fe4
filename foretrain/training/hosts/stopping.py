"""Requests to save and stop, which a process shares with its workers."""

import contextlib
import ctypes
import multiprocessing.sharedctypes
import signal
import threading
from collections.abc import Iterator
from typing import Any

_flags: list[Any] = []  # The flags in force. A worker's first is its parent's.


def new_flag() -> Any:
    """Its `value` can be set in a signal handler, since it takes no lock."""
    return multiprocessing.sharedctypes.RawValue(ctypes.c_bool)


def share(flag: Any) -> None:
    """Makes a worker answer to `flag` for good, between its runs too."""
    _flags[:] = [flag]
    signal.signal(signal.SIGTERM, lambda *_: setattr(flag, "value", True))


def is_requested() -> bool:
    return any(flag.value for flag in _flags)


@contextlib.contextmanager
def requests(flag: Any = None) -> Iterator[Any]:
    """Yields a flag that SIGTERM or Ctrl-C sets. A second Ctrl-C does not wait."""
    if flag is None:
        flag = _flags[0] if _flags else ctypes.c_bool()

    def request(number: int, _frame: object) -> None:
        if number == signal.SIGINT and flag.value:
            raise KeyboardInterrupt
        flag.value = True

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, request))
        _flags.append(flag)
        stack.callback(_flags.pop)
        yield flag
