"""Group a batch and sum the gradients of its repeated keys.

A key's gradients are added in batch order, in blocks of SUM_BLOCK of its own occurrences, and then
the blocks' sums in order. That depends on nothing else in the batch, and lets threads share a key.
A group's source stays a row of the gradients if its key occurs once, and otherwise becomes ``~s``
for row `s` of the sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastemb._kernels.group import SCRATCH_LISTS, Groups, find_repeats, keep_firsts
from fastemb._kernels.lanes import LANES, fill, load, store
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.partition import NO_ROW, row_at, set_source, source_at
from fastemb._kernels.pointers import (
    Pointer,
    advance,
    cast,
    fetch_add,
    floats_on_stack,
    inline,
    prefetch_floats,
)
from fastemb._kernels.records import rows_ahead
from fastemb._kernels.widths import MAX_FIXED_DIM, by_width

SUM_BLOCK = 256


def sums_needed(count: int, parts: int) -> int:
    """Return the most rows of sums that `count` keys can use; `parts` counts the twins too."""
    return count // 2 + parts


@inline
def gradient_of(groups: Groups, entry: int, grads: Pointer, sums: Pointer, dim: int) -> Pointer:
    source = source_at(groups.entries, entry)
    return advance(grads if source >= 0 else sums, (source ^ (source >> 63)) * dim)


@inline
def copy_gradient(target: Pointer, groups: Groups, entry: int, gradient: Pointer, dim: int) -> None:
    scale = fill(groups.scales[entry] if groups.has_scales else 1)
    for column in range(0, dim, LANES):
        store(target, column, dim, load(gradient, column, dim) * scale)


@inline
def _add_row(total: Pointer, term: Pointer, dim: int) -> None:
    for column in range(0, dim, LANES):
        store(total, column, dim, load(total, column, dim) + load(term, column, dim))


@inline
def _blocks_in(groups: Groups, part: int) -> int:
    return (groups.part_starts[part + 1] - groups.part_starts[part] + SUM_BLOCK - 1) // SUM_BLOCK


class _Terms(NamedTuple):
    """Gradients to add up, in which each key's lie together."""

    sources: Pointer
    gap: int  # from one source to the next
    length: int
    scales: Pointer
    has_scales: bool


def _block_adder(fixed_dim: int) -> Callable[..., None]:
    """Return the innermost loop, built for the width so that the total stays in registers."""

    def add_block(
        out: Pointer, terms: _Terms, start: int, stop: int, grads: Pointer, any_dim: int, ahead: int
    ) -> None:
        dim = fixed_dim if fixed_dim else any_dim
        span = dim + LANES - 1 & -LANES if fixed_dim else dim
        total = floats_on_stack(MAX_FIXED_DIM) if fixed_dim else out
        for column in range(0, dim, LANES):
            store(total, column, span, fill(-0.0))  # the one value that changes no other
        i = start
        while i < stop and not terms.has_scales:
            if i + ahead < terms.length:
                prefetch_floats(grads, terms.sources[(i + ahead) * terms.gap] * dim, dim)
            term = advance(grads, terms.sources[i * terms.gap] * dim)
            for column in range(0, dim, LANES):
                store(total, column, span, load(total, column, span) + load(term, column, dim))
            i += 1
        for column in range(0, dim if fixed_dim else 0, LANES):
            store(out, column, dim, load(total, column, span))
        while i < stop:
            if i + ahead < terms.length:
                prefetch_floats(grads, terms.sources[(i + ahead) * terms.gap] * dim, dim)
            term, scale = advance(grads, terms.sources[i * terms.gap] * dim), terms.scales[i]
            for column in range(0, dim, LANES):
                store(out, column, dim, load(out, column, dim) + load(term, column, dim) * scale)
            i += 1

    add_block.__name__ = add_block.__qualname__ = f"add_block_{fixed_dim}"
    return inline(add_block)


@inline
def _line_up(groups: Groups, part: int, multiplier: int, scratch: Pointer) -> tuple[Any, ...]:
    """Count a part's keys. Return its first entries and their number, those of them that repeat
    and their number, and the terms of those.
    """
    start = groups.part_starts[part]
    size = groups.part_starts[part + 1] - start
    entries, counts = advance(groups.entries, 2 * start), advance(groups.counts, start)
    first_of, firsts, repeats, repeated = find_repeats(entries, counts, size, multiplier, scratch)
    summed, keys_summed = advance(scratch, 3 * (size + 1)), 0
    for j in range(repeated):
        first = first_of[repeats[j]]
        seen = counts[first]
        counts[first], counts[repeats[j]] = seen + 1, seen
        summed[keys_summed] = first
        keys_summed += seen == 1

    # These take the room of the hash table, and a first entry's link becomes its place.
    sources, count = advance(scratch, SCRATCH_LISTS * (size + 1)), 0
    scales = cast(advance(sources, size), np.float32)
    for j in range(keys_summed):
        first = summed[j]
        sources[count], first_of[first] = source_at(entries, first), count
        if groups.has_scales:
            scales[count] = groups.scales[start + first]
        count += counts[first]
    for j in range(repeated):
        place = first_of[first_of[repeats[j]]] + counts[repeats[j]]
        sources[place] = source_at(entries, repeats[j])
        if groups.has_scales:
            scales[place] = groups.scales[start + repeats[j]]
    terms = _Terms(sources, 1, count, scales, groups.has_scales)
    return firsts, size - repeated, summed, keys_summed, terms


