"""Calls so small that Python's own time shows, beside the least that a user could write by hand."""

import functools
import itertools
import time
from collections.abc import Callable

import numba
import numpy as np

from ._data import gradients, scramble
from ._steps import LEARNING_RATE, SMALL, Benchmark, filled_table, median_ratio, sweep
from ._targets import tracked

_DIM = 16
_ROWS = 1000 if SMALL else 100_000
_BATCHES = 256


@numba.njit
def _dict_lookup(places: dict, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    out = np.empty((len(keys), values.shape[1]), np.float32)
    for i, key in enumerate(keys):
        row = places[key]
        for j in range(values.shape[1]):
            out[i, j] = values[row, j]
    return out


@numba.njit(error_model="numpy")
def _dict_update(
    places: dict, values: np.ndarray, squares: np.ndarray, keys: np.ndarray, grads: np.ndarray
) -> None:
    """Adagrad with no checks, no summing and no new keys."""
    rate, epsilon = np.float32(LEARNING_RATE), np.float32(1e-10)
    for i, key in enumerate(keys):
        row = places[key]
        for j in range(values.shape[1]):
            squares[row, j] += grads[i, j] * grads[i, j]
            values[row, j] -= rate * grads[i, j] / (np.sqrt(squares[row, j]) + epsilon)


@numba.njit
def _number(keys: np.ndarray) -> dict:
    return {key: row for row, key in enumerate(keys)}


def _timer(call: Callable[[np.ndarray], object], keys: int) -> Callable[[], float]:
    batches = list(scramble(np.random.default_rng(0).integers(0, _ROWS, (_BATCHES, keys))))

    def seconds() -> float:
        start = time.perf_counter()
        for batch in itertools.chain(batches, batches):
            call(batch)
        return time.perf_counter() - start

    return seconds


class _Small(Benchmark):
    def setup(self, keys: int = 1) -> None:
        self.table, self.grads = filled_table(_DIM, rows=_ROWS), gradients(keys, _DIM)
        self.keys, self.values = scramble(np.arange(_ROWS)), gradients(_ROWS, _DIM)
        self.step(self.keys[:keys])

    def step(self, keys: np.ndarray) -> None:
        self.table.lookup(keys)
        self.table.apply_gradients(keys, self.grads)

    def over_typed_dict(self, keys: int) -> float:
        places, values, grads = _number(self.keys), self.values, self.grads
        squares = np.full_like(values, 0.1)

        def by_hand(batch: np.ndarray) -> None:
            _dict_lookup(places, values, batch)
            _dict_update(places, values, squares, batch, grads)

        return median_ratio(_timer(self.step, keys), _timer(by_hand, keys), rounds=41)


class OneKey(_Small):
    @tracked("x numba.typed.Dict and arrays", at_most=2)
    def track_step(self) -> float:
        return self.over_typed_dict(1)

    @tracked("x a dict and a NumPy copy", at_most=3)
    def track_lookup(self) -> float:
        """Both take an array of keys and return an array of rows."""
        places, values = dict(zip(self.keys.tolist(), range(_ROWS), strict=True)), self.values

        def by_hand(batch: np.ndarray) -> np.ndarray:
            return values.take([places[key] for key in batch.tolist()], axis=0)

        return median_ratio(_timer(self.table.lookup, 1), _timer(by_hand, 1), rounds=41)


class FewKeys(_Small):
    def setup(self) -> None:
        super().setup(64)

    @tracked("x numba.typed.Dict and arrays", at_most=1)
    def track_step(self) -> float:
        return self.over_typed_dict(64)


class Step(_Small):
    params = (sweep(1, 64, 1024, 4096, 16_384),)
    param_names = ("keys",)

    def setup(self, keys: int) -> None:
        super().setup(keys)
        batches = scramble(np.random.default_rng(0).integers(0, _ROWS, (8, keys)))
        self.next_batch = functools.partial(next, itertools.cycle(list(batches)))

    def time_step(self, keys: int) -> None:
        self.step(self.next_batch())
