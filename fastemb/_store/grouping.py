"""Run the kernels that group a batch by key and sum its hot keys."""

import os

import numpy as np

from fastemb._checks import Int64s
from fastemb._kernels import group as kernels
from fastemb._kernels.group import PARTIAL_SPACING, SUM_BLOCK, Groups, Parts
from fastemb._kernels.launch import tasks_for
from fastemb._kernels.sums import Spread, sum_blocks
from fastemb._store.batch import MAX_BATCH, NO_FLOATS, Gradients
from fastemb._store.buffers import Buffers

_PART_SIZE = 8192  # positions whose table and groups fit a core's cache
_MAX_PART_BITS = 11
_MOST_KEPT = 1 << 18  # positions; a larger workspace is not worth holding on to
_PIECES = 2  # tasks a part, to even out the threads' loads
_PART_SALT, _TABLE_SALT = (int.from_bytes(os.urandom(7), "little") for _ in range(2))


def _part_bits(count: int, threads: int) -> int:
    parts = max(-(-count // _PART_SIZE), 1 if threads == 1 else 4 * threads)
    return min((parts - 1).bit_length(), _MAX_PART_BITS)


class Grouping:
    """A workspace that holds the groups of the batch it was last run on."""

    def __init__(self, capacity: int, bits: int, buffers: Buffers) -> None:
        self._capacity, self._bits, self._buffers = capacity, bits, buffers
        self.parts = 2 << bits if bits else 1
        self._totals = np.empty((3, self.parts), np.int64)
        self.groups = Groups(
            np.zeros(self.parts + 1, np.int64),
            self._totals[0],
            self._totals[1],
            self._totals[2],
            keys=buffers.empty((capacity,), np.int64),
            rows=buffers.empty((capacity,), np.int64),
            counts=buffers.empty((capacity,), np.int32),
            ends=buffers.empty((capacity,), np.int32),
            order=buffers.empty((capacity,), np.int32),
            blocks=np.empty(2 * (capacity // PARTIAL_SPACING + 1), np.int32),
        )
        self._per_position = buffers.empty((capacity,), np.int32)  # parts, and later bags
        self._scratch = np.empty(0, np.int32)
        self._plain_spread = Spread(self._per_position, False, NO_FLOATS, False, NO_FLOATS)
        self.count = self.distinct = self.absent = self._blocks = 0

    @classmethod
    def fit(cls, old: "Grouping | None", count: int, threads: int, buffers: Buffers) -> "Grouping":
        """Return `old` if it suits a batch of `count` keys, and a new workspace otherwise."""
        if count > MAX_BATCH:
            raise ValueError(f"ids must hold at most {MAX_BATCH:,} keys a step, got {count:,}")
        bits = _part_bits(count, threads)
        if old is not None and old._bits == bits and count <= old._capacity:
            return old
        return cls(count + count // 8, bits, buffers)

    @property
    def is_worth_keeping(self) -> bool:
        return self.count <= _MOST_KEPT

    def tasks(self, threads: int) -> tuple[int, int]:
        """Return the tasks of a kernel over the groups, and how many of them make a part."""
        pieces = _PIECES if threads > 1 else 1
        return self.parts * pieces, pieces

    def run(self, keys: Int64s, rows: Int64s, threads: int) -> None:
        """Group `keys`, whose row numbers are `rows`."""
        groups, count = self.groups, len(keys)
        largest = count
        if self._bits and count:
            largest = self._partition(keys, threads)
        else:
            groups.part_starts[1:] = count
        if count > SUM_BLOCK:
            groups.blocks.fill(0)
        size = kernels.scratch_size(largest)
        if len(self._scratch) < size * threads:
            self._scratch = self._buffers.empty((size * threads * 9 // 8,), np.int32)
        arguments = (_TABLE_SALT, groups, keys, rows, self._scratch, size)
        kernels.group_parts(self.parts, threads, self._bits, *arguments)
        self.count = count
        self.distinct, self.absent, self._blocks = map(sum, self._totals.tolist())

    def _partition(self, keys: Int64s, threads: int) -> int:
        tasks = 1 if threads == 1 else 2 * threads
        hot_keys, largest = np.empty(self.parts // 2, np.int64), np.empty(1, np.int64)
        cursors = np.empty(tasks * self.parts, np.int64)
        parts = Parts(self._bits, _PART_SALT, hot_keys, self._per_position, cursors)
        kernels.pick_hot_keys(1, 1, parts, keys, len(keys))
        kernels.count_parts(tasks, threads, tasks, parts, keys, len(keys))
        kernels.place_parts(1, 1, tasks, parts, self.groups.part_starts, largest)
        kernels.scatter(tasks, threads, tasks, parts, keys, len(keys), self.groups)
        return int(largest[0])

    def list(self, threads: int, *, absent_only: bool = False) -> tuple[Int64s, Int64s]:
        """Return the groups' numbers and keys."""
        count = self.absent if absent_only else self.distinct
        numbers, keys = (self._buffers.empty((count,), np.int64) for _ in range(2))
        kernels.list_groups(self.parts, threads, self.groups, absent_only, numbers, keys)
        return numbers, keys

    def occurrences(self, gradients: Gradients, threads: int) -> np.ndarray:
        """Return how often each group's key occurred, by group number."""
        if gradients.occurrences is None:
            return self.groups.counts
        numbers, _ = self.list(threads)
        running = np.concatenate([[0], gradients.occurrences[self.groups.order[: self.count]]])
        running, ends = running.cumsum(), self.groups.ends[numbers]
        counts = np.empty_like(self.groups.counts)
        totals = running[ends] - running[ends - self.groups.counts[numbers]]
        counts[numbers] = np.minimum(totals, MAX_BATCH)
        return counts

    def spread(self, gradients: Gradients, dim: int, threads: int, *, sums: bool = True) -> Spread:
        """Say where each position's gradient is and, with `sums`, sum hot keys' blocks."""
        batch, spread = gradients.batch, self._plain_spread
        if batch.offsets is not None:
            batch.write_bag_numbers(self._per_position, threads)
            scales = NO_FLOATS if batch.scales is None else batch.scales
            spread = Spread(self._per_position, True, scales, batch.scales is not None, NO_FLOATS)
        if self._blocks and sums:
            blocks, tasks = self.count // PARTIAL_SPACING + 1, tasks_for(threads) * 2
            spread = spread._replace(partials=self._buffers.empty((blocks * dim,), np.float32))
            sum_blocks(tasks, threads, tasks, dim, gradients.values, spread, self.groups, blocks)
        return spread
