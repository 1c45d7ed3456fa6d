"""Drop the rows that cannot reach a lone query's threshold, as fast as memory delivers them.

For one query, making a panel costs more than scoring it. So the sieve sums each row as it lies, in
another order than a score's, and allows for the most that rounding can put between the two. The
few rows that pass are then scored like any others.
"""

import functools
import math

import numpy as np

from fastemb._checks import Float32s
from fastemb._jit import (
    LINE,
    FloatPtr,
    Int64Ptr,
    Kernel,
    Struct,
    Task,
    address_of,
    advance,
    new,
    on_stack,
    prefetch_span,
    struct,
)
from fastemb._jit.lanes import LANES, add_lanes, fill, lane_numbers, load, multiply_add, where
from fastemb._records.formats import RowFormat
from fastemb._records.schema import rows_ahead
from fastemb._search.panels import LEAST_SQUARES, MOST_SQUARES, Scan, scan_rows

_BLOCK = 512  # rows
_ONE, _UNDERFLOW = np.float32(1), np.finfo(np.float32).tiny


@struct
class Sieve(Struct):
    scan: Scan
    query: FloatPtr
    twice_norm: np.float32  # so that the slack is infinite wherever a score might overflow
    rounding: np.float32

    def __init__(self, scan: Scan, query: Float32s) -> None:
        # A sum of n products is off by at most n * 2**-24 times the two norms. That holds for
        # each order, and for a cosine's two divisors together; the fourth share is to spare.
        super().__init__(
            scan=scan,
            query=query,
            twice_norm=2 * math.sqrt(np.square(query, dtype=np.float64).sum()) + float(_UNDERFLOW),
            rounding=2 * (len(query) + LANES) * 2.0**-24,
        )


@functools.cache
def sieve_kernel(format: RowFormat, fixed_dim: int) -> Kernel:
    load_row, size_of = format.load, format.size

    def sift(task: Task, sieve: Sieve, keys: Int64Ptr, rows: Int64Ptr) -> None:
        scan, query, end = sieve.scan, sieve.query, task.last
        twice_norm, rounding, is_cosine = sieve.twice_norm, sieve.rounding, scan.is_cosine
        dim, stride = fixed_dim if fixed_dim else scan.dim, scan.records.stride
        base, size = scan.records.data, size_of(dim)
        straddles, ahead = (stride | address_of(base)) % LINE != 0, rows_ahead(size)
        kept_keys, kept_rows = on_stack(np.int64, _BLOCK), on_stack(np.int64, _BLOCK)
        dots, squares = on_stack(np.float32, _BLOCK), on_stack(np.float32, _BLOCK)
        passes, kept = on_stack(np.uint8, _BLOCK), new(Task)
        kept.worker = task.worker
        for start in range(task.first, end, _BLOCK):
            length, threshold = min(_BLOCK, end - start), scan.heaps.thresholds[0]
            for i in range(length):
                if start + i + ahead < end:
                    prefetch_span(base, rows[start + i + ahead] * stride, size, straddles)
                row, dot, square = advance(base, rows[start + i] * stride), fill(0), fill(0)
                for column in range(0, dim, LANES):
                    values = where(lane_numbers() < dim - column, load_row(row, column, dim), 0)
                    dot = multiply_add(values, load(query, column, dim), dot)
                    square = multiply_add(values, values, square)
                dots[i], squares[i] = add_lanes(dot), add_lanes(square)
            for i in range(length):
                norm = np.sqrt(squares[i])
                at_most = dots[i] + (norm * twice_norm * rounding + _UNDERFLOW)
                is_worse = at_most < threshold * (norm if is_cosine else _ONE)
                is_in_range = (squares[i] >= LEAST_SQUARES) & (squares[i] <= MOST_SQUARES)
                passes[i] = not (is_worse & is_in_range)
            count = 0
            for i in range(length):
                if passes[i]:
                    kept_keys[count], kept_rows[count] = keys[start + i], rows[start + i]
                    count += 1
            kept.last = count
            scan_rows(kept, scan, kept_keys, kept_rows)

    return Kernel(sift, variant=f"{format.name}_{fixed_dim}")
