"""Adadelta."""

from dataclasses import dataclass

import numpy as np

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import divide


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012)::

        a = rho * a + (1 - rho) * g * g
        d = g * sqrt(u + epsilon) / sqrt(a + epsilon)
        u = rho * u + (1 - rho) * d * d
        w -= learning_rate * d

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    rho : float
        The decay of ``a`` and ``u``, from 0 to 1.
    epsilon : float
        Added under both roots, so it sets the size of the first steps.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=Adadelta(1.0, rho=0.75), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.0002
    """

    rho: float = bounded(0.95, low=0, high=1)
    epsilon: float = bounded(1e-8, above=0)

    def slots(self) -> tuple[Slot, ...]:
        return Slot("accumulators"), Slot("updates")

    def coefficients(self, step: Step) -> Floats:
        return step.learning_rate, self.rho, 1 - self.rho, self.epsilon

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        accumulators, updates = slots
        learning_rate, rho, rest, epsilon = coefficients
        for j in range(row.size):
            g, u = grad[j], updates[j]
            accumulators[j] = a = rho * accumulators[j] + rest * g * g
            d = divide(g * np.sqrt(u + epsilon), np.sqrt(a + epsilon))
            updates[j] = rho * u + rest * d * d
            row[j] -= learning_rate * d
