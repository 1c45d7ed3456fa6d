"""What `borrow` costs: finding a block's distinct keys, and copying their rows out and back."""

import itertools
import time
from collections.abc import Callable

import numba
import numpy as np

import fastemb

from ._data import BATCHES, DISTRIBUTIONS, gradients
from ._steps import Benchmark, median_ratio, require, resident_batches, shared_table, sweep
from ._targets import tracked


@numba.njit
def _update_each(block: "fastemb.Block", grad: np.ndarray) -> None:
    for i in block.index:
        block.update(i, grad)


def _timer(step: Callable[[], None]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(BATCHES):
            step()
        return time.perf_counter() - start

    return seconds


class Borrow(Benchmark):
    params = (sweep(16, 128), sweep(*DISTRIBUTIONS))
    param_names = ("dim", "keys")

    def setup(self, dim: int, keys: str) -> None:
        require(hasattr(fastemb.Table, "borrow"), "this version has no borrow")
        self.table, self.grad = shared_table(dim), gradients(1, dim)[0]
        self.batches = itertools.cycle(resident_batches(keys))
        self.time_update_each_key(dim, keys)  # compiles

    def _out_and_back(self) -> None:
        with self.table.borrow(next(self.batches)):
            pass

    def _by_hand(self) -> None:
        """It moves no slots, so it does less than `borrow`."""
        distinct, _ = np.unique(next(self.batches), return_inverse=True)
        self.table.assign(distinct, self.table.lookup(distinct))

    def time_out_and_back(self, dim: int, keys: str) -> None:
        self._out_and_back()

    def time_update_each_key(self, dim: int, keys: str) -> None:
        with self.table.borrow(next(self.batches)) as block:
            _update_each(block, self.grad)

    @tracked("x np.unique, lookup and assign")
    def track_out_and_back(self, dim: int, keys: str) -> float:
        return median_ratio(_timer(self._out_and_back), _timer(self._by_hand))
