"""The process's memory allocator and garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_INITIAL_FREEZE_COUNT = 1000  # Python 3.12 freezes a few hundred objects of its own


@cache
def configure_malloc() -> None:
    """glibc returns each large tensor's pages to the system, and faulting them in again takes a third of a run."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)


@contextmanager
def freeze_existing_objects() -> Iterator[None]:
    """Inside, the garbage collector skips the objects that already exist, which are mostly those of PyTorch's modules.

    Scanning them takes a third of the time of tracing a loop.
    """
    if gc.get_freeze_count() > MAX_INITIAL_FREEZE_COUNT:  # `unfreeze` would undo the caller's own `freeze`
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
