"""Find NaN, infinity and gradients that are too large, at the speed of memory.

One test serves for all three. A value is scaled so that it overflows if it is too large, and then
multiplied by zero, which leaves NaN unless it was finite.
"""

import functools
from collections.abc import Callable

import numpy as np

from fastemb._checks import Float32s, require_finite
from fastemb._jit import (
    BytePtr,
    Crew,
    FloatPtr,
    Int64Ptr,
    Pointer,
    Task,
    advance,
    inline,
    item,
    kernel,
    prefetch_span,
    share,
    threads_for,
)
from fastemb._jit.lanes import LANES, Lanes, add_lanes, bits_of, count_true, fill, load
from fastemb._records.batch import Feature, Gradients
from fastemb._records.schema import rows_ahead

GRADIENT_BOUND = 2.0**32
"""Below this, the sum of as many gradients as a step can have has a finite square."""

_TO_OVERFLOW, _ONE = np.float32(2.0**128 / GRADIENT_BOUND), np.float32(1)
_STREAMS = 4  # the hardware fetches further ahead when it follows several
_FLOATS_A_TASK = 1 << 14


@inline
def _zero_unless_bad(values: Lanes, scale: np.float32) -> Lanes:
    return values * scale * 0.0


@kernel
def _has_bad_value(values: FloatPtr, count: int, are_gradients: int) -> int:
    scale = _TO_OVERFLOW if are_gradients else _ONE
    length = count // (_STREAMS * LANES) * LANES
    total = fill(0)
    for i in range(0, length, LANES):
        part = fill(0)
        for stream in range(_STREAMS):
            place = i + stream * length
            part = part + _zero_unless_bad(load(values, place, place + LANES), scale)
        total = total + part
    for i in range(_STREAMS * length, count, LANES):
        total = total + _zero_unless_bad(load(values, i, count), scale)
    return int(add_lanes(total) != 0)


@functools.cache
def flaw_finder(fixed_dim: int, fixed_slot_floats: int) -> Callable[..., bool]:
    def is_flawed(row: Pointer, any_dim: int, slots: Pointer, any_slot_floats: int) -> bool:
        """Say whether a record has NaN or infinity. Its sum nearly always shows that it has not."""
        dim, count = (fixed_dim, fixed_slot_floats) if fixed_dim else (any_dim, any_slot_floats)
        of_row, of_slots, tail = fill(-0.0), fill(-0.0), np.float32(-0.0)
        for column in range(0, dim & -LANES, LANES):
            of_row = of_row + load(row, column, column + LANES)
        for column in range(0, count & -LANES, LANES):
            of_slots = of_slots + load(slots, column, column + LANES)
        for column in range(dim & -LANES, dim):
            tail += row[column]
        for column in range(count & -LANES, count):
            tail += slots[column]
        total = of_row + of_slots + tail
        if not count_true(bits_of(total - total) > 0):
            return False
        return bool(_has_bad_value(row, dim, False) | _has_bad_value(slots, count, False))

    is_flawed.__name__ = is_flawed.__qualname__ = f"is_flawed_{fixed_dim}_{fixed_slot_floats}"
    return inline(is_flawed)


@kernel
def _find_bad_gradient(task: Task, feature: Feature, dim: int, found: Int64Ptr) -> None:
    """A bag's gradient is tested as its heaviest key gets it, or as it is if that is larger."""
    values, pitch, offsets, scales = feature.values, feature.pitch, feature.offsets, feature.scales
    if pitch == dim and not feature.weights:
        count = (task.last - task.first) * dim
        is_bad = _has_bad_value(advance(values, task.first * dim), count, True)
    else:
        total, ahead, is_weighted = fill(0), rows_ahead(4 * dim), bool(feature.weights)
        for row in range(task.first, task.last):
            prefetch_span(values, (row + ahead) * pitch, dim, True)
            heaviest, part, own = _ONE, fill(0), advance(values, row * pitch)
            if is_weighted:
                for i in range(offsets[row] - offsets[0], offsets[row + 1] - offsets[0]):
                    heaviest = max(heaviest, abs(scales[i]))
            for column in range(0, dim, LANES):
                part = part + _zero_unless_bad(load(own, column, dim) * heaviest, _TO_OVERFLOW)
            total = total + part
        is_bad = int(add_lanes(total) != 0)
    if is_bad:
        found[0] = 1


@inline
def check_gradients(crew: Crew, feature: Feature, dim: int, found: Int64Ptr) -> None:
    """Set ``found[0]`` if a key would get a gradient that is not within the bound."""
    rows = feature.bags if feature.offsets else feature.count
    share(crew, _find_bad_gradient, rows, 1 + _FLOATS_A_TASK // dim, feature, dim, found)


@kernel
def _find_not_finite(task: Task, values: FloatPtr, found: Int64Ptr) -> None:
    if _has_bad_value(advance(values, task.first), task.last - task.first, False):
        found[0] = 1


@kernel
def _check_packed(crew: Crew, features: BytePtr, dim: int, found: Int64Ptr) -> None:
    check_gradients(crew, item(features, Feature, 0), dim, found)


def is_finite(values: Float32s) -> bool:
    """Test a C-ordered array."""
    found, threads = np.zeros(1, np.int64), threads_for(values.size // LANES)
    _find_not_finite.over(values.size, threads, values, found, grain=_FLOATS_A_TASK)
    return not found[0]


def is_bounded(gradients: Gradients) -> bool:
    """Say whether a step under `check_finite` would take these gradients."""
    found, values = np.zeros(1, np.int64), gradients.values
    feature = np.frombuffer(gradients.packed(0, 1), np.uint8)
    _check_packed(threads_for(values.size // LANES), feature, values.shape[-1], found)
    return not found[0]


def require_bounded(gradients: Gradients) -> None:
    """Raise a ValueError that names the first gradient that a step would refuse, if any."""
    if is_bounded(gradients):
        return
    name, values, batch = gradients.name, gradients.values, gradients.batch
    require_finite(name, values, " Nothing was changed.")
    shares = np.ones(values.shape[:-1], np.float32)
    if batch.offsets is not None and batch.scales is not None:
        bags = np.arange(len(shares)).repeat(np.diff(batch.offsets))
        np.maximum.at(shares, bags, np.abs(batch.scales))
    with np.errstate(all="ignore"):
        place = np.unravel_index(
            np.argmin(np.abs(values) * shares[..., None] < GRADIENT_BOUND), values.shape
        )
    weighted = f", for a key of weight {shares[place[:-1]]:g}" * bool(shares[place[:-1]] > 1)
    raise ValueError(
        f"{name}[{', '.join(map(str, place))}] is {values[place]:g}{weighted}: a key's gradient "
        "must be below 2**32 in size, so that sums and squares stay finite. Scale the loss down, "
        "or clip the gradients first. Nothing was changed."
    )
