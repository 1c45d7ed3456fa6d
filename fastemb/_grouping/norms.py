"""The norm of summed gradients, whose order depends on the threads and so must not matter.

Each row's squares are added in float32. Those totals are then added exactly: as integers, in a bin
for each exponent.
"""

from collections.abc import Sequence

import numpy as np

from fastemb._checks import Float32s
from fastemb._jit import (
    BytePtr,
    Crew,
    Int64Ptr,
    Pointer,
    Task,
    advance,
    cast,
    fetch_add,
    inline,
    item,
    kernel,
    on_stack,
    share,
    threads_for,
)
from fastemb._jit.lanes import LANES, add_lanes, fill, load
from fastemb._records.batch import NO_BAGS, Feature, pack_head

_FRACTION_BITS, _EXPONENTS = 23, 256
_FRACTION = (1 << _FRACTION_BITS) - 1
_INFINITY, _NAN = _EXPONENTS - 1, _EXPONENTS  # NaN gets a bin of its own
_BINS = _NAN + 1
_UNITS = np.ldexp(1.0, np.arange(_INFINITY).clip(1) - 127 - _FRACTION_BITS)
_ROWS_A_TASK = 1024


@inline
def _bin_squares(matrix: Feature, first: int, last: int, totals: Pointer) -> None:
    bins, squares, dim = on_stack(np.int64, _BINS), on_stack(np.float32, 1), matrix.pitch
    for exponent in range(_BINS):
        bins[exponent] = 0
    for row in range(first, last):
        total, values = fill(0), advance(matrix.values, row * dim)
        for column in range(0, dim, LANES):
            total = total + load(values, column, dim) * load(values, column, dim)
        squares[0] = add_lanes(total)
        bits = cast(squares, np.uint32)[0]
        exponent = bits >> _FRACTION_BITS & _EXPONENTS - 1
        significand = bits & _FRACTION | (exponent > 0) << _FRACTION_BITS
        bins[exponent if squares[0] == squares[0] else _NAN] += significand
    for exponent in range(_BINS):
        if bins[exponent]:
            fetch_add(advance(totals, exponent), bins[exponent])


@kernel
def _bin_rows(task: Task, matrices: BytePtr, bins: Int64Ptr) -> None:
    """A task's rows are numbered through all the matrices."""
    number, first, last = 0, task.first, task.last
    while last > 0:
        matrix = item(matrices, Feature, number)
        if first < matrix.count:
            own = advance(bins, number * _BINS)
            _bin_squares(matrix, max(first, 0), min(last, matrix.count), own)
        number, first, last = number + 1, first - matrix.count, last - matrix.count


@kernel
def _bin_all_rows(crew: Crew, rows: int, matrices: BytePtr, bins: Int64Ptr) -> None:
    share(crew, _bin_rows, rows, _ROWS_A_TASK, matrices, bins)


def norms_of(matrices: Sequence[Float32s]) -> list[float]:
    """Return the 2-norm of each C-ordered matrix, the same for any order of its rows."""
    bins = np.zeros((len(matrices), _BINS), np.int64)
    heads = [pack_head(0, 0, len(each), id(each), each.shape[1], 0, 0, 0) for each in matrices]
    packed = np.frombuffer(b"".join([head + NO_BAGS for head in heads]), np.uint8)
    threads = threads_for(sum([each.size for each in matrices]) // LANES)
    _bin_all_rows(threads, sum(map(len, matrices)), packed, bins)
    norms = np.sqrt((bins[:, :_INFINITY] * _UNITS).sum(axis=1))
    norms[bins[:, _INFINITY] > 0] = np.inf
    norms[bins[:, _NAN] > 0] = np.nan
    return list(norms.tolist())
