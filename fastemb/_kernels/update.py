"""Build an optimizer's own update kernel around its rule."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastemb._kernels.group import Groups, piece_of_groups
from fastemb._kernels.half import FLOAT32, count_saturated, encode_stochastic, load_row
from fastemb._kernels.hashing import mix, random_lanes
from fastemb._kernels.index import ABSENT
from fastemb._kernels.lanes import LANES, load, store, where
from fastemb._kernels.launch import Kernel
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    cast,
    fetch_add,
    inline,
    prefetch_bytes,
)
from fastemb._kernels.records import rows_ahead
from fastemb._kernels.rules import Shape
from fastemb._kernels.sums import Spread, sum_group

SATURATED, FAILED = range(2)
"""What the kernel counts: values past the row format's range, and rows whose rule raised."""


class Settings(NamedTuple):
    """What the driver does around the rule."""

    one_by_one: bool
    clips_or_decays: bool
    gradient_min: np.float32
    gradient_max: np.float32
    decay: np.float32
    clips_weights: bool
    weight_min: np.float32
    weight_max: np.float32


@inline
def _clamp(values: Pointer, dim: int, low: np.float32, high: np.float32) -> None:
    for column in range(0, dim, LANES):
        lanes = load(values, column, dim)
        store(values, column, dim, where(lanes < low, low, where(lanes > high, high, lanes)))


@inline
def _decay(row: Pointer, dim: int, factor: np.float32) -> None:
    for column in range(0, dim, LANES):
        lanes = load(row, column, dim)
        store(row, column, dim, lanes - lanes * factor)


@inline
def _widen(record: Pointer, format: int, row: Pointer, dim: int) -> None:
    for column in range(0, dim, LANES):
        store(row, column, dim, load_row(record, format, column, dim))


@inline
def _narrow(record: Pointer, format: int, row: Pointer, dim: int, stream: np.int64) -> int:
    saturated = 0
    for column in range(0, dim, LANES):
        lanes = load(row, column, dim)
        rounded = encode_stochastic(lanes, format, random_lanes(stream, column))
        store(cast(record, np.uint16), column, dim, rounded)
        saturated += count_saturated(lanes, format)
    return saturated


def scratch_size(dim: int) -> int:
    """Return the floats a thread needs: a gradient, a row, and a gap against false sharing."""
    return 2 * (dim + 2 * LANES & -LANES) + 2 * LANES


def build_update(
    name: str,
    apply_rule: Callable[..., bool],
    shape: Shape,
    format: int,
    fixed_dim: int,
    cache: bool,
) -> Kernel:
    """Compile for rows of `fixed_dim` columns or, if that is 0, for any number."""
    row_wide_slots = shape.slot_widths.count(None)
    other_slot_floats = sum(width or 0 for width in shape.slot_widths)

    def update(
        task: int,
        worker: int,
        pieces: int,
        records: Pointer,
        any_dim: int,
        groups: Groups,
        grads: Pointer,
        spread: Spread,
        coefficients: Pointer,
        settings: Settings,
        noise_seed: int,
        scratch: Pointer,
        scratch_floats: int,
        counters: Pointer,
    ) -> None:
        dim = fixed_dim if fixed_dim else any_dim
        row_size = 4 * dim if format == FLOAT32 else (2 * dim + 3) & -4
        stride = row_size + 4 * (row_wide_slots * dim + other_slot_floats)
        gradient = advance(scratch, worker * scratch_floats)
        wide_row = advance(gradient, dim + LANES & -LANES)
        first, last = piece_of_groups(groups, task, pieces)
        horizon = groups.ends[last - 1] if last > first else 0
        ahead = rows_ahead(stride)
        past_range = 0
        for group in range(first, last):
            if group + ahead < last:
                prefetch_bytes(records, max(groups.rows[group + ahead], 0) * stride, stride)
            if groups.rows[group] == ABSENT:  # not admitted
                continue
            record = advance(records, groups.rows[group] * stride)
            row = cast(record, np.float32) if format == FLOAT32 else wide_row
            slots = cast(advance(record, row_size), np.float32)
            if format != FLOAT32:
                _widen(record, format, row, dim)
            end = np.int64(groups.ends[group])
            start = end - groups.counts[group]
            while True:
                stop = start + 1 if settings.one_by_one else end
                sum_group(gradient, dim, grads, spread, groups.order, start, stop, horizon)
                if settings.clips_or_decays:
                    _clamp(gradient, dim, settings.gradient_min, settings.gradient_max)
                    if settings.decay:
                        _decay(row, dim, settings.decay)
                if not apply_rule(row, gradient, slots, dim, coefficients):
                    fetch_add(advance(counters, FAILED), 1)
                if settings.clips_weights:
                    _clamp(row, dim, settings.weight_min, settings.weight_max)
                start = stop
                if start == end:
                    break
            if format != FLOAT32:
                stream = mix(mix(noise_seed) ^ groups.keys[group])
                past_range += _narrow(record, format, row, dim, stream)
        if past_range:
            fetch_add(advance(counters, SATURATED), past_range)

    update.__name__ = update.__qualname__ = f"{name}_{shape.label}_{format}_{fixed_dim}"
    # Moments that decay for long turn subnormal and stick there, which triples a step's time.
    return Kernel(update, per_worker=True, flush_subnormals=True, cache=cache)
