"""Build an optimizer's own update kernel around its rule."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastemb._kernels.group import Groups, groups_of
from fastemb._kernels.half import (
    BFLOAT16,
    FLOAT32,
    count_saturated,
    encode_stochastic,
    load_row,
    store_tame_bfloat16,
)
from fastemb._kernels.hashing import mix, rounding_noise
from fastemb._kernels.lanes import LANES, load, store, where
from fastemb._kernels.partition import NO_ROW, key_at, row_at
from fastemb._kernels.pointers import (
    LINE,
    Pointer,
    advance,
    cast,
    fetch_add,
    inline,
    prefetch_floats,
    prefetch_record,
)
from fastemb._kernels.records import rows_ahead
from fastemb._kernels.rules import Shape
from fastemb._kernels.sums import copy_gradient, gradient_of
from fastemb._kernels.widths import KernelFor, by_width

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
def _narrow(record: Pointer, format: int, row: Pointer, dim: int, stream: int) -> int:
    if format == BFLOAT16 and store_tame_bfloat16(record, row, dim, stream):
        return 0
    saturated = 0
    for column in range(0, dim, LANES):
        lanes = load(row, column, dim)
        rounded = encode_stochastic(lanes, format, rounding_noise(stream, column))
        store(cast(record, np.uint16), column, dim, rounded)
        saturated += count_saturated(lanes, format)
    return saturated


def scratch_size(dim: int) -> int:
    """Return the floats a thread needs: a gradient, a row, and a gap against false sharing."""
    return 2 * (dim + 2 * LANES & -LANES) + 2 * LANES


def build_update(
    name: str, apply_rule: Callable[..., bool], shape: Shape, cache: bool
) -> KernelFor:
    # Moments that decay for long turn subnormal and stick there, which triples a step's time.
    options = {"per_worker": True, "own_loop": True, "flush_subnormals": True, "cache": cache}
    decorate = by_width(name=f"{name}_{shape.label}", every_format=False, **options)
    return decorate(functools.partial(_update_body, apply_rule, shape))


def _update_body(
    apply_rule: Callable[..., bool], shape: Shape, fixed_dim: int, format: int
) -> Callable[..., None]:
    row_wide_slots = shape.slot_widths.count(None)
    other_slot_floats = sum(width or 0 for width in shape.slot_widths)

    def body(
        task: int,
        worker: int,
        pieces: int,
        records: Pointer,
        any_dim: int,
        groups: Groups,
        grads: Pointer,
        sums: Pointer,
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
        # Conversions take long enough to leave memory idle, so half a record is fetched later.
        early = stride if format == FLOAT32 else (stride + LINE) // (2 * LINE) * LINE
        first, last_group = groups_of(groups, task, pieces)
        last = groups.part_starts[task + 1] if settings.one_by_one else last_group
        entries, ahead, past_range = groups.entries, rows_ahead(stride), 0
        for i in range(first, min(first + ahead, last_group)):
            prefetch_record(records, row_at(entries, i), stride, stride)
        for i in range(first, last):
            if i + ahead < last:
                prefetch_floats(gradient_of(groups, i + ahead, grads, sums, dim), 0, dim)
            copy_gradient(gradient, groups, i, gradient_of(groups, i, grads, sums, dim), dim)
            if i + ahead < last_group:
                prefetch_record(records, row_at(entries, i + ahead), stride, early)
            number = row_at(entries, i if i < last_group else row_at(entries, i))
            if number == NO_ROW:  # not admitted
                continue
            record = advance(records, number * stride)
            row = cast(record, np.float32) if format == FLOAT32 else wide_row
            if format != FLOAT32:
                _widen(record, format, row, dim)
            if settings.clips_or_decays:
                _clamp(gradient, dim, settings.gradient_min, settings.gradient_max)
                if settings.decay:
                    _decay(row, dim, settings.decay)
            slots = cast(advance(record, row_size), np.float32)
            if not apply_rule(row, gradient, slots, dim, coefficients):
                fetch_add(advance(counters, FAILED), 1)
            if settings.clips_weights:
                _clamp(row, dim, settings.weight_min, settings.weight_max)
            if format != FLOAT32:
                if i + ahead < last_group:
                    coming = row_at(entries, i + ahead)
                    prefetch_record(advance(records, early), coming, stride, stride - early)
                stream = mix(mix(noise_seed) ^ key_at(entries, i))
                past_range += _narrow(record, format, row, dim, stream)
        if past_range:
            fetch_add(advance(counters, SATURATED), past_range)

    return body
