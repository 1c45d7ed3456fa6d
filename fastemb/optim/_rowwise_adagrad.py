"""Adagrad with one accumulator a row."""

from dataclasses import dataclass

import numpy as np

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import divide, sum_of_squares


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row, as in FBGEMM (Mudigere et al., 2022)::

        a += mean(g * g)
        w -= learning_rate * g / (sqrt(a) + epsilon)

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
    >>> table = Table(1, optimizer=RowwiseAdagrad(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.5
    """

    initial_accumulator: float = bounded(0.0, low=0)
    epsilon: float = bounded(1e-8, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.initial_accumulator and not self.epsilon:
            raise ValueError("epsilon must be above 0 when initial_accumulator is 0")

    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", width=1, fill=self.initial_accumulator),)

    def coefficients(self, step: Step) -> Floats:
        return step.learning_rate, self.epsilon

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        (accumulator,) = slots
        learning_rate, epsilon = coefficients
        accumulator[0] += sum_of_squares(grad) / np.float32(row.size)
        rate = divide(learning_rate, np.sqrt(accumulator[0]) + epsilon)
        for j in range(row.size):
            row[j] -= rate * grad[j]
