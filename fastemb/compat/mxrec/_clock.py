"""When each key was last looked up, for ``max_cold_secs``."""

import time

import numpy as np

from fastemb import Table

_SPLIT = 4096  # a time is stored as divmod(seconds, _SPLIT): one float32 would be off by a minute


class LookupClock:
    """Wall-clock times by key, kept in a ``Table`` so that a checkpoint can hold them."""

    def __init__(self, max_cold_secs: int, times: Table) -> None:
        self.max_cold_secs, self.times = max_cold_secs, times

    def touch(self, keys: np.ndarray) -> None:
        now = np.array(divmod(time.time(), _SPLIT), np.float32)
        self.times.assign(keys, np.broadcast_to(now, (*keys.shape, 2)))

    def evict(self, table: Table) -> int:
        """Remove the cold keys from ``table``, and return how many rows that freed."""
        stored = table.keys()
        self.touch(stored[~self.times.contains(stored)])  # rows that came without a lookup
        seen = self.times.retrieve()
        looked_up = seen.values.astype(np.float64) @ [_SPLIT, 1.0]
        cold = seen.keys[np.floor(time.time() - looked_up) > float(self.max_cold_secs)]
        self.times.remove(cold)
        return table.remove(cold)
