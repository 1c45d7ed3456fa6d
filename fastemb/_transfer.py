"""Move `Rows` into and out of a store. Callers hold the store's turn."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from fastemb._checks import Float32s, Int64s, check_shape
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import ZEROS
from fastemb._kernels.launch import Call
from fastemb._kernels.records import Field
from fastemb._kernels.usage import COUNT, LAST_STEP
from fastemb._rows import Rows
from fastemb._sharding import shard_of
from fastemb._store.batch import Batch
from fastemb._store.directory import NOTHING, Directory
from fastemb._store.layout import Layout
from fastemb._store.reading import read_batch
from fastemb._store.store import Store
from fastemb._store.writing import Upsert, plan_waiting


def read_field(store: Store, field: Field, rows: Int64s, threads: int) -> Float32s:
    out = np.empty((len(rows), field.width), np.float32)
    batch = Batch(rows, rows.shape)  # every row is there, so no key is read
    read_batch(store.records.array, field, ZEROS, batch, rows, rows, out, threads)
    store.require_intact()
    return out


def retrieve(store: Store, num_shards: int, shard_id: int, threads: int) -> Rows:
    keys, rows = _sorted_shard(store.rows, num_shards, shard_id, threads)
    waiting = None
    if store.waiting is not None:
        waiting_keys, places = _sorted_shard(store.waiting, num_shards, shard_id, threads)
        no_values = np.empty((len(places), 0), np.float32)
        waiting = Rows(keys=waiting_keys, values=no_values, **_usage(store.waiting, places))
    layout = store.layout
    return Rows(
        keys=keys,
        values=read_field(store, layout.row, rows, threads),
        slots={name: read_field(store, at, rows, threads) for name, at in layout.slots.items()},
        step=store.step,
        waiting=waiting,
        **_usage(store.rows, rows),
    )


def _sorted_shard(
    directory: Directory, num_shards: int, shard_id: int, threads: int
) -> tuple[Int64s, Int64s]:
    keys, rows = directory.scan(threads)
    if num_shards > 1:
        inside = shard_of(keys, num_shards) == shard_id
        keys, rows = keys[inside], rows[inside]
    order = np.argsort(keys)
    return keys[order], rows[order]


def _usage(directory: Directory, rows: Int64s) -> dict[str, Any]:
    if directory.usage is None:
        return {}
    usage = directory.usage_of(rows)
    return {"counts": usage[:, COUNT], "last_steps": usage[:, LAST_STEP]}


def check_rows(rows: Rows, num_shards: int, shard_id: int) -> Rows:
    """Return `rows` checked afresh, since their arrays may have changed since they were made."""
    if not isinstance(rows, Rows):
        raise TypeError(f"rows must be a fastemb.Rows, got {type(rows).__name__}")
    waiting = None if rows.waiting is None else check_rows(rows.waiting, num_shards, shard_id)
    rows = dataclasses.replace(rows, waiting=waiting)
    if num_shards > 1:
        shards = shard_of(rows.keys, num_shards)
        if (wrong := np.flatnonzero(shards != shard_id)).size:
            raise ValueError(
                f"rows has the key {rows.keys[wrong[0]]} of shard {shards[wrong[0]]}, "
                f"but shard_id is {shard_id} of {num_shards}"
            )
    return rows


def check_fit(rows: Rows, layout: Layout) -> None:
    """Refuse rows of another width, or with another optimizer's slots."""
    for name in rows.slots:
        if name not in layout.slots:
            raise ValueError(
                f"rows has the slot {name!r}, but the table's optimizer has {list(layout.slots)}; "
                "set table.optimizer first, or load Rows without slots"
            )
    arrays = [("rows.values", rows.values, layout.row)]
    arrays += [(f"rows.slots[{n!r}]", slot, layout.slots[n]) for n, slot in rows.slots.items()]
    for name, array, field in arrays:
        if array.shape != (0, 0):
            check_shape(name, array, (len(rows), field.width), "to fit the table")


def plan_load(store: Store, rows: Rows, threads: int) -> list[Call]:
    """Plan to upsert checked `rows`."""
    check_fit(rows, store.layout)
    step = store.step if rows.step is None else rows.step
    upsert = Upsert(store, rows.keys, threads)
    _refuse_repeats("rows.keys", upsert.repeated)
    upsert.plan_rows(rows.values)
    upsert.plan_slots(rows.slots)
    upsert.plan_usage(step, rows.counts, rows.last_steps, new_only=False)
    calls: list[Call] = [*upsert.calls, partial(setattr, store, "step", step)]
    if store.waiting is not None:
        waiting = Rows(keys=NOTHING, values=[]) if rows.waiting is None else rows.waiting
        calls += _plan_waiting(store, store.waiting, waiting, upsert.keys, step, threads)
    return calls


def _plan_waiting(
    store: Store, directory: Directory, waiting: Rows, loaded: Int64s, step: int, threads: int
) -> list[Call]:
    """Plan to count `waiting`, and to stop counting the keys that have or get a row."""
    keys = np.concatenate([waiting.keys, loaded])
    if len(waiting):
        require_distinct("rows.keys and rows.waiting.keys", keys)
    given = slice(len(waiting))
    leaves = np.ones(len(keys), np.bool_)
    leaves[given] = store.rows.find(keys[given], threads) != ABSENT
    counts, last_steps = np.zeros_like(keys), np.full_like(keys, step)
    for column, values in ((counts, waiting.counts), (last_steps, waiting.last_steps)):
        if values is not None:
            column[given] = values
    places = directory.find(keys, threads)
    return plan_waiting(directory, keys, places, counts, last_steps, leaves, threads)


def require_distinct(name: str, keys: Int64s) -> None:
    ordered = np.sort(keys)
    _refuse_repeats(name, ordered[1:][ordered[1:] == ordered[:-1]])


def _refuse_repeats(name: str, repeated: Int64s) -> None:
    if len(repeated):
        raise ValueError(f"{name} must be distinct, but {repeated.min()} repeats")
