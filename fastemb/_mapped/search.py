"""Find keys in the mapped files of a chain.

A *run* is the sorted keys of one file, and a *layer* is a run for each shard. The newest layer that
has a key decides its fate. Nothing read from a file is trusted: a search stays inside its run, a
key is compared before its row is given, and every loop has a fixed bound.
"""

from typing import Any

import numpy as np

from fastemb._format.hash_index import (
    BUCKET_ENTRIES,
    EMPTY,
    MAX_PROBES,
    hash_of,
    home_bucket,
)
from fastemb._jit import (
    Int64Ptr,
    Kernel,
    PythonOnly,
    Struct,
    UInt32Ptr,
    advance,
    inline,
    kernel,
    on_stack,
    prefetch,
    struct,
    struct_at,
)
from fastemb._jit.lanes import lane_numbers, least_lane, load, where
from fastemb._keys import shard_of_key
from fastemb._records.schema import ABSENT

_BLOCK = 1024  # keys that go through the layers together
_AHEAD = 24  # keys between a prefetch and its use
_IN_STEP = 64  # bisections that advance together, so that their cache misses overlap
_NOT_HERE = -1


@struct
class Run(Struct):
    """Of its `count` keys the first `stored` have rows, and the rest were removed."""

    keys: Int64Ptr
    count: int
    stored: int
    index: UInt32Ptr  # if it has one
    buckets: int
    tag_mask: int
    first_place: int  # of the first row, in bytes
    row_size: int
    places: Int64Ptr  # of each row, if they do not lie in order


@struct
class Layers(Struct):
    """Layer `n`, counting from the newest, is ``runs[edges[n]:edges[n + 1]]``."""

    runs: Int64Ptr  # their addresses
    edges: Int64Ptr
    count: int
    listed: PythonOnly[list[Run]]  # the runs themselves, which must outlive their addresses


@inline
def _run_for(runs: Int64Ptr, shards: int, key: int) -> int:
    return runs[shard_of_key(key, shards)] if shards > 1 else runs[0]


@inline
def _place(run: Run, number: int) -> int:
    if number >= run.stored:
        return ABSENT
    return run.places[number] if run.places else run.first_place + number * run.row_size


@kernel
def _bisect_layer(
    runs: Int64Ptr, shards: int, keys: Int64Ptr, pending: Int64Ptr, count: int, places: Int64Ptr
) -> int:
    """Look for ``keys[pending]``, leave in `pending` those not found, and return how many."""
    run_of, low, span = (
        on_stack(np.int64, _IN_STEP),
        on_stack(np.int64, _IN_STEP),
        on_stack(np.int64, _IN_STEP),
    )
    wanted, left = on_stack(np.int64, _IN_STEP), 0
    for start in range(0, count, _IN_STEP):
        size, longest = min(_IN_STEP, count - start), 0
        for j in range(size):
            wanted[j] = keys[pending[start + j]]
            run_of[j] = _run_for(runs, shards, wanted[j])
            low[j], span[j] = 0, struct_at(run_of[j], Run).count
            longest = max(longest, span[j])
        while longest > 1:
            longest -= longest >> 1
            for j in range(size):
                sorted_keys, half = struct_at(run_of[j], Run).keys, span[j] >> 1
                low[j] += half * np.int64(sorted_keys[low[j] + half] <= wanted[j])
                span[j] -= half
                prefetch(sorted_keys, low[j] + (span[j] >> 1))
        for j in range(size):
            run = struct_at(run_of[j], Run)
            if span[j] and run.keys[low[j]] == wanted[j]:
                places[pending[start + j]] = _place(run, low[j])
            else:
                pending[left] = pending[start + j]
                left += 1
    return left


@inline
def _bisect(keys: Int64Ptr, first: int, last: int, key: int) -> int:
    end = last
    while first < last:
        middle = (first + last) >> 1
        if keys[middle] < key:
            first = middle + 1
        else:
            last = middle
    return first if first < end and keys[first] == key else _NOT_HERE


