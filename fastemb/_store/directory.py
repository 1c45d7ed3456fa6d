"""Which key has which row number, which numbers are free, and what is noted about each row.

A `plan_` method allocates and compiles but changes nothing that a caller can see; committing the
calls it returns cannot fail. The calls hold views, so nothing may be reserved between the two.
"""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from fastemb._checks import MAX_INT64, Int64s
from fastemb._kernels import index as kernels
from fastemb._kernels.index import BUCKET_KEYS, BUCKET_WORDS, Index
from fastemb._kernels.launch import Call, commit, tasks_for
from fastemb._kernels.usage import COUNT, FREE, USAGE_FIELDS, set_usage
from fastemb._store.region import Region, allocate
from fastemb._store.victims import Victims

MAX_ROWS = 2**32 - 1
NOTHING = np.empty(0, np.int64)
_MAX_LOAD = 0.7  # 18 to 37 bytes a key; above this, too many keys lie outside their first bucket


def _capacity(bits: int) -> int:
    return int((BUCKET_KEYS << bits) * _MAX_LOAD)


def _bits_for(keys: int) -> int:
    bits = 0
    while _capacity(bits) < keys:
        bits += 1
    return bits


def _new_index(bits: int, salt: int) -> Index:
    words = BUCKET_WORDS << bits
    return Index(np.frombuffer(allocate(4 * words), np.uint32, words), bits, salt)


