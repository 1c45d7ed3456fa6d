"""Put keys in order."""

import numpy as np

from fastemb._checks import Int64s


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
