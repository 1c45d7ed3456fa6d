"""Follow the regularized leader."""

from dataclasses import dataclass

from fastemb._jit import inline
from fastemb.optim._base import Floats, Optimizer, Slot, Slots, Step, Vector, bounded
from fastemb.optim._maths import HALF, Root, any_power, divide, shrink, square_root


@dataclass(frozen=True, kw_only=True)
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), where ``p = -learning_rate_power``::

        old = a**p;  a += g * g;  new = a**p
        z += g - (new - old) * w / learning_rate
        w = -shrink(z, l1) / ((new + beta) / learning_rate + 2 * l2)

    ``shrink(x, c)`` moves ``x`` towards 0 by ``c``. The row is recomputed, not stepped. With
    `multiply_linear_by_learning_rate` the slot holds ``learning_rate * z``, and the rate may be 0.

    Parameters
    ----------
    learning_rate : float
        This and the settings for clipping and decay are those of `Optimizer`.
    learning_rate_power : float
        At most 0; 0 keeps the rate constant.
    initial_accumulator : float
        The first value of ``a``.
    l1, l2 : float
        The strengths of the L1 and L2 penalties.
    beta : float
        Damps a key's first steps.
    multiply_linear_by_learning_rate : bool
        Keep ``learning_rate * z`` in the slot.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, optimizer=FTRL(0.5, initial_accumulator=0), initializer=init.Constant(0))
    >>> table.apply_gradients([7, 7], [[1], [2]])  # one step with g = 3
    >>> round(table.lookup(7).item(), 4)
    -0.5
    """

    learning_rate_power: float = bounded(-0.5, high=0)
    initial_accumulator: float = bounded(0.1, low=0)
    l1: float = bounded(0.0, low=0)
    l2: float = bounded(0.0, low=0)
    beta: float = bounded(0.0, low=0)
    multiply_linear_by_learning_rate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.coefficients(Step(1, self.learning_rate))

    def slots(self) -> tuple[Slot, ...]:
        return Slot("accumulators", fill=self.initial_accumulator), Slot("linears")

    def coefficients(self, step: Step) -> Floats:
        if self.multiply_linear_by_learning_rate:
            scale, inverse_rate = step.learning_rate, 1.0
        elif step.learning_rate:
            scale, inverse_rate = 1.0, 1 / step.learning_rate
        else:
            raise ValueError(
                "learning_rate must be above 0 for FTRL, unless multiply_linear_by_learning_rate"
            )
        constant = self.beta * inverse_rate + 2 * scale * self.l2
        return -self.learning_rate_power, scale, inverse_rate, scale * self.l1, constant

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        if coefficients[0] == HALF:  # a loop of its own, which can be vectorised
            _update_row(row, grad, slots, coefficients, square_root)
        else:
            _update_row(row, grad, slots, coefficients, any_power)


@inline
def _update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats, root: Root) -> None:
    accumulators, linears = slots
    power, scale, inverse_rate, l1, constant = coefficients
    for j in range(row.size):
        g, before = grad[j], accumulators[j]
        accumulators[j] = after = before + g * g
        old, new = root(before, power), root(after, power)
        linears[j] = z = linears[j] + (scale * g - (new - old) * row[j] * inverse_rate)
        row[j] = divide(shrink(-z, l1), new * inverse_rate + constant)
