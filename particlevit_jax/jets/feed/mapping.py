"""Maps many files into one stretch of memory, so that one `np.take` can gather from them all.

`mmap.mmap` cannot choose an address, and would hold a descriptor for each of thousands of files.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_MAP_FIXED = 0x10  # On Linux and macOS.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def map_together(files: Sequence[Path], row_bytes: int) -> tuple[mmap.mmap, np.ndarray, np.ndarray]:
    """A read-only map, and where each file starts and ends in it. Each starts at a whole row."""
    sizes = np.array([path.stat().st_size for path in files])
    step = math.lcm(mmap.PAGESIZE, row_bytes)
    padded = sizes + -sizes % step
    starts = np.cumsum(padded) - padded
    # This only reserves the addresses. Dropping it also unmaps the files that are laid over it.
    whole = mmap.mmap(-1, max(int(padded.sum()), step), mmap.MAP_PRIVATE, mmap.PROT_READ)
    base, flags = np.frombuffer(whole, np.uint8).ctypes.data, mmap.MAP_SHARED | _MAP_FIXED
    for path, start, size in zip(files, (base + starts).tolist(), sizes.tolist(), strict=True):
        with path.open("rb") as file:
            if size and _libc.mmap(start, size, mmap.PROT_READ, flags, file.fileno(), 0) != start:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return whole, starts, starts + sizes
