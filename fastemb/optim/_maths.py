"""Float32 helpers for rules. A bare Python literal would turn a rule's arithmetic into float64."""

from collections.abc import Callable

import numpy as np

from fastemb._jit import data_of, inline
from fastemb._jit.lanes import LANES, add_lanes, fill, load
from fastemb.optim._base import Vector

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
Root = Callable[[float, float], float]


@inline
def divide(numerator: float, denominator: float) -> float:
    """Divide, giving 0 where the denominator is 0 or has underflowed to it."""
    quotient = numerator / denominator
    return ZERO if denominator == ZERO else quotient  # type: ignore[return-value]


@inline
def square_root(value: float, power: float) -> float:
    """`any_power` for a `power` of one half."""
    return np.sqrt(value)


@inline
def any_power(value: float, power: float) -> float:
    return value**power


@inline
def shrink(value: float, threshold: float) -> float:
    """Move `value` towards 0 by `threshold`, and no further."""
    clamped = threshold if value > threshold else value
    return value - (-threshold if clamped < -threshold else clamped)


@inline
def sum_of_squares(values: Vector) -> float:
    """Add in lanes: vectorised, yet in an order that the compiler cannot vary."""
    total = fill(0)
    for column in range(0, values.size, LANES):
        lanes = load(data_of(values), column, values.size)
        total = total + lanes * lanes
    return add_lanes(total)
