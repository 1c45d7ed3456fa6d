"""Deal a batch's positions into parts by key, in batch order, so one thread can group each part.

A hot key would make its part a serial phase. So each part has a twin for the key that a sample
finds most often in it, and many threads can share a twin. None of this affects results.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from fastemb._kernels.hashing import top_bits
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer, advance, cast, inline, prefetch

ENTRY = np.dtype([("key", np.int64), ("row", np.uint32), ("source", np.int32)])
"""One position. Kernels take entries as pairs of int64, and use the functions below."""

NO_ROW = 2**32 - 1
_SAMPLES_PER_PART = 8
_BLOCK = 1024


class Parts(NamedTuple):
    bits: int  # 2**bits parts, and as many twins after them
    salt: int
    hot_keys: Pointer
    of_position: Pointer
    ranks: Pointer  # of each position, among those of its task and part
    places: Pointer  # for each task, each part's size and then where that share starts


@inline
def key_at(entries: Pointer, i: int) -> int:
    return entries[2 * i]


@inline
def row_at(entries: Pointer, i: int) -> int:
    return int64(cast(entries, np.uint32)[4 * i + 2])


@inline
def source_at(entries: Pointer, i: int) -> int:
    return int64(cast(entries, np.int32)[4 * i + 3])


@inline
def set_row(entries: Pointer, i: int, row: int) -> None:
    cast(entries, np.uint32)[4 * i + 2] = row


@inline
def set_source(entries: Pointer, i: int, source: int) -> None:
    cast(entries, np.int32)[4 * i + 3] = source


@inline
def copy_entry(target: Pointer, i: int, source: Pointer, j: int) -> None:
    target[2 * i], target[2 * i + 1] = source[2 * j], source[2 * j + 1]


@kernel
def pick_hot_keys(task: int, parts: Parts, keys: Pointer, count: int) -> None:
    """Run a majority vote in each part over a sample."""
    votes, sample = parts.places, parts.ranks
    samples = min(_SAMPLES_PER_PART << parts.bits, count)
    for part in range(1 << parts.bits):
        votes[part] = parts.hot_keys[part] = 0
    for i in range(samples):  # apart from the vote, so that the loads overlap
        sample[i] = top_bits(i, parts.salt, 31) * count >> 31
        parts.of_position[i] = top_bits(keys[sample[i]], parts.salt, parts.bits)
    for i in range(samples):
        key, part = keys[sample[i]], parts.of_position[i]
        leader = parts.hot_keys[part] if votes[part] else key
        parts.hot_keys[part] = leader
        votes[part] += 1 if leader == key else -1


@kernel
def count_parts(task: int, tasks: int, parts: Parts, keys: Pointer, count: int) -> None:
    first, last = share(task, tasks, count)
    sizes = advance(parts.places, task * (2 << parts.bits))
    for part in range(2 << parts.bits):
        sizes[part] = 0
    # Separate loops: a load stalls behind any store whose address is still being computed.
    for start in range(first, last, _BLOCK):
        stop = min(start + _BLOCK, last)
        for i in range(start, stop):
            part = top_bits(keys[i], parts.salt, parts.bits)
            parts.of_position[i] = part + ((keys[i] == parts.hot_keys[part]) << parts.bits)
        for i in range(start, stop):
            part = parts.of_position[i]
            rank = sizes[part]
            sizes[part], parts.ranks[i] = rank + 1, rank


@kernel
def place_parts(task: int, tasks: int, parts: Parts, starts: Pointer, largest: Pointer) -> None:
    """Turn sizes into places, and find the largest part and the largest twin."""
    total = largest[0] = largest[1] = 0
    for part in range(2 << parts.bits):
        starts[part] = total
        for place in range(part, tasks * (2 << parts.bits), 2 << parts.bits):
            size = parts.places[place]
            parts.places[place] = total
            total += size
        largest[part >> parts.bits] = max(largest[part >> parts.bits], total - starts[part])
    starts[2 << parts.bits] = total


@kernel
def scatter(
    task: int,
    tasks: int,
    parts: Parts,
    keys: Pointer,
    rows: Pointer,
    count: int,
    bag_numbers: Pointer,
    has_bags: bool,
    scales: Pointer,
    has_scales: bool,
    entries: Pointer,
    entry_scales: Pointer,
) -> None:
    """Write each position's entry, whose source is the row of its gradient."""
    start, stop = share(task, tasks, count)
    places = advance(parts.places, task * (2 << parts.bits))
    for i in range(start, stop):
        place = places[parts.of_position[i]] + parts.ranks[i] if parts.bits else i
        prefetch(entries, 2 * place + 16)  # too many streams for the hardware to follow
        entries[2 * place] = keys[i]
        set_row(entries, place, rows[i])
        set_source(entries, place, bag_numbers[i] if has_bags else i)
        if has_scales:
            entry_scales[place] = scales[i]
