"""Find keys in the sorted runs of a mapped checkpoint.

A layer is a set of runs, one for each shard. The first layer that has a key decides its fate.
"""

import functools

import numpy as np

from fastemb._kernels.index import ABSENT
from fastemb._kernels.launch import Kernel, share
from fastemb._kernels.pointers import Pointer, advance, inline, prefetch

FIRST_RUN, SHARDS, LONGEST = range(LAYER_FIELDS := 3)
KEYS_AT, LENGTH, VALUES_AT = range(RUN_FIELDS := 3)  # VALUES_AT is ABSENT for removed keys

_BLOCK = 64  # searches that advance in step, so that their cache misses overlap
SCRATCH = 5 * _BLOCK
_SHIFT = np.uint64(33)


@inline
def _shard_of(key: int, shards: int) -> np.int64:
    """`fastemb.shard_of`, for one key."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> _SHIFT)) * np.uint64(0xFF51AFD7ED558CCD)
    bits = (bits ^ (bits >> _SHIFT)) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.int64((bits ^ (bits >> _SHIFT)) % np.uint64(shards))


@functools.partial(Kernel, per_worker=True)
def search(
    task: int,
    worker: int,
    tasks: int,
    words: Pointer,
    layers: Pointer,
    layer_count: int,
    runs: Pointer,
    row_size: int,
    keys: Pointer,
    count: int,
    places: Pointer,
    scratch: Pointer,
) -> None:
    """Set `places` to the bytes from `words` to each key's row, or to ABSENT.

    A search stays inside its run even if the run is not sorted.
    """
    first, last = share(task, tasks, count)
    asker = advance(scratch, worker * SCRATCH)
    wanted, run_of = advance(asker, _BLOCK), advance(asker, 2 * _BLOCK)
    at, left = advance(asker, 3 * _BLOCK), advance(asker, 4 * _BLOCK)
    for start in range(first, last, _BLOCK):
        pending = min(_BLOCK, last - start)
        for j in range(pending):
            asker[j] = start + j
            wanted[j] = keys[start + j]
            places[start + j] = ABSENT
        for number in range(layer_count):
            layer = advance(layers, number * LAYER_FIELDS)
            for j in range(pending):
                shard = _shard_of(wanted[j], layer[SHARDS]) if layer[SHARDS] > 1 else 0
                run_of[j] = (layer[FIRST_RUN] + shard) * RUN_FIELDS
                at[j] = runs[run_of[j] + KEYS_AT]
                left[j] = runs[run_of[j] + LENGTH]
            longest = layer[LONGEST]
            while longest > 1:
                longest -= longest >> 1
                for j in range(pending):
                    half = left[j] >> 1
                    position = at[j] + half * np.int64(words[at[j] + half] <= wanted[j])
                    at[j] = position
                    left[j] -= half
                    prefetch(words, position + (left[j] >> 1))
            missed = 0
            for j in range(pending):
                run = advance(runs, run_of[j])
                if not left[j] or words[at[j]] != wanted[j]:
                    asker[missed] = asker[j]
                    wanted[missed] = wanted[j]
                    missed += 1
                elif run[VALUES_AT] != ABSENT:
                    places[asker[j]] = run[VALUES_AT] + (at[j] - run[KEYS_AT]) * row_size
            pending = missed
