"""Sum a batch's gradients by key outside any table, to the same bits as a step does."""

from typing import NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._kernels.launch import tasks_for
from fastemb._kernels.sums import collect_sums
from fastemb._kernels.threads import Team, work_of
from fastemb._store.batch import Gradients
from fastemb._store.buffers import Buffers
from fastemb._store.grouping import Grouping


class Sums(NamedTuple):
    keys: Int64s  # distinct, in no order
    grads: Float32s
    occurrences: Int64s


def sum_by_key(gradients: Gradients, dim: int, buffers: Buffers) -> Sums:
    keys = gradients.batch.keys.copy()
    with Team(work_of(len(keys), dim)) as threads:
        grouping = Grouping.fit(None, len(keys), threads, buffers)
        grouping.partition(gradients.batch, keys, keys, threads)
        sums = grouping.group_and_sum(gradients.values, dim, threads)
        grouping.recount(gradients, threads)
        numbers, distinct = grouping.list(threads)
        out, tasks = buffers.empty((len(numbers), dim), np.float32), tasks_for(threads)
        chosen = (grouping.groups, numbers, len(numbers))
        collect_sums(tasks, threads, tasks, *chosen, dim, gradients.values, sums, out.reshape(-1))
        return Sums(distinct, out, grouping.groups.counts[numbers].astype(np.int64))
