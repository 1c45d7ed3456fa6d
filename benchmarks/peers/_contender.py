"""What every contender shares: its inputs, its timing and the check of its results."""

import functools
import time
from collections.abc import Iterator

import numpy as np

from .._data import BATCHES, gradients
from ._workload import Batch, Cell, Model, Shape, make_batches

_shared_gradients = functools.lru_cache(1)(gradients)


class Contender:
    """One library holding one shape. Only `forward` and `step` are timed."""

    warm_up_steps = 2

    def __init__(self, shape: Shape, *, train: bool = True) -> None:
        self.shape = shape
        self._train = train
        self._model = Model(shape)
        self._taken = 0

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        """Convert the inputs to the library's own form."""
        raise NotImplementedError

    def forward(self, batch: int) -> object:
        raise NotImplementedError

    def step(self, batch: int) -> None:
        """Look up, then update."""
        raise NotImplementedError

    def read(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def pooled(self, batch: int) -> np.ndarray:
        """Return the result of `forward` as a ``(bags, dim)`` array."""
        return np.asarray(self.forward(batch))

    def arrange(self, batch: Batch) -> Batch:
        """Return the batch in the order that the library needs."""
        return batch

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield all row numbers, few enough at a time to fill a table without a large copy."""
        for start in range(0, self.shape.rows, 32_768):
            yield np.arange(start, min(start + 32_768, self.shape.rows))

    def load(self, cell: Cell) -> None:
        self._pause = cell.pause
        self._batches = [self.arrange(batch) for batch in make_batches(self.shape, cell)]
        self._grads = _shared_gradients(self.shape.keys // cell.bag, self.shape.dim)
        self._history: list[int] = []
        self.prepare(self._batches, self._grads, cell)
        self.burst(0.0, self.warm_up_steps)

    def burst(self, seconds: float, steps: int) -> float:
        """Run for at least this long and this many steps; return the median time of a step."""
        times = []
        end = time.perf_counter() + seconds
        while len(times) < steps or time.perf_counter() < end:
            batch = self._taken % BATCHES
            self._taken += 1
            self._history.append(batch)
            times.append(self.timed(batch))
        return float(np.median(times))

    def timed(self, batch: int) -> float:
        work = self.step if self._train else self.forward
        resume = time.perf_counter() + self._pause
        while (start := time.perf_counter()) < resume:
            pass  # busy, as other work would be: a sleeping core wakes slowly
        work(batch)
        return time.perf_counter() - start

    def check(self) -> None:
        """Raise unless the rows, after all steps so far, and a lookup match the plain model."""
        if self._train:
            sums = [self._model.summed(batch, self._grads) for batch in self._batches]
            for batch in self._history:
                self._model.step(*sums[batch])
            self._history.clear()
        self._compare("rows", self.read(self._model.rows), self._model.values)
        first, pooled = self._batches[0], self.pooled(0)
        bags = np.linspace(0, len(pooled) - 1, 32).astype(int)
        members = [first.rows[first.offsets[bag] : first.offsets[bag + 1]] for bag in bags]
        values = np.split(self.read(np.concatenate(members)), np.cumsum([*map(len, members)])[:-1])
        self._compare("lookups", pooled[bags], np.array([part.sum(axis=0) for part in values]))

    def _compare(self, what: str, actual: np.ndarray, expected: np.ndarray) -> None:
        message = f"{type(self).__name__}'s {what} differ from the model's on {self.shape}"
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, err_msg=message)
