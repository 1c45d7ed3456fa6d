"""Sum a batch's gradients by key outside any table, to the same bits as a step does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._kernels.group import number_positions
from fastemb._kernels.launch import tasks_for
from fastemb._kernels.sums import collect_sums
from fastemb._kernels.threads import Team, work_of
from fastemb._store.batch import Batch, Gradients
from fastemb._store.buffers import Buffers
from fastemb._store.grouping import Grouping


class Sums(NamedTuple):
    keys: Int64s  # distinct
    grads: Float32s
    occurrences: Int64s


def find_distinct(keys: Int64s, buffers: Buffers) -> tuple[Int64s, Int64s]:
    """Return the distinct keys, in no order, and where each of `keys` is among them."""
    with Team(work_of(len(keys), 0)) as threads:
        grouping = _partition(Batch(keys, keys.shape), threads, buffers)
        grouping.group_in_order(threads, last_wins=False)
        places = buffers.empty(keys.shape, np.int64)
        number_positions(grouping.parts, threads, grouping.groups, places)
        return grouping.list(threads)[1], places


def sum_by_key(
    gradients: Gradients,
    dim: int,
    buffers: Buffers,
    arrange: Callable[[Int64s], Any],
) -> Sums:
    """`arrange` is given the distinct keys and returns the order to put them in, as an index."""
    with Team(work_of(len(gradients.batch.keys), dim)) as threads:
        grouping = _partition(gradients.batch, threads, buffers)
        sums = grouping.group_and_sum(gradients.values, dim, threads)
        numbers, keys = grouping.list(threads)
        order = arrange(keys)
        numbers, keys = numbers[order], keys[order]
        out, tasks = buffers.empty((len(numbers), dim), np.float32), tasks_for(threads)
        chosen = (grouping.groups, numbers, len(numbers))
        collect_sums(tasks, threads, tasks, *chosen, dim, gradients.values, sums, out.reshape(-1))
        return Sums(keys, out, grouping.groups.counts[numbers].astype(np.int64))


def _partition(batch: Batch, threads: int, buffers: Buffers) -> Grouping:
    keys = buffers.empty(batch.keys.shape, np.int64)
    keys[:] = batch.keys
    grouping = Grouping.fit(None, len(keys), threads, buffers)
    grouping.partition(batch, keys, keys, threads)  # with no table, any numbers do as rows
    return grouping
