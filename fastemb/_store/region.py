"""Zeroed, page-aligned memory that grows without a copy, in RAM or in a file."""

import contextlib
import errno
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HUGE_PAGE = 2 << 20
# A shared anonymous map, Python's default, gets no huge pages and SIGBUS past its first size.
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _round_up(size: int) -> int:
    # Linux aligns a map for huge pages only if its size is a multiple of theirs.
    unit = HUGE_PAGE if size >= HUGE_PAGE else mmap.ALLOCATIONGRANULARITY
    return max(1, -(-size // unit)) * unit


def _advise(memory: mmap.mmap, advice: str, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(getattr(mmap, advice), *span)


def _no_memory(size: int, error: BaseException) -> MemoryError:
    return MemoryError(f"cannot allocate {size / 2**20:,.0f} MiB for the table: {error}")


def allocate(size: int) -> mmap.mmap:
    """Map at least `size` private bytes. Pages cost nothing until they are written."""
    try:
        memory = mmap.mmap(-1, _round_up(size), **_PRIVATE)
    except (OSError, OverflowError) as error:
        raise _no_memory(size, error) from None
    if size >= HUGE_PAGE:
        _advise(memory, "MADV_HUGEPAGE")
    return memory


class Region:
    """A flat array in RAM. A view taken from `array` must not outlive the next resize."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._memory = allocate(0)

    @functools.cached_property
    def array(self) -> NDArray[Any]:
        return np.frombuffer(self._memory, self._dtype)

    def reserve(self, items: int) -> None:
        """Make room for `items`, with some to spare if that can be had."""
        size = items * self._dtype.itemsize
        if size > len(self._memory):
            try:
                self._resize(_round_up(max(size, len(self._memory) * 3 // 2)))
            except (MemoryError, OSError):
                self._resize(_round_up(size))

    def shrink(self, items: int) -> None:
        """Give back the room past `items`."""
        size = _round_up(items * self._dtype.itemsize)
        if size < len(self._memory):
            self._resize(size)

    def discard(self) -> None:
        """Leave nothing behind, without waiting for the garbage collector."""

    def is_intact(self) -> bool:
        """Say whether the contents still match what this process knows of them."""
        return True

    def announce_change(self) -> None:
        """Tell forked readers that the contents are about to change."""

    def _resize(self, size: int) -> None:
        self.__dict__.pop("array", None)
        try:
            self._memory.resize(size)
        except (BufferError, SystemError, AttributeError):
            # A traceback still holds a view, or the system cannot remap.
            memory = allocate(size)
            kept = min(size, len(self._memory))
            np.frombuffer(memory, np.uint8, kept)[:] = np.frombuffer(self._memory, np.uint8, kept)
            self._memory = memory
        except (OSError, OverflowError) as error:
            raise _no_memory(size, error) from None
        if size >= HUGE_PAGE:
            _advise(self._memory, "MADV_HUGEPAGE")


class FileRegion(Region):
    """Bytes in a new file, which is deleted with the region."""

    def __init__(self, path: str) -> None:
        super().__init__(np.uint8)
        self._path = os.path.abspath(path)
        try:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            reason = "path must be a new file; a table never overwrites or reopens one"
            raise FileExistsError(errno.EEXIST, reason, path) from None
        self._discard = weakref.finalize(self, _discard, self._path, self._file, os.getpid())
        # A forked child shares the file but has its own copy of the index. The first of these
        # counts is shared too, so the child can tell that its copy is out of date.
        self._shared_changes = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        self._changes = 0
        self._forks_before = _forks
        self._is_mapped = False

    def discard(self) -> None:
        self._discard()

    def reserve(self, items: int) -> None:
        if not self._is_mapped:
            self._resize(len(self._memory))
            self._is_mapped = True
        super().reserve(items)

    def is_intact(self) -> bool:
        return bool(self._shared_changes[0] == self._changes)

    def announce_change(self) -> None:
        self._changes += 1
        self._shared_changes[0] = self._changes

    def _resize(self, size: int) -> None:
        old = self._memory
        if size >= len(old):
            self._claim_blocks(size)
        try:
            memory = mmap.mmap(self._file, size)
        except (OSError, OverflowError) as error:
            raise _no_memory(size, error) from None
        _advise(memory, "MADV_RANDOM")  # reading ahead would evict rows that are in use
        self.__dict__.pop("array", None)
        self._memory = memory
        if size < len(old) and _forks == self._forks_before:
            os.ftruncate(self._file, size)
        elif size < len(old):  # a child reading past a new end would get SIGBUS
            _advise(old, "MADV_REMOVE", size, len(old) - size)

    def _claim_blocks(self, size: int) -> None:
        """Allocate on disk now: a full disk under a mapped page is SIGBUS, not an error."""
        before = os.fstat(self._file).st_size
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file, 0, size)
            else:
                written = before
                while written < size:
                    written += os.pwrite(self._file, bytes(min(size - written, HUGE_PAGE)), written)
        except OverflowError:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), self._path) from None
        except OSError as error:
            os.ftruncate(self._file, before)
            raise OSError(error.errno, error.strerror, self._path) from None


def _discard(path: str, file: int, owner: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == owner and os.path.samestat(os.stat(path), os.fstat(file)):
            os.unlink(path)
    os.close(file)
