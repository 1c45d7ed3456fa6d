"""Stochastic gradient descent."""

from dataclasses import dataclass

from fastemb.optim._base import Floats, Optimizer, Slots, Vector


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent (Robbins and Monro, 1951): ``w -= learning_rate * g``.

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=SGD(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -1.5
    """

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        (learning_rate,) = coefficients
        for j in range(row.size):
            row[j] -= learning_rate * grad[j]
