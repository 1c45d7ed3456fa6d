"""Adagrad."""

from dataclasses import dataclass

import numpy as np

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import divide


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011)::

        a += g * g
        w -= learning_rate * g / (sqrt(a) + epsilon)

    ``a`` starts at `initial_accumulator`; larger values damp a key's first steps.

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    initial_accumulator : float
        The first value of ``a``.
    epsilon : float
        Keeps the denominator above 0.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> adagrad = Adagrad(0.5, initial_accumulator=0)
    >>> table = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.5
    """

    initial_accumulator: float = bounded(0.1, low=0)
    epsilon: float = bounded(1e-10, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.initial_accumulator and not self.epsilon:
            raise ValueError("epsilon must be above 0 when initial_accumulator is 0")

    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", fill=self.initial_accumulator),)

    def coefficients(self, step: Step) -> Floats:
        return step.learning_rate, self.epsilon

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        (accumulators,) = slots
        learning_rate, epsilon = coefficients
        for j in range(row.size):
            g = grad[j]
            accumulators[j] = a = accumulators[j] + g * g
            row[j] -= divide(learning_rate * g, np.sqrt(a) + epsilon)
