"""Turn a locked table's contents into `Rows`, and `Rows` into changes to it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastemb._checks import Float32s, Int64s, check_shape
from fastemb._engine.rows import Rows
from fastemb._engine.section import ROWS, WAITING, Section
from fastemb._engine.upsert import Upsert
from fastemb._grouping.distinct import Grouper
from fastemb._grouping.joining import is_finite
from fastemb._index.sorting import sorting_order
from fastemb._keys import shard_of
from fastemb._records.batch import Batch
from fastemb._records.reading import read
from fastemb._records.schema import ABSENT, COUNTERS, USAGE_FIELDS, Column, Schema
from fastemb._records.writing import encode

if TYPE_CHECKING:
    from fastemb._engine.engine import Engine

_SUMS_OF_SQUARES = ("accumulators", "velocities", "ms", "updates", "v")  # of built-in optimizers


def read_columns(engine: "Engine", rows: Int64s, outs: dict[Column, Float32s]) -> None:
    """Fill a C-ordered array for each of some columns of the records. An ABSENT row reads zeros."""
    batch = Batch(rows, rows.shape)
    read(
        [(engine.reader_of(column), batch, out, column.width) for column, out in outs.items()], True
    )
    engine.require_intact()


def retrieve(engine: "Engine", num_shards: int, shard_id: int, wanted: Int64s | None) -> Rows:
    def chosen(section: Section) -> tuple[Int64s, Int64s]:
        if wanted is None:
            keys, rows = section.index.entries(section.size)
        else:
            rows = section.finder.rows_of(wanted)
            keys, rows = wanted[rows != ABSENT], rows[rows != ABSENT]
        if num_shards > 1:
            inside = shard_of(keys, num_shards) == shard_id
            keys, rows = keys[inside], rows[inside]
        order = sorting_order(keys)
        return keys.take(order), rows.take(order)

    waiting = None
    if section := engine.sections.get(WAITING):
        keys, rows = chosen(section)
        waiting = Rows(
            keys=keys, values=np.empty((len(keys), 0), np.float32), **_counters(section, rows)
        )
    keys, rows = chosen(engine.rows)
    schema = engine.schema
    outs = {
        column: np.empty((len(rows), column.width), np.float32)
        for column in schema.columns.values()
    }
    read_columns(engine, rows, outs)
    slots = {name: outs[column] for name, column in schema.slots.items()}
    counters = _counters(engine.rows, rows)
    return Rows(
        keys=keys,
        values=outs[schema.values],
        slots=slots,
        step=engine.step,
        waiting=waiting,
        **counters,
    )


def _counters(section: Section, rows: Int64s) -> dict[str, Any]:
    if section.usage is None:
        return {}
    usage = section.usage.array[: section.used * USAGE_FIELDS].reshape(-1, USAGE_FIELDS)
    return dict(zip(COUNTERS, usage.take(rows, axis=0).T[1:], strict=True))


def check_fit(rows: Rows, schema: Schema, admits: bool, grouper: Grouper) -> tuple[Int64s, Int64s]:
    """Refuse rows of another width, with another optimizer's slots, or with repeated keys.

    Returns private copies of their keys, and of those that wait if the table `admits`.
    """
    for name in rows.slots:
        if name not in schema.slots:
            raise ValueError(
                f"rows has the slot {name!r}, but the table's optimizer has {list(schema.slots)}; "
                "set table.optimizer first, or load Rows without slots"
            )
    arrays = [("rows.values", rows.values, schema.values)]
    arrays += [(f"rows.slots[{n!r}]", slot, schema.slots[n]) for n, slot in rows.slots.items()]
    for name, array, column in arrays:
        if array.shape != (0, 0):
            check_shape(name, array, (len(rows), column.width), "to fit the table")
    waiting = rows.waiting.keys if admits and rows.waiting else rows.keys[:0]
    keys, counts, _ = grouper.distinct(np.concatenate([rows.keys, waiting]))
    if len(keys) < len(rows) + len(waiting):
        name = (
            "rows.keys"
            if len(np.unique(rows.keys)) < len(rows)
            else "rows.keys and rows.waiting.keys"
        )
        raise ValueError(f"{name} must be distinct, but {keys[counts > 1].min()} repeats")
    return keys[: len(rows)], keys[len(rows) :]


def as_upserts(engine: "Engine", rows: Rows) -> tuple[dict[str, Upsert], dict[str, int]]:
    """Return what loading `rows` does to each section, and what it adds to the totals."""
    schema = engine.schema
    keys, waiting = check_fit(rows, schema, WAITING in engine.sections, engine.grouper)
    stored, saturated = encode(rows.values.reshape(-1, schema.dim), engine.format)
    slots = {schema.slots[name].name: slot for name, slot in rows.slots.items()}
    upserts = {ROWS: Upsert(keys, {"values": stored} | slots | _given_counters(rows))}
    if WAITING in engine.sections:  # a key that has a row, or gets one, does not wait
        stays = np.flatnonzero(engine.rows.finder.rows_of(waiting) == ABSENT)
        counters = _given_counters(rows.waiting) if rows.waiting else {}
        upserts[WAITING] = Upsert(waiting[stays], counters, removed=keys, places=stays)
    return upserts, {"saturated": saturated, "overflowed": _count_flawed(engine, rows)}


def _given_counters(rows: Rows) -> dict[str, Any]:
    given = {name: getattr(rows, name) for name in COUNTERS}
    # Copies, since a negative count that another thread slipped in would mark a row as free.
    return {name: np.maximum(array, 0) for name, array in given.items() if array is not None}


def _count_flawed(engine: "Engine", rows: Rows) -> int:
    """Count the rows that could not train."""
    is_flawed = np.zeros(len(rows), np.bool_)
    for name, array in (("", rows.values), *rows.slots.items()):
        if not is_finite(array):
            is_flawed |= ~np.isfinite(array).all(axis=1)
        is_squares = name in _SUMS_OF_SQUARES and engine.rule and engine.rule.is_built_in
        if is_squares and not array.min(initial=0) >= 0:
            is_flawed |= (array < 0).any(axis=1)
    return int(np.count_nonzero(is_flawed))
