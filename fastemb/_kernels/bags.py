"""Spread what belongs to a bag over its keys."""

import numpy as np

from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer


@kernel
def number_bags(task: int, tasks: int, offsets: Pointer, bags: int, out: Pointer) -> None:
    """Write each key's bag number."""
    first, last = share(task, tasks, bags)
    for bag in range(first, last):
        for i in range(offsets[bag], offsets[bag + 1]):
            out[i] = bag


@kernel
def weigh_bags(
    task: int,
    tasks: int,
    offsets: Pointer,
    bags: int,
    weights: Pointer,
    weighted: bool,
    root_of_squares: bool,
    divisors: Pointer,
    scales: Pointer,
) -> None:
    """Find what each bag's sum is divided by, and each key's share of its bag's gradient."""
    first, last = share(task, tasks, bags)
    for bag in range(first, last):
        total = 0.0
        for i in range(offsets[bag], offsets[bag + 1]):
            weight = np.float64(weights[i]) if weighted else 1.0
            total += weight * weight if root_of_squares else weight
        divisor = np.float32(np.sqrt(total) if root_of_squares else total)
        divisors[bag] = divisor
        for i in range(offsets[bag], offsets[bag + 1]):
            scales[i] = (weights[i] if weighted else np.float32(1)) / divisor if divisor else 0
