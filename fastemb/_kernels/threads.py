"""Decide how many threads an operation may use, so that no host can make it abort or hang.

Numba's threading layers are fragile: `workqueue` aborts when two threads launch at once, and
OpenMP kills or hangs a forked child. So an operation goes parallel only outside a forked child
and while it holds the one pool, which it never waits for. Otherwise it runs the serial builds,
which give the same bits.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import threading
from pathlib import Path

import numba
from numba.core.compiler_lock import global_compiler_lock

# The least work, in cache lines touched, that repays waking each layer's threads.
_PARALLEL_WORK = {"omp": 24_000, "tbb": 24_000, "workqueue": 100_000}
_LEAST_PARALLEL_WORK = min(_PARALLEL_WORK.values())
_FORKED_WITHOUT_EXEC = 0x40  # in the flags field of /proc/self/stat

_pool = threading.Lock()
_importing_process = os.getpid()

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would hang at its own first one.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Team:
    """Context that yields the number of threads for an operation on `work` cache lines."""

    __slots__ = ("_holds_pool", "_work")

    def __init__(self, work: int) -> None:
        self._work = work
        self._holds_pool = False

    def __enter__(self) -> int:
        if self._work < _LEAST_PARALLEL_WORK or os.getpid() != _importing_process:
            return 1
        limit = _thread_limit()
        if limit == 1 or not _pool.acquire(blocking=False):
            return 1
        try:
            if self._work >= _PARALLEL_WORK[_start_layer()]:
                threads: int = min(limit, numba.get_num_threads())
                self._holds_pool = threads > 1
                return threads
            return 1
        finally:
            if not self._holds_pool:
                _pool.release()

    def __exit__(self, *exception: object) -> None:
        if self._holds_pool:
            _pool.release()


def work_of(keys: int, dim: int) -> int:
    """Estimate the cache lines that `keys` rows touch, their index entries included."""
    return keys * (2 + dim // 16)


@functools.cache
def _thread_limit() -> int:
    # A worker that imports fastemb after the fork has a matching pid, so ask the kernel too.
    with contextlib.suppress(OSError, ValueError, IndexError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if int(flags) & _FORKED_WITHOUT_EXEC:
            return 1
    limit: int = numba.config.NUMBA_NUM_THREADS
    if "NUMBA_NUM_THREADS" not in os.environ:
        # Numba counts cores and ignores a container's CPU quota.
        with contextlib.suppress(OSError, ValueError):
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            limit = min(limit, math.ceil(int(quota) / int(period)))
    return limit


@functools.cache
def _start_layer() -> str:
    start_method = multiprocessing.get_start_method(allow_none=True)
    # Starting the layer resets OpenMP's thread count for the calling thread, which torch shares.
    starter = threading.Thread(target=numba.get_num_threads)
    with contextlib.suppress(RuntimeError):  # no new threads at exit or past a limit
        starter.start()
        starter.join()
    numba.get_num_threads()
    if start_method is None:  # starting the layer pins it
        multiprocessing.set_start_method(None, force=True)
    return str(numba.threading_layer())
