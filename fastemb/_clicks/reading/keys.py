"""Turns cells into keys. Saved models depend on these values, so they must never change."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import int64
from numpy.typing import NDArray

import fastemb
from fastemb._checks import Float32s, Int64s
from fastemb._clicks.reading.cells import find, is_digit, is_space, skip_spaces, tidy
from fastemb._clicks.reading.numbers import LARGEST, parse_decimal
from fastemb._clicks.reading.recurrence import note_key
from fastemb._jit import Pointer, advance, array_kernel, data_of, inline
from fastemb._keys.xxh64 import hash_span, load_word

# What a column's cells hold. From LIST on, a cell gives any number of keys.
CATEGORY, BUCKET, REAL, LIST, LIBSVM, LIBFFM, VW = range(7)

_SPACE, _POINT, _COLON, _Q, _I, _D, _BAR = b" .:qid|"
_u = np.uint64
_ONES, _BYTE_NUMBERS = _u(0x0101010101010101), _u(0x0001020304050607)


class Features(NamedTuple):
    """An entry for each feature."""

    kinds: Int64s
    columns: Int64s  # among the cells, or for numbers among the buckets or the reals
    separators: Int64s  # the byte between a list's items
    salts: Int64s  # added to its keys, so that no two features share one


class Output(NamedTuple):
    keys: Int64s
    values: Float32s
    starts: Int64s
    minima: NDArray[np.uint32]  # see recurrence.py
    counts: Int64s


def column_salts(count: int) -> Int64s:
    return fastemb.hash_keys([str(feature) for feature in range(count)], seed=1)


@inline
def _row_of(matrix: Any, row: int) -> Pointer:
    return advance(data_of(matrix), row * matrix.shape[1])


@inline
def _pointers(out: Output) -> Output:
    keys, values, starts = data_of(out.keys), data_of(out.values), data_of(out.starts)
    return Output(keys, values, starts, data_of(out.minima), data_of(out.counts))


@array_kernel
def fill_keys(
    text_array: Any,
    starts: Any,
    ends: Any,
    buckets: Any,
    reals: Any,
    features: Features,
    output_arrays: Output,
) -> tuple[int, int]:
    """Fill the output. Return the row and the place of a word that cannot be read, or -1."""
    text, out = data_of(text_array), _pointers(output_arrays)
    size, has_values, count = len(text_array), len(output_arrays.values) > 0, 0
    kinds, columns, salts = (
        data_of(features.kinds),
        data_of(features.columns),
        data_of(features.salts),
    )
    for row in range(len(starts)):
        out.starts[row] = count
        row_starts, row_ends = _row_of(starts, row), _row_of(ends, row)
        for feature in range(len(features.kinds)):
            kind, salt = kinds[feature], salts[feature]
            column, value = columns[feature], 1.0
            if kind == CATEGORY:
                start, end = row_starts[column], row_ends[column]
                code = hash_span(text, size, start, end, 0)
                note_key(out.minima, out.counts, feature, code, start < end)
            elif kind == BUCKET:
                code = int(_row_of(buckets, row)[column])
            elif kind == REAL:
                code, value = 0, _row_of(reals, row)[column]
                if not abs(value) > 0:  # zero or missing
                    continue
            else:
                start, end, first = (
                    int64(starts[row, column]),
                    int64(ends[row, column]),
                    count,
                )
                if kind == LIST:
                    separator = features.separators[feature]
                    count = _add_items(text, size, start, end, separator, out, has_values, count)
                else:
                    count, bad = _add_words(text, size, start, end, kind, out, count)
                    if bad >= 0:
                        return row, bad
                for at in range(first, count):
                    note_key(out.minima, out.counts, feature, out.keys[at], True)
                    out.keys[at] += salt
                continue
            out.keys[count] = code + salt
            if has_values:
                out.values[count] = value
            count += 1
    out.starts[len(starts)] = count
    return -1, -1


@inline
def _add_items(
    text: Pointer, size: int, at: int, end: int, mark: int, out: Any, has_values: bool, count: int
) -> int:
    """Add a key for each item of ``a|b|c`` that is not empty."""
    while at < end:
        stop = find(text, at, end, mark)
        first, last = tidy(text, at, stop)
        if first < last:
            out.keys[count] = hash_span(text, size, first, last, 0)
            if has_values:
                out.values[count] = 1
            count += 1
        at = stop + 1
    return count


@inline
def _add_words(
    text: Pointer, size: int, at: int, end: int, kind: int, out: Any, count: int
) -> tuple[int, int]:
    """Add the features of a sparse line. Return the new count, and a bad word's place or -1."""
    namespace, scale = 0, 1.0
    while skip_spaces(text, at, end) < end:
        at = skip_spaces(text, at, end)
        word, opens_namespace = at, kind == VW and text[at] == _BAR
        start = at = at + opens_namespace
        colon, colons = end, 0
        at = min(_next_stop(text, at), end)
        while at < end and not is_space(text[at]) and text[at] != _BAR:
            if text[at] == _COLON:
                colon, colons = at, colons + 1
            at = min(_next_stop(text, at + 1), end)
        colon = min(colon, at)
        value = parse_decimal(text, colon + 1, at, _POINT) if colons else 1.0
        if not opens_namespace:
            value *= scale
        if kind != VW and _is_query_id(text, start, colon):
            continue
        is_named = colons <= 1 if kind == VW else _is_index(text, start, colon, colons, kind)
        if not (is_named and math.fabs(value) <= LARGEST):
            return count, word
        if opens_namespace:
            namespace, scale = hash_span(text, size, start, colon, 0), value
        elif value:
            out.keys[count] = hash_span(text, size, start, colon, namespace)
            out.values[count] = value
            count += 1
    return count, -1


@inline
def _next_stop(text: Pointer, at: int) -> int:
    """Find a colon, a bar, or a byte up to the space such as the line's end, eight at a time."""
    while True:
        word = load_word(text, at)
        colons, bars = word ^ _ONES * _u(_COLON), word ^ _ONES * _u(_BAR)
        # Subtracting n from a byte below n sets its top bit. The lowest such bit is never wrong.
        below = (colons - _ONES) & ~colons | (bars - _ONES) & ~bars
        hits = (below | (word - _ONES * _u(_SPACE + 1)) & ~word) & _ONES << _u(7)
        if hits:
            lowest = (hits & ~(hits - _u(1))) >> _u(7)
            return at + int64(lowest * _BYTE_NUMBERS >> _u(56))
        at += 8


@inline
def _is_query_id(text: Pointer, start: int, end: int) -> bool:
    return end - start == 3 and (text[start], text[start + 1], text[start + 2]) == (_Q, _I, _D)


@inline
def _is_index(text: Pointer, start: int, end: int, colons: int, kind: int) -> bool:
    """Accept INDEX for libsvm, and FIELD:INDEX for libffm."""
    others = 0
    for at in range(start, end):
        others += not is_digit(text[at])
    is_whole = start < end and is_digit(text[start]) and is_digit(text[end - 1])
    return is_whole and colons == (1 if kind == LIBSVM else 2) and others == colons - 1
