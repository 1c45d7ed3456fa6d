"""Sum a batch's gradients by key outside any table, to the same bits as a step does."""

from typing import NamedTuple

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._kernels.launch import tasks_for
from fastemb._kernels.sums import sum_groups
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
        grouping.run(keys, keys, threads)
        numbers, distinct = grouping.list(threads)
        spread, tasks = grouping.spread(gradients, dim, threads), tasks_for(threads)
        sums = buffers.empty((len(numbers), dim), np.float32)
        source = (dim, gradients.values, spread, grouping.groups)
        sum_groups(tasks, threads, tasks, *source, numbers, len(numbers), len(keys), sums.ravel())
        return Sums(
            distinct, sums, grouping.occurrences(gradients, threads)[numbers].astype(np.int64)
        )
