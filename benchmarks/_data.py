"""Seeded keys, batches and gradients. NumPy only: the peers' environments import this too."""

import numpy as np

BATCHES = 8  # in rotation, so that a batch's rows have left the cache when it returns
DISTRIBUTIONS = ("zipf", "uniform")
ZIPF_EXPONENT = 1.05


def scramble(numbers: np.ndarray) -> np.ndarray:
    """Map row numbers to random-looking 64-bit keys, one to one (the SplitMix64 finalizer)."""
    x = numbers.astype(np.uint64) + np.uint64(0x1234_5678_9ABC_DEF1)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).view(np.int64)


def draw_rows(distribution: str, rows: int, size: int, seed: int = 0) -> np.ndarray:
    """Return ``(BATCHES, size)`` row numbers; Zipf's ranks are scattered over the rows."""
    rng = np.random.default_rng(seed)
    if distribution == "uniform":
        return rng.integers(0, rows, (BATCHES, size))
    mass = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -ZIPF_EXPONENT)
    ranks = np.searchsorted(mass, rng.random((BATCHES, size)) * mass[-1])
    return rng.permutation(rows)[ranks]


def gradients(count: int, dim: int) -> np.ndarray:
    """Return small multiples of 1/1024, whose float32 sums are exact in any order."""
    whole = np.random.default_rng(1).integers(-127, 128, (count, dim), dtype=np.int8)
    return whole * np.float32(1 / 1024)
