"""The time and memory of `top_k`."""

import numpy as np

import fastemb

from ._data import scramble
from ._processes import require_memory_readings, reset_peak, resident_bytes
from ._steps import SMALL, Benchmark, require, sweep
from ._targets import Target, tracked

MEMORY = Target(at_most=64)
_ROWS, _DIM, _K = 20_000 if SMALL else 1_000_000, 64, 20
_PIECE = 4096  # rows, so that filling a table leaves no freed memory for a search to reuse


def _require_top_k() -> None:
    require(hasattr(fastemb.Table, "top_k"), "this version has no top_k")


def _normal(rows: int, dim: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)


def _random_table(rows: int, dim: int, dtype: str = "float32") -> "fastemb.Table":
    table = fastemb.Table(dim, dtype=dtype)
    for start in range(0, rows, _PIECE):
        keys = scramble(np.arange(start, min(start + _PIECE, rows)))
        table.assign(keys, _normal(len(keys), dim, seed=start + 1))
    return table


def memory_beyond_result(rows: int, dim: int, queries: int, k: int) -> float:
    """Return the MB by which a table's first search raises the peak, less its result."""
    matrix = _normal(queries, dim, seed=0)
    _random_table(2 * _PIECE, dim).top_k(matrix, 1)  # loads the kernels
    table = _random_table(rows, dim)
    reset_peak()
    before = resident_bytes()
    found = table.top_k(matrix, k)
    result = found.keys.nbytes + found.scores.nbytes + found.counts.nbytes
    return max(0, resident_bytes(peak=True) - before - result) / 1e6


class TopK(Benchmark):
    params = (sweep(16, 1, 256), sweep("float32", "bfloat16"))
    param_names = ("queries", "dtype")

    def setup(self, queries: int, dtype: str) -> None:
        _require_top_k()
        self.table, self.queries = _random_table(_ROWS, _DIM, dtype), _normal(queries, _DIM, 0)
        self.time_cosine(queries, dtype)

    def time_dot(self, queries: int, dtype: str) -> None:
        self.table.top_k(self.queries, _K)

    def time_cosine(self, queries: int, dtype: str) -> None:
        self.table.top_k(self.queries, _K, metric="cosine")


class TopKMemory(Benchmark):
    params = (sweep(_K, 20_000),)
    param_names = ("k",)

    def setup(self, k: int) -> None:
        _require_top_k()
        require_memory_readings()

    @tracked("MB beyond the result", at_most=MEMORY.at_most)
    def track_memory(self, k: int) -> float:
        return memory_beyond_result(_ROWS, _DIM, 256, k)
