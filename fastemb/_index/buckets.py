"""The hash index from key to row number.

A bucket is one cache line of 16 words: five keys, their five row numbers, and a status word. The
status holds five occupancy bits, so no key value is reserved, and above them the number of keys
that passed this bucket because it was full, so removal needs no tombstones.

A key's home is its hash scaled to the number of buckets, so keys lie in the order of their hashes.
That lets the index grow in place and in pieces: the highest hashes move out to their new homes
first, and a `boundary` says which have.
"""

from typing import Any

import numpy as np

from fastemb._checks import MAX_INT64, Int64s
from fastemb._jit import (
    GRAIN,
    Crew,
    Int64Ptr,
    Pointer,
    PythonOnly,
    Struct,
    Task,
    UInt32Ptr,
    advance,
    cast,
    cell,
    fetch_add,
    fetch_or,
    inline,
    kernel,
    move_bytes,
    on_stack,
    prefetch,
    share,
    struct,
    threads_for,
)
from fastemb._jit.cpu import multiply_high, trailing_zeros
from fastemb._jit.lanes import equal_words
from fastemb._keys.mixing import HASH_BITS, HASHES, random_salt, scatter
from fastemb._memory.region import Region, zeros
from fastemb._records.schema import ABSENT

MAX_ROWS = 2**32 - 1
BUCKET_KEYS, BUCKET_WORDS = 5, 16
EVERY_KEY = (-MAX_INT64 - 1, MAX_INT64)

_ROWS, _STATUS = 10, 15
_OCCUPIED = (1 << BUCKET_KEYS) - 1
_PASSED = 1 << 8
_AHEAD = 48
_FIND_BLOCK = 2048  # keys
_HOMES = _FIND_BLOCK + _AHEAD
_BLOCK = 512  # buckets
_BLOCK_KEYS = _BLOCK * BUCKET_KEYS + 1

# Above this load too many keys lie outside their home. Growth has to be over by the second.
_GROW_AT, _MAX_LOAD = 0.68, 0.75
_GROWTH, _DOUBLE_BELOW = 1.3, 1 << 17  # so 17 to 25 bytes a key, once the index is 8 MiB
_LEAST_PIECE = 1 << 13  # buckets
# Probes do not wrap around; they run on into spare buckets. A small index has one for each of its
# own. In a large one, 20,000 keys would have to crowd the very end of a salted hash.
_MOST_SPARE = 4096


def _words_for(buckets: int) -> int:
    return (buckets + min(buckets, _MOST_SPARE) + 1) * BUCKET_WORDS


