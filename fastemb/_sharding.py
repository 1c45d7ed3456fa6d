"""Which shard a key belongs to. Stored checkpoints depend on this, so it must never change."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastemb._checks import Int64s, as_keys, check_int


def shard_of(keys: ArrayLike, num_shards: int) -> Int64s:
    """Return each key's shard, from 0 to ``num_shards - 1``, in the shape of `keys`.

    The shard is MurmurHash3's 64-bit finalizer of the key's bits, modulo `num_shards`.

    Examples
    --------
    >>> shard_of([0, 1, 2, -1], 3).tolist()
    [0, 2, 0, 1]
    """
    array = as_keys("keys", keys)
    count = np.uint64(check_int("num_shards", num_shards, low=1))
    bits = array.reshape(-1).astype(np.uint64)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits ^= bits >> np.uint64(33)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(33)
    bits -= bits // count * count  # NumPy vectorises division by a constant, but not remainder
    return bits.view(np.int64).reshape(array.shape)


def check_shard(num_shards: Any, shard_id: Any) -> tuple[int, int]:
    count = check_int("num_shards", num_shards, low=1)
    return count, check_int("shard_id", shard_id, high=count - 1)
