"""Yogi with proximal L1 and L2 steps."""

from dataclasses import dataclass

import numpy as np

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import ONE, divide, shrink


@dataclass(frozen=True, kw_only=True)
class ProximalYogi(Optimizer):
    """Yogi (Zaheer et al., 2018) with proximal L1 and L2 steps, and no bias correction::

        m = beta1 * m + (1 - beta1) * g
        v += (1 - beta2) * sign(g * g - v) * g * g
        r = learning_rate / (sqrt(v) + epsilon)
        w = shrink(w - r * m, r * l1) / (1 + r * l2)

    ``shrink(x, c)`` moves ``x`` towards 0 by ``c``; ``v`` starts at `initial_accumulator`.

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    beta1, beta2 : float
        The decay of ``m`` and of ``v``, from 0 to below 1.
    epsilon : float
        Keeps the denominator above 0.
    l1, l2 : float
        The strengths of the L1 and L2 penalties.
    initial_accumulator : float
        The first value of ``v``.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=ProximalYogi(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -1.5646
    """

    beta1: float = bounded(0.9, low=0, below=1)
    beta2: float = bounded(0.999, low=0, below=1)
    epsilon: float = bounded(1e-3, above=0)
    l1: float = bounded(0.0, low=0)
    l2: float = bounded(0.0, low=0)
    initial_accumulator: float = bounded(1e-6, low=0)

    def slots(self) -> tuple[Slot, ...]:
        return Slot("v", fill=self.initial_accumulator), Slot("m")

    def coefficients(self, step: Step) -> Floats:
        betas = self.beta1, 1 - self.beta1, 1 - self.beta2
        return step.learning_rate, *betas, self.epsilon, self.l1, self.l2

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        velocities, momenta = slots
        learning_rate, beta1, rest1, rest2, epsilon, l1, l2 = coefficients
        for j in range(row.size):
            g, v = grad[j], velocities[j]
            momenta[j] = m = beta1 * momenta[j] + rest1 * g
            velocities[j] = v = v + rest2 * np.sign(g * g - v) * g * g
            rate = divide(learning_rate, np.sqrt(v) + epsilon)
            row[j] = shrink(row[j] - rate * m, rate * l1) / (ONE + rate * l2)
