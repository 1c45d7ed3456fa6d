"""Copy rows out, one by one or pooled into bags. An absent row reads its key's first value.

Each kernel reads one block of a feature: the keys from `start` up to `stop`, whose row numbers
are ``rows[0]`` on.
"""

import functools

import numpy as np

from fastemb._jit import (
    LINE,
    FloatPtr,
    Int64Ptr,
    Kernel,
    Struct,
    address_of,
    advance,
    call,
    kernel,
    on_stack,
    prefetch,
    prefetch_span,
    struct,
)
from fastemb._jit.lanes import LANES, end_streams, fill, load, store, stream
from fastemb._records.batch import READS_ZEROS, Feature
from fastemb._records.first_values import FirstValues
from fastemb._records.formats import RowFormat
from fastemb._records.schema import ABSENT, Records, rows_ahead
from fastemb._records.widths import MAX_FIXED_DIM

_LEAST_STREAMED = 6 << 20  # floats; such a result would leave the caches before it is read
_ONE = np.float32(1)


@struct
class Field(Struct):
    """Where one column lies in every record, and what a key with no record reads."""

    records: Records
    offset: int
    dim: int
    first_values: FirstValues


@functools.cache
def gather_kernel(format: RowFormat, fixed_dim: int) -> Kernel:
    load_row, size_of = format.load, format.size

    def gather(field: Field, feature: Feature, rows: Int64Ptr, start: int, stop: int) -> None:
        dim, stride = fixed_dim if fixed_dim else field.dim, field.records.stride
        base, size = advance(field.records.data, field.offset), size_of(dim)
        straddles = (stride | address_of(base)) % LINE != 0
        pitch, count, ahead = feature.pitch, stop - start, rows_ahead(size)
        out = advance(feature.values, start * pitch)
        in_whole_lines = (4 * dim | 4 * pitch | address_of(out)) % LINE == 0
        past_caches = feature.count * dim >= _LEAST_STREAMED and in_whole_lines
        for i in range(min(ahead, count)):
            prefetch_span(base, rows[i] * stride, size, straddles)
        for i in range(count):
            if i + ahead < count:
                prefetch_span(base, rows[i + ahead] * stride, size, straddles)
            target, row = advance(out, i * pitch), advance(base, rows[i] * stride)
            if rows[i] == ABSENT:
                if feature.flags & READS_ZEROS:
                    for column in range(0, dim, LANES):
                        store(target, column, dim, fill(0))
                else:
                    first = field.first_values
                    call(first.write, first, feature.keys[start + i], 0, dim, target)
            elif past_caches:
                for column in range(0, dim, LANES):
                    stream(target, column, load_row(row, column, dim))
            else:
                for column in range(0, dim, LANES):
                    prefetch(target, ahead * pitch + column)
                    store(target, column, dim, load_row(row, column, dim))
        if past_caches:
            end_streams()

    return Kernel(gather, variant=f"{format.name}_{fixed_dim}")


@kernel
def _add_absent(field: Field, feature: Feature, position: int, total: FloatPtr) -> None:
    if feature.flags & READS_ZEROS:
        return
    first, values = field.first_values, on_stack(np.float32, MAX_FIXED_DIM)
    weight = feature.weights[position] if feature.weights else _ONE
    for start in range(0, field.dim, MAX_FIXED_DIM):
        width, part = min(MAX_FIXED_DIM, field.dim - start), advance(total, start)
        call(first.write, first, feature.keys[position], start, width + LANES - 1 & -LANES, values)
        for column in range(0, width, LANES):
            store(
                part,
                column,
                width,
                load(part, column, width) + load(values, column, width) * weight,
            )


@functools.cache
def pool_kernel(format: RowFormat, fixed_dim: int) -> Kernel:
    load_row, size_of = format.load, format.size

    def pool(
        field: Field, feature: Feature, block: Int64Ptr, start: int, stop: int, bag: int, last: int
    ) -> int:
        """Pool from `bag` on, and return the first bag that goes on past the block, or `last`."""
        dim, stride = fixed_dim if fixed_dim else field.dim, field.records.stride
        base, size = advance(field.records.data, field.offset), size_of(dim)
        straddles = (stride | address_of(base)) % LINE != 0
        offsets, weights, divisors = feature.offsets, feature.weights, feature.divisors
        out, pitch, origin = feature.values, feature.pitch, offsets[0] + start
        count, ahead = stop - start, rows_ahead(size)
        for i in range(min(ahead, count)):
            prefetch_span(base, block[i] * stride, size, straddles)
        # Whole vectors of a known number on the stack become registers.
        registers = on_stack(np.float32, MAX_FIXED_DIM)
        span = dim + LANES - 1 & -LANES if fixed_dim else dim
        while bag < last:
            result = advance(out, bag * pitch)
            total = registers if fixed_dim else result
            i, end = offsets[bag] - origin, offsets[bag + 1] - origin
            for column in range(0, dim, LANES):
                store(total, column, span, load(result, column, dim) if i < 0 else fill(0))
            i, until = max(i, 0), min(end, count)
            # The plain case apart, since weights and first values would spill the totals.
            while i < until and block[i] != ABSENT and not weights:
                if i + ahead < count:
                    prefetch_span(base, block[i + ahead] * stride, size, straddles)
                row = advance(base, block[i] * stride)
                for column in range(0, dim, LANES):
                    store(
                        total, column, span, load(total, column, span) + load_row(row, column, dim)
                    )
                i += 1
            if fixed_dim:
                for column in range(0, dim, LANES):
                    store(result, column, dim, load(total, column, span))
            while i < until:
                if i + ahead < count:
                    prefetch_span(base, block[i + ahead] * stride, size, straddles)
                if block[i] == ABSENT:
                    _add_absent(field, feature, start + i, result)
                else:
                    row = advance(base, block[i] * stride)
                    weight = weights[start + i] if weights else _ONE
                    for column in range(0, dim, LANES):
                        values = load_row(row, column, dim) * weight
                        store(result, column, dim, load(result, column, dim) + values)
                i += 1
            if end > count:
                break
            if divisors:
                for column in range(0, dim, LANES):
                    values = load(result, column, dim)
                    store(result, column, dim, values / divisors[bag] if divisors[bag] else fill(0))
            bag += 1
        return bag

    return Kernel(pool, variant=f"{format.name}_{fixed_dim}")
