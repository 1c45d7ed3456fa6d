"""Turn the body of one task into a serial and a parallel kernel.

A body takes its task's number and then the launch's arguments, in which every array, also inside
a named tuple, has become a plain pointer: no bounds, no negative indices, no reference counts.
Arrays must be one-dimensional and contiguous, and those inside a named tuple writable.
Threads claim tasks one at a time, so no result may depend on which thread runs which.
"""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numba
from numba import prange, types
from numba.extending import register_jitable

from fastemb._kernels.cache import cache_name, compile_once
from fastemb._kernels.float_mode import enter_float_mode, leave_float_mode
from fastemb._kernels.pointers import as_pointers, fetch_add, from_stack, inline, on_stack

Call = Callable[[], object]

_OPTIONS = {"error_model": "numpy", "fastmath": False, "boundscheck": False}
_TASKS_PER_THREAD = 8

# Stand-ins: each build of the two loops below gets its own values.
_run_task: Any = None
_FLUSH_SUBNORMALS = False
_PER_WORKER = False


def _serial(tasks: int, threads: int, *arguments: Any) -> None:
    pointers = as_pointers(arguments)
    mode = enter_float_mode(_FLUSH_SUBNORMALS)
    for task in range(tasks):
        if _PER_WORKER:
            _run_task(task, 0, *pointers)
        else:
            _run_task(task, *pointers)
    leave_float_mode(mode)


def _parallel(tasks: int, threads: int, *arguments: Any) -> None:
    # Behind one pointer, the arguments add nothing to the time Numba spends on the loop.
    shared = on_stack(as_pointers(arguments))
    claimed = on_stack(0)
    for worker in prange(threads):
        mode = enter_float_mode(_FLUSH_SUBNORMALS)
        task = fetch_add(claimed, 1)
        while task < tasks:
            if _PER_WORKER:
                _run_task(task, numba.int64(worker), *from_stack(shared))
            else:
                _run_task(task, *from_stack(shared))
            task = fetch_add(claimed, 1)
        leave_float_mode(mode)


class Kernel:
    """A task body with its two builds, each compiled on first use for those arguments' types.

    With `per_worker` the body also takes its thread's number, to pick a scratch area.
    """

    def __init__(
        self,
        body: Callable[..., None],
        *,
        per_worker: bool = False,
        flush_subnormals: bool = False,
        cache: bool = True,
    ) -> None:
        self._label = body.__name__
        self._cache = cache
        self._constants = {
            "_run_task": register_jitable(_nrt=False, **_OPTIONS)(body),
            "_PER_WORKER": per_worker,
            "_FLUSH_SUBNORMALS": flush_subnormals,
        }
        self._builds: list[Any] = [None, None]

    def __call__(self, tasks: int, threads: int, *arguments: Any) -> None:
        parallel = threads > 1 and tasks > 1
        build = self._builds[parallel] or self._build(parallel, arguments)
        build(tasks, threads, *arguments)

    def bind(self, tasks: int, threads: int, *arguments: Any) -> Call:
        """Compile now and return the launch, for `commit`."""
        parallel = threads > 1 and tasks > 1
        build = self._builds[parallel] or self._build(parallel, arguments)
        return functools.partial(build, tasks, threads, *arguments)

    def _build(self, parallel: bool, arguments: tuple[Any, ...]) -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("fastemb's kernels need Numba's compiler: unset NUMBA_DISABLE_JIT")
        template = _parallel if parallel else _serial
        # Globals, unlike a closure, stay out of Numba's cache key.
        loop = FunctionType(template.__code__, vars(sys.modules[__name__]) | self._constants)
        loop.__name__ = loop.__qualname__ = cache_name(self._label + template.__name__)
        signature = (types.int64, types.int64, types.Tuple([_type_of(a) for a in arguments]))
        self._builds[parallel] = compile_once(
            loop, signature, self._cache, parallel=parallel, nogil=True, **_OPTIONS
        )
        return self._builds[parallel]


def _type_of(argument: Any) -> Any:
    kind = numba.typeof(argument)
    # A read-only parameter takes writable arrays too, so one build serves both.
    return kind.copy(readonly=True) if isinstance(kind, types.Array) else kind


def kernel(body: Callable[..., None]) -> Kernel:
    """Decorate a task body; launch it as ``body(tasks, threads, *arguments)``."""
    return Kernel(body)


def commit(calls: Iterable[Call]) -> None:
    """Run bound launches and C-level setters with no Python code between them.

    Signal handlers run only between bytecodes, so Ctrl-C lands before them all or after.
    """
    collections.deque(map(operator.call, calls), maxlen=0)


def tasks_for(threads: int) -> int:
    """Return enough tasks for the threads to even out their loads."""
    return 1 if threads == 1 else threads * _TASKS_PER_THREAD


@inline
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """Return the range of `count` items that falls to `task`."""
    return count * task // tasks, count * (task + 1) // tasks
