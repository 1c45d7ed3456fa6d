"""Find the rows with the lowest (score, key) without a scan on every step.

A scan sorts about the lowest quarter of the rows, up to a bound. From then on every row within the
bound has a live candidate: rows that change are offered again, and old candidates go stale. The
next scan comes when the candidates run out, so each is paid for by a quarter of the rows having
been evicted or updated.
"""

import numpy as np

from fastemb._checks import Int64s
from fastemb._kernels import evict
from fastemb._kernels.evict import CANDIDATE_FIELDS, HEAP_SIZE, RUN_SIZE, TAKEN, Bound, Queue
from fastemb._kernels.launch import Call, tasks_for
from fastemb._kernels.usage import COUNT, FREE, KEY, USAGE_FIELDS
from fastemb._store.region import Region

_SAMPLE = 2048
_SHARE = 4


class Victims:
    def __init__(self, field: int) -> None:
        self._field = field
        self._random = np.random.default_rng(0)  # picks bounds, which never affect the order
        self.forget()

    def forget(self) -> None:
        self.bound: Bound | None = None
        self._run = np.empty(0, np.int64)
        self._heap = Region(np.int64)
        self._sizes = np.zeros(4, np.int64)

    @property
    def nbytes(self) -> int:
        return self._run.nbytes + int(self._sizes[HEAP_SIZE]) * CANDIDATE_FIELDS * 8

    def plan_offer(self, usage: Int64s, rows: Int64s, table_size: int) -> list[Call]:
        """Plan to look again at `rows`, once their usage has changed."""
        if self._sizes[HEAP_SIZE] > _SAMPLE + table_size // _SHARE:
            self.forget()  # mostly stale by now, and a scan is cheaper than keeping it
        if self.bound is None:
            return []
        self._heap.reserve((int(self._sizes[HEAP_SIZE]) + len(rows)) * CANDIDATE_FIELDS)
        return [evict.offer.bind(1, 1, self._queue(), usage, self.bound, rows, len(rows))]

    def scan(self, usage: Int64s, table_size: int, wanted: int, threads: int) -> None:
        """Start again from a bound that takes in about `wanted` rows more than the usual share."""
        self.forget()
        entries = usage.reshape(-1, USAGE_FIELDS)
        sample = entries[self._random.integers(len(entries), size=min(_SAMPLE, len(entries)))]
        sample = sample[sample[:, COUNT] != FREE]
        if len(sample) < 16:
            sample = entries[entries[:, COUNT] != FREE]
        rank = min(int(len(sample) * (1 / _SHARE + wanted / table_size)), len(sample) - 1)
        last = sample[_order(sample[:, self._field], sample[:, KEY])[rank]]
        bound = Bound(self._field, int(last[self._field]), int(last[KEY]))

        rows, found, tasks = (
            np.empty(len(entries), np.int64),
            np.zeros(1, np.int64),
            tasks_for(threads),
        )
        evict.list_covered(tasks, threads, tasks, usage, len(entries), bound, rows, found)
        rows = rows[: found[0]]
        covered = entries.take(rows, axis=0)
        run = np.stack([covered[:, self._field], covered[:, KEY], rows], axis=1)
        self._run = run.take(_order(run[:, 0], run[:, 1]), axis=0).reshape(-1)
        self._sizes[RUN_SIZE] = len(rows)
        self.bound = bound

    def take(self, usage: Int64s, wanted: int, highest_score: int) -> tuple[Int64s, Int64s]:
        """Return the keys and rows of up to `wanted` victims, lowest first."""
        wanted = min(wanted, int(self._sizes[RUN_SIZE] + self._sizes[HEAP_SIZE]))
        keys, rows = np.empty(wanted, np.int64), np.empty(wanted, np.int64)
        evict.take(1, 1, self._queue(), usage, self._field, highest_score, wanted, keys, rows)
        return keys[: self._sizes[TAKEN]], rows[: self._sizes[TAKEN]]

    def _queue(self) -> Queue:
        return Queue(self._run, self._heap.array, self._sizes)


def _order(scores: Int64s, keys: Int64s) -> Int64s:
    # Several times faster than lexsort: NumPy has a vector sort for the first pass, and a radix
    # sort for the second when the scores span 16 bits.
    by_key = np.argsort(np.ascontiguousarray(keys))
    ranks = scores[by_key] - scores.min()
    return by_key[np.argsort(ranks.astype(np.min_scalar_type(ranks.max())), kind="stable")]
