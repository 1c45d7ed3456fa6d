"""Read and write rows in float32, bfloat16 or float16.

Conversions use integer and plain float operations alone, so they need no special instructions and
give the same bits everywhere. Finite values past the format's range saturate; NaN stays NaN.
"""

import numpy as np

from fastemb._kernels.hashing import rounding_noise
from fastemb._kernels.lanes import (
    LANES,
    Lanes,
    bits_of,
    count_true,
    fill,
    from_bits,
    load,
    store,
    to_floats,
    truncate,
    where,
)
from fastemb._kernels.pointers import Pointer, cast, inline

FLOAT32, BFLOAT16, FLOAT16 = range(3)
FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_LARGEST_BFLOAT16, _LARGEST_FLOAT16 = 0x7F7F0000, 0x477FE000  # as float32 bits
_LEAST_NORMAL_FLOAT16 = 0x38800000
_EXPONENT_GAP = (127 - 15) << 23


@inline
def decode(bits: Lanes, format: int) -> Lanes:
    if format == BFLOAT16:
        return from_bits(bits << 16)
    magnitude = bits & 0x7FFF
    wide = (magnitude << 13) + _EXPONENT_GAP
    wide = where(magnitude > 0x7BFF, wide | _INFINITY, wide)
    wide = where(magnitude < 0x400, bits_of(to_floats(magnitude) * 2.0**-24), wide)
    return from_bits(wide | ((bits & 0x8000) << 16))


@inline
def _saturate(values: Lanes, format: int) -> Lanes:
    magnitude = bits_of(values) & _MAGNITUDE
    largest = _LARGEST_BFLOAT16 if format == BFLOAT16 else _LARGEST_FLOAT16
    return where(magnitude > largest, largest, magnitude)


@inline
def _finish(magnitude: Lanes, values: Lanes) -> Lanes:
    bits = bits_of(values)
    return where((bits & _MAGNITUDE) > _INFINITY, 0x7FFF, magnitude) | ((bits >> 16) & 0x8000)


@inline
def encode_nearest(values: Lanes, format: int) -> Lanes:
    """Round to the nearest value, ties to even."""
    magnitude = _saturate(values, format)
    if format == BFLOAT16:
        return _finish((magnitude + 0x7FFF + ((magnitude >> 16) & 1)) >> 16, values)
    normal = (magnitude - _EXPONENT_GAP + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Next to 0.5, float32 has float16's subnormal spacing, so the addition does the rounding.
    subnormal = bits_of(from_bits(magnitude) + 0.5) - 0x3F000000
    return _finish(where(magnitude < _LEAST_NORMAL_FLOAT16, subnormal, normal), values)


@inline
def encode_stochastic(values: Lanes, format: int, noise: Lanes) -> Lanes:
    """Round up or down, with odds that keep the mean."""
    magnitude = _saturate(values, format)
    if format == BFLOAT16:
        return _finish((magnitude + (noise >> 16)) >> 16, values)
    normal = (magnitude - _EXPONENT_GAP + (noise >> 19)) >> 13
    is_subnormal = magnitude < _LEAST_NORMAL_FLOAT16
    fixed_point = truncate(from_bits(where(is_subnormal, magnitude, 0)) * 2.0**44)
    return _finish(where(is_subnormal, (fixed_point + (noise >> 12)) >> 20, normal), values)


@inline
def store_tame_bfloat16(row: Pointer, values: Pointer, width: int, stream: int) -> bool:
    """Round stochastically with no care for the range. Say whether every value was within it."""
    excess = bits_of(fill(0))
    for column in range(0, width, LANES):
        bits = bits_of(load(values, column, width))
        excess = excess | ((bits & _MAGNITUDE) + (_MAGNITUDE - _LARGEST_BFLOAT16))
        rounded = (bits + (rounding_noise(stream, column) >> 16)) >> 16
        store(cast(row, np.uint16), column, width, rounded)
    return not count_true(excess > _MAGNITUDE)


@inline
def count_saturated(values: Lanes, format: int) -> int:
    magnitude = bits_of(values) & _MAGNITUDE
    return count_true((magnitude > _saturate(values, format)) & (magnitude < _INFINITY + 1))


@inline
def load_row(row: Pointer, format: int, column: int, width: int) -> Lanes:
    if format == FLOAT32:
        return load(cast(row, np.float32), column, width)
    return decode(load(cast(row, np.uint16), column, width), format)


@inline
def store_row(row: Pointer, format: int, column: int, width: int, values: Lanes) -> None:
    if format == FLOAT32:
        store(cast(row, np.float32), column, width, values)
    else:
        store(cast(row, np.uint16), column, width, encode_nearest(values, format))
