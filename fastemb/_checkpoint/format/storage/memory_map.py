"""Map a file read-only. Python's `mmap` keeps a descriptor open, and a chain has too many files."""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np

from fastemb._checkpoint.format.checksum import Bytes

_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> Any:
    libc, region = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = [*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = region
    libc.madvise.argtypes = [*region, ctypes.c_int]
    return libc


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class _Mapping:
    """The base of an array. It is unmapped when the array's last view dies."""

    def __init__(self, address: int, size: int) -> None:
        layout = {"shape": (size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = {"data": (address, True), **layout}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(descriptor: int, size: int, *, huge_pages: bool) -> Bytes:
    """Huge pages make lookups faster, but a fault reads 2 MiB, so they are for files that fit."""
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE") and size < _memory_bytes() // 4:
        _libc().madvise(address, size, mmap.MADV_HUGEPAGE)
    return np.asarray(_Mapping(address, size))
