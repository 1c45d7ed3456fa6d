"""Turn the body of one task into a serial and a parallel kernel.

A body takes its task's number and then the launch's arguments, in which every array, also inside
a named tuple, has become a plain pointer: no bounds, no negative indices, no reference counts.
Arrays must be one-dimensional and contiguous, and those inside a named tuple writable.
Threads claim tasks one at a time, so no result may depend on which thread runs which.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
from numba import prange, types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from fastemb._kernels.cache import compile_once
from fastemb._kernels.float_mode import enter_float_mode, leave_float_mode
from fastemb._kernels.pointers import (
    as_pointers,
    fetch_add,
    from_stack,
    inline,
    on_stack,
    pointer_type,
)

Call = Callable[[], object]

CHECK_TYPES = False
"""Launch through Numba's dispatcher, which costs more than a small kernel. The tests do."""

_OPTIONS = {"error_model": "numpy", "fastmath": False, "boundscheck": False}
_TASKS_PER_THREAD = 8

# Stand-ins: each build of the two loops below gets its own values.
_FLUSH_SUBNORMALS = False
_PER_WORKER = False

_loops: dict[tuple[str, Any], Any] = {}


@intrinsic
def _run(_: Any, body: Any, numbers: Any, pointers: Any) -> Any:
    """Call a compiled body by its address, so that the loops need not compile it again."""
    kinds = (*numbers, *pointers)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, *tuples = arguments
        values = [value for group in tuples for value in cgutils.unpack_tuple(builder, group)]
        kind = context.call_conv.get_function_type(types.none, kinds)
        callee = builder.inttoptr(address, kind.as_pointer())
        context.call_conv.call_function(builder, callee, types.none, kinds, values)

    return types.void(body, numbers, pointers), generate


def _serial(body: int, tasks: int, threads: int, arguments: Any) -> None:
    pointers = as_pointers(arguments)
    mode = enter_float_mode(_FLUSH_SUBNORMALS)
    for task in range(tasks):
        if _PER_WORKER:
            _run(body, (task, 0), pointers)
        else:
            _run(body, (task,), pointers)
    leave_float_mode(mode)


def _parallel(body: int, tasks: int, threads: int, arguments: Any) -> None:
    # Behind one pointer, the arguments add nothing to the time Numba spends on the loop.
    shared = on_stack(as_pointers(arguments))
    claimed = on_stack(0)
    for worker in prange(threads):
        mode = enter_float_mode(_FLUSH_SUBNORMALS)
        task = fetch_add(claimed, 1)
        while task < tasks:
            if _PER_WORKER:
                _run(body, (task, numba.int64(worker)), from_stack(shared))
            else:
                _run(body, (task,), from_stack(shared))
            task = fetch_add(claimed, 1)
        leave_float_mode(mode)


class Kernel:
    """A task body with its two builds, each compiled on first use for those arguments' types.

    With `per_worker` the body also takes its thread's number, to pick a scratch area. Bodies with
    one `label` share their loops. A body's name must tell it from any other of its module.
    """

    def __init__(
        self,
        body: Callable[..., None],
        *,
        label: str = "",
        per_worker: bool = False,
        flush_subnormals: bool = False,
        cache: bool = True,
    ) -> None:
        self._body, self._label, self._cache = body, label or body.__name__, cache
        self._constants = {"_PER_WORKER": per_worker, "_FLUSH_SUBNORMALS": flush_subnormals}
        self._compiled_body: Any = None
        self._signature: Any = None
        self._builds: list[Any] = [None, None]

    def __call__(self, tasks: int, threads: int, *arguments: Any) -> None:
        parallel = threads > 1 and tasks > 1
        build = self._builds[parallel] or self._build(parallel, arguments)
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
            if self._compiled_body is None:
                self._signature = types.Tuple([_type_of(argument) for argument in arguments])
                self._compiled_body = self._compile_body()
            (compiled,) = self._compiled_body.overloads.values()
            address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
            loop = self._loop(parallel)
            entry = loop if CHECK_TYPES else loop.get_overload(loop.signatures[0])
            self._builds[parallel] = functools.partial(entry, address)
        return self._builds[parallel]

    def _compile_body(self) -> Any:
        numbers = [types.int64] * (1 + self._constants["_PER_WORKER"])
        signature = types.none(*numbers, *pointer_type(self._signature))
        bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        name, body = self._body.__name__, self._body
        return compile_once(
            body, body.__globals__, name, signature, self._cache, **bare, **_OPTIONS
        )

    def _loop(self, parallel: bool) -> Any:
        template = _parallel if parallel else _serial
        name = self._label + template.__name__
        if (name, self._signature) not in _loops:
            signature = (types.int64, types.int64, types.int64, self._signature)
            options = {"parallel": parallel, "_nrt": parallel, "nogil": True, **_OPTIONS}
            options["no_cfunc_wrapper"] = True
            scope = globals() | self._constants
            loop = compile_once(template, scope, name, signature, self._cache, **options)
            _loops[name, self._signature] = loop
        return _loops[name, self._signature]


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
