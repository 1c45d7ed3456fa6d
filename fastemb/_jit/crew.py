"""Share a call's work among threads, inside one ``@njit(parallel=True)`` loop.

The first thread to arrive leads: it runs the call's kernel, which posts one phase after another
with `share`. The others help, claiming tasks of the posted phase. The leader waits only for tasks
that were claimed, so no result may depend on which thread runs which.

A thread that has lost its core holds up the whole loop. So each call books the time that its
helpers saved against the time that it waited, and while that balance is spent calls run alone.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import intrinsic

from fastemb._jit.calls import as_words, call, check_arguments, emit_call
from fastemb._jit.checking import CHECKED
from fastemb._jit.compiling import Native
from fastemb._jit.cpu import IEEE_MODE, call_c, float_mode, pause, set_float_mode
from fastemb._jit.inlining import inline
from fastemb._jit.internals import WORD, define_call, emit_declaration
from fastemb._jit.pointers import exchange, fetch_add, on_stack, watch
from fastemb._jit.structs import Struct, StructType, address_of, cell, new, struct, struct_at

MAX_WORDS = 20 if CHECKED else 12
"""Of a kernel's arguments."""

_TASKS_A_THREAD = 16
_SPINS_BEFORE_YIELDING = 1024
_MILLISECOND = 1_000_000
_FIRST_CREDIT, _MOST_CREDIT = 6 * _MILLISECOND, 60 * _MILLISECOND
_MOST_DOUBLINGS = 6  # so failed trials of the threads end up costing a 64th of the time
_LONGEST_REST = 2000 * _MILLISECOND


@struct
class Pool(Struct):
    """The process's threads, which one call at a time may use."""

    in_use: int
    credit: int  # nanoseconds that helpers have saved
    resting_until: int
    failures: int  # times in a row that the credit ran out
    parallel_calls: int
    shared: int  # nanoseconds in phases that were shared out
    # `parallel_loop` and the address of `member`, compiled when the threads are first wanted.
    loop: Callable[[int, int, int], None]
    member: int
    clock: int  # C's clock_gettime; with 0, calls never rest
    clock_id: int
    give_way: int  # C's sched_yield, or 0


@struct
class Task(Struct):
    """The items from `first` up to `last`, for the thread numbered `worker`."""

    first: int
    last: int
    worker: int


@struct
class Crew(Struct):
    """The threads of one call. A zeroed one is the calling thread alone."""

    helpers: int
    pool: Pool
    launch: int
    result: int
    arrived: int
    is_over: int
    helped: int  # nanoseconds that helpers worked
    led: int  # and that the leader did, less its waits
    # The posted phase.
    unclaimed: int
    unfinished: int
    taken_from_back: int
    kernel: int
    count: int
    tasks: int
    mode: int
    arguments: int  # the address of their words


@struct
class Launch(Struct):
    """How Python asks for a call. The kernel's arguments follow."""

    kernel: int
    threads: int  # 0 if the kernel takes no crew
    pool: Pool


def _c_function(name: str) -> int:
    try:
        return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0
    except (AttributeError, OSError, TypeError):
        return 0


pool = Pool(
    credit=_FIRST_CREDIT,
    clock=_c_function("clock_gettime"),
    clock_id=getattr(time, "CLOCK_MONOTONIC", 0),
    give_way=_c_function("sched_yield"),
)


