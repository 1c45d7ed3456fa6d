"""Serving checkpoints: their size, and lookups in them beside a table in memory and torch.

Files go to the system's temporary folder; set TMPDIR to measure another disk.
"""

import importlib.util
import inspect
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np

import fastemb

from ._data import DISTRIBUTIONS, draw_rows, gradients, scramble
from ._steps import KEYS, ROWS, Benchmark, filled_table, median_ratio, require, sweep
from ._targets import tracked

_BAG = 16


def _timer(look_up: Callable[[Any], object], batches: Sequence[Any]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        for batch in batches:
            look_up(batch)
        return time.perf_counter() - start

    return seconds


class _InFolder(Benchmark):
    def setup(self, *_: object) -> None:
        require("serving" in inspect.signature(fastemb.save).parameters, "no serving checkpoints")
        self.folder = Path(tempfile.mkdtemp(prefix="fastemb-"))

    def teardown(self, *_: object) -> None:
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)


class ServingSize(_InFolder):
    """All the files of a table of dim 64, over its rows."""

    def _bytes_a_row(self, serving: str) -> float:
        fastemb.save(filled_table(64, "SGD"), self.folder, serving=serving)
        return sum(file.stat().st_size for file in self.folder.iterdir()) / ROWS

    @tracked("bytes a row", at_most=88)
    def track_int8(self) -> float:
        return self._bytes_a_row("int8")

    @tracked("bytes a row", at_most=52)
    def track_int4(self) -> float:
        return self._bytes_a_row("int4")


class MappedServing(_InFolder):
    """A mapped float32 serving chain against the same chain loaded. A delta has 1% of the rows."""

    params = (sweep(16, 64), sweep(*DISTRIBUTIONS))
    param_names = ("dim", "keys")

    def _ratio(self, dim: int, keys: str, links: int) -> float:
        table, rng, path = filled_table(dim, "SGD"), np.random.default_rng(0), None
        for link in range(links):
            if link:
                changed = scramble(rng.choice(ROWS, ROWS // 100, replace=False))
                table.apply_gradients(changed, gradients(len(changed), dim))
            base, path = path, self.folder / str(link)
            fastemb.save(table, path, base=base, serving="float32")
        batches = scramble(draw_rows(keys, ROWS, KEYS))
        mapped = fastemb.load(path, mmap=True)
        assert np.array_equal(mapped.lookup(batches[0]), table.lookup(batches[0]))
        return median_ratio(_timer(mapped.lookup, batches), _timer(table.lookup, batches))

    @tracked("x a lookup in memory", at_most=1.5)
    def track_one_link(self, dim: int, keys: str) -> float:
        return self._ratio(dim, keys, 1)

    @tracked("x a lookup in memory", at_most=3)
    def track_20_links(self, dim: int, keys: str) -> float:
        return self._ratio(dim, keys, 20)


class PooledInt8(_InFolder):
    """Summed bags of 16 from a loaded int8 table, given keys, against torch's, given row numbers.

    The result is the geometric mean over the grid's widths and key distributions.
    """

    @tracked("x the time of torch's embedding_bag_byte_rowwise_offsets", at_most=1)
    def track_pooled_lookup(self) -> float:
        require(importlib.util.find_spec("torch"), "needs torch")
        return statistics.geometric_mean(r for dim in sweep(16, 64, 128) for r in self.ratios(dim))

    def ratios(self, dim: int) -> list[float]:
        import torch

        torch.set_num_threads(numba.get_num_threads())
        table, offsets = filled_table(dim, "SGD"), np.arange(0, KEYS + 1, _BAG)
        fastemb.save(table, self.folder, serving="int8")
        rows = torch.from_numpy(table.lookup(scramble(np.arange(ROWS))))
        packed, starts = torch.ops.quantized.embedding_bag_byte_prepack(rows), torch.tensor(offsets)
        table, rows = fastemb.load(self.folder), None

        def theirs(numbers: "torch.Tensor") -> "torch.Tensor":
            pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
            return pool(packed, numbers, starts, include_last_offset=True)

        def ours(keys: np.ndarray) -> np.ndarray:
            return table.lookup(fastemb.Bags(keys, offsets))

        ratios = []
        for distribution in sweep(*DISTRIBUTIONS):
            drawn = draw_rows(distribution, ROWS, KEYS)
            keys, numbers = scramble(drawn), list(torch.from_numpy(drawn))
            assert np.allclose(ours(keys[0]), theirs(numbers[0]), atol=1e-5)
            ratios.append(median_ratio(_timer(ours, keys), _timer(theirs, numbers)))
        return ratios
