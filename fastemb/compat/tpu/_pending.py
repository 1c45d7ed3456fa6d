"""The ``gradient_accumulators`` of a table: loaded gradients that wait for the next step."""

import numpy as np

from fastemb.compat.tpu._shards import ids_of, locate

_EMPTY_BITS = 1  # the TPU marks "nothing pending" with the float32 of this bit pattern


class PendingGradients:
    """Holds only the rows that differ from the TPU's empty mark, so usually none."""

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self.clear()

    def __bool__(self) -> bool:
        return len(self._ids) > 0

    def clear(self) -> None:
        self._ids = np.empty(0, np.int64)
        self._bits = np.empty((0, self._dim), np.uint32)

    def load(self, shard: range, accumulators: np.ndarray | None) -> None:
        """Replace what is pending for ``shard``; None leaves nothing pending there."""
        inside, _ = locate(self._ids, shard)
        ids, bits = self._ids[~inside], self._bits[~inside]
        if accumulators is not None:
            loaded = accumulators.view(np.uint32)
            marked = (loaded != _EMPTY_BITS).any(axis=1)
            ids = np.concatenate([ids, ids_of(shard)[marked]])
            bits = np.concatenate([bits, loaded[marked]])
        self._ids, self._bits = ids, bits

    def retrieve(self, shard: range) -> np.ndarray:
        bits = np.full((len(shard), self._dim), _EMPTY_BITS, np.uint32)
        inside, positions = locate(self._ids, shard)
        bits[positions] = self._bits[inside]
        return bits.view(np.float32)

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that have a gradient pending, and those gradients."""
        grads = np.where(self._bits == _EMPTY_BITS, np.uint32(0), self._bits).view(np.float32)
        pending = grads.any(axis=1)
        return self._ids[pending], grads[pending]
