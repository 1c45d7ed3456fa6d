"""Build an optimizer's own kernel around its rule: one flat loop over a run of keys."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastemb._engine.state import (
    RuleSettings,
    StepPlan,
    noise_of_slot,
    noise_of_step,
    scratch_floats,
)
from fastemb._grouping.finite import flaw_finder
from fastemb._grouping.groups import Groups
from fastemb._grouping.runs import GradientRun, count_runs, padded, take_run
from fastemb._jit import (
    LINE,
    Kernel,
    Pointer,
    advance,
    call,
    cast,
    cell,
    fetch_add,
    inline,
    kernel,
    move_bytes,
    new,
    on_stack,
    prefetch,
    prefetch_span,
)
from fastemb._jit.lanes import LANES, add_lanes, fill, load, store, where
from fastemb._jit.rules import Shape, Visit, known_late
from fastemb._keys.mixing import mix
from fastemb._records.formats import BFLOAT16, FLOAT32, RowFormat
from fastemb._records.schema import ABSENT, rows_ahead
from fastemb._records.widths import MAX_FIXED_DIM

_LONG_RECORD = 256  # bytes
_BURST = 16  # rows
_ONE = np.float32(1)


class CompiledRule(NamedTuple):
    label: str
    module: str
    shape: Shape
    apply: Callable[..., Any]  # from `wrap_rule`


@inline
def _clamp(values: Pointer, dim: int, low: np.float32, high: np.float32) -> None:
    for column in range(0, dim, LANES):
        lanes = load(values, column, dim)
        store(values, column, dim, where(lanes < low, low, where(lanes > high, high, lanes)))


@inline
def _bound_norm(row: Pointer, dim: int, max_norm: np.float32) -> None:
    total = fill(0)
    for column in range(0, dim, LANES):
        total = total + load(row, column, dim) * load(row, column, dim)
    squares = np.float64(add_lanes(total))
    if not 1e-30 < squares < np.inf:  # float32 may have lost them
        squares = np.float64(0)
        for column in range(dim):
            squares += np.float64(row[column]) * row[column]
    if squares > np.float64(max_norm) * max_norm:
        scale = max_norm / np.sqrt(squares)
        for column in range(dim):
            row[column] *= scale


@inline
def before_rule(settings: RuleSettings, row: Pointer, gradient: Pointer, dim: int) -> None:
    if settings.clips_or_decays:
        _clamp(gradient, dim, settings.gradient_min, settings.gradient_max)
        if settings.decay:
            for column in range(0, dim, LANES):
                lanes = load(row, column, dim)
                store(row, column, dim, lanes - lanes * settings.decay)


@inline
def after_rule(settings: RuleSettings, row: Pointer, dim: int) -> None:
    if settings.clips_weights:
        _clamp(row, dim, settings.weight_min, settings.weight_max)
    if settings.bounds_norm:
        _bound_norm(row, dim, settings.max_norm)


@inline
def _fetch_ahead(records: Pointer, stride: int, size: int, rows: Pointer, left: int) -> Pointer:
    """Start loading a record that the `left` of `rows` will soon reach, and return it.

    A long record would leave memory idle while it is updated, so `_fetch_rest` has half of it.
    """
    ahead, early = rows_ahead(size), _first_half(size) if size > _LONG_RECORD else size
    if size > _LONG_RECORD and left % _BURST == 0:  # so that walks of the page table overlap
        for far in range(ahead + _BURST, min(ahead + 2 * _BURST, left)):
            prefetch(records, rows[far] * stride)
    coming = advance(records, rows[min(ahead, left - 1)] * stride)
    prefetch_span(coming, 0, early, size % LINE != 0)
    return coming


@inline
def _fetch_rest(coming: Pointer, size: int) -> None:
    if size > _LONG_RECORD:
        prefetch_span(coming, _first_half(size), size - _first_half(size), size % LINE != 0)


@inline
def _first_half(size: int) -> int:
    return (size + LINE) // (2 * LINE) * LINE


_load_half, _store_half = BFLOAT16.load, BFLOAT16.store_updated


@inline
def _widen_slots(stored: Pointer, wide: Pointer, halves: int, dim: int, other_size: int) -> None:
    """Copy out a record's slots, the first `halves` of which are bfloat16."""
    for column in range(0, halves * dim, LANES):
        store(wide, column, halves * dim, _load_half(stored, column, halves * dim))
    move_bytes(advance(wide, halves * dim), advance(stored, 2 * halves * dim + 3 & -4), other_size)


