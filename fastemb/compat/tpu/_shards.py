"""Which ids a shard holds, and where they stand in its arrays."""

import numpy as np

from fastemb._keys import check_shard


def shard_range(vocabulary_size: int, strategy: str, num_shards: int, shard_id: int) -> range:
    """The ids of a shard. The first ``vocabulary_size % num_shards`` shards get one more.

    >>> [list(shard_range(7, "div", 3, i)) for i in range(3)]
    [[0, 1, 2], [3, 4], [5, 6]]
    >>> [list(shard_range(7, "mod", 3, i)) for i in range(3)]
    [[0, 3, 6], [1, 4], [2, 5]]
    """
    num_shards, shard_id = check_shard(num_shards, shard_id)
    if strategy == "mod":
        return range(shard_id, vocabulary_size, num_shards)
    size, larger = divmod(vocabulary_size, num_shards)
    start = shard_id * size + min(shard_id, larger)
    return range(start, start + size + (shard_id < larger))


def ids_of(shard: range) -> np.ndarray:
    return np.arange(len(shard), dtype=np.int64) * shard.step + shard.start


def locate(ids: np.ndarray, shard: range) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the ``ids`` that are in ``shard``, and the positions of those within it."""
    positions, remainders = np.divmod(ids - shard.start, shard.step)
    inside = (remainders == 0) & (positions >= 0) & (positions < len(shard))
    return inside, positions[inside]
