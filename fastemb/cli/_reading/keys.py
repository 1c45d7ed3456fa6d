"""Turns cells into keys. Saved models depend on these values, so they must never change."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

import fastemb
from fastemb.cli._jit import jit

UNPARSED = np.iinfo(np.int64).min
_MISSING = 999
_FIRST_BUCKET = 1000
_MEMO_SIZE = 1 << 13
_MINUS, _POINT, _ZERO = b"-.0"
_u = np.uint64


def column_salts(count: int) -> NDArray[np.int64]:
    """Return what each feature adds to its cells' codes, so that no two columns share a key."""
    return fastemb.hash_keys([str(feature) for feature in range(count)], seed=1)


@register_jitable
def number_code(value: float) -> int:
    """Keep a number up to 2, to two decimals, and put a larger one in bucket ``int(ln(v)**2)``."""
    if math.isnan(value):
        return _MISSING
    if value > 2:
        return _FIRST_BUCKET + int(math.log(value) ** 2)
    return round(max(value, -9e16) * 100)


def new_memo() -> NDArray[np.int64]:
    """Return room for ``fill_codes`` to remember (hash, code) pairs of numeric cells."""
    memo = np.zeros((_MEMO_SIZE, 2), np.int64)
    memo[0, 0] = 1  # no hash that belongs in a slot matches its first value
    return memo


@jit
def fill_codes(
    text: Any,
    offsets: Any,
    hashes: Any,
    columns: Any,
    is_numeric: Any,
    takes_points: bool,
    memo: Any,
    codes: Any,
) -> int:
    """Give each feature cell its hash or its number's code, and count those left UNPARSED."""
    rows, width = hashes.shape
    unparsed = 0
    for row in range(rows):
        for feature in range(len(columns)):
            code = hashes[row, _u(columns[feature])]
            if is_numeric[feature]:
                # Most numbers repeat, and parsing them mispredicts a branch for each length.
                slot = _u(code) % _u(_MEMO_SIZE)
                if memo[slot, 0] != code:
                    cell = row * width + columns[feature]
                    memo[slot, 0] = code
                    memo[slot, 1] = _parse(text, offsets[cell], offsets[cell + 1], takes_points)
                code = memo[slot, 1]
                unparsed += code == UNPARSED
            codes[row, feature] = code
    return unparsed


@register_jitable(_nrt=False)
def _parse(text: Any, start: int, end: int, takes_points: bool) -> int:
    """Return the code of a plain decimal. Any other spelling is left to Python."""
    if start == end:
        return _MISSING
    negative = text[_u(start)] == _MINUS
    start += negative
    digits, places, point = 0, 0, False
    for at in range(start, end):
        digit = text[_u(at)] - _ZERO
        if 0 <= digit <= 9:
            if digits < 10**17:
                digits = digits * 10 + digit
                places += point
            elif not point:
                return UNPARSED
        elif digit == _POINT - _ZERO and takes_points and not point:
            point = True
        else:
            return UNPARSED
    if end - start == point:
        return UNPARSED
    return number_code((-digits if negative else digits) / 10.0**places)
