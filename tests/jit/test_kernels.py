"""The language of kernels: structs, lanes, the crew and the checked mode."""

import numpy as np
import pytest

from fastemb._jit import (
    Crew,
    FloatPtr,
    Int64Ptr,
    Struct,
    Task,
    cell,
    fetch_add,
    kernel,
    share,
    struct,
    threads_for,
)
from fastemb._jit.crew import pool
from fastemb._jit.lanes import LANES, load, store
from tests.support import in_parallel, run_python


@struct
class Tally(Struct):
    visits: Int64Ptr
    total: int


@kernel
def visit(task: Task, tally: Tally) -> None:
    for i in range(task.first, task.last):
        tally.visits[i] += 1
    fetch_add(cell(tally, "total"), task.last - task.first)


@kernel
def visit_often(crew: Crew, tally: Tally, count: int, phases: int) -> int:
    for phase in range(phases):
        share(crew, visit, count, 1, tally)
        if tally.total != count * (phase + 1):
            return phase
    return phases


@kernel
def halve(values: FloatPtr, width: int) -> None:
    for column in range(0, width, LANES):
        store(values, column, width, load(values, column, width) * 0.5)


@pytest.mark.parametrize("count", [0, 1, 2, 37, 5000])
def test_each_phase_covers_every_item_once_before_the_next_begins(count):
    tally = Tally(visits=np.zeros(count, np.int64))
    with in_parallel():
        assert visit_often(threads_for(2**40), tally, count, 500) == 500
    assert (tally.visits == 500).all()


def test_calls_run_alone_for_a_while_once_the_threads_have_cost_more_than_they_saved():
    if (threads := threads_for(2**40)) == 1:
        pytest.skip("needs two threads")
    tally = Tally(visits=np.zeros(1, np.int64))
    pool.set(resting_until=0, credit=-(10**9))
    before = pool.parallel_calls
    for _ in range(3):
        visit.over(1, threads, tally)
    calls, pool.resting_until = pool.parallel_calls - before, 0
    assert (calls, tally.total) == (1, 3) and pool.credit > 0


@pytest.mark.parametrize("width", [1, 15, 16, 17, 33])
def test_lanes_touch_nothing_past_the_width(width):
    values = np.full(64, 2, np.float32)
    halve(values, width)
    assert values.tolist() == [1] * width + [2] * (64 - width)


def test_python_cannot_pass_a_kernel_the_wrong_array():
    for values in np.zeros(4), np.zeros(8, np.float32)[::2]:
        with pytest.raises(TypeError, match="C-ordered array of float32"):
            halve(values, 4)


def test_the_checked_mode_catches_a_stray_access_and_keeps_it_from_memory():
    printed = run_python(
        """
        import numpy as np, pytest
        from tests.jit.test_kernels import Tally, halve, visit

        floats, visits = np.ones(32, np.float32), np.zeros(4, np.int64)
        halve(floats[:17], 17)
        with pytest.raises(IndexError, match="outside"):
            halve(floats[:17], 18)
        with pytest.raises(IndexError, match="outside"):
            visit.over(4, 1, Tally(visits=visits[:3]))
        print(floats[17], visits.tolist())
        """,
        FASTEMB_CHECK_BOUNDS="1",
    )
    assert printed == "1.0 [1, 1, 1, 0]"