@inline
def _narrow_slots(
    stored: Pointer, wide: Pointer, halves: int, dim: int, other_size: int, noise: int
) -> int:
    """Put them back, and return how many values were past the range."""
    saturated = 0
    for place in range(halves):
        target, values = advance(stored, 2 * place * dim), advance(wide, place * dim)
        saturated += _store_half(target, values, dim, noise_of_slot(noise, place))
    move_bytes(advance(stored, 2 * halves * dim + 3 & -4), advance(wide, halves * dim), other_size)
    return saturated


@functools.cache
def update_kernel(rule: CompiledRule, format: RowFormat, fixed_dim: int, is_plain: bool) -> Kernel:
    apply_rule = rule.apply
    load_row, store_updated, in_place = format.load, format.store_updated, format is FLOAT32
    halves, _ = rule.shape.values_of("bfloat16")
    wide_slots, other_slot_floats = rule.shape.values_of("bfloat16", "float32")
    wide_counts, other_counts = rule.shape.values_of("int64")
    is_flawed = flaw_finder(fixed_dim, fixed_dim and wide_slots * fixed_dim + other_slot_floats)

    def update(step: StepPlan, run: GradientRun, worker: int) -> None:
        table, settings, coefficients = step.table, step.settings, step.coefficients
        dim = fixed_dim if fixed_dim else table.dim
        records, stride = table.rows.records.data, table.rows.records.stride
        slot_floats = wide_slots * dim + other_slot_floats
        # The same numbers as the schema's, but as constants they unroll the loops.
        slots_offset = 4 * dim if in_place else table.slots_offset
        other_size = 4 * (slot_floats - halves * dim) + 8 * (wide_counts * dim + other_counts)
        size = slots_offset + (2 * halves * dim + 3 & -4) + other_size
        scratch = advance(step.scratch, worker * scratch_floats(table))
        gradient = on_stack(np.float32, MAX_FIXED_DIM) if fixed_dim else scratch
        wide_row, widened = advance(scratch, padded(dim)), advance(scratch, 2 * padded(dim))
        step_noise, number, one_by_one = noise_of_step(table), table.step + 1, settings.one_by_one
        count, keys, rows, occurrences = run.count, run.keys, run.rows, run.occurrences
        grads, pitch, sources, scales = run.grads, run.pitch, run.sources, run.scales
        ahead, far_until = rows_ahead(size), 0 if run.is_cached else count
        for i in range(min(ahead, count)):
            prefetch_span(records, rows[i] * stride, size, size % LINE != 0)
            if far_until:
                prefetch_span(grads, sources[i] * pitch, dim, True)

        rule_dim = known_late(dim, table.dim)
        saturated = overflowed = 0
        for i in range(count):
            coming = _fetch_ahead(records, stride, size, advance(rows, i), count - i)
            if i + ahead < far_until:  # callers' arrays rarely begin a line
                prefetch_span(grads, sources[i + ahead] * pitch, dim, True)
            if rows[i] == ABSENT:  # not admitted
                continue
            record, given = advance(records, rows[i] * stride), advance(grads, sources[i] * pitch)
            row = cast(record, np.float32) if in_place else wide_row
            stored_slots = advance(record, slots_offset)
            slots = widened if halves else cast(stored_slots, np.float32)
            visit = Visit(number, 1 if one_by_one else occurrences[i] if occurrences else 0)
            scale = scales[i] if scales else _ONE
            for column in range(0, dim, LANES):
                store(gradient, column, padded(dim), load(given, column, dim) * scale)
            if not in_place:
                for column in range(0, dim, LANES):
                    store(row, column, padded(dim), load_row(record, column, dim))
            if halves:
                _widen_slots(stored_slots, slots, halves, dim, other_size)

            if not is_plain:
                before_rule(settings, row, gradient, dim)
            if not apply_rule(row, gradient, rule_dim, slots, 0, 1, coefficients, visit):
                fetch_add(cell(table, "failed"), 1)
            if not is_plain:
                after_rule(settings, row, dim)

            _fetch_rest(coming, size)
            if is_flawed(row, dim, slots, slot_floats):
                overflowed += 1
                table.has_overflowed, table.overflowed_key = True, keys[i]
            noise = mix(step_noise ^ keys[i])
            if not in_place:
                saturated += store_updated(record, row, dim, noise)
            if halves:
                saturated += _narrow_slots(stored_slots, slots, halves, dim, other_size, noise)
        if saturated | overflowed:
            fetch_add(cell(table, "saturated"), saturated)
            fetch_add(cell(table, "overflowed"), overflowed)

    variant = f"{rule.label}_{format.name}_{fixed_dim}_{is_plain}"
    return Kernel(update, variant=variant, sources=[rule.module, "fastemb._engine.rule"])


@kernel
def update_part(step: StepPlan, groups: Groups, part: int, worker: int) -> None:
    run = new(GradientRun)
    for number in range(count_runs(groups, part)):
        take_run(run, groups, part, number, worker)
        call(step.update, step, run, worker)
