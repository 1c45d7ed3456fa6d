"""Speed must not depend on a friendly width, friendly keys or a built-in optimizer."""

from dataclasses import dataclass

import numpy as np

from fastemb import optim

from ._data import DISTRIBUTIONS
from ._steps import (
    LEARNING_RATE,
    ROWS,
    Benchmark,
    Steps,
    filled_table,
    key_batches,
    median_ratio,
    new_table,
    resident_batches,
    resident_steps,
    sweep,
)
from ._targets import tracked

_REGULAR_KEYS = {"sequential": lambda rows: rows, "multiples of 2**32": lambda rows: rows << 32}


class Widths(Benchmark):
    params = (sweep(17, 1, 9, 100), sweep(*DISTRIBUTIONS), sweep(1, 16))
    param_names = ("dim", "keys", "bag")

    @tracked("x the next multiple of 16", at_most=1.3)
    def track_step(self, dim: int, keys: str, bag: int) -> float:
        odd, whole = (resident_steps(width, keys, bag) for width in (dim, dim + -dim % 16))
        return median_ratio(odd.mean, whole.mean)


class KeyPatterns(Benchmark):
    params = (sweep(*_REGULAR_KEYS, "one key"), sweep(16, 128))
    param_names = ("keys", "dim")

    @tracked("x random keys", at_most=1.3)
    def track_step(self, keys: str, dim: int) -> float:
        if key_of := _REGULAR_KEYS.get(keys):
            batches = resident_batches("uniform", key_of=key_of)
            regular = Steps(filled_table(dim, key_of=key_of), batches)
        else:
            regular = resident_steps(dim, keys)
        return median_ratio(regular.mean, resident_steps(dim, "uniform").mean)


class NewKeys(Benchmark):
    params = (sweep(16, 64, 128),)
    param_names = ("dim",)

    @tracked("x resident keys", at_most=3)
    def track_step(self, dim: int) -> float:
        """The mean step while a table grows from nothing, over a uniform step once it has."""
        batches = list(key_batches(ROWS))
        batches = [keys for keys in batches if len(keys) == len(batches[0])]
        resident = resident_steps(dim, "uniform")
        return median_ratio(
            lambda: Steps(new_table(dim), batches).mean(len(batches)), resident.mean
        )


@dataclass(frozen=True, kw_only=True)
class UserAdagrad(optim.Optimizer):
    """Adagrad as a user would write it."""

    epsilon: float = 1e-10

    def slots(self) -> tuple[optim.Slot, ...]:
        return (optim.Slot("accumulators", fill=0.1),)

    def coefficients(self, step: optim.Step) -> tuple[float, ...]:
        return step.learning_rate, self.epsilon

    @staticmethod
    def update_row(row: np.ndarray, grad: np.ndarray, slots: tuple, coefficients: tuple) -> None:
        (accumulator,) = slots
        learning_rate, epsilon = coefficients
        for j in range(row.size):
            accumulator[j] += grad[j] * grad[j]
            row[j] -= learning_rate * grad[j] / (np.sqrt(accumulator[j]) + epsilon)


class UserOptimizer(Benchmark):
    params = (sweep(16, 128), sweep(*DISTRIBUTIONS))
    param_names = ("dim", "keys")

    @tracked("x built-in Adagrad", at_most=1.3)
    def track_step(self, dim: int, keys: str) -> float:
        own = resident_steps(dim, keys, optimizer=UserAdagrad(LEARNING_RATE))
        built_in = resident_steps(dim, keys)
        ratio = median_ratio(own.mean, built_in.mean)
        trained = resident_batches(keys)[0]
        rows = own.table.lookup(trained), built_in.table.lookup(trained)
        np.testing.assert_allclose(*rows, rtol=1e-4, atol=1e-5)
        return ratio
