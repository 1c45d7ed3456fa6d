"""Finds the features whose values hardly ever recur, in a fixed amount of memory.

A feature's hashes are spread over bins, and each bin keeps its least. Only a new value can lower
that, so the mean of the minima tells the number of distinct values to within about 3%.
"""

import numpy as np

from fastemb._jit import Pointer, inline

_BINS = 1024
_EMPTY_BIN = 2**32 - 1
_TELLING_VALUES = 200
_DISTINCT_SHARE = 0.85


class Recurrence:
    def __init__(self, features: int) -> None:
        self.minima = np.full(features * _BINS, _EMPTY_BIN, np.uint32)
        self.counts = np.zeros(features, np.int64)

    def rare_features(self) -> list[int]:
        per_bin = np.maximum(self.counts, 1) * _DISTINCT_SHARE / _BINS
        mean_at_limit = -np.expm1(-per_bin) / per_bin
        means = self.minima.reshape(-1, _BINS).mean(axis=1) / _EMPTY_BIN
        return np.flatnonzero((means < mean_at_limit) & (self.counts >= _TELLING_VALUES)).tolist()


@inline
def note_key(minima: Pointer, counts: Pointer, feature: int, code: int, is_filled: bool) -> None:
    place = feature * _BINS + (code & (_BINS - 1))
    rank = code >> 32 & _EMPTY_BIN
    if rank < minima[place]:
        minima[place] = rank
    counts[feature] += is_filled
