"""Which shard a key belongs to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastemb._checks import Int64s, as_keys, check_int
from fastemb._jit import inline
from fastemb._keys.murmur import fmix64


def shard_of(keys: ArrayLike, num_shards: int) -> Int64s:
    """Return each key's shard: MurmurHash3's 64-bit finalizer of its bits, modulo `num_shards`.

    Parameters
    ----------
    keys : array_like of int
        In any shape.
    num_shards : int
        At least 1.

    Returns
    -------
    numpy.ndarray
        int64 from 0 to ``num_shards - 1``, in the shape of `keys`.

    Examples
    --------
    >>> shard_of([0, 1, 2, -1], 3).tolist()
    [0, 2, 0, 1]
    """
    array = as_keys("keys", keys)
    count = check_int("num_shards", num_shards, low=1)
    return shard_of_key(array.reshape(-1), count).reshape(array.shape)


@inline
def shard_of_key(key: Any, num_shards: int) -> Any:
    """`shard_of` without checks: of one int64 in a kernel, or of an int64 array in Python."""
    bits, count = fmix64(np.uint64(key)), np.uint64(num_shards)
    bits -= bits // count * count  # NumPy vectorises division by a constant, but not remainder
    return np.int64(bits)


def check_shard(num_shards: Any, shard_id: Any) -> tuple[int, int]:
    count = check_int("num_shards", num_shards, low=1)
    return count, check_int("shard_id", shard_id, high=count - 1)
