"""Gradient descent with momentum."""

from dataclasses import dataclass

from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """Gradient descent with momentum (Polyak, 1964; Sutskever et al., 2013)::

        m = momentum * m + g
        w -= learning_rate * m        # nesterov: w -= learning_rate * (g + momentum * m)

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    momentum : float
        The decay of ``m``.
    nesterov : bool
        Use Nesterov's form of the last line.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=Momentum(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -1.5
    """

    momentum: float = bounded(0.9, low=0)
    nesterov: bool = False

    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momenta"),)

    def coefficients(self, step: Step) -> Floats:
        return step.learning_rate, self.momentum, self.nesterov

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        (momenta,) = slots
        learning_rate, momentum, nesterov = coefficients
        for j in range(row.size):
            g = grad[j]
            momenta[j] = m = momentum * momenta[j] + g
            row[j] -= learning_rate * (g + momentum * m if nesterov else m)
