"""Copy rows out, one by one or pooled into bags. An absent row reads its key's first value."""

from collections.abc import Callable

import numpy as np

from fastemb._kernels.half import load_row
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import Start, write_first_values
from fastemb._kernels.lanes import LANES, end_streams, fill, load, store, stream
from fastemb._kernels.launch import share
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    floats_on_stack,
    inline,
    out_of_line,
    prefetch,
    prefetch_record,
)
from fastemb._kernels.records import Field, rows_ahead, size_of
from fastemb._kernels.widths import MAX_FIXED_DIM, by_width

_ONE = np.float32(1)


@inline
def _prefetch_first(
    base: Pointer, rows: Pointer, first: int, last: int, stride: int, size: int
) -> None:
    for i in range(first, last):
        prefetch_record(base, rows[i], stride, size)


@by_width()
def gather(fixed_dim: int, fixed_format: int) -> Callable[..., None]:
    def body(
        task: int,
        tasks: int,
        records: Pointer,
        field: Field,
        start: Start,
        keys: Pointer,
        rows: Pointer,
        count: int,
        out: Pointer,
        past_caches: bool,
    ) -> None:
        dim, format = (fixed_dim, fixed_format) if fixed_dim else (field.width, field.format)
        base, stride, size = advance(records, field.offset), field.stride, size_of(dim, format)
        first, last = share(task, tasks, count)
        ahead = rows_ahead(size)
        _prefetch_first(base, rows, first, min(first + ahead, last), stride, size)
        for i in range(first, last):
            if i + ahead < last:
                prefetch_record(base, rows[i + ahead], stride, size)
            target = advance(out, i * dim)
            if rows[i] == ABSENT:
                write_first_values(target, dim, start, format, keys[i], 0)
                continue
            row = advance(base, rows[i] * stride)
            if past_caches:
                for column in range(0, dim, LANES):
                    stream(target, column, load_row(row, format, column, dim))
                continue
            for column in range(0, dim, LANES):
                prefetch(target, ahead * dim + column)
                store(target, column, dim, load_row(row, format, column, dim))
        end_streams()

    return body


@out_of_line
def _add_first_values(
    total: Pointer, dim: int, start: Start, format: int, key: int, weight: np.float32
) -> None:
    values = floats_on_stack(LANES)
    for column in range(0, dim, LANES):
        write_first_values(values, LANES, start, format, key, column)
        store(total, column, dim, load(total, column, dim) + load(values, 0, LANES) * weight)


@by_width()
def pool(fixed_dim: int, fixed_format: int) -> Callable[..., None]:
    def body(
        task: int,
        tasks: int,
        records: Pointer,
        field: Field,
        start: Start,
        keys: Pointer,
        rows: Pointer,
        offsets: Pointer,
        bags: int,
        weights: Pointer,
        weighted: bool,
        divisors: Pointer,
        divided: bool,
        out: Pointer,
    ) -> None:
        dim, format = (fixed_dim, fixed_format) if fixed_dim else (field.width, field.format)
        base, stride, size = advance(records, field.offset), field.stride, size_of(dim, format)
        first, last = share(task, tasks, bags)
        ahead, stop = rows_ahead(size), offsets[last]
        _prefetch_first(base, rows, offsets[first], min(offsets[first] + ahead, stop), stride, size)
        # Whole vectors of a known number on the stack become registers.
        registers = floats_on_stack(MAX_FIXED_DIM)
        span = dim + LANES - 1 & -LANES if fixed_dim else dim
        for bag in range(first, last):
            result = advance(out, bag * dim)
            total = registers if fixed_dim else result
            for column in range(0, dim, LANES):
                store(total, column, span, fill(0))
            # The plain case apart, since weights and first values would spill the totals.
            i, end = offsets[bag], offsets[bag + 1]
            while i < end and rows[i] != ABSENT and not weighted:
                if i + ahead < stop:
                    prefetch_record(base, rows[i + ahead], stride, size)
                row = advance(base, rows[i] * stride)
                for column in range(0, dim, LANES):
                    values = load_row(row, format, column, dim)
                    store(total, column, span, load(total, column, span) + values)
                i += 1
            for column in range(0, dim if fixed_dim else 0, LANES):
                store(result, column, dim, load(total, column, span))
            while i < end:
                if i + ahead < stop:
                    prefetch_record(base, rows[i + ahead], stride, size)
                row, weight = advance(base, rows[i] * stride), weights[i] if weighted else _ONE
                if rows[i] == ABSENT:
                    _add_first_values(result, dim, start, format, keys[i], weight)
                else:
                    for column in range(0, dim, LANES):
                        values = load_row(row, format, column, dim)
                        store(result, column, dim, load(result, column, dim) + values * weight)
                i += 1
            for column in range(0, dim if divided else 0, LANES):
                values = load(result, column, dim)
                store(result, column, dim, values / divisors[bag] if divisors[bag] else fill(0))

    return body
