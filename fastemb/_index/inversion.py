"""Read the hash index backwards, from row number to key."""

import numpy as np

from fastemb._checks import Int64s
from fastemb._index.buckets import _ROWS, _STATUS, BUCKET_KEYS, BUCKET_WORDS, HashIndex, _words_for
from fastemb._jit import Int64Ptr, Task, advance, cast, kernel, on_stack, prefetch, threads_for

_BLOCK = 256  # buckets
_BLOCK_KEYS = _BLOCK * BUCKET_KEYS + 1
_AHEAD = 32


@kernel
def invert(task: Task, index: HashIndex, first_row: int, count: int, out: Int64Ptr) -> None:
    words = index.words
    keys, places = on_stack(np.int64, _BLOCK_KEYS), on_stack(np.int64, _BLOCK_KEYS)
    for start in range(task.first, task.last, _BLOCK):
        found = 0
        for number in range(start, min(start + _BLOCK, task.last)):
            bucket = advance(words, number * BUCKET_WORDS)
            prefetch(bucket, _AHEAD * BUCKET_WORDS)
            status = bucket[_STATUS]
            for entry in range(BUCKET_KEYS):
                place = bucket[_ROWS + entry] - first_row
                keys[found], places[found] = cast(bucket, np.int64)[entry], place
                found += status >> entry & (np.uint64(place) < np.uint64(count))
        for i in range(found):
            if i + _AHEAD < found:
                prefetch(out, places[i + _AHEAD])
            out[places[i]] = keys[i]


def fill_with_keys(index: HashIndex, first_row: int, out: Int64s) -> None:
    """Write the keys of the rows from `first_row` on. A free row's place is left as it is."""
    buckets = _words_for(index.buckets) // BUCKET_WORDS
    invert.over(buckets, threads_for(4 * buckets), index, first_row, len(out), out, grain=_BLOCK)
