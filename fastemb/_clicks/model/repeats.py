"""Merges repeated keys before the table sees them.

Nine in ten keys of a click log repeat one nearby, and all are hashes already. For such keys one
plain hash table is several times quicker than the engine's grouping, which must suit any.
"""

from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from fastemb._jit import array_kernel, data_of, inline, prefetch

_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_AHEAD = 48


def merge_repeats(first: int, keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], Any]:
    """Return `first` and then the distinct `keys`, and each key's place among them."""
    distinct, index = np.empty(len(keys) + 1, np.int64), np.empty(len(keys), np.int32)
    distinct[0], bits = first, max(len(keys) * 3 // 2, 1).bit_length()
    count = _merge(keys, bits, np.zeros(1 << bits, np.int32), distinct, index)
    return distinct[:count], index


@inline
def _slot_of(key: int, bits: int) -> int:
    return int64(np.uint64(key) * _SCATTER >> np.uint64(64 - bits))


@array_kernel
def _merge(key_array: Any, bits: int, slot_array: Any, distinct_array: Any, out: Any) -> int:
    keys, distinct, index = data_of(key_array), data_of(distinct_array), data_of(out)
    slots, mask, count = data_of(slot_array), len(slot_array) - 1, 1  # a key's place, or 0
    for cell in range(len(key_array)):
        prefetch(slots, _slot_of(keys[min(cell + _AHEAD, len(key_array) - 1)], bits))
        key, slot = keys[cell], _slot_of(keys[cell], bits)
        while slots[slot] and distinct[slots[slot]] != key:
            slot = (slot + 1) & mask
        if not slots[slot]:
            slots[slot], distinct[count] = count, key
            count += 1
        index[cell] = slots[slot]
    return count
