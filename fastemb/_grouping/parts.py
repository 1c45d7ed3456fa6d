"""Deal a batch's positions into parts by key, in batch order, so one thread can group each part.

A hot key would make its part a serial phase. So each part is followed by a *hot part*, for the key
that a sample finds most often in it: one group, which needs no search. No result depends on this.
"""

from collections.abc import Callable

import numpy as np
from numba import int64

from fastemb._grouping.joining import Joined
from fastemb._jit import (
    Crew,
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    Pointer,
    Struct,
    Task,
    UInt16Ptr,
    advance,
    call,
    cast,
    inline,
    kernel,
    null,
    prefetch,
    share,
    struct,
)
from fastemb._keys.mixing import HASH_BITS, random_salt, scatter
from fastemb._memory.workspace import (
    Workspace,
    is_short,
    take_bytes,
    take_floats,
    take_int32s,
    take_int64s,
)
from fastemb._records.reading import Finder

_PART_SIZE = 4096  # positions whose entries and table stay in a core's cache
_PART_FLOATS = 1 << 20  # of their gradients, which bounds the buffer that they are summed in
_LEAST_SHARED_WORK = 1536  # cache lines that are worth a part of their own
_SPARSE_BELOW = 1 << 15  # entries in a part
_MAX_BITS = 11
_SAMPLES_A_PART = 8
_BLOCK = 1024

FIRSTS, RANKS, TALLIES, SINGLES, OTHERS, LEADERS = range(_LISTS := 6)
"""A thread's lists. `find_repeats` fills three. Grouping lists in the others the entries whose key
comes once, those whose key does not, and the first of those for each key."""


@struct
class Parts(Struct):
    """Part `p` has the entries from ``starts[p]`` up to ``starts[p + 1]``. Odd parts are hot."""

    salt: int
    multiplier: int
    bits: int
    count: int
    starts: Int64Ptr
    entries: Int64Ptr  # two words each: the key, then a 32-bit row and a 32-bit source
    scales: FloatPtr  # of each entry's gradient, or null
    scratch: Int32Ptr  # for `find_repeats`
    scratch_size: int  # for each thread: its lists, and then a hash table
    list_size: int
    cut: Callable[[Crew, "Parts", Int64Ptr, int], int]  # `cut_batch`; without it there is one part
    # While dealing. The batch is cut into chunks, each of which one thread deals.
    chunks: int
    hot_keys: Int64Ptr
    part_of: UInt16Ptr  # each position's part
    ranks: Int32Ptr  # its place among those of its chunk and part; afterwards, its entry
    places: Int64Ptr  # for each chunk, each part's size, and then where that share starts

    def __init__(self) -> None:
        super().__init__(
            salt=random_salt(), multiplier=0x61C8864680B583EB ^ random_salt() >> 16 << 1
        )


@inline
def key_at(entries: Pointer, i: int) -> int:
    return entries[2 * i]


@inline
def row_at(entries: Pointer, i: int) -> int:
    return cast(entries, np.uint32)[4 * i + 2] - 1  # stored plus one, so that ABSENT fits


@inline
def source_at(entries: Pointer, i: int) -> int:
    return cast(entries, np.int32)[4 * i + 3]


@inline
def _table_bits(size: int) -> int:
    """Keep a part's table sparse, since each collision costs a misprediction."""
    bits, slots = 4, (8 if size < _SPARSE_BELOW else 2) * size
    while (1 << bits) < slots:
        bits += 1
    return bits


@inline
def list_of(parts: Parts, worker: int, number: int) -> Pointer:
    """Return one of a thread's `_LISTS`, each of which has room for an ordinary part."""
    return advance(parts.scratch, worker * parts.scratch_size + number * parts.list_size)


@kernel
def find_repeats(parts: Parts, part: int, worker: int) -> None:
    """Fill three lists for an ordinary part. No branch depends on which entries are repeats.

    FIRSTS has the first entry with each entry's key; RANKS, how many entries before it have that
    key; and TALLIES, how many have it in all, or 0 unless this is the first.
    """
    size = parts.starts[part + 1] - parts.starts[part]
    entries = advance(parts.entries, 2 * parts.starts[part])
    firsts, ranks = list_of(parts, worker, FIRSTS), list_of(parts, worker, RANKS)
    tallies, table = list_of(parts, worker, TALLIES), list_of(parts, worker, _LISTS)
    bits, multiplier = _table_bits(size), np.uint64(parts.multiplier)
    shift, mask = np.uint64(64 - bits), (1 << bits) - 1
    for slot in range(mask + 1):
        table[slot] = size
    for i in range(size):
        key = key_at(entries, i)
        # One multiplication will do, since the part is already a random choice of the keys.
        slot = int64((np.uint64(key) * multiplier) >> shift)
        first = min(table[slot], i)
        while key_at(entries, first) != key:
            slot = (slot + 1) & mask
            first = min(table[slot], i)
        table[slot] = firsts[i] = first
        tallies[i] = 0
    for i in range(size):
        first = firsts[i]
        rank = tallies[first]
        tallies[first], ranks[i] = rank + 1, rank


