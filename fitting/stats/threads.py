"""Keeps small linear algebra on one core."""

import contextlib
import functools
from collections.abc import Iterator

import threadpoolctl


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401 (it brings a BLAS of its own, which must be loaded to be found)

    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Our matrices have a few hundred rows. On a busy machine, threads only wait for each other."""
    with _libraries().limit(limits=1, user_api="blas"):
        yield
