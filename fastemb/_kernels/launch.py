"""Turn the body of one task into a kernel that runs on one thread or many.

A body takes its task's number and then the launch's arguments, in which every array, also inside
a named tuple, has become a plain pointer: no bounds, no negative indices, no reference counts.
Arrays must be one-dimensional and contiguous, and those inside a named tuple writable.
Threads claim tasks one at a time, so no result may depend on which thread runs which.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from fastemb._kernels import loops
from fastemb._kernels.cache import compile_once
from fastemb._kernels.pointers import inline, pointer_type

Call = Callable[[], object]

CHECK_TYPES = False
"""Launch through Numba's dispatcher, which costs more than a small kernel. The tests do."""

_OPTIONS = {"error_model": "numpy", "fastmath": False, "boundscheck": False}
_TASKS_PER_THREAD = 8
_TASK_KEYS = 2048  # each task starts with nothing prefetched

_loops: list[Any] = []  # keeps alive the code behind their addresses


class Strand(int):
    """Stands for one thread out of a `team`, and puts off the launches made with it.

    Their results cannot be read before `strands.run_strands`.
    """

    team: int
    launches: list[Call]
    afterwards: list[Call]

    def __new__(cls, team: int) -> Self:
        strand = super().__new__(cls, 1)
        strand.team, strand.launches, strand.afterwards = team, [], []
        return strand


class Kernel:
    """A task body, compiled on first use for those arguments' types.

    With `per_worker` the body also takes its thread's number, to pick a scratch area. Bodies with
    one `label` share an entry point, and with `own_loop` a parallel loop of that name. A body's
    name must tell it from any other of its module.
    """

    def __init__(
        self,
        body: Callable[..., None],
        *,
        label: str = "",
        per_worker: bool = False,
        own_loop: bool = False,
        flush_subnormals: bool = False,
        cache: bool = True,
    ) -> None:
        self._body, self._label, self._cache = body, label or body.__name__, cache
        self._per_worker, self._own_loop, self._flush = per_worker, own_loop, flush_subnormals
        self._compiled: tuple[Any, Any] | None = None  # the body and its entry point
        self._builds: list[Any] = [None, None]

    def __call__(self, tasks: int, threads: int, *arguments: Any) -> None:
        parallel = threads > 1 and tasks > 1
        build = self._builds[parallel] or self._build(parallel, arguments)
        if type(threads) is Strand:
            threads.launches.append(functools.partial(build, tasks, 1, arguments))
        else:
            build(tasks, threads, arguments)

    def bind(self, tasks: int, threads: int, *arguments: Any) -> Call:
        """Compile now and return the launch, for `commit`."""
        parallel = threads > 1 and tasks > 1
        build = self._builds[parallel] or self._build(parallel, arguments)
        return functools.partial(build, tasks, threads, arguments)

    def _build(self, parallel: bool, arguments: tuple[Any, ...]) -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("fastemb's kernels need Numba's compiler: unset NUMBA_DISABLE_JIT")
        with global_compiler_lock:
            if self._compiled is None:
                self._compiled = self._compile(types.Tuple([*map(_type_of, arguments)]))
            body, entry = self._compiled
            own = (self._label, self._cache) if parallel and self._own_loop else ()
            loop = loop_address(loops.parallel if parallel else loops.serial, *own)
            call = entry if CHECK_TYPES else entry.get_overload(entry.signatures[0])
            build = functools.partial(call, loop, _address(body), self._flush)
            self._builds[parallel] = build
        return build

    def _compile(self, arguments: Any) -> tuple[Any, Any]:
        numbers = [types.int64] * (1 + self._per_worker)
        signature = types.none(*numbers, *pointer_type(arguments))
        body = _compile_bare(self._body, self._body.__name__, signature, self._cache)
        return body, _entry(self._label, arguments, self._per_worker, self._cache)


def _compile_bare(function: Any, name: str, signature: Any, cache: bool, **options: Any) -> Any:
    """Compile a function that is called only by its address."""
    bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return compile_once(function, name, signature, cache, **bare | _OPTIONS | options)


@functools.cache
def loop_address(loop: Callable[..., None], label: str = "shared", cache: bool = True) -> int:
    name, parallel = f"{label}_{loop.__name__}", loop is loops.parallel
    with global_compiler_lock:
        build = _compile_bare(loop, name, loops.SIGNATURE, cache, parallel=parallel, _nrt=parallel)
        _loops.append(build)
        return _address(build)


@functools.cache
def _entry(label: str, arguments: Any, per_worker: bool, cache: bool) -> Any:
    signature = (types.int64, types.int64, types.boolean, types.int64, types.int64, arguments)
    options = {"_nrt": False, "nogil": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return compile_once(loops.make_entry(per_worker), f"{label}_entry", signature, cache, **options)


def _address(dispatcher: Any) -> int:
    (compiled,) = dispatcher.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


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


def tasks_for(threads: int, keys: int = 2**63) -> int:
    """Return enough tasks for the threads to even out their loads, and fewer for few `keys`."""
    if threads == 1 or keys < _TASK_KEYS // 4:
        return 1
    return threads * min(_TASKS_PER_THREAD, 1 + keys // (threads * _TASK_KEYS))


@inline
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """Return the range of `count` items that falls to `task`."""
    return count * task // tasks, count * (task + 1) // tasks
