"""What a row format provides."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastemb._jit import inline
from fastemb._jit.lanes import Lanes, bits_of, count_true, where

MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000  # of float32's bits


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RowFormat:
    """Its functions are `inline`, and `row` is a pointer to a row's bytes.

    Attributes
    ----------
    size : (dim) -> bytes
    load : (row, column, dim) -> the float32 lanes from `column` on
    store_nearest : (row, column, dim, lanes) -> how many values were past the format's range
    store_updated : (row, values, dim, noise) -> the same
        Stores a whole row that was trained in float32. A format for serving has neither store.
    digits, least_exponent : int
        Its significant bits, and the exponent of its smallest number.
    """

    name: str
    size: Callable[[int], int]
    load: Any
    store_nearest: Any = None
    store_updated: Any = None
    digits: int = 24
    least_exponent: int = -149

    def round_down(self, limit: np.float32) -> np.float32:
        """Return the format's largest number up to `limit`, which rounding then cannot cross."""
        if not abs(limit) < 2.0**127:
            return limit
        spacing = 2.0 ** max(math.frexp(limit)[1] - self.digits, self.least_exponent)
        return np.float32(math.floor(float(limit) / spacing) * spacing)


# For the formats of 16 bits. They convert by integer and plain float operations alone, and so give
# the same bits on any CPU. Finite values past the range saturate; NaN stays NaN.


@inline
def two_bytes_each(dim: int) -> int:
    return 2 * dim


@inline
def saturate(values: Lanes, largest: int) -> Lanes:
    """Return the bits of the values' magnitudes, at most `largest`."""
    magnitude = bits_of(values) & MAGNITUDE
    return where(magnitude > largest, largest, magnitude)


@inline
def count_saturated(values: Lanes, largest: int) -> int:
    magnitude = bits_of(values) & MAGNITUDE
    return count_true((magnitude > largest) & (magnitude < INFINITY + 1))


@inline
def with_sign_and_nan(magnitude: Lanes, values: Lanes) -> Lanes:
    bits = bits_of(values)
    return where((bits & MAGNITUDE) > INFINITY, 0x7FFF, magnitude) | ((bits >> 16) & 0x8000)
