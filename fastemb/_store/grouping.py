"""Run the kernels that group a batch by key and sum its gradients."""

import os

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._kernels import group, partition, sums
from fastemb._kernels.bags import number_bags
from fastemb._kernels.half import FLOAT32
from fastemb._kernels.launch import Strand, tasks_for
from fastemb._store.batch import MAX_BATCH, NO_FLOATS, Batch
from fastemb._store.buffers import Buffers

_PART_SIZE = 4096  # positions whose entries and table stay in a core's cache
_MAX_PART_BITS = 11
_MOST_KEPT = 1 << 18  # positions; a larger workspace is not worth holding on to
_CACHED_FLOATS = 1 << 17  # so few gradients are in the cache without a prefetch
# Random, so that no fixed set of keys collides. Results never depend on them.
_SALT = int.from_bytes(os.urandom(7), "little")
_MULTIPLIER = 0x61C8864680B583EB ^ int.from_bytes(os.urandom(5), "little") << 1


def _part_bits(count: int, threads: int) -> int:
    if count <= _PART_SIZE:
        return 0
    parts = max(-(-count // _PART_SIZE), tasks_for(threads, count))
    return min((parts - 1).bit_length(), _MAX_PART_BITS)


class Grouping:
    """A workspace for one batch at a time: `partition` it, then group it in one of two ways."""

    def __init__(self, capacity: int, bits: int, threads: int, buffers: Buffers) -> None:
        self._capacity, self._threads, self._buffers = capacity, int(threads), buffers
        self._twins = 1 << bits if bits else 0
        self.parts = (1 << bits) + self._twins
        self._tasks = min(tasks_for(threads, capacity), 4 * threads) if bits else 1
        totals = np.zeros((2, self.parts), np.int64)
        words = buffers.empty((2 * capacity,), np.int64)
        self.entries = words.view(partition.ENTRY)
        # The counts are written after the ranks have been used, so they share an array.
        counts = buffers.empty((capacity,), np.int32)
        starts = np.zeros(self.parts + 1, np.int64)
        self.groups = self._unscaled = group.Groups(
            starts, totals[0], totals[1], words, counts, NO_FLOATS, False
        )
        self._parts = partition.Parts(
            bits,
            _SALT,
            hot_keys=np.empty(self._twins, np.int64),
            of_position=buffers.empty((capacity,), np.uint16),
            ranks=counts,
            places=np.empty(self._tasks * 2 << bits, np.int64),
        )
        self._largest = np.zeros(2, np.int64)  # part, and twin
        self._sums_used = np.zeros(1, np.int64)
        self._scratch, self._scratch_serves = (counts, 0), -1
        self.count = 0

    @classmethod
    def fit(cls, old: "Grouping | None", count: int, threads: int, buffers: Buffers) -> "Grouping":
        """Return `old` if it suits a batch of `count` keys, and a new workspace otherwise."""
        if count > MAX_BATCH:
            raise ValueError(f"ids must hold at most {MAX_BATCH:,} keys a call, got {count:,}")
        bits = _part_bits(count, threads)
        if old and old._parts.bits == bits and old._threads == threads and count <= old._capacity:
            return old
        return cls(count + count // 8, bits, threads, buffers)

    @property
    def absent(self) -> int:
        """The number of groups with no row."""
        return sum(self.groups.part_absent.tolist())

    @property
    def is_worth_keeping(self) -> bool:
        return self.count <= _MOST_KEPT

    def partition(self, batch: Batch, keys: Int64s, rows: Int64s, threads: int) -> None:
        """Deal out the batch, given a private copy of its `keys` and their `rows`."""
        tasks, parts, groups, count = self._tasks, self._parts, self._unscaled, len(keys)
        if parts.bits:
            partition.pick_hot_keys(1, threads, parts, keys, count)
            partition.count_parts(tasks, threads, tasks, parts, keys, count)
            partition.place_parts(1, threads, tasks, parts, groups.part_starts, self._largest)
        else:
            groups.part_starts[1] = self._largest[0] = count
        bags, scales = (groups.counts, False), (NO_FLOATS, False)
        if batch.offsets is not None:
            bags = self._buffers.empty((count,), np.int32), True
            number_bags(tasks, threads, tasks, batch.offsets, batch.shape[0], bags[0])
        if batch.scales is not None:
            scales = batch.scales, True
            entry_scales = self._buffers.empty((count,), np.float32)
            groups = groups._replace(scales=entry_scales, has_scales=True)
        positions = (keys, rows, count, *bags, *scales)
        partition.scatter(tasks, threads, tasks, parts, *positions, groups.entries, groups.scales)
        self.groups, self.count = groups, count

    def group_and_sum(self, grads: Float32s, dim: int, threads: int) -> Float32s:
        """Group, and return the sums of repeated keys' gradients."""
        parts, twin_tasks = self.parts - self._twins, self._tasks if self._twins else 0
        out = self._buffers.empty((sums.sums_needed(self.count, self.parts) * dim,), np.float32)
        self._sums_used[0] = 0
        sums.group_and_sum(self.count, dim, FLOAT32)(
            *(parts + twin_tasks, threads, parts, twin_tasks, self.groups, _MULTIPLIER),
            *self._scratch_for(self._largest.item(0), threads),
            *(dim, grads, len(grads) <= _CACHED_FLOATS, out, self._sums_used),
        )
        if self._twins:
            sums.finish_twins(1, threads, parts, self.groups, dim, out)
        return out

    def group_in_order(self, threads: int, *, last_wins: bool) -> None:
        """Group with no sums; see the kernel."""
        spare = 0 if last_wins else self.count
        group.group_in_order(
            *(self.parts, threads, self.groups, _MULTIPLIER),
            *self._scratch_for(int(self._largest.max()), threads),
            last_wins,
            self._buffers.empty((2 * spare,), np.int64),
            self._buffers.empty((spare,), np.float32),
        )

    def _scratch_for(self, largest: int, threads: int) -> tuple[np.ndarray, int]:
        if type(threads) is Strand:  # the parts have not been counted yet
            largest = self.count
        if largest > self._scratch_serves:
            words = group.scratch_size(largest + largest // 4)
            self._scratch = self._buffers.empty((words * threads,), np.int32), words
            self._scratch_serves = largest + largest // 4
        return self._scratch

    def list(self, threads: int, *, absent_only: bool = False) -> tuple[Int64s, Int64s]:
        """Return the groups' numbers and keys."""
        count = self.absent if absent_only else sum(self.groups.part_groups.tolist())
        numbers, keys = np.empty(count, np.int64), np.empty(count, np.int64)
        group.list_groups(self.parts, threads, self.groups, absent_only, numbers, keys)
        return numbers, keys

    def recount(self, keys: Int64s, occurrences: Int64s, threads: int) -> None:
        """Count each of the batch's `keys` as the `occurrences` whose sum it stands for."""
        numbers, grouped = self.list(threads)
        distinct, inverse = np.unique(keys, return_inverse=True)
        totals = np.bincount(inverse, occurrences, len(distinct))
        self.groups.counts[numbers] = np.minimum(totals, MAX_BATCH)[distinct.searchsorted(grouped)]
