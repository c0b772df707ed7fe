"""The process's resident memory, and when the allocators hand freed memory back to the system."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import psutil
import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_IS_SPARING = ContextVar("is_sparing", default=False)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def reset_peak() -> None:
    """Forget earlier jobs of this process. Only Linux can; elsewhere the peak is the process's."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release() -> None:
    """Hand freed memory back, which the C library and torch would keep for themselves."""
    trim()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def trim() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)


@contextmanager
def return_freed_memory(wanted: bool) -> Iterator[None]:
    """Give every large tensor pages of its own, which go back to the system when it is freed.

    glibc's heap otherwise holds some 40% more than is in use. This makes a run up to half slower.
    """
    glibc = _glibc() if wanted and not _IS_SPARING.get() else None
    if glibc:
        glibc.mallopt(_MMAP_THRESHOLD, 2**20)
        _IS_SPARING.set(True)
    try:
        yield
    finally:
        if glibc:  # the values that it would have settled on by itself
            glibc.mallopt(_MMAP_THRESHOLD, 2**25)
            glibc.mallopt(_TRIM_THRESHOLD, 2**26)
            _IS_SPARING.set(False)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep the heap's freed pages until the next `trim`. Each block would fault them in again."""
    glibc = None if _IS_SPARING.get() else _glibc()
    if glibc:
        glibc.mallopt(_MMAP_THRESHOLD, 2**25)
        glibc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        if glibc:
            glibc.mallopt(_TRIM_THRESHOLD, 2**26)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
