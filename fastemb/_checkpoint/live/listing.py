"""List a directory in key order, a range of keys at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from fastemb._checks import MAX_INT64, Int64s
from fastemb._kernels.index import BUCKET_KEYS, BUCKET_WORDS, scan
from fastemb._kernels.threads import Team
from fastemb._store.directory import Directory

_RANGE_KEYS = 1 << 20
_MOST_RANGES = 24  # each costs a pass over the index, so huge tables get larger ones
_SLICE_BITS = 14
_SAMPLE = 1 << 14
_EVERY_KEY = (-MAX_INT64 - 1, MAX_INT64)


def range_size(count: int) -> int:
    return max(_RANGE_KEYS, -(-count // _MOST_RANGES))


def in_key_order(
    directory: Directory, count: int, since: int | None
) -> Iterator[tuple[Int64s, Int64s]]:
    """Yield the `count` keys, with their rows, that changed after the epoch `since`; or all."""
    if not count:
        return
    since = None if count == len(directory) else since
    ranges = -(-count // range_size(count))
    for low, high in _ranges(directory, ranges, since):
        yield _sort(_within(directory, low, high, since, count // ranges * 5 // 4))


def _ranges(directory: Directory, ranges: int, since: int | None) -> list[tuple[int, int]]:
    """Split the keys about evenly. The index is hashed, so its first buckets are a fair sample."""
    sample = np.empty(0, np.int64)
    slices = _slices(directory, *_EVERY_KEY, since)
    while ranges > 1 and len(sample) < _SAMPLE and (found := next(slices, None)):
        sample = np.concatenate([sample, found[0]])
    sample.sort()
    cuts = {int(sample[len(sample) * number // ranges]) for number in range(1, ranges)}
    edges = sorted({_EVERY_KEY[0], *cuts, _EVERY_KEY[1] + 1})
    return [(low, above - 1) for low, above in itertools.pairwise(edges)]


def _within(
    directory: Directory, low: int, high: int, since: int | None, room: int
) -> list[Int64s]:
    if since is None:
        with Team(len(directory)) as threads:
            return list(directory.scan(threads, low, high, room))
    found = zip(*_slices(directory, low, high, since), strict=True)
    return [np.concatenate(arrays) for arrays in found]


def _slices(
    directory: Directory, low: int, high: int, since: int | None
) -> Iterator[tuple[Int64s, Int64s]]:
    """Yield the matching keys and rows of a few buckets at a time."""
    index = directory.index
    bits = min(index.bits, _SLICE_BITS)
    room = BUCKET_KEYS << bits
    keys, rows = np.empty(room, np.int64), np.empty(room, np.int64)
    for start in range(0, BUCKET_WORDS << index.bits, BUCKET_WORDS << bits):
        buckets, found = index._replace(words=index.words[start:], bits=bits), np.zeros(1, np.int64)
        scan(1, 1, 1, buckets, low, high, keys, rows, room, found)
        chosen = np.arange(found[0])
        if since is not None:
            chosen = np.flatnonzero(directory.stamps.array.take(rows[: found[0]]) > since)
        yield keys[chosen], rows[chosen]


def _sort(pair: list[Int64s]) -> tuple[Int64s, Int64s]:
    """Sort keys and rows by key. It empties `pair`, to free each array as soon as it can."""
    order = sorting_order(pair[0])
    return pair.pop(0).take(order), pair.pop().take(order)


def sorting_order(keys: Int64s) -> Int64s:
    """Return ``argsort(keys)`` much faster, by sorting leading bits joined to positions."""
    if len(keys) < 2:
        return np.arange(len(keys))
    low, position_bits = keys.min(), (len(keys) - 1).bit_length()
    dropped = max(0, (int(keys.max()) - int(low)).bit_length() + position_bits - 64)
    packed = (keys - low).view(np.uint64)
    packed >>= np.uint64(dropped)
    packed <<= np.uint64(position_bits)
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    mask, is_tied = np.uint64((1 << position_bits) - 1), np.zeros(len(keys), np.bool_)
    if dropped:
        is_tied[1:] = (packed[1:] ^ packed[:-1]) <= mask
        is_tied[:-1] |= is_tied[1:]
    packed &= mask
    order = packed.view(np.int64)
    tied = order[is_tied]
    order[is_tied] = tied[np.argsort(keys[tied])]
    return order
