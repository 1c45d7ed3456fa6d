"""Adagrad with momentum."""

from dataclasses import dataclass

from fastemb._jit import inline
from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import HALF, Root, any_power, divide, square_root


@dataclass(frozen=True, kw_only=True)
class AdagradMomentum(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011) with momentum on the scaled gradient::

        a = a + g * g  if beta2 == 1  else  beta2 * a + (1 - beta2) * g * g
        s = g * (a + epsilon) ** (-1 / exponent)
        m = momentum * m + s
        w -= learning_rate * m        # nesterov: w -= learning_rate * (momentum * m + s)

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    momentum : float
        The decay of ``m``.
    nesterov : bool
        Use Nesterov's form of the last line.
    exponent : float
        Which root of ``a`` divides the gradient.
    beta2 : float
        The decay of ``a``; 1 keeps a plain sum.
    epsilon : float
        Keeps the denominator above 0.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=AdagradMomentum(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.5
    """

    momentum: float = bounded(0.0, low=0)
    nesterov: bool = False
    exponent: float = bounded(2.0, above=0)
    beta2: float = bounded(1.0, low=0, high=1)
    epsilon: float = bounded(1e-10, above=0)

    def slots(self) -> tuple[Slot, ...]:
        return Slot("accumulators"), Slot("momenta")

    def coefficients(self, step: Step) -> Floats:
        averaging = self.beta2, 1 if self.beta2 == 1 else 1 - self.beta2, self.epsilon
        return step.learning_rate, self.momentum, self.nesterov, 1 / self.exponent, *averaging

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        if coefficients[3] == HALF:  # a loop of its own, which can be vectorised
            _update_row(row, grad, slots, coefficients, square_root)
        else:
            _update_row(row, grad, slots, coefficients, any_power)


@inline
def _update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats, root: Root) -> None:
    accumulators, momenta = slots
    learning_rate, momentum, nesterov, power, beta2, rest, epsilon = coefficients
    for j in range(row.size):
        g = grad[j]
        accumulators[j] = a = beta2 * accumulators[j] + rest * g * g
        scaled = divide(g, root(a + epsilon, power))
        momenta[j] = m = momentum * momenta[j] + scaled
        row[j] -= learning_rate * (momentum * m + scaled if nesterov else m)
