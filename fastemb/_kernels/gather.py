"""Copy rows out, one by one or pooled into bags. An absent row reads its key's first value."""

from collections.abc import Callable

from fastemb._kernels.half import load_row
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import Start, write_first_values
from fastemb._kernels.lanes import LANES, fill, load, store
from fastemb._kernels.launch import share
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    floats_on_stack,
    prefetch,
    prefetch_record,
)
from fastemb._kernels.records import Field, rows_ahead, size_of
from fastemb._kernels.widths import MAX_FIXED_DIM, by_width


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
    ) -> None:
        dim, format = (fixed_dim, fixed_format) if fixed_dim else (field.width, field.format)
        base, stride, size = advance(records, field.offset), field.stride, size_of(dim, format)
        first, last = share(task, tasks, count)
        ahead = rows_ahead(size)
        for i in range(first, last):
            if i + ahead < last:
                prefetch_record(base, rows[i + ahead], stride, size)
            target = advance(out, i * dim)
            if rows[i] == ABSENT:
                write_first_values(target, dim, start, format, keys[i], 0)
                continue
            row = advance(base, rows[i] * stride)
            for column in range(0, dim, LANES):
                prefetch(target, ahead * dim + column)
                store(target, column, dim, load_row(row, format, column, dim))

    return body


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
        # Whole vectors of a known number on the stack become registers.
        registers, span = (
            floats_on_stack(MAX_FIXED_DIM),
            dim + LANES - 1 & -LANES if fixed_dim else dim,
        )
        unseen = floats_on_stack(MAX_FIXED_DIM)
        for bag in range(first, last):
            result = advance(out, bag * dim)
            total = registers if fixed_dim else result
            for column in range(0, dim, LANES):
                store(total, column, span, fill(0))
            for i in range(offsets[bag], offsets[bag + 1]):
                if i + ahead < stop:
                    prefetch_record(base, rows[i + ahead], stride, size)
                weight = fill(weights[i] if weighted else 1)
                if rows[i] != ABSENT:
                    row = advance(base, rows[i] * stride)
                    for column in range(0, dim, LANES):
                        values = load_row(row, format, column, dim)
                        store(total, column, span, load(total, column, span) + values * weight)
                    continue
                for column in range(0, dim, LANES):
                    place = column % MAX_FIXED_DIM
                    if place == 0:
                        width = min(dim - column, MAX_FIXED_DIM)
                        write_first_values(unseen, width, start, format, keys[i], column)
                    values = load(unseen, place, place + dim - column)
                    store(total, column, span, load(total, column, span) + values * weight)
            for column in range(0, dim, LANES):
                values = load(total, column, span)
                if divided:
                    values = values / divisors[bag] if divisors[bag] else fill(0)
                store(result, column, dim, values)

    return body
