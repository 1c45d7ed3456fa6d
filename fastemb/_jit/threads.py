"""Decide how many threads a call may ask for, so that no host can make it abort or hang.

Numba's threading layers are fragile: `workqueue` aborts when two threads launch at once, and
OpenMP kills or hangs a forked child. So a forked child never goes parallel, and a call that finds
the pool in use runs alone. The bits are the same either way.
"""

import contextlib
import functools
import math
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path

import numba

from fastemb._jit.crew import member, parallel_loop, pool
from fastemb._jit.inlining import inline
from fastemb._jit.internals import thread_count
from fastemb._jit.sheltering import on_another_thread

# The least work, in cache lines touched, that repays waking each layer's threads.
_PARALLEL_WORK = {"omp": 6_000, "tbb": 12_000, "workqueue": 100_000}
LEAST_PARALLEL_WORK = min(_PARALLEL_WORK.values())
_NEVER_SHARED = 12_000
_FORKED_WITHOUT_EXEC = 0x40  # in the flags field of /proc/self/stat

_PROCESSES, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_is_forked = _inherited_the_layer = False


def work_of(keys: int, dim: int) -> int:
    """Estimate the cache lines that `keys` rows touch, their index entries included."""
    return keys * (2 + dim // 16)


@inline
def most_work_alone(total: int, threads: int) -> int:
    """Tables with no more work than this are not worth sharing out, but run well side by side."""
    return max(_NEVER_SHARED, total // (2 * threads))


def threads_for(work: int) -> int:
    """Return the number of threads for a call that touches `work` cache lines."""
    if work < LEAST_PARALLEL_WORK or not _may_start_threads():
        return 1
    most, default = numba.config.NUMBA_NUM_THREADS, _default_threads()
    if most == 1 or (default == 1 and not _layer_has_started()) or work < _start_layer():
        return 1
    chosen = thread_count()
    return chosen if chosen < most else default


def _layer_has_started() -> bool:
    try:
        return bool(numba.threading_layer())
    except ValueError:
        return False


def _after_fork_in_child() -> None:
    global _is_forked, _inherited_the_layer
    _is_forked, _inherited_the_layer = True, _layer_has_started()
    _may_start_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


@functools.cache
def _may_start_threads() -> bool:
    # A worker that imports fastemb after the fork has run no hook, so ask the kernel too.
    try:
        if not _is_forked and not int(_status("self")[6]) & _FORKED_WITHOUT_EXEC:
            return True
        # A fork server with one thread has started no pool that its child would wait for.
        parent = str(os.getppid())
        is_server = b"multiprocessing.forkserver" in (_PROCESSES / parent / "cmdline").read_bytes()
        flags, threads = (int(_status(parent)[field]) for field in (6, 17))
        is_clean = threads == 1 and not flags & _FORKED_WITHOUT_EXEC
        return is_server and is_clean and not _inherited_the_layer
    except (OSError, ValueError, IndexError):
        return not _is_forked


def _status(process: str) -> list[bytes]:
    return (_PROCESSES / process / "stat").read_bytes().rpartition(b")")[2].split()


@functools.cache
def _default_threads() -> int:
    """Numba counts cores. Unless told otherwise, keep to OpenMP's setting and any CPU quota."""
    limits = [numba.config.NUMBA_NUM_THREADS]
    if "NUMBA_NUM_THREADS" not in os.environ:
        with contextlib.suppress(ValueError):
            limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
        with contextlib.suppress(OSError, ValueError):
            limits += cpu_quotas(_PROCESSES / "self" / "cgroup", _CGROUPS)
    return min(limit for limit in limits if limit > 0)


def cpu_quotas(membership: Path, root: Path) -> Iterator[int]:
    """Yield the quota, in cores, of each control group that holds this process."""
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or "max"
                texts = [(root / controllers / level / file).read_text() for file in files]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield math.ceil(quota / period)


@functools.cache
def _start_layer() -> int:
    """Start Numba's threads, and return the least work that is worth sharing among them."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    # Starting the layer resets OpenMP's thread count for the calling thread, which torch shares.
    on_another_thread(numba.get_num_threads)
    if start_method is None:  # starting the layer pins it
        multiprocessing.set_start_method(None, force=True)
    pool.set(loop=parallel_loop, member=member.address)
    return _PARALLEL_WORK[numba.threading_layer()]