@struct
class HashIndex(Struct):
    words: UInt32Ptr
    buckets: int  # for hashes from the boundary on
    buckets_before: int  # for those below it
    boundary: int
    salt: int
    _moving: PythonOnly[Any]  # room for the keys of one piece

    def __init__(self, keys: int = 0) -> None:
        buckets = 1 + int(keys / (BUCKET_KEYS * _GROW_AT))
        super().__init__(words=Region(np.uint32, _words_for(buckets)), salt=random_salt())
        self.buckets = self.buckets_before = buckets
        self._moving = None

    @property
    def nbytes(self) -> int:
        return 4 * BUCKET_WORDS * self.buckets

    @property
    def capacity(self) -> int:
        """How many keys it may hold before `reserve` has more to do."""
        if not self.boundary:
            return int(BUCKET_KEYS * _GROW_AT * self.buckets)
        load = _MAX_LOAD - (_MAX_LOAD - _GROW_AT) * self.boundary / HASHES
        return int(BUCKET_KEYS * load * self.buckets_before)

    def reserve(self, keys: int, present: int) -> None:
        """Make room for `keys` in all, by moving about ten keys for each one that is new."""
        while keys > self.capacity:
            if not self.boundary:
                growth = 2 if self.buckets < _DOUBLE_BELOW else _GROWTH
                buckets = 1 + int(max(self.buckets * growth, keys / (BUCKET_KEYS * _GROW_AT)))
                self.words.reserve(_words_for(buckets))
                boundary = HASHES if present else 0
                self.set(buckets_before=self.buckets, buckets=buckets, boundary=boundary)
                continue
            load = keys / (BUCKET_KEYS * self.buckets_before)
            due = self.boundary - int(HASHES * (_MAX_LOAD - load) / (_MAX_LOAD - _GROW_AT))
            least = HASHES * _LEAST_PIECE // self.buckets_before
            self._move_down_to(max(0, self.boundary - min(max(due, least), 4 * least)))

    @staticmethod
    def compile_growth() -> None:
        _move_piece.symbol()

    def _move_down_to(self, boundary: int) -> None:
        buckets = self.buckets_before * (self.boundary - boundary) // HASHES
        room = BUCKET_KEYS * (buckets + min(self.buckets_before, _MOST_SPARE) + 2)
        if self._moving is None or self._moving.shape[1] < room:
            self._moving = zeros(2 * room, np.int64, is_sparse=True).reshape(2, room)
        listing = Listing.of(self, self._moving, (boundary, self.boundary), EVERY_KEY, takes=True)
        _move_piece(threads_for(8 * buckets), listing)
        if not boundary:
            self._moving = None

    def entries(
        self, room: int, hashes: tuple[int, int] = (0, HASHES), keys: tuple[int, int] = EVERY_KEY
    ) -> tuple[Int64s, Int64s]:
        """Return, in no order, the keys and rows in a half-open range of hashes and a closed one of
        keys. `room` is a guess at their number; a low one costs a second pass."""
        threads = threads_for(self.buckets * (hashes[1] - hashes[0]) // HASHES)
        while True:
            found = np.empty((2, room), np.int64)
            list_entries(threads, listing := Listing.of(self, found, hashes, keys))
            if listing.found <= room:
                return found[0, : listing.found], found[1, : listing.found]
            room = listing.found


@struct
class Listing(Struct):
    """Entries to list, while there is `room`. `found` counts them all."""

    index: HashIndex
    low_hash: int
    high_hash: int  # not included
    low_key: int
    high_key: int  # included
    takes: bool  # them out of the index
    keys: Int64Ptr
    rows: Int64Ptr
    room: int
    found: int

    @classmethod
    def of(
        cls,
        index: HashIndex,
        out: Int64s,
        hashes: tuple[int, int],
        keys: tuple[int, int],
        takes: bool = False,
    ) -> "Listing":
        listing = cls(index=index, keys=out[0], rows=out[1], room=out.shape[1], takes=takes)
        (listing.low_hash, listing.high_hash), (listing.low_key, listing.high_key) = hashes, keys
        return listing


@inline
def _layout_of(index: HashIndex) -> tuple[int, int, int]:
    """Copy what places a hash into registers, since any store might have changed the struct."""
    return index.boundary, index.buckets_before << 64 - HASH_BITS, index.buckets << 64 - HASH_BITS


@inline
def _home(layout: tuple[int, int, int], hashed: int) -> int:
    """Return the first word of a hash's first bucket."""
    boundary, before, after = layout
    return multiply_high(hashed, before if hashed < boundary else after) * BUCKET_WORDS


@inline
def _hits(bucket: Pointer, key: int) -> int:
    return equal_words(bucket, key) & bucket[_STATUS] & _OCCUPIED


@kernel
def find(index: HashIndex, keys: Int64Ptr, count: int, rows: Int64Ptr) -> int:
    """Set each key's row, or ABSENT, and return how many are absent."""
    words, salt, layout = index.words, index.salt, _layout_of(index)
    homes, later = on_stack(np.int64, _HOMES), on_stack(np.int64, _FIND_BLOCK)
    absent = 0
    for start in range(0, count, _FIND_BLOCK):
        size = min(_FIND_BLOCK, count - start)
        block, found, pending = advance(keys, start), advance(rows, start), 0
        # Hashed apart: the shorter the loop below, the more of its cache misses overlap.
        for i in range(size):
            homes[i] = _home(layout, scatter(block[i], salt))
        for i in range(size, size + _AHEAD):
            homes[i] = 0
        for i in range(min(_AHEAD, size)):
            prefetch(words, homes[i])
        for i in range(size):
            prefetch(words, homes[i + _AHEAD])
            bucket = advance(words, homes[i])
            hits = _hits(bucket, block[i])
            if hits:
                found[i] = bucket[_ROWS + trailing_zeros(hits)]
            else:  # it may lie further on
                found[i], later[pending] = ABSENT, i
                pending += 1
        while pending:
            left = 0
            for j in range(pending):
                i = later[j]
                goes_on = words[homes[i] + _STATUS] >= _PASSED
                homes[i] += BUCKET_WORDS * goes_on
                prefetch(words, homes[i])
                later[left] = i
                left += goes_on
            absent, pending = absent + pending - left, 0
            for j in range(left):
                i = later[j]
                bucket = advance(words, homes[i])
                hits = _hits(bucket, block[i])
                found[i] = bucket[_ROWS + trailing_zeros(hits | 1 << BUCKET_KEYS)] | -(hits == 0)
                later[pending] = i
                pending += hits == 0
    return absent


@kernel
def insert(task: Task, index: HashIndex, keys: Int64Ptr, rows: Int64Ptr) -> None:
    """Add distinct keys, none of which is there yet. Other threads may be adding others."""
    words, salt, layout = index.words, index.salt, _layout_of(index)
    for i in range(task.first, task.last):
        if i + _AHEAD < task.last:
            prefetch(words, _home(layout, scatter(keys[i + _AHEAD], salt)))
        bucket = advance(words, _home(layout, scatter(keys[i], salt)))
        while True:
            vacant = _OCCUPIED & ~bucket[_STATUS]
            if not vacant:
                fetch_add(advance(bucket, _STATUS), _PASSED)
                bucket = advance(bucket, BUCKET_WORDS)
                continue
            entry = trailing_zeros(vacant)
            if not fetch_or(advance(bucket, _STATUS), 1 << entry) & 1 << entry:
                cast(bucket, np.int64)[entry], bucket[_ROWS + entry] = keys[i], rows[i]
                break


@kernel
def erase(task: Task, index: HashIndex, keys: Int64Ptr) -> None:
    """Remove distinct keys, all of which are there."""
    words, salt, layout = index.words, index.salt, _layout_of(index)
    for i in range(task.first, task.last):
        if i + _AHEAD < task.last:
            prefetch(words, _home(layout, scatter(keys[i + _AHEAD], salt)))
        word, hit = _home(layout, scatter(keys[i], salt)), 0
        while not hit:
            hit = _hits(advance(words, word), keys[i])
            fetch_add(advance(words, word + _STATUS), -hit if hit else -_PASSED)
            word += BUCKET_WORDS


@kernel
def _list_buckets(task: Task, listing: Listing, first_bucket: int) -> None:
    words, salt, layout = listing.index.words, listing.index.salt, _layout_of(listing.index)
    low_key, high_key, takes = listing.low_key, listing.high_key, listing.takes
    low_hash, high_hash = listing.low_hash, listing.high_hash
    keys, places = on_stack(np.int64, _BLOCK_KEYS), on_stack(np.int64, _BLOCK_KEYS)
    for start in range(first_bucket + task.first, first_bucket + task.last, _BLOCK):
        count = kept = 0
        for number in range(start, min(start + _BLOCK, first_bucket + task.last)):
            bucket = advance(words, number * BUCKET_WORDS)
            status = bucket[_STATUS]
            for entry in range(BUCKET_KEYS):
                key = cast(bucket, np.int64)[entry]
                places[count] = number * BUCKET_WORDS + entry
                count += status >> entry & (low_key <= key) & (key <= high_key)
        for j in range(count):
            word, entry = places[j] & -BUCKET_WORDS, places[j] % BUCKET_WORDS
            key = cast(advance(words, word), np.int64)[entry]
            hashed = scatter(key, salt)
            if low_hash <= hashed < high_hash:
                keys[kept], places[kept] = key, words[word + _ROWS + entry]
                kept += 1
                if takes:
                    fetch_add(advance(words, word + _STATUS), -(1 << entry))
                    for passed in range(_home(layout, hashed), word, BUCKET_WORDS):
                        fetch_add(advance(words, passed + _STATUS), -_PASSED)
        place = fetch_add(cell(listing, "found"), kept)
        if place + kept <= listing.room:
            move_bytes(advance(listing.keys, place), keys, 8 * kept)
            move_bytes(advance(listing.rows, place), places, 8 * kept)


@kernel
def list_entries(crew: Crew, listing: Listing) -> None:
    words, layout = listing.index.words, _layout_of(listing.index)
    first, last = _home(layout, listing.low_hash), _home(layout, listing.high_hash - 1)
    while words[last + _STATUS] >= _PASSED:
        last += BUCKET_WORDS
    listing.found, buckets = 0, (last - first) // BUCKET_WORDS + 1
    share(crew, _list_buckets, buckets, _BLOCK, listing, first // BUCKET_WORDS)


@kernel
def _move_piece(crew: Crew, listing: Listing) -> None:
    list_entries(crew, listing)
    listing.index.boundary = listing.low_hash
    share(crew, insert, listing.found, GRAIN, listing.index, listing.keys, listing.rows)