@kernel
def _number_of(run: Run, key: int) -> int:
    """The whole search of an indexed run, for the few keys that its first guess does not settle."""
    hashed = hash_of(key)
    bucket, tag = home_bucket(hashed, run.buckets), np.int64(hashed) & run.tag_mask
    for _ in range(min(MAX_PROBES, run.buckets)):
        for j in range(BUCKET_ENTRIES):
            entry = run.index[bucket * BUCKET_ENTRIES + j]
            if entry == EMPTY:
                return _NOT_HERE
            number = entry ^ tag
            if number < run.count and run.keys[number] == key:
                return number
        bucket = bucket + 1 if bucket + 1 < run.buckets else 0
    number = _bisect(run.keys, 0, run.stored, key)
    return number if number != _NOT_HERE else _bisect(run.keys, run.stored, run.count, key)


@inline
def _fields(address: int) -> tuple[Any, ...]:
    run = struct_at(address, Run)
    return run.keys, run.count, run.index, run.buckets, run.tag_mask


def _prober(is_sharded: bool) -> Kernel:
    def probe_layer(
        runs: Int64Ptr, shards: int, keys: Int64Ptr, pending: Int64Ptr, count: int, places: Int64Ptr
    ) -> int:
        """The same by index, in three stages: fetch a bucket, fetch its best key, compare."""
        run_of, bucket_at = on_stack(np.int64, _BLOCK), on_stack(np.int64, _BLOCK)
        tags, guesses, left = on_stack(np.uint32, _BLOCK), on_stack(np.uint32, _BLOCK), 0
        only, fields = runs[0], _fields(runs[0])  # with one shard, these stay in registers
        for step in range(count + 2 * _AHEAD):
            if step < count:
                key = keys[pending[step]]
                if is_sharded:
                    run_of[step] = _run_for(runs, shards, key)
                _, _, index, buckets, mask = _fields(run_of[step]) if is_sharded else fields
                hashed = hash_of(key)
                tags[step] = np.int64(hashed) & mask
                bucket_at[step] = at = home_bucket(hashed, buckets) * BUCKET_ENTRIES
                prefetch(index, at)
            j = step - _AHEAD
            if 0 <= j < count:
                held, size, index, _, _ = _fields(run_of[j]) if is_sharded else fields
                entries = load(advance(index, bucket_at[j]), 0, BUCKET_ENTRIES) ^ tags[j]
                guess = least_lane(where(lane_numbers() < BUCKET_ENTRIES, entries, EMPTY))
                guesses[j] = guess
                prefetch(held, min(guess, size))
            j -= _AHEAD
            if j >= 0:
                held, size, index, _, _ = _fields(run_of[j]) if is_sharded else fields
                run = struct_at(run_of[j] if is_sharded else only, Run)
                i, number = pending[j], guesses[j]
                if number >= size and index[bucket_at[j] + BUCKET_ENTRIES - 1] == EMPTY:
                    number = _NOT_HERE
                elif number >= size or held[number] != keys[i]:
                    number = _number_of(run, keys[i])
                if number == _NOT_HERE:
                    pending[left] = i
                    left += 1
                else:
                    places[i] = _place(run, number)
        return left

    return Kernel(probe_layer, variant="sharded" if is_sharded else "whole")


_probe_shards, _probe_run = _prober(True), _prober(False)


@kernel
def find(layers: Layers, keys: Int64Ptr, count: int, places: Int64Ptr) -> int:
    """Give each key its row's place, or ABSENT, and return how many are absent."""
    pending, absent = on_stack(np.int64, _BLOCK), 0
    for start in range(0, count, _BLOCK):
        wanted, found = advance(keys, start), advance(places, start)
        left = size = min(_BLOCK, count - start)
        for i in range(size):
            pending[i], found[i] = i, ABSENT
        for layer in range(layers.count):
            runs = advance(layers.runs, layers.edges[layer])
            shards = layers.edges[layer + 1] - layers.edges[layer]
            if struct_at(runs[0], Run).index and shards == 1:
                left = _probe_run(runs, shards, wanted, pending, left, found)
            elif struct_at(runs[0], Run).index:
                left = _probe_shards(runs, shards, wanted, pending, left, found)
            else:
                left = _bisect_layer(runs, shards, wanted, pending, left, found)
        for i in range(size):
            absent += found[i] == ABSENT
    return absent
