"""Copy rows out, one by one or pooled into bags. An absent row reads its key's first value."""

from fastemb._kernels.half import load_row
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import Start, first_values, stream_of
from fastemb._kernels.lanes import LANES, fill, load, store
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer, advance, prefetch_bytes
from fastemb._kernels.records import Field, rows_ahead, size_of


@kernel
def gather(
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
    first, last = share(task, tasks, count)
    stride, offset, width, format = field
    size = size_of(field)
    ahead = rows_ahead(size)
    for i in range(first, last):
        if i + ahead < last:
            prefetch_bytes(records, max(rows[i + ahead], 0) * stride + offset, size)
        target = advance(out, i * width)
        if rows[i] != ABSENT:
            row = advance(records, rows[i] * stride + offset)
            for column in range(0, width, LANES):
                store(target, column, width, load_row(row, format, column, width))
        else:
            stream = stream_of(start.seed, keys[i])
            for column in range(0, width, LANES):
                store(target, column, width, first_values(start, format, stream, column))


@kernel
def pool(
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
    first, last = share(task, tasks, bags)
    stride, offset, width, format = field
    size = size_of(field)
    ahead = rows_ahead(size)
    stop = offsets[last]
    for bag in range(first, last):
        total = advance(out, bag * width)
        for column in range(0, width, LANES):
            store(total, column, width, fill(0))
        if divided and divisors[bag] == 0:
            continue
        for i in range(offsets[bag], offsets[bag + 1]):
            if i + ahead < stop:
                prefetch_bytes(records, max(rows[i + ahead], 0) * stride + offset, size)
            weight = fill(weights[i]) if weighted else fill(1)
            if rows[i] != ABSENT:
                row = advance(records, rows[i] * stride + offset)
                for column in range(0, width, LANES):
                    values = load_row(row, format, column, width)
                    store(total, column, width, load(total, column, width) + values * weight)
            else:
                stream = stream_of(start.seed, keys[i])
                for column in range(0, width, LANES):
                    values = first_values(start, format, stream, column)
                    store(total, column, width, load(total, column, width) + values * weight)
        if divided:
            for column in range(0, width, LANES):
                store(total, column, width, load(total, column, width) / divisors[bag])
