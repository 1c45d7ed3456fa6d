"""Check gradients, and sum those of each key in an order fixed by its own occurrences."""

from typing import NamedTuple

import numpy as np

from fastemb._kernels.group import PARTIAL_SPACING, SUM_BLOCK, Groups
from fastemb._kernels.lanes import LANES, Lanes, add_lanes, fill, load, store
from fastemb._kernels.launch import kernel, share
from fastemb._kernels.pointers import Pointer, advance, cast, inline, prefetch_bytes
from fastemb._kernels.records import rows_ahead


class Spread(NamedTuple):
    """Position `i` has the gradient ``grads[sources[i]] * scales[i]``; each is optional."""

    sources: Pointer
    has_sources: bool
    scales: Pointer
    has_scales: bool
    partials: Pointer  # the sums of hot keys' blocks


@kernel
def find_non_finite(task: int, tasks: int, values: Pointer, count: int, found: Pointer) -> None:
    start, stop = share(task, tasks, count)
    total = fill(0)
    for i in range(start, stop, LANES):
        total = total + load(values, i, stop) * 0.0  # NaN unless the value is finite
    if add_lanes(total) != 0:
        found[0] = 1


@inline
def _source(spread: Spread, position: int) -> int:
    return spread.sources[position] if spread.has_sources else position  # type: ignore[no-any-return]


@inline
def _scale(spread: Spread, position: int) -> Lanes:
    return fill(spread.scales[position]) if spread.has_scales else fill(1)


@inline
def sum_run(
    total: Pointer,
    dim: int,
    grads: Pointer,
    spread: Spread,
    order: Pointer,
    start: int,
    stop: int,
    horizon: int,
) -> None:
    """Sum the gradients at ``order[start:stop]``, prefetching for those up to `horizon`."""
    ahead = rows_ahead(4 * dim)
    for i in range(start, stop):
        if i + ahead < horizon:
            coming = _source(spread, order[i + ahead])
            prefetch_bytes(cast(grads, np.uint8), 4 * dim * coming, 4 * dim)
        gradient = advance(grads, _source(spread, order[i]) * dim)
        scale = _scale(spread, order[i])
        for column in range(0, dim, LANES):
            term = load(gradient, column, dim) * scale
            store(total, column, dim, term if i == start else load(total, column, dim) + term)


@inline
def sum_group(
    total: Pointer,
    dim: int,
    grads: Pointer,
    spread: Spread,
    order: Pointer,
    start: int,
    stop: int,
    horizon: int,
) -> None:
    """Sum one key's gradients: zero if it has none, and its blocks' sums if it is hot."""
    if 0 < stop - start <= SUM_BLOCK:
        sum_run(total, dim, grads, spread, order, start, stop, horizon)
        return
    for column in range(0, dim, LANES):
        store(total, column, dim, fill(0))
    for block in range((stop - start + SUM_BLOCK - 1) // SUM_BLOCK):
        partial = advance(spread.partials, (start // PARTIAL_SPACING + block) * dim)
        for column in range(0, dim, LANES):
            store(total, column, dim, load(total, column, dim) + load(partial, column, dim))


@kernel
def sum_blocks(
    task: int, tasks: int, dim: int, grads: Pointer, spread: Spread, groups: Groups, blocks: int
) -> None:
    """Sum the blocks of hot keys, which lets many threads share one key."""
    first, last = share(task, tasks, blocks)
    for block in range(first, last):
        start, stop = groups.blocks[2 * block], groups.blocks[2 * block + 1]
        total = advance(spread.partials, block * dim)
        sum_run(total, dim, grads, spread, groups.order, start, stop, stop)


@kernel
def sum_groups(
    task: int,
    tasks: int,
    dim: int,
    grads: Pointer,
    spread: Spread,
    groups: Groups,
    chosen: Pointer,
    count: int,
    positions: int,
    out: Pointer,
) -> None:
    first, last = share(task, tasks, count)
    for i in range(first, last):
        stop = groups.ends[chosen[i]]
        start = stop - groups.counts[chosen[i]]
        sum_group(advance(out, i * dim), dim, grads, spread, groups.order, start, stop, positions)
