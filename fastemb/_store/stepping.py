"""One training step: check, find, group, admit, sum, update, evict."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastemb._checks import MAX_INT64, Float32s, Int64s
from fastemb._errors import FastembError
from fastemb._kernels.group import Groups
from fastemb._kernels.half import FLOAT32
from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import Call, Kernel, tasks_for
from fastemb._kernels.sums import Spread, find_non_finite
from fastemb._kernels.update import FAILED, Settings, scratch_size
from fastemb._kernels.usage import COUNT, LAST_STEP, note_step
from fastemb._store.batch import Gradients
from fastemb._store.grouping import Grouping
from fastemb._store.store import Store
from fastemb._store.writing import plan_waiting

# A kernel compiled for one width is faster, but only steps of this many values repay compiling it.
_FIXED_DIM_VALUES = 1 << 16


class Update(NamedTuple):
    """An optimizer's part in one step."""

    name: str
    kernel_for: Callable[[int, int], Kernel]  # takes the row format, and a fixed dim or 0
    coefficients: Float32s
    settings: Settings
    every_row: bool


def is_finite(values: Float32s, threads: int) -> bool:
    found, tasks = np.zeros(1, np.int64), tasks_for(threads)
    find_non_finite(tasks, threads, tasks, values, len(values), found)
    return not found[0]


def plan_step(store: Store, gradients: Gradients, update: Update, threads: int) -> list[Call]:
    """Do everything that can fail, and return the calls that change the table."""
    if store.step == MAX_INT64:
        raise FastembError("the step count is at its limit; load rows with a smaller step")
    directory, dim = store.rows, store.layout.row.width
    grouping = store.group(gradients.batch.keys, threads)
    occurrences = grouping.occurrences(gradients, threads)
    calls = _plan_new_rows(store, grouping, occurrences, threads) if grouping.absent else []
    spread = grouping.spread(gradients, dim, threads, sums=not update.settings.one_by_one)
    tasks, pieces = grouping.tasks(threads)
    bind = partial(_bind_update, store, gradients.values, spread, update, threads)
    calls.append(bind(grouping.groups, grouping.count, tasks, pieces))
    if directory.usage is not None or directory.epoch:
        usage = (directory.usage_array, directory.usage is not None, store.step + 1)
        stamps = (directory.stamps.array, directory.epoch)
        calls.append(
            note_step.bind(tasks, threads, pieces, grouping.groups, occurrences, *usage, *stamps)
        )
    if update.every_row:
        idle = _idle_groups(store, _updated_rows(grouping, threads), threads)
        calls.append(bind(idle, len(idle.rows), tasks_for(threads), tasks_for(threads)))
        calls += directory.plan_stamp(slice(directory.used))
    bound = directory.victims.bound if directory.victims else None
    if bound and (bound.field != LAST_STEP or bound.score > store.step):
        calls += directory.plan_offer(_updated_rows(grouping, threads))
    calls.append(partial(setattr, store, "step", store.step + 1))
    return calls


def finish_step(store: Store, update: Update, threads: int) -> None:
    """Evict, once the step's calls have run."""
    limits = store.limits
    if limits.max_rows:
        store.evicted += store.rows.evict(threads, down_to=limits.max_rows)
    if limits.max_age:
        store.evicted += store.rows.evict(threads, highest_score=store.step - limits.max_age)
    if store.waiting is not None:
        store.waiting.evict(threads, down_to=limits.max_waiting)
    if failed := store.counters[FAILED]:
        store.counters[FAILED] = 0
        raise FastembError(
            f"{update.name}.update_row raised an exception or indexed out of bounds on {failed} "
            "rows, which it may have left half updated; the other rows took the step"
        )


def _bind_update(
    store: Store,
    grads: Float32s,
    spread: Spread,
    update: Update,
    threads: int,
    groups: Groups,
    count: int,
    tasks: int,
    pieces: int,
) -> Call:
    _, _, dim, format = store.layout.row
    kernel = update.kernel_for(format, dim if count * max(dim, 16) >= _FIXED_DIM_VALUES else 0)
    floats = scratch_size(dim)
    noise_seed = store.start.seed ^ (store.step + 1) * 0x9E3779B97F4A7C15 % 2**63
    return kernel.bind(
        *(tasks, threads, pieces, store.records.array, dim, groups, grads, spread),
        *(update.coefficients, update.settings, noise_seed),
        *(np.empty(floats * threads, np.float32), floats, store.counters),
    )


def _plan_new_rows(
    store: Store, grouping: Grouping, occurrences: np.ndarray, threads: int
) -> list[Call]:
    numbers, keys = grouping.list(threads, absent_only=True)
    calls: list[Call] = []
    earlier = None
    if store.waiting is not None:
        rows, seen = store.waiting.find(keys, threads), occurrences[numbers].astype(np.int64)
        earlier = np.zeros_like(rows)
        earlier[rows != ABSENT] = store.waiting.usage_of(rows[rows != ABSENT])[:, COUNT]
        admitted = earlier >= store.limits.min_count - seen
        now = np.full_like(rows, store.step + 1)
        calls += plan_waiting(store.waiting, keys, rows, earlier + seen, now, admitted, threads)
        numbers, keys, earlier = numbers[admitted], keys[admitted], earlier[admitted]
    rows, creation = store.plan_create(keys, store.start, threads)
    grouping.groups.rows[numbers] = rows
    calls += creation
    if store.rows.usage is not None:
        counts = np.zeros_like(rows) if earlier is None else earlier
        calls += store.rows.plan_usage(rows, keys, counts, counts, threads)  # note_step dates them
    return [*calls, partial(setattr, store, "admitted", store.admitted + len(keys))]


def _updated_rows(grouping: Grouping, threads: int) -> Int64s:
    rows: Int64s = grouping.groups.rows[grouping.list(threads)[0]]
    return rows[rows != ABSENT]


def _idle_groups(store: Store, updated: Int64s, threads: int) -> Groups:
    """Return one part of empty groups for the rows that the batch does not reach."""
    directory = store.rows
    is_idle = np.ones(directory.used, np.bool_)
    is_idle[directory.free_rows()] = False
    is_idle[updated[updated < directory.used]] = False
    keys = rows = np.flatnonzero(is_idle)
    if store.layout.row.format != FLOAT32:  # only stochastic rounding reads the keys
        all_keys, all_rows = directory.scan(threads)
        keys = np.empty(directory.used, np.int64)
        keys[all_rows] = all_keys
        keys = keys[rows]
    start, size = np.zeros(1, np.int64), np.array([len(rows)], np.int64)
    zeros = np.zeros(len(rows), np.int32)
    return Groups(start, size, start, start, keys, rows, zeros, zeros, zeros, zeros)
