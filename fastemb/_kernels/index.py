"""The hash index from key to row number.

A bucket is one cache line of 16 words: five keys, their five row numbers, and a status word. The
status holds five occupancy bits, so no key value is reserved, and above them the number of keys
that passed this bucket because it was full, so removal needs no tombstones.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fastemb._kernels.hashing import top_bits
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    cast,
    fetch_add,
    fetch_or,
    inline,
    prefetch,
)

ABSENT = -1
BUCKET_KEYS = 5
BUCKET_WORDS = 16
_ROWS, _STATUS = 10, 15
_OCCUPIED = (1 << BUCKET_KEYS) - 1
_PASSED = 1 << 8
_AHEAD = 48
_BLOCK = 2048


class Index(NamedTuple):
    words: Pointer
    bits: int  # there are 2**bits buckets
    salt: int


@intrinsic
def _equal_keys(_: Any, bucket: Any, key: Any) -> Any:
    """Compare a bucket's eight 64-bit fields with `key`, giving one bit each."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), 8)
        fields = builder.load(builder.bitcast(arguments[0], vector.as_pointer()), align=64)
        repeated = vector(ir.Undefined)
        for lane in range(8):
            repeated = builder.insert_element(repeated, arguments[1], ir.IntType(32)(lane))
        equal = builder.bitcast(builder.icmp_signed("==", fields, repeated), ir.IntType(8))
        return builder.zext(equal, ir.IntType(64))

    return types.int64(bucket, types.int64), generate


@inline
def _home(index: Index, key: int) -> int:
    return top_bits(key, index.salt, index.bits) * BUCKET_WORDS


@inline
def _next(index: Index, word: int) -> int:
    return (word + BUCKET_WORDS) & ((BUCKET_WORDS << index.bits) - 1)


@inline
def _probe(index: Index, key: int, home: int) -> int:
    word = home
    while True:
        bucket = advance(index.words, word)
        hits = _equal_keys(bucket, key) & bucket[_STATUS] & _OCCUPIED
        if hits:
            return types.int64(bucket[_ROWS + trailing_zeros(hits)])
        word = _next(index, word)
        if bucket[_STATUS] < _PASSED or word == home:
            return ABSENT


@inline
def _place(index: Index, key: int, row: int) -> None:
    """Add a key that is not there. Other threads may be adding other keys."""
    word = _home(index, key)
    while True:
        bucket = advance(index.words, word)
        vacant = _OCCUPIED & ~np.int64(bucket[_STATUS])
        while vacant:
            entry = trailing_zeros(vacant)
            before = np.int64(fetch_or(advance(bucket, _STATUS), 1 << entry))
            if not before & (1 << entry):
                cast(bucket, np.int64)[entry] = key
                bucket[_ROWS + entry] = row
                return
            vacant = _OCCUPIED & ~before
        fetch_add(advance(bucket, _STATUS), _PASSED)
        word = _next(index, word)


@kernel
def find(
    task: int,
    tasks: int,
    index: Index,
    keys: Pointer,
    count: int,
    known_keys: Pointer,
    rows: Pointer,
    reuse: bool,
) -> None:
    """Copy `keys` to `known_keys` and set `rows`.

    With `reuse` the two outputs hold an earlier result, which a task with equal keys keeps. Later
    kernels read the copy, so a caller who changes `keys` meanwhile cannot corrupt anything.
    """
    first, last = share(task, tasks, count)
    if reuse:
        difference = 0
        for i in range(first, last):
            difference |= keys[i] ^ known_keys[i]
        if not difference:
            return
    for coming in range(first, last + _AHEAD):
        if coming < last:
            known_keys[coming] = key = keys[coming]
            rows[coming] = home = _home(index, key)
            prefetch(index.words, home)
        i = coming - _AHEAD
        if i >= first:
            rows[i] = _probe(index, known_keys[i], rows[i])


@kernel
def insert(task: int, tasks: int, index: Index, keys: Pointer, rows: Pointer, count: int) -> None:
    """Add distinct keys, none of which is there yet."""
    start, stop = share(task, tasks, count)
    for i in range(start, stop):
        if i + _AHEAD < stop:
            prefetch(index.words, _home(index, keys[i + _AHEAD]))
        _place(index, keys[i], rows[i])


@kernel
def erase(task: int, tasks: int, index: Index, keys: Pointer, count: int) -> None:
    """Remove distinct keys, all of which are there."""
    start, stop = share(task, tasks, count)
    for i in range(start, stop):
        if i + _AHEAD < stop:
            prefetch(index.words, _home(index, keys[i + _AHEAD]))
        word = _home(index, keys[i])
        hit = 0
        while not hit:
            bucket = advance(index.words, word)
            hit = _equal_keys(bucket, keys[i]) & bucket[_STATUS] & _OCCUPIED
            fetch_add(advance(bucket, _STATUS), -hit if hit else -_PASSED)
            word = _next(index, word)


@kernel
def rehash(task: int, tasks: int, old: Index, new: Index) -> None:
    """Copy every entry to an empty index. With one salt, both are walked in order."""
    start, stop = share(task, tasks, 1 << old.bits)
    for number in range(start, stop):
        bucket = advance(old.words, number * BUCKET_WORDS)
        left = bucket[_STATUS] & _OCCUPIED
        while left:
            entry = trailing_zeros(left)
            left &= left - 1
            _place(new, cast(bucket, np.int64)[entry], bucket[_ROWS + entry])


@kernel
def renumber(task: int, tasks: int, index: Index, first_moved: int, targets: Pointer) -> None:
    """Point the entry of each row from `first_moved` on at ``targets[row - first_moved]``."""
    start, stop = share(task, tasks, 1 << index.bits)
    for number in range(start, stop):
        bucket = advance(index.words, number * BUCKET_WORDS)
        for entry in range(BUCKET_KEYS):
            if bucket[_STATUS] & (1 << entry) and bucket[_ROWS + entry] >= first_moved:
                bucket[_ROWS + entry] = targets[bucket[_ROWS + entry] - first_moved]


@kernel
def scan(
    task: int,
    tasks: int,
    index: Index,
    low: int,
    high: int,
    keys: Pointer,
    rows: Pointer,
    room: int,
    found: Pointer,
) -> None:
    """List the entries with ``low <= key <= high`` in no order, while there is `room`.

    ``found[0]`` counts them all. A task counts a block, claims that much room, and then fills it.
    """
    first, last = share(task, tasks, 1 << index.bits)
    for start in range(first, last, _BLOCK):
        stop = min(start + _BLOCK, last)
        count = 0
        for number in range(start, stop):
            inside = _within(advance(index.words, number * BUCKET_WORDS), low, high)
            for entry in range(BUCKET_KEYS):
                count += (inside >> entry) & 1
        position = fetch_add(found, count)
        if position + count > room:
            continue
        for number in range(start, stop):
            bucket = advance(index.words, number * BUCKET_WORDS)
            inside = _within(bucket, low, high)
            while inside:
                entry = trailing_zeros(inside)
                inside &= inside - 1
                keys[position] = cast(bucket, np.int64)[entry]
                rows[position] = bucket[_ROWS + entry]
                position += 1


@inline
def _within(bucket: Pointer, low: int, high: int) -> int:
    inside = 0
    for entry in range(BUCKET_KEYS):
        key = cast(bucket, np.int64)[entry]
        inside |= ((low <= key) & (key <= high)) << entry
    return inside & bucket[_STATUS]
