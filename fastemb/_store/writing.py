"""Plan to put given rows, slots and usage into a store."""

from collections.abc import Mapping

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import ZEROS
from fastemb._kernels.launch import Call, tasks_for
from fastemb._kernels.partition import NO_ROW
from fastemb._kernels.records import Field, write
from fastemb._kernels.update import SATURATED
from fastemb._store.batch import Batch
from fastemb._store.directory import Directory
from fastemb._store.store import Store, plan_erase


class Upsert:
    """The distinct keys of a call, and the plan that gives them all rows."""

    def __init__(self, store: Store, keys: Int64s, threads: int) -> None:
        self._store, self._threads = store, threads
        grouping = store.partition(Batch(keys, keys.shape), threads)
        grouping.group_in_order(threads, last_wins=True)
        numbers, self.keys = grouping.list(threads)
        self.sources = grouping.entries["source"][numbers].astype(np.int64)
        self.repeated = self.keys[grouping.groups.counts[numbers] > 1]
        self.rows = grouping.entries["row"][numbers].astype(np.int64)
        self._is_new = self.rows == NO_ROW
        self.calls: list[Call] = []

    def plan_rows(self, values: Float32s) -> None:
        store = self._store
        self.rows[self._is_new], calls = store.plan_create(
            self.keys[self._is_new], ZEROS, self._threads
        )
        self.calls += calls + store.rows.plan_stamp(self.rows)
        self._plan_write(store.layout.row, values, store.layout.row.width)

    def plan_slots(self, slots: Mapping[str, Float32s]) -> None:
        """Plan to write every slot; those not given start fresh."""
        layout = self._store.layout
        for name, field in layout.slots.items():
            if name in slots:
                self._plan_write(field, slots[name], field.width)
            else:
                self._plan_write(field, layout.fresh_slot(name), 0)

    def plan_usage(
        self, step: int, counts: Int64s | None, last_steps: Int64s | None, *, new_only: bool
    ) -> None:
        """Plan to set usage; what is not given is that of a row made at `step`."""
        directory = self._store.rows
        if directory.usage is not None:
            chosen = self._is_new if new_only else slice(None)
            rows, keys, sources = self.rows[chosen], self.keys[chosen], self.sources[chosen]
            counts = np.zeros_like(rows) if counts is None else counts[sources]
            last_steps = np.full_like(rows, step) if last_steps is None else last_steps[sources]
            self.calls += directory.plan_usage(rows, keys, counts, last_steps, self._threads)
            self.calls += directory.plan_offer(rows)

    def plan_to_stop_waiting(self) -> None:
        self.calls += plan_erase(self._store.waiting, self.keys[self._is_new], self._threads)

    def _plan_write(self, field: Field, values: Float32s, source_stride: int) -> None:
        store, tasks = self._store, tasks_for(self._threads)
        target = (store.records.array, field, self.rows, len(self.rows))
        source = (values.reshape(-1), self.sources, source_stride)
        saturated = store.counters[SATURATED:]
        self.calls.append(write.bind(tasks, self._threads, tasks, *target, *source, saturated))


def plan_waiting(
    waiting: Directory,
    keys: Int64s,
    rows: Int64s,
    counts: Int64s,
    last_steps: Int64s,
    leaves: np.ndarray,
    threads: int,
) -> list[Call]:
    """Plan to record the counts of distinct keys at `rows`, or to erase them where `leaves`."""
    is_new, stays = rows == ABSENT, ~leaves
    added, erased = is_new & stays, ~is_new & leaves
    waiting.reserve(int(np.count_nonzero(added)), threads)
    rows = rows.copy()
    rows[added], calls = waiting.plan_change(keys[added], keys[erased], rows[erased], threads)
    rows = rows[stays]
    calls += waiting.plan_usage(rows, keys[stays], counts[stays], last_steps[stays], threads)
    return calls + waiting.plan_stamp(rows) + waiting.plan_offer(rows)
