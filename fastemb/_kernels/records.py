"""Create, write and move records. A record is a row followed by its slots."""

from typing import NamedTuple

import numpy as np

from fastemb._kernels.half import FLOAT32, count_saturated, store_row
from fastemb._kernels.initialize import Start, write_first_values
from fastemb._kernels.lanes import LANES, load, store
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    cast,
    fetch_add,
    floats_on_stack,
    inline,
    move_bytes,
    prefetch_record,
)


class Field(NamedTuple):
    """Where the row, or one slot, lies in every record."""

    stride: int  # bytes from one record to the next
    offset: int  # bytes into the record
    width: int
    format: int


@inline
def size_of(width: int, format: int) -> int:
    return width * (4 if format == FLOAT32 else 2)


@inline
def rows_ahead(size: int) -> int:
    """Return how many rows of `size` bytes to prefetch ahead, to keep memory busy."""
    return min(64, 2 + 4096 // size)


@kernel
def create(
    task: int,
    tasks: int,
    records: Pointer,
    field: Field,
    start: Start,
    fresh_slots: Pointer,
    slot_width: int,
    keys: Pointer,
    rows: Pointer,
    count: int,
) -> None:
    """Give each row its key's first value and fresh slots."""
    first, last = share(task, tasks, count)
    ahead, wide = rows_ahead(field.stride), floats_on_stack(LANES)
    for i in range(first, last):
        if i + ahead < last:
            prefetch_record(records, rows[i + ahead], field.stride, field.stride)
        record = advance(records, rows[i] * field.stride)
        if field.format == FLOAT32:
            write_first_values(
                cast(record, np.float32), field.width, start, field.format, keys[i], 0
            )
        else:
            for column in range(0, field.width, LANES):
                write_first_values(wide, LANES, start, field.format, keys[i], column)
                store_row(record, field.format, column, field.width, load(wide, 0, LANES))
        slots = cast(advance(record, field.stride - 4 * slot_width), np.float32)
        for column in range(0, slot_width, LANES):
            store(slots, column, slot_width, load(fresh_slots, column, slot_width))


@kernel
def write(
    task: int,
    tasks: int,
    records: Pointer,
    field: Field,
    rows: Pointer,
    count: int,
    values: Pointer,
    sources: Pointer,
    source_stride: int,
    saturated: Pointer,
) -> None:
    """Set the field of ``rows[i]`` to the values from ``sources[i] * source_stride`` on."""
    first, last = share(task, tasks, count)
    base, size = advance(records, field.offset), size_of(field.width, field.format)
    ahead = rows_ahead(size)
    past_range = 0
    for i in range(first, last):
        if i + ahead < last:
            prefetch_record(base, rows[i + ahead], field.stride, size)
        target = advance(base, rows[i] * field.stride)
        source = advance(values, sources[i] * source_stride)
        for column in range(0, field.width, LANES):
            lanes = load(source, column, field.width)
            store_row(target, field.format, column, field.width, lanes)
            if field.format != FLOAT32:
                past_range += count_saturated(lanes, field.format)
    fetch_add(saturated, past_range)


@kernel
def move(
    task: int,
    tasks: int,
    records: Pointer,
    stride: int,
    sources: Pointer,
    targets: Pointer,
    count: int,
) -> None:
    first, last = share(task, tasks, count)
    for i in range(first, last):
        move_bytes(
            advance(records, targets[i] * stride), advance(records, sources[i] * stride), stride
        )


@kernel
def replace_slots(
    task: int,
    records: Pointer,
    count: int,
    old_stride: int,
    kept: int,
    fresh_slots: Pointer,
    slot_width: int,
) -> None:
    """Keep each record's first `kept` bytes, moving in the direction that overwrites none."""
    stride = kept + 4 * slot_width
    for i in range(count):
        row = count - 1 - i if stride > old_stride else i
        record = advance(records, row * stride)
        move_bytes(record, advance(records, row * old_stride), kept)
        move_bytes(advance(record, kept), fresh_slots, 4 * slot_width)
