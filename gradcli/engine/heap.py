"""Keeping freed memory for the next batch.

glibc hands large blocks back to the system as they are freed, and every batch then takes a page
fault for each 4 kB that it touches. That cost up to a fifth of a run.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from <malloc.h>
# Where glibc's own adaptive limits settle in a process that uses large tensors.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


def _is_ours() -> bool:
    """Whether malloc is glibc's, and the user has not tuned it."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return not tuned and platform.libc_ver()[0] == "glibc"


def release() -> None:
    """Return the gaps in the heap to the system."""
    if _is_ours():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def settled_objects() -> Iterator[None]:
    """Keep Python's collector off all that exists already: torch alone takes it 0.1 s to scan."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def kept_heap(large: bool) -> Iterator[None]:
    """Release no memory to the system until the block ends, unless the user has tuned malloc.

    Blocks over 32 MB are kept only with `large`: the gaps between them add a tenth to the peak.
    """
    if not _is_ours():
        yield
        return
    libc = ctypes.CDLL(None)
    for option in (_USUAL | {_TRIM_THRESHOLD: -1} | ({_MMAP_MAX: 0} if large else {})).items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _USUAL.items():
            libc.mallopt(*option)
        release()
