"""Everything that a table holds. Callers take a turn in `queue` first."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np

from fastemb._checks import Int64s
from fastemb._errors import FastembError
from fastemb._kernels import records
from fastemb._kernels.index import ABSENT, find
from fastemb._kernels.initialize import Start
from fastemb._kernels.launch import Call, commit, tasks_for
from fastemb._kernels.update import SATURATED
from fastemb._kernels.usage import LAST_STEP
from fastemb._store.batch import Batch
from fastemb._store.buffers import Buffers
from fastemb._store.directory import NOTHING, Directory
from fastemb._store.grouping import Grouping
from fastemb._store.layout import Layout
from fastemb._store.region import FileRegion, Region
from fastemb._store.turns import Queue

_MOST_REMEMBERED = 1 << 20
_marking = threading.Lock()


class Limits(NamedTuple):
    """The policies as numbers; 0 turns one off."""

    min_count: int = 0
    max_waiting: int = 0
    max_rows: int = 0
    max_age: int = 0
    score: int | None = None  # the usage field that eviction orders by


class Located(NamedTuple):
    """A private copy of some keys, with their row numbers at one version of the index."""

    keys: Int64s
    rows: Int64s
    version: int


class Store:
    def __init__(
        self, layout: Layout, start: Start, limits: Limits, path: str | None, capacity: int
    ) -> None:
        self.layout, self.start, self.limits = layout, start, limits
        self.rows = Directory(has_usage=limits != Limits(), score=limits.score)
        self.waiting = Directory(has_usage=True, score=LAST_STEP) if limits.min_count else None
        self.records = Region(np.uint8) if path is None else FileRegion(path)
        self.step = self.admitted = self.evicted = 0
        self.counters = np.zeros(2, np.int64)  # those of the update kernel
        self.queue = Queue()
        self.buffers = Buffers()
        self._last_lookup: Located | None = None
        self._grouping: Grouping | None = None
        try:
            self.reserve(capacity, 1)
        except BaseException:
            self.records.discard()
            raise

    def stats(self) -> dict[str, int]:
        layout, rows, waiting = self.layout, self.rows, self.waiting
        waiting_bytes = 0 if waiting is None else waiting.index_bytes + waiting.policy_bytes
        sizes = {
            "row_bytes": rows.used * layout.row_size,
            "slot_bytes": rows.used * (layout.stride - layout.row_size),
            "index_bytes": rows.index_bytes,
            "policy_bytes": rows.policy_bytes + waiting_bytes,
        }
        return {
            "rows": len(rows),
            "step": self.step,
            "nbytes": sum(sizes.values()),
            **sizes,
            "waiting": 0 if waiting is None else len(waiting),
            **self.totals(),
        }

    def totals(self) -> dict[str, int]:
        saturated = int(self.counters[SATURATED])
        return {"admitted": self.admitted, "evicted": self.evicted, "saturated": saturated}

    def set_totals(self, *, admitted: int, evicted: int, saturated: int) -> None:
        self.admitted, self.evicted, self.counters[SATURATED] = admitted, evicted, saturated

    def plan_count_evicted(self, count: int) -> list[Call]:
        return [partial(setattr, self, "evicted", self.evicted + count)]

    def mark(self) -> int:
        """Return a number that the stamp of every row changed from now on will exceed."""
        with _marking:
            epoch = self.rows.epoch
            if self.waiting is not None:
                self.waiting.epoch = epoch + 1
            self.rows.epoch = epoch + 1
        return epoch

    def require_intact(self) -> None:
        """Call after reading records."""
        if self.queue.inherited and not self.records.is_intact():
            raise FastembError(
                "the parent process has changed this file-backed table since the fork; share a "
                "checkpoint opened with fastemb.load(path, mmap=True) instead"
            )

    def locate(self, keys: Int64s, threads: int, earlier: Located | None = None) -> Located:
        """Find the keys' rows, overwriting an `earlier` result and keeping what still holds."""
        version, count, reuse = self.rows.version, len(keys), True
        if earlier is None or earlier.version != version or len(earlier.keys) != count:
            empty, reuse = self.buffers.empty, False
            earlier = Located(empty((count,), np.int64), empty((count,), np.int64), version)
        tasks = tasks_for(threads, count)
        find(tasks, threads, tasks, self.rows.index, keys, count, earlier.keys, earlier.rows, reuse)
        return earlier

    def end_lookup(self, located: Located) -> None:
        """A step usually follows a lookup of its keys, so leave it that work."""
        self._last_lookup = located if len(located.keys) <= _MOST_REMEMBERED else None
        self.require_intact()

    def partition(self, batch: Batch, threads: int) -> Grouping:
        """Return the workspace, with the batch's keys found and dealt into parts."""
        grouping = Grouping.fit(self._grouping, len(batch.keys), threads, self.buffers)
        earlier, self._last_lookup = self._last_lookup, None
        located = self.locate(batch.keys, threads, earlier)
        grouping.partition(batch, located.keys, located.rows, threads)
        self._grouping = grouping if grouping.is_worth_keeping else None
        return grouping

    def reserve(self, count: int, threads: int) -> None:
        """Make room for `count` more rows."""
        self.records.reserve(self.rows.rows_after_adding(count) * self.layout.stride)
        self.rows.reserve(count, threads)

    def plan_create(self, keys: Int64s, start: Start, threads: int) -> tuple[Int64s, list[Call]]:
        """Plan rows for distinct absent keys. The caller sets their usage and stamps."""
        if not len(keys):
            return NOTHING, []
        self.reserve(len(keys), threads)
        rows, calls = self.rows.plan_change(keys, NOTHING, NOTHING, threads)
        tasks, layout = tasks_for(threads, len(keys)), self.layout
        fresh = (start, layout.fresh_slots, len(layout.fresh_slots))
        arguments = (self.records.array, layout.row, *fresh, keys, rows, len(keys))
        return rows, [records.create.bind(tasks, threads, tasks, *arguments), *calls]

    def commit(self, calls: list[Call]) -> None:
        self.records.announce_change()
        commit(calls)

    def remove(self, keys: Int64s, threads: int) -> int:
        before, keys = len(self.rows), keys.copy()  # the caller's could change under us
        calls = plan_erase(self.rows, keys, threads)
        self.commit(calls + plan_erase(self.waiting, keys, threads))
        return before - len(self.rows)

    def plan_layout(self, layout: Layout, keep_slots: bool) -> list[Call]:
        """Plan to change to `layout`. With `keep_slots`, the leading slots that match stay."""
        used, kept = self.rows.used, layout.row_size
        pairs = zip(self.layout.slots.items(), layout.slots.items(), strict=False)
        for (old_name, old), (name, new) in pairs:
            if not keep_slots or (old_name, old.width) != (name, new.width):
                break
            kept += 4 * new.width
        change = partial(setattr, self, "layout", layout)
        if not used or kept == layout.stride == self.layout.stride:
            return [change]
        self.records.reserve(used * layout.stride)
        sizes = (used, self.layout.stride, kept)
        fresh = layout.fresh_slots[(kept - layout.row_size) // 4 :]
        return [
            records.replace_slots.bind(1, 1, self.records.array, *sizes, fresh, len(fresh)),
            change,
            *self.rows.plan_stamp(slice(used)),
        ]

    def compact(self, threads: int) -> None:
        self._last_lookup = self._grouping = None
        self.buffers.clear()
        self.commit(self._plan_compaction(threads))
        self.records.shrink(self.rows.used * self.layout.stride)
        self.rows.shrink(threads)
        if self.waiting is not None:
            commit(self.waiting.plan_compaction(threads)[2])
            self.waiting.shrink(threads)

    def _plan_compaction(self, threads: int) -> list[Call]:
        sources, targets, calls = self.rows.plan_compaction(threads)
        tasks = tasks_for(threads)
        arguments = (self.records.array, self.layout.stride, sources, targets, len(sources))
        return [records.move.bind(tasks, threads, tasks, *arguments), *calls]


def plan_erase(directory: Directory | None, keys: Int64s, threads: int) -> list[Call]:
    """Plan to erase those of `keys` that are there; they may repeat."""
    if directory is None:
        return []
    rows = directory.find(keys, threads)
    present = np.flatnonzero(rows != ABSENT)
    present = present[np.argsort(rows[present])]
    present = present[np.diff(rows[present], prepend=ABSENT) != 0]
    return directory.plan_change(NOTHING, keys[present], rows[present], threads)[1]