@inline
def _pick_hot_keys(parts: Parts, keys: Pointer, count: int) -> None:
    """Run a majority vote in each part over a sample."""
    votes, sample, shift = parts.places, parts.ranks, HASH_BITS - parts.bits
    hot_keys, part_of, salt = parts.hot_keys, parts.part_of, parts.salt
    samples = min(_SAMPLES_A_PART << parts.bits, count)
    for part in range(1 << parts.bits):
        votes[part] = hot_keys[part] = 0
    for i in range(samples):  # apart from the vote, so that the loads overlap
        sample[i] = (scatter(i, salt) >> HASH_BITS - 31) * count >> 31
        part_of[i] = scatter(keys[sample[i]], salt) >> shift
    for i in range(samples):
        key, part = keys[sample[i]], part_of[i]
        leader = hot_keys[part] if votes[part] else key
        hot_keys[part] = leader
        votes[part] += 1 if leader == key else -1


@kernel
def _count_parts(task: Task, parts: Parts, keys: Int64Ptr, count: int) -> None:
    hot_keys, part_of, ranks = parts.hot_keys, parts.part_of, parts.ranks
    salt, shift = parts.salt, HASH_BITS - parts.bits
    for chunk in range(task.first, task.last):
        sizes = advance(parts.places, chunk * parts.count)
        last = count * (chunk + 1) // parts.chunks
        for part in range(parts.count):
            sizes[part] = 0
        # Separate loops: a load stalls behind any store whose address is still being computed.
        for start in range(count * chunk // parts.chunks, last, _BLOCK):
            stop = min(start + _BLOCK, last)
            for i in range(start, stop):
                part = scatter(keys[i], salt) >> shift
                part_of[i] = 2 * part + (keys[i] == hot_keys[part])
            for i in range(start, stop):
                part = part_of[i]
                rank = sizes[part]
                sizes[part], ranks[i] = rank + 1, rank


@kernel
def cut_batch(crew: Crew, parts: Parts, keys: Int64Ptr, count: int) -> int:
    """Find where each part and each chunk's share of it starts, and the largest ordinary size."""
    _pick_hot_keys(parts, keys, count)
    share(crew, _count_parts, parts.chunks, 1, parts, keys, count)
    places, total, largest = parts.places, 0, 0
    for part in range(parts.count):
        parts.starts[part] = total
        for place in range(part, parts.chunks * parts.count, parts.count):
            size = places[place]
            places[place] = total
            total += size
        largest = max(largest, 0 if part & 1 else total - parts.starts[part])
    return largest


@kernel
def _write_entries(task: Task, parts: Parts, joined: Joined, finder: Finder) -> None:
    entries, part_of, ranks, is_dealt = parts.entries, parts.part_of, parts.ranks, parts.bits > 0
    keys, rows, sources, count = finder.keys, finder.rows, joined.sources, joined.count
    scales, entry_scales = joined.scales, parts.scales
    for chunk in range(task.first, task.last):
        places = advance(parts.places, chunk * parts.count)
        for i in range(count * chunk // parts.chunks, count * (chunk + 1) // parts.chunks):
            ranks[i] = place = places[part_of[i]] + ranks[i] if is_dealt else i
            prefetch(entries, 2 * place + 16)  # too many streams for the hardware to follow
            entries[2 * place] = keys[i]
            entries[2 * place + 1] = (rows[i] + 1) & 0xFFFFFFFF | (
                sources[i] if sources else i
            ) << 32
            if scales:
                entry_scales[place] = scales[i]


@kernel
def deal(crew: Crew, parts: Parts, joined: Joined, finder: Finder, workspace: Workspace) -> int:
    """Fill `parts`, and return whether there was room for it."""
    count, threads, bits = joined.count, crew.helpers + 1, 0
    shares = count * (2 + joined.dim // 16) // _LEAST_SHARED_WORK if crew.helpers else 0
    size = min(_PART_SIZE, 1 + _PART_FLOATS // (joined.dim + 1))
    wanted = max(-(-count // size), min(shares, 4 * threads)) if parts.cut else 1
    while (1 << bits) < wanted and bits < _MAX_BITS:
        bits += 1
    parts.bits, parts.count = bits, 2 << bits if bits else 1
    parts.chunks = min(1 + count // _BLOCK, 8 * threads) if bits and crew.helpers else 1
    parts.starts = take_int64s(workspace, parts.count + 1)
    parts.hot_keys = take_int64s(workspace, 1 << bits)
    parts.places = take_int64s(workspace, parts.chunks * parts.count)
    parts.entries, parts.ranks = take_int64s(workspace, 2 * count), take_int32s(workspace, count)
    parts.part_of = cast(take_bytes(workspace, 2 * count), np.uint16)
    parts.scales = take_floats(workspace, count) if joined.scales else null(np.float32)
    if is_short(workspace):
        return 0
    parts.starts[0] = 0
    largest = call(parts.cut, crew, parts, finder.keys, count) if bits else count
    parts.starts[parts.count] = count
    # A smaller part may have the sparser table.
    table = 1 << max(_table_bits(largest), _table_bits(min(largest, _SPARSE_BELOW - 1)))
    parts.list_size = largest + 1
    parts.scratch_size = _LISTS * parts.list_size + table + 16
    parts.scratch = take_int32s(workspace, threads * parts.scratch_size)
    if is_short(workspace):
        return 0
    share(crew, _write_entries, parts.chunks, 1, parts, joined, finder)
    return 1
