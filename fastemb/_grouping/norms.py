"""The norm of summed gradients, whose order depends on the threads and so must not matter.

Each row's squares are added in float32. Those totals are then added exactly: as integers, in a bin
for each exponent.
"""

import math

import numpy as np

from fastemb._checks import Float32s
from fastemb._jit import (
    BytePtr,
    Crew,
    Task,
    advance,
    cast,
    fetch_add,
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
_NAN = _EXPONENTS  # a bin of its own, after that of infinity
_BINS = _NAN + 1
_UNITS = np.ldexp(1.0, np.arange(_EXPONENTS - 1).clip(1) - 127 - _FRACTION_BITS)
_FLOATS_A_TASK = 1 << 15


@kernel
def _bin_squares(task: Task, feature: Feature) -> None:
    bins, squares, dim = on_stack(np.int64, _BINS), on_stack(np.float32, 1), feature.pitch
    for exponent in range(_BINS):
        bins[exponent] = 0
    for row in range(task.first, task.last):
        total, values = fill(0), advance(feature.values, row * dim)
        for column in range(0, dim, LANES):
            total = total + load(values, column, dim) * load(values, column, dim)
        squares[0] = add_lanes(total)
        bits = cast(squares, np.uint32)[0]
        exponent = bits >> _FRACTION_BITS & _EXPONENTS - 1
        significand = bits & _FRACTION | (exponent > 0) << _FRACTION_BITS
        bins[exponent if squares[0] == squares[0] else _NAN] += significand
    for exponent in range(_BINS):
        if bins[exponent]:
            fetch_add(advance(feature.occurrences, exponent), bins[exponent])


@kernel
def _bin_all_squares(crew: Crew, features: BytePtr, rows: int) -> None:
    feature = item(features, Feature, 0)
    share(crew, _bin_squares, rows, 1 + _FLOATS_A_TASK // feature.pitch, feature)


def norm_of(grads: Float32s) -> float:
    """Return the 2-norm of a C-ordered matrix, the same for any order of its rows."""
    bins = np.zeros(_BINS, np.int64)
    packed = pack_head(0, 0, 0, id(grads), grads.shape[1], 0, id(bins), 0) + NO_BAGS
    _bin_all_squares.on_structs(threads_for(grads.size // LANES), packed, len(grads))
    if bins[_NAN] or bins[_NAN - 1]:
        return math.nan if bins[_NAN] else math.inf
    return math.sqrt((bins[: _NAN - 1] * _UNITS).sum())