class Directory:
    def __init__(self, *, has_usage: bool = False, score: int | None = None) -> None:
        # Random, so that no fixed set of keys collides. Results never depend on it.
        self.index = _new_index(0, int.from_bytes(os.urandom(7), "little"))
        self.used = 0  # row numbers handed out, the free ones included
        self.version = 0  # rises whenever a key's row number may have changed
        self.epoch = 0  # what a changed row is stamped with; 0 until the first checkpoint
        self.stamps = Region(np.uint32)
        self.usage = Region(np.int64) if has_usage else None
        self.victims = None if score is None else Victims(score)
        self._free = Region(np.uint32)
        self._free_count = 0

    def __len__(self) -> int:
        return self.used - self._free_count

    @property
    def index_bytes(self) -> int:
        stamps = self.used if self.epoch else 0
        return int(self.index.words.nbytes) + 4 * (self._free_count + stamps)

    @property
    def policy_bytes(self) -> int:
        usage = 0 if self.usage is None else 8 * USAGE_FIELDS * self.used
        return usage + (self.victims.nbytes if self.victims else 0)

    @property
    def usage_array(self) -> Int64s:
        return NOTHING if self.usage is None else self.usage.array

    def usage_of(self, rows: Int64s) -> Int64s:
        """Return a copy of each row's key, count and last step."""
        entries = self.usage_array[: self.used * USAGE_FIELDS].reshape(-1, USAGE_FIELDS)
        return entries.take(rows, axis=0)

    def free_rows(self) -> Int64s:
        return self._free.array[: self._free_count].astype(np.int64)

    def find(self, keys: Int64s, threads: int) -> Int64s:
        """Return each key's row number, or ABSENT."""
        rows, tasks = np.empty(len(keys), np.int64), tasks_for(threads, len(keys))
        copy = np.empty_like(rows)
        kernels.find(tasks, threads, tasks, self.index, keys, len(keys), copy, rows, False)
        return rows

    def scan(
        self,
        threads: int,
        low: int = -MAX_INT64 - 1,
        high: int = MAX_INT64,
        room: int | None = None,
    ) -> tuple[Int64s, Int64s]:
        """Return the keys from `low` to `high` and their rows, in no order.

        `room` is a guess at how many there are; a low guess costs a second pass.
        """
        room, tasks = len(self) if room is None else room, tasks_for(threads)
        while True:
            keys, rows = np.empty(room, np.int64), np.empty(room, np.int64)
            found = np.zeros(1, np.int64)
            kernels.scan(tasks, threads, tasks, self.index, low, high, keys, rows, room, found)
            if found[0] <= room:
                return keys[: found[0]], rows[: found[0]]
            room = int(found[0])

    def rows_after_adding(self, count: int) -> int:
        if len(self) + count > MAX_ROWS:
            raise MemoryError(f"a table holds at most {MAX_ROWS:,} rows; shard it")
        return max(self.used, len(self) + count)

    def reserve(self, count: int, threads: int) -> None:
        """Make room for `count` more keys."""
        rows = self.rows_after_adding(count)
        self.stamps.reserve(rows)
        self._free.reserve(rows)
        if self.usage is not None:
            self.usage.reserve(rows * USAGE_FIELDS)
        if len(self) + count > _capacity(self.index.bits):
            self._rehash(_bits_for(len(self) + count), threads)

    def _rehash(self, bits: int, threads: int) -> None:
        index, tasks = _new_index(bits, self.index.salt), tasks_for(threads)
        if len(self):
            kernels.rehash(tasks, threads, tasks, self.index, index)
        self.index = index

    def plan_change(
        self, added: Int64s, erased: Int64s, erased_rows: Int64s, threads: int
    ) -> tuple[Int64s, list[Call]]:
        """Plan to add absent keys, for which there is room, and to erase present ones.

        Returns the added keys' rows too. Both sets of keys are distinct.
        """
        tasks, calls = tasks_for(threads, len(added) + len(erased)), []
        reused = min(len(added), self._free_count)
        kept, used = self._free_count - reused, self.used + len(added) - reused
        rows = np.arange(self.used - reused, used)
        rows[:reused] = self._free.array[kept : self._free_count]
        if len(erased):
            calls.append(kernels.erase.bind(tasks, threads, tasks, self.index, erased, len(erased)))
            freed = slice(kept, kept + len(erased))
            calls.append(partial(self._free.array.__setitem__, freed, erased_rows))
            if self.usage is not None:
                counts = self.usage.array[COUNT::USAGE_FIELDS]
                calls.append(partial(counts.__setitem__, erased_rows, FREE))
        if len(added):
            calls.append(
                kernels.insert.bind(tasks, threads, tasks, self.index, added, rows, len(rows))
            )
        if calls:
            calls.append(self._plan_counts(used, kept + len(erased)))
        return rows, calls

    def _plan_counts(self, used: int, free: int) -> Call:
        return partial(vars(self).update, used=used, _free_count=free, version=self.version + 1)

    def plan_usage(
        self, rows: Int64s, keys: Int64s, counts: Int64s, last_steps: Int64s, threads: int
    ) -> list[Call]:
        tasks = tasks_for(threads, len(rows))
        arguments = (self.usage_array, rows, keys, counts, last_steps, len(rows))
        return [] if self.usage is None else [set_usage.bind(tasks, threads, tasks, *arguments)]

    def plan_stamp(self, rows: Int64s | slice) -> list[Call]:
        return [partial(self.stamps.array.__setitem__, rows, self.epoch)] if self.epoch else []

    def plan_offer(self, rows: Int64s) -> list[Call]:
        """Plan to tell eviction of changed usage. This comes last, and once, in a plan."""
        return self.victims.plan_offer(self.usage_array, rows, len(self)) if self.victims else []

    def evict(
        self,
        threads: int,
        *,
        down_to: int = 0,
        highest_score: int = MAX_INT64,
        plan_count: Callable[[int], list[Call]] = lambda erased: [],
    ) -> None:
        """Erase the lowest rows until `down_to` remain or the next is above `highest_score`."""
        victims = self.victims
        assert victims is not None
        while len(self) > down_to:
            usage, wanted = self.usage_array[: self.used * USAGE_FIELDS], len(self) - down_to
            if victims.bound is None:
                victims.scan(usage, len(self), wanted if down_to else 0, threads)
            # No bound while candidates are out, so an interruption leads to a new scan.
            bound, victims.bound = victims.bound, None
            assert bound is not None
            keys, rows = victims.take(usage, wanted, highest_score)
            commit(self.plan_change(NOTHING, keys, rows, threads)[1] + plan_count(len(keys)))
            if len(keys) == wanted or bound.score > highest_score:
                victims.bound = bound
                break

    def plan_compaction(self, threads: int) -> tuple[Int64s, Int64s, list[Call]]:
        """Plan to number the rows from 0 with no gaps. Returns the rows that move, and where."""
        size, free, tasks = len(self), self.free_rows(), tasks_for(threads)
        is_live = np.ones(self.used - size, np.bool_)
        is_live[free[free >= size] - size] = False
        sources, targets = np.flatnonzero(is_live) + size, np.sort(free[free < size])
        new_numbers = np.zeros(len(is_live), np.int64)
        new_numbers[is_live] = targets
        calls = [kernels.renumber.bind(tasks, threads, tasks, self.index, size, new_numbers)]
        if self.epoch:
            calls.append(
                partial(self.stamps.array.__setitem__, targets, self.stamps.array[sources])
            )
        if self.usage is not None:
            columns = map(np.ascontiguousarray, self.usage_of(sources).T)
            calls += self.plan_usage(targets, next(columns), next(columns), next(columns), threads)
        if self.victims:
            self.victims.forget()
        return sources, targets, [*calls, self._plan_counts(size, 0)]

    def shrink(self, threads: int) -> None:
        """Give back what a compaction freed."""
        self.stamps.shrink(self.used)
        self._free.shrink(0)
        self._free.reserve(self.used)
        if self.usage is not None:
            self.usage.shrink(self.used * USAGE_FIELDS)
        if _bits_for(len(self)) < self.index.bits:
            self._rehash(_bits_for(len(self)), threads)
