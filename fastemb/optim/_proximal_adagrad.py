"""Adagrad with proximal L1 and L2 steps."""

from dataclasses import dataclass

import numpy as np

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import ONE, divide, shrink


@dataclass(frozen=True, kw_only=True)
class ProximalAdagrad(Optimizer):
    """Adagrad with proximal L1 and L2 steps (Duchi and Singer, 2009)::

        a += g * g;  r = learning_rate / sqrt(a)
        w = shrink(w - r * g, r * l1) / (1 + r * l2)

    ``shrink(x, c)`` moves ``x`` towards 0 by ``c``.

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    initial_accumulator : float
        The first value of ``a``.
    l1, l2 : float
        The strengths of the L1 and L2 penalties.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=ProximalAdagrad(0.5, l1=1), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.3315
    """

    initial_accumulator: float = bounded(0.1, above=0)
    l1: float = bounded(0.0, low=0)
    l2: float = bounded(0.0, low=0)

    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", fill=self.initial_accumulator),)

    def coefficients(self, step: Step) -> Floats:
        return step.learning_rate, self.l1, self.l2

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        (accumulators,) = slots
        learning_rate, l1, l2 = coefficients
        for j in range(row.size):
            g = grad[j]
            accumulators[j] = a = accumulators[j] + g * g
            rate = divide(learning_rate, np.sqrt(a))
            row[j] = shrink(row[j] - rate * g, rate * l1) / (ONE + rate * l2)