@intrinsic
def _call_with(_: Any, kernel: Any, first: Any, words: Any) -> Any:
    """Call `kernel` with one word, and then with all of `words`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = builder.inttoptr(values[2], WORD.as_pointer())
        rest = [builder.load(builder.gep(base, [WORD(i)])) for i in range(MAX_WORDS - 1)]
        return emit_call(builder, values[0], [values[1], *rest])

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def _word_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], WORD.as_pointer()))

    return types.int64(types.int64), generate


@inline
def _now(pool: Pool) -> int:
    reading = on_stack(np.int64, 2)
    reading[0] = reading[1] = 0
    if pool.clock:
        call_c(pool.clock, pool.clock_id, reading)
    return reading[0] * 1_000_000_000 + reading[1]


@inline
def _wait_a_little(pool: Pool, spins: int) -> None:
    pause()
    if spins % _SPINS_BEFORE_YIELDING == 0 and pool.give_way:  # in case the two share a core
        call_c(pool.give_way, 0, cell(pool, "in_use"))


@inline
def _run_task(crew: Crew, number: int, worker: int) -> None:
    task = new(Task)
    task.first = crew.count * number // crew.tasks
    task.last = crew.count * (number + 1) // crew.tasks
    task.worker = worker
    _call_with(crew.kernel, address_of(task), crew.arguments)


@Native
def share_words(crew: Crew, kernel: int, count: int, grain: int, arguments: int) -> None:
    if count <= 0:
        return
    if not crew.helpers or count < 2 * grain:
        task = new(Task)
        task.last = count
        _call_with(kernel, address_of(task), arguments)
        return
    tasks = min(count // grain, _TASKS_A_THREAD * (crew.helpers + 1))
    crew.kernel, crew.count, crew.tasks, crew.arguments = kernel, count, tasks, arguments
    crew.mode, crew.unfinished, crew.taken_from_back = float_mode(), tasks, 0
    posted = _now(crew.pool)
    exchange(cell(crew, "unclaimed"), tasks)
    # The leader works from the front and helpers from the back, so that in each phase a thread
    # mostly meets what its own cache holds from the last.
    done = 0
    while fetch_add(cell(crew, "unclaimed"), -1) > 0:
        _run_task(crew, done, 0)
        done += 1
    fetch_add(cell(crew, "unfinished"), -done)
    spins, idle = 0, _now(crew.pool)
    while watch(cell(crew, "unfinished")):
        spins += 1
        _wait_a_little(crew.pool, spins)
    end = _now(crew.pool)
    crew.led -= end - idle
    crew.pool.shared += end - posted


def share(crew: Crew, kernel: Any, count: int, grain: int, *arguments: Any) -> None:
    """In a kernel: run ``kernel(task, *arguments)`` over `count` items, at least `grain` a task.

    `kernel` is one's name, or a struct's `Callable` field.
    """
    raise TypeError("share is for kernels")


def _define_share(crew: Any, kernel: Any, count: Any, grain: Any, *kinds: Any) -> Any:
    named = kernel.typing_key if isinstance(kernel, types.Function) else None
    name = named.__name__ if named else "the field"
    check_arguments(name, (named or kernel).signature, (StructType(Task), *kinds))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = as_words(context, builder, kinds, values[4:])
        assert len(words) < MAX_WORDS
        with builder.goto_entry_block():
            room = builder.alloca(WORD, MAX_WORDS)
        for place, word in enumerate(words):
            builder.store(word, builder.gep(room, [WORD(place)]))
        function = emit_declaration(builder, named.symbol(), 1 + len(words)) if named else values[1]
        address = builder.ptrtoint(function, WORD)
        head = as_words(context, builder, (crew, count, grain), (values[0], *values[2:4]))
        operands = [head[0], address, *head[1:], builder.ptrtoint(room, WORD)]
        emit_call(builder, share_words.symbol(), operands)

    return types.none, generate


define_call(share, _define_share)


@inline
def _lead(crew: Crew, launch: Launch) -> int:
    words = address_of(launch) + _LAUNCH_SIZE
    leading = address_of(crew) if launch.threads else _word_at(words)
    set_float_mode(IEEE_MODE)
    return _call_with(launch.kernel, leading, words + 8)


@Native
def member(crew: Crew) -> None:
    """One thread's part in a call."""
    worker, mode, pool = fetch_add(cell(crew, "arrived"), 1), float_mode(), crew.pool
    if worker == 0:
        start = _now(pool)
        crew.result = _lead(crew, struct_at(crew.launch, Launch))
        crew.led += _now(pool) - start
        exchange(cell(crew, "is_over"), 1)
    spins = 0
    while not watch(cell(crew, "is_over")):
        if watch(cell(crew, "unclaimed")) > 0 and fetch_add(cell(crew, "unclaimed"), -1) > 0:
            start = _now(pool)
            set_float_mode(crew.mode)
            _run_task(crew, crew.tasks - 1 - fetch_add(cell(crew, "taken_from_back"), 1), worker)
            fetch_add(cell(crew, "helped"), _now(pool) - start)
            fetch_add(cell(crew, "unfinished"), -1)
            spins = 0
        else:
            spins += 1
            _wait_a_little(pool, spins)
    set_float_mode(mode)


@intrinsic
def _call_member(_: Any, member: Any, crew: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_call(builder, values[0], [values[1]])

    return types.void(types.int64, types.int64), generate


def _in_parallel(member: int, crew: int, threads: int) -> None:
    for _ in prange(threads):  # which can hand its threads only numbers and arrays
        _call_member(member, crew)


parallel_loop = Native(_in_parallel, parallel=True, _nrt=True)


@inline
def _settle_account(pool: Pool, crew: Crew, start: int) -> None:
    # A wait counts twice, since a helper that lost its core has booked that time as work.
    now = _now(pool)
    pool.credit = min(pool.credit + crew.helped - 2 * (now - start - crew.led), _MOST_CREDIT)
    if pool.credit < 0:
        # One slow start costs a short rest; a machine that stays busy gets ever longer ones.
        pool.failures = min(pool.failures + 1, _MOST_DOUBLINGS)
        rest = (_FIRST_CREDIT - pool.credit) << pool.failures
        pool.resting_until = now + min(rest, _LONGEST_REST)
        pool.credit = _FIRST_CREDIT
    elif pool.credit == _MOST_CREDIT:
        pool.failures = 0


def _enter(address: int) -> int:
    launch, crew, mode = struct_at(address, Launch), new(Crew), float_mode()
    pool = launch.pool
    if launch.threads > 1:
        start = _now(pool)
        if start >= pool.resting_until and not exchange(cell(pool, "in_use"), 1):
            crew.helpers, crew.pool, crew.launch = launch.threads - 1, pool, address
            call(pool.loop, pool.member, address_of(crew), launch.threads)
            pool.parallel_calls += 1
            _settle_account(pool, crew, start)
            exchange(cell(pool, "in_use"), 0)
            return crew.result
    result = _lead(crew, launch)
    set_float_mode(mode)
    return result


_LAUNCH_SIZE = ctypes.sizeof(Launch)
entry = Native(_enter, c_convention=True)
"""The one function that Python calls. It takes the address of a `Launch`."""