@by_width(per_worker=True)
def group_and_sum(fixed_dim: int, format: int) -> Callable[..., None]:
    add_block = _block_adder(fixed_dim)

    def body(
        task: int,
        worker: int,
        parts: int,
        twin_tasks: int,
        groups: Groups,
        multiplier: int,
        scratch: Pointer,
        scratch_words: int,
        any_dim: int,
        grads: Pointer,
        is_cached: bool,
        sums: Pointer,
        sums_used: Pointer,
    ) -> None:
        """Tasks past `parts` sum the twins' blocks, which take the first rows of `sums`."""
        dim = fixed_dim if fixed_dim else any_dim
        ahead = 2**31 if is_cached else rows_ahead(4 * dim)
        twin_blocks = 0
        for twin in range(parts, 2 * parts if twin_tasks else 0):
            twin_blocks += _blocks_in(groups, twin)

        if task >= parts:
            sources, end = advance(cast(groups.entries, np.int32), 3), groups.part_starts[2 * parts]
            terms = _Terms(sources, 4, end, groups.scales, groups.has_scales)
            first_block, last_block = share(task - parts, twin_tasks, twin_blocks)
            twin, blocks_before = parts, 0
            for block in range(first_block, last_block):
                while block >= blocks_before + _blocks_in(groups, twin):
                    blocks_before += _blocks_in(groups, twin)
                    twin += 1
                start = groups.part_starts[twin] + (block - blocks_before) * SUM_BLOCK
                stop = min(start + SUM_BLOCK, groups.part_starts[twin + 1])
                add_block(advance(sums, block * dim), terms, start, stop, grads, dim, ahead)
            return

        own = advance(scratch, worker * scratch_words)
        firsts, distinct, summed, keys_summed, terms = _line_up(groups, task, multiplier, own)
        for i in range(0 if is_cached else min(ahead, terms.length)):
            prefetch_floats(grads, terms.sources[i] * dim, dim)
        # One row more, for the later blocks of a key that has several.
        spare = twin_blocks + fetch_add(sums_used, keys_summed + (terms.length > SUM_BLOCK))
        place, start = spare + (terms.length > SUM_BLOCK), 0
        for j in range(keys_summed):
            first = groups.part_starts[task] + summed[j]
            end = start + groups.counts[first]
            for block in range(start, end, SUM_BLOCK):
                out = advance(sums, (place if block == start else spare) * dim)
                add_block(out, terms, block, min(block + SUM_BLOCK, end), grads, dim, ahead)
                if block != start:
                    _add_row(advance(sums, place * dim), out, dim)
            set_source(groups.entries, first, ~place)
            if groups.has_scales:
                groups.scales[first] = 1
            place, start = place + 1, end
        keep_firsts(groups, task, firsts, distinct)

    return body


@kernel
def finish_twins(task: int, parts: int, groups: Groups, dim: int, sums: Pointer) -> None:
    """Add up each twin's blocks, and make it one group."""
    place = 0
    for twin in range(parts, 2 * parts):
        start, blocks = groups.part_starts[twin], _blocks_in(groups, twin)
        groups.part_groups[twin] = blocks > 0
        groups.part_absent[twin] = blocks > 0 and row_at(groups.entries, start) == NO_ROW
        if blocks:
            for block in range(place + 1, place + blocks):
                _add_row(advance(sums, place * dim), advance(sums, block * dim), dim)
            set_source(groups.entries, start, ~place)
            groups.counts[start] = groups.part_starts[twin + 1] - start
            if groups.has_scales:
                groups.scales[start] = 1
            place += blocks


@kernel
def collect_sums(
    task: int,
    tasks: int,
    groups: Groups,
    numbers: Pointer,
    count: int,
    dim: int,
    grads: Pointer,
    sums: Pointer,
    out: Pointer,
) -> None:
    """Write the gradient of each group in `numbers`."""
    first, last = share(task, tasks, count)
    ahead = rows_ahead(4 * dim)
    for i in range(first, last):
        if i + ahead < last:
            prefetch_floats(gradient_of(groups, numbers[i + ahead], grads, sums, dim), 0, dim)
        gradient = gradient_of(groups, numbers[i], grads, sums, dim)
        copy_gradient(advance(out, i * dim), groups, numbers[i], gradient, dim)
