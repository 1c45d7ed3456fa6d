"""One training step: check, find, group, admit, sum, update, evict."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastemb._checks import MAX_INT64, Float32s, Int64s
from fastemb._errors import FastembError
from fastemb._kernels.finite import find_non_finite
from fastemb._kernels.group import Groups
from fastemb._kernels.half import FLOAT32
from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import Call, tasks_for
from fastemb._kernels.partition import ENTRY, NO_ROW
from fastemb._kernels.update import FAILED, Settings, scratch_size
from fastemb._kernels.usage import COUNT, LAST_STEP, note_step
from fastemb._kernels.widths import KernelFor
from fastemb._store.batch import NO_FLOATS, Gradients
from fastemb._store.grouping import Grouping
from fastemb._store.store import Store
from fastemb._store.writing import plan_waiting


class Update(NamedTuple):
    """An optimizer's part in one step."""

    name: str
    kernel_for: KernelFor
    coefficients: Float32s
    settings: Settings
    every_row: bool


Started = tuple[Store, Gradients, Update, Grouping, Float32s]


def scan_for_non_finite(values: Float32s, found: Int64s, threads: int) -> None:
    """Set ``found[0]`` if there is a NaN or an infinity."""
    tasks = tasks_for(threads, len(values) // 16)
    find_non_finite(tasks, threads, tasks, values, len(values), found)


def start_step(store: Store, gradients: Gradients, update: Update, threads: int) -> Started:
    """Group the batch and sum its gradients. `threads` may be a strand."""
    if store.step == MAX_INT64:
        raise FastembError("the step count is at its limit; load rows with a smaller step")
    grouping = store.partition(gradients.batch, threads)
    if update.settings.one_by_one:
        grouping.group_in_order(threads, last_wins=False)
        sums = NO_FLOATS
    else:
        sums = grouping.group_and_sum(gradients.values, store.layout.row.width, threads)
    return store, gradients, update, grouping, sums


def plan_step(started: Started, threads: int, own_threads: int) -> tuple[list[Call], Call]:
    """Do the rest of what can fail. Return the calls that change the table, and apart from them
    the launch, on `own_threads`, that updates the batch's rows and comes last.
    """
    store, gradients, update, grouping, sums = started
    directory, dim = store.rows, store.layout.row.width
    if gradients.occurrences is not None and directory.usage is not None:
        grouping.recount(gradients.batch.keys, gradients.occurrences, threads)
    calls = _plan_new_rows(store, grouping, threads) if grouping.absent else []
    groups, count = grouping.groups, grouping.count
    # A single part was too small to share, but its rows are worth sharing.
    pieces = 1 if grouping.parts > 1 or update.settings.one_by_one else own_threads
    tasks, grads = grouping.parts * pieces, gradients.values
    launch = _bind_update(store, update, groups, count, grads, sums, tasks, pieces, own_threads)
    if directory.usage is not None or directory.epoch:
        usage = (directory.usage_array, directory.usage is not None, store.step + 1)
        stamps = (directory.stamps.array, directory.epoch)
        calls.append(note_step.bind(tasks, own_threads, pieces, groups, *usage, *stamps))
    if update.every_row:
        idle = _idle_groups(store, _updated_rows(grouping, threads), threads)
        zeros, pieces = np.zeros(dim, np.float32), tasks_for(threads)
        count = int(idle.part_groups[0])
        calls.append(_bind_update(store, update, idle, count, zeros, sums, pieces, pieces, threads))
        calls += directory.plan_stamp(slice(directory.used))
    bound = directory.victims.bound if directory.victims else None
    if bound and (bound.field != LAST_STEP or bound.score > store.step):
        calls += directory.plan_offer(_updated_rows(grouping, threads))
    calls.append(partial(setattr, store, "step", store.step + 1))
    return calls, launch


def evict(store: Store, threads: int) -> None:
    """End a step whose calls have run. If this is interrupted, a second call does the rest."""
    limits = store.limits
    if limits.max_rows:
        store.rows.evict(threads, down_to=limits.max_rows, plan_count=store.plan_count_evicted)
    if limits.max_age:
        stale = store.step - limits.max_age
        store.rows.evict(threads, highest_score=stale, plan_count=store.plan_count_evicted)
    if store.waiting is not None:
        store.waiting.evict(threads, down_to=limits.max_waiting)


def report_failed_rules(steps: list[Started]) -> None:
    """Raise one error for all the rows on which a user's rule failed, and forget them."""
    failures = []
    for store, _, update, _, _ in steps:
        if failed := store.counters[FAILED]:
            store.counters[FAILED] = 0
            failures.append(
                f"{update.name}.update_row raised an exception or indexed out of bounds on "
                f"{failed} rows, which it may have left half updated"
            )
    if failures:
        raise FastembError("; ".join([*failures, "the other rows took the step"]))


def _bind_update(
    store: Store,
    update: Update,
    groups: Groups,
    count: int,
    grads: Float32s,
    sums: Float32s,
    tasks: int,
    pieces: int,
    threads: int,
) -> Call:
    _, _, dim, format = store.layout.row
    floats = scratch_size(dim)
    noise_seed = store.start.seed ^ (store.step + 1) * 0x9E3779B97F4A7C15 % 2**63
    return update.kernel_for(count, dim, format).bind(
        *(tasks, threads, pieces, store.records.array, dim, groups, grads, sums),
        *(update.coefficients, update.settings, noise_seed),
        *(np.empty(floats * threads, np.float32), floats, store.counters),
    )


def _plan_new_rows(store: Store, grouping: Grouping, threads: int) -> list[Call]:
    numbers, keys = grouping.list(threads, absent_only=True)
    calls: list[Call] = []
    earlier = None
    if store.waiting is not None:
        rows, seen = (
            store.waiting.find(keys, threads),
            grouping.groups.counts[numbers].astype(np.int64),
        )
        earlier = np.zeros_like(rows)
        earlier[rows != ABSENT] = store.waiting.usage_of(rows[rows != ABSENT])[:, COUNT]
        admitted = earlier >= store.limits.min_count - seen
        now = np.full_like(rows, store.step + 1)
        calls += plan_waiting(store.waiting, keys, rows, earlier + seen, now, admitted, threads)
        numbers, keys, earlier = numbers[admitted], keys[admitted], earlier[admitted]
    rows, creation = store.plan_create(keys, store.start, threads)
    grouping.entries["row"][numbers] = rows
    calls += creation
    if store.rows.usage is not None:
        counts = np.zeros_like(rows) if earlier is None else earlier
        calls += store.rows.plan_usage(rows, keys, counts, counts, threads)  # note_step dates them
    return [*calls, partial(setattr, store, "admitted", store.admitted + len(keys))]


def _updated_rows(grouping: Grouping, threads: int) -> Int64s:
    rows: Int64s = grouping.entries["row"][grouping.list(threads)[0]].astype(np.int64)
    return rows[rows != NO_ROW]


def _idle_groups(store: Store, updated: Int64s, threads: int) -> Groups:
    """Return one part of groups, all with source 0, for the rows that the batch does not reach."""
    directory = store.rows
    is_idle = np.ones(directory.used, np.bool_)
    is_idle[directory.free_rows()] = False
    is_idle[updated[updated < directory.used]] = False
    rows = np.flatnonzero(is_idle)
    entries = np.zeros(len(rows), ENTRY)
    entries["row"] = rows
    if store.layout.row.format != FLOAT32:  # only stochastic rounding reads the keys
        all_keys, all_rows = directory.scan(threads)
        keys = np.empty(directory.used, np.int64)
        keys[all_rows] = all_keys
        entries["key"] = keys[rows]
    start, size = np.zeros(1, np.int64), np.array([len(rows)], np.int64)
    return Groups(
        start, size, start, entries.view(np.int64), np.empty(0, np.int32), NO_FLOATS, False
    )
