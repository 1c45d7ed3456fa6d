"""Reads cells as numbers. Saved models depend on the buckets, which must never change."""

import math
from typing import Any

import numpy as np
from numba import int64

from fastemb._clicks.reading.cells import is_digit
from fastemb._jit import Pointer, array_kernel, data_of, inline
from fastemb._keys.xxh64 import load_word

UNPARSED = math.inf
LARGEST = float(np.finfo(np.float32).max)

_MISSING_BUCKET = 999
_FIRST_BUCKET = 1000
_MEMO_BITS = 12
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])
_PLUS, _MINUS, _ZERO, _E, _CAPITAL_E = b"+-0eE"
_u = np.uint64


@inline
def bucket_of(value: float) -> float:
    """Keep a number up to 2, to two decimals, and put a larger one in bucket ``int(ln(v)**2)``."""
    if math.isnan(value):
        return _MISSING_BUCKET
    if value > 2:
        return _FIRST_BUCKET + int(math.log(value) ** 2)
    return round(max(value, -9e16) * 100)


@inline
def parse_decimal(text: Pointer, at: int, end: int, point: int) -> float:
    """Return a plain number such as -1.5e3, whose decimal mark is `point`, or else `UNPARSED`."""
    negative = at < end and text[at] == _MINUS
    at += at < end and (negative or text[at] == _PLUS)
    digits, power, has_digits, after_point = 0, 0, False, False
    while at < end and (is_digit(text[at]) or (text[at] == point and not after_point)):
        if text[at] == point:
            after_point = True
        elif digits < 10**17:
            digits, power, has_digits = digits * 10 + text[at] - _ZERO, power - after_point, True
        else:
            power += not after_point
        at += 1
    if at + 1 < end and text[at] in (_E, _CAPITAL_E):
        sign, exponent = -1 if text[at + 1] == _MINUS else 1, 0
        at += 2 if at + 2 < end and text[at + 1] in (_PLUS, _MINUS) else 1
        while at < end and is_digit(text[at]):
            exponent = min(exponent * 10 + text[at] - _ZERO, 10**9)
            at += 1
        power += sign * exponent
    if at < end or not has_digits or power >= len(_POWERS_OF_TEN):
        return UNPARSED
    scale = _POWERS_OF_TEN[abs(power)] if -power < len(_POWERS_OF_TEN) else math.inf
    value = digits / scale if power < 0 else digits * scale
    return -value if negative and value != UNPARSED else value


@inline
def _read(text: Pointer, start: int, end: int, point: int, as_bucket: bool) -> float:
    value = parse_decimal(text, start, end, point) if start < end else math.nan
    if as_bucket:
        return UNPARSED if value == UNPARSED else bucket_of(value)
    return UNPARSED if abs(value) > LARGEST else value


@array_kernel
def read_numbers(
    text_array: Any, starts: Any, ends: Any, columns: Any, point: int, as_buckets: bool, out: Any
) -> int:
    """Fill `out` with the numbers in `columns`, or their buckets. Count those left `UNPARSED`."""
    text = data_of(text_array)
    # Most short numbers repeat, and parsing them mispredicts a branch for each length.
    spellings, known = np.full(1 << _MEMO_BITS, ~_u(0)), np.empty(1 << _MEMO_BITS)
    unparsed = 0
    for row in range(len(out)):
        for place in range(len(columns)):
            column = _u(columns[place])
            start, end = int64(starts[row, column]), int64(ends[row, column])
            if end - start < 8:
                stop_bit = _u(1) << _u(8 * (end - start))
                spelling = load_word(text, start) & (stop_bit - _u(1)) | stop_bit
                slot = spelling * _SCATTER >> _u(64 - _MEMO_BITS)
                if spellings[slot] != spelling:
                    spellings[slot] = spelling
                    known[slot] = _read(text, start, end, point, as_buckets)
                value = known[slot]
            else:
                value = _read(text, start, end, point, as_buckets)
            out[row, place] = value
            unparsed += value == UNPARSED
    return unparsed
